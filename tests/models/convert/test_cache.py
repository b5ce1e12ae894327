"""No state of the cache, and no accident during conversion, may give wrong weights."""

import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._models.convert import loading, read_label
from support.models import random_tokens, write_model

TOKENS = random_tokens(20)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def conversions(monkeypatch):
    done, convert = [], loading.convert
    monkeypatch.setattr(loading, "convert", lambda *given: done.append(1) or convert(*given))
    return done


def logits(model, **settings):
    with LLM(model, **settings) as llm:
        return llm.logits(TOKENS)


def cached_file(cache_folder, model):
    files = (cache_folder / "weights").glob("*.weights")
    (path,) = (file for file in files if (label := read_label(file)) and label.model == str(model))
    return path


def test_each_format_is_converted_once(model, conversions, llm):
    first = {weights: logits(model, weights=weights) for weights in ("int4", "bf16")}
    assert all(np.array_equal(logits(model, weights=weights), first[weights]) for weights in first)
    assert len(conversions) == 2
    assert np.array_equal(first["int4"], llm.logits(TOKENS))


def test_conversion_gives_the_same_bits_on_any_number_of_threads(tmp_path):
    one, three = (logits(write_model(tmp_path / str(threads)), threads=threads) for threads in (1, 3))
    assert np.array_equal(one, three)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
        lambda data: data[: len(data) // 2],
        lambda data: data[64:],
        lambda data: data.replace(b"embed_tokens", b"embed_takens"),
        lambda data: data[:4096],
        lambda data: b"",
        lambda data: (2).to_bytes(8, "little") + b"{}",
    ],
    ids=["one bit", "half", "shifted", "header changed", "header cut", "empty", "other header"],
)
def test_a_damaged_file_is_replaced(model, conversions, cache_folder, damage):
    right = logits(model)
    path = cached_file(cache_folder, model)
    good = path.read_bytes()
    path.write_bytes(damage(good))
    assert np.array_equal(logits(model), right)
    assert (len(conversions), path.read_bytes()) == (2, good)


def test_changed_weights_are_noticed_even_with_the_old_size_and_date(model, cache_folder):
    before, stamp = logits(model), (model / "model.safetensors").stat()
    write_model(model, seed=1)
    os.utime(model / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert not np.allclose(logits(model), before, atol=1)
    assert cached_file(cache_folder, model)  # one file: the new replaced the old


def test_an_unwritable_cache_costs_only_time(model, llm, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "file"))
    assert np.array_equal(logits(model), llm.logits(TOKENS))
    assert "Cannot keep the converted weights" in caplog.text


def test_a_full_disk_leaves_no_partial_file(model, cache_folder, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    logits(write_model(model.with_name("other")))  # so that the kernels are compiled
    monkeypatch.setattr("pathlib.Path.replace", fail)
    logits(model)
    assert "No space left" in caplog.text
    assert not list((cache_folder / "weights").glob("*.partial"))


CHILD = """
import os, pathlib, signal, sys
from corewise import LLM
if sys.argv[2] == "die":
    replace = pathlib.Path.replace
    def die(source, target):
        if target.suffix == ".weights":
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)
    pathlib.Path.replace = die
print(LLM(sys.argv[1]).logits([5, 6, 7])[-1].tolist())
"""


def child(model, fate):
    command = [sys.executable, "-c", CHILD, model, fate]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_a_kill_in_mid_conversion_is_cleaned_up(model, cache_folder, llm):
    killed = child(model, "die")
    killed.communicate(timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert list((cache_folder / "weights").glob("*.partial"))
    assert np.array_equal(logits(model), llm.logits(TOKENS))
    assert not list((cache_folder / "weights").glob("*.partial"))


def test_processes_that_start_together_convert_once(model, llm):
    results = [process.communicate(timeout=120) for process in [child(model, "live") for _ in range(3)]]
    assert [json.loads(out) for out, _ in results] == [llm.logits([5, 6, 7])[-1].tolist()] * 3
    assert sum("Converting" in errors for _, errors in results) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a temporary folder that anyone may enter")
@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600), (0o750, 0o644, 0o640)],
)
def test_a_conversion_is_as_private_as_its_source(cache_folder, request, folder, file, expected):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        model = write_model(Path(name))
        model.chmod(folder)
        (model / "model.safetensors").chmod(file)
        logits(model, weights="fp32")
    assert cached_file(cache_folder, model).stat().st_mode & 0o777 == expected


def set_value(name, value, rows=0):
    return lambda tensors: tensors[name].__setitem__(rows, value)


@pytest.mark.parametrize("weights", ["int4", "fp32"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor .model.norm.weight"),
        (lambda tensors: tensors.update(extra=np.ones(3)), "no place for the tensor .extra"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(63)}), "config implies"),
        (lambda tensors: tensors.update({"lm_head.weight": np.ones((320, 64))}), "ties lm_head.weight"),
        (set_value("model.layers.1.mlp.down_proj.weight", np.nan), "down_proj.weight holds NaN"),
        (set_value("model.layers.0.input_layernorm.weight", np.inf), "layernorm.weight holds NaN"),
        (set_value("model.embed_tokens.weight", np.nan, slice(None)), "embed_tokens.weight holds NaN"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused(tmp_path, weights, edit, message):
    with pytest.raises(CorewiseError, match=message):
        LLM(write_model(tmp_path, edit=edit), weights=weights)


def test_finite_weights_that_overflow_are_not_called_damaged(tmp_path):
    with pytest.raises(CorewiseError, match="activations overflow"):
        LLM(write_model(tmp_path, edit=set_value("model.norm.weight", 1e30)))


def test_harmless_extras_are_accepted(tmp_path, llm):
    def add_extras(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8)

    assert np.array_equal(logits(write_model(tmp_path, edit=add_extras)), llm.logits(TOKENS))


def test_a_tokenizer_that_drops_whole_passages_still_converts(model):
    digits = {"type": "BPE", "vocab": {digit: int(digit) for digit in "0123456789"}, "merges": []}
    spec = json.loads((model / "tokenizer.json").read_text("utf-8")) | {"model": digits, "added_tokens": []}
    (model / "tokenizer.json").write_text(json.dumps(spec))
    (model / "tokenizer_config.json").write_text("{}")
    assert np.isfinite(logits(model)).all()
