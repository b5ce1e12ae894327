import errno
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from corewise._models.convert import conversion, saving
from support.gguf_files import write_gguf
from support.models import write_model
from support.quantized_models import write_fp8, write_quantized
from support.saved_files import split


@pytest.fixture
def forbid_converting(monkeypatch):
    return lambda: monkeypatch.setattr(saving, "convert", lambda *_: pytest.fail("the model was converted"))


def test_a_file_runs_as_its_model_does(quantize, corewise, tiny_model, out):
    status, said, progress = quantize()
    first, report = out.read_bytes(), quantize("--force", "--json").json
    assert (status, out.read_bytes(), [*out.parent.iterdir()]) == (0, first, [out])
    assert "Converting" in progress
    bits = 8 * report["weight_bytes"] / report["parameters"]
    assert said == f"Wrote {out}: {len(first) / 1000:.1f} kB in int4, {bits:.2f} bits a weight.\n"
    assert (report["bytes"], report["parameters"]) == (len(first), 320 * 64 + 2 * 30_848 + 64)
    flags = "Hi", "--temperature", 0, "--max-tokens", 8, "--threads", 1
    assert corewise("run", out, *flags)[:2] == (0, corewise("run", tiny_model, *flags).out)


def test_own_calibration_changes_the_weights_and_is_recorded(quantize, out, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("0123456789" * 40)
    quantize()
    _, plain = split(out.read_bytes())
    outcome = quantize("--force", "--calibration", mine, "--calibration-tokens", 300, "--json")
    header, data = split(out.read_bytes())
    used = {"text": "mine.txt", "sequences": 1, "tokens": 300}
    assert outcome.json["calibration"] == header["__metadata__"]["origin"]["calibration"] == used
    assert "Only the first 300 tokens" in outcome.err
    assert data != plain
    assert "is not calibrated" in quantize("--force", "--calibration", mine, "--weights", "bf16").refusal
    assert "is the calibration file" in quantize("--force", "--calibration", mine, to=mine).refusal
    assert "from 256" in quantize("--force", "--calibration", mine, "--calibration-tokens", 0).refusal
    assert "Name one" in quantize("--calibration-tokens", 300).refusal


@pytest.mark.symlinks
def test_the_destination_is_checked_first(quantize, out, tmp_path, forbid_converting, monkeypatch):
    forbid_converting()
    model = write_model(tmp_path / "model", shards=2)
    out.write_text("mine")
    (tmp_path / "link").symlink_to(model / "config.json")
    assert "--force" in quantize().refusal
    assert "There is no folder" in quantize(to=out.parent / "gone" / "a").refusal
    assert "is a folder" in quantize("--force", to=out.parent).refusal
    assert "Cannot write" in quantize(to=out.with_name("x" * 300)).refusal
    for part in (model / "model-00001-of-00002.safetensors", model / "model.safetensors", tmp_path / "link"):
        assert "overwrite or hide" in quantize("--force", model=model, to=part).refusal
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "the disk has 1.0 kB free" in quantize("--force").refusal
    assert (out.read_text(), [*out.parent.iterdir()]) == ("mine", [out])


def test_what_is_quantized_already_is_refused(quantize, out, tmp_path):
    quantize(to=tmp_path / "saved")
    for model in (
        tmp_path / "saved",
        write_gguf(tmp_path / "a.gguf", "Q4_0"),
        write_quantized(tmp_path / "gptq")[0],
    ):
        assert "runs it as it is" in quantize(model=model).refusal
    assert not out.exists()


def test_an_fp8_model_is_saved_as_its_values_would_be(quantize, corewise, out, tmp_path):
    files = {}
    for model in write_fp8(tmp_path):
        assert quantize("--force", "--json", model=model).json["weights"] == "int4"
        header, data = split(out.read_bytes())
        files[model] = header["__metadata__"]["config"], data
        assert corewise("run", out, "Hi", "--max-tokens", 1, "--threads", 1).status == 0
    from_fp8, from_floats = files.values()
    assert from_fp8 == from_floats


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(
    ("accident", "status"),
    [
        (fill_the_disk, 2),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 130),
    ],
    ids=["full disk", "Ctrl-C", "kill"],
)
def test_an_accident_leaves_the_old_file_and_no_other(quantize, out, monkeypatch, accident, status):
    out.write_text("old")
    monkeypatch.setattr(conversion, "pack_matrix", lambda *_: accident())
    assert quantize("--force", "--weights", "fp32").status == status
    assert (out.read_text(), [*out.parent.iterdir()]) == ("old", [out])


def test_a_file_that_appears_meanwhile_is_kept(quantize, out, monkeypatch):
    monkeypatch.setattr(saving, "convert", lambda *_: out.write_text("theirs"))
    assert "--force" in quantize().refusal
    assert (out.read_text(), [*out.parent.iterdir()]) == ("theirs", [out])
