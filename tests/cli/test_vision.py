import json
import sys

import numpy as np
import pytest

from support.cnns import LABELS, fragile_cnn, photo, tiny_cnn, write_photos


@pytest.fixture
def file(tmp_path):
    return tiny_cnn(tmp_path / "tiny.onnx")


def test_run(corewise, file, tmp_path):
    folder = write_photos(tmp_path / "photos", 2)
    results = corewise("vision", "run", file, folder, "--json", "-k", 2).json["results"]
    assert [(result["file"], len(result["top"])) for result in results] == [
        (str(folder / f"00{i}.png"), 2) for i in (0, 1)
    ]
    best = results[0]["top"][0]
    assert best["label"] == LABELS[best["index"]]
    lines = corewise("vision", "run", file, folder).out.splitlines()
    assert lines[:2] == [str(folder / "000.png"), f"  {best['score']:.4f}  {best['label']}"]


def test_a_bad_image_has_its_own_error(corewise, file, tmp_path):
    photo(0).save(tmp_path / "good.JPG")
    status, out, err = corewise(
        "vision", "run", file, tmp_path / "absent.png", tmp_path / "good.JPG", "--json"
    )
    bad, good = json.loads(out)["results"]
    assert (status, err, bad["top"], len(good["top"])) == (1, f"error: {bad['error']}\n", [], 5)


def test_raw_outputs(corewise, file, tmp_path):
    np.save(tmp_path / "in.npy", np.zeros((4, 3, 32, 32)))
    command = "vision", "run", file, tmp_path / "in.npy", "-o", tmp_path / "out.npz", "--json"
    assert corewise(*command).json["outputs"] == {"head": [4, 10]}
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["head"].shape == (4, 10)
    assert "--force" in corewise(*command).refusal
    assert corewise(*command, "--force").json["outputs"]
    for path, cause in (file, "part of the input"), (tmp_path / ("x" * 300), "Cannot write"):
        assert cause in corewise(*command, "--force", "-o", path).refusal


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names must be text")
def test_names_need_not_be_text(corewise, tmp_path):
    model = tiny_cnn(tmp_path / "caf\udce9.onnx")
    photo(0).save(image := tmp_path / "caf\udce9\n.png")
    assert corewise("vision", "run", model, image, "--json").json["results"][0]["file"] == str(image)
    assert len(corewise("vision", "run", model, image, "-k", 1).out.splitlines()) == 2


def test_every_error_names_its_image(corewise, file, tmp_path):
    np.save(tmp_path / "huge.npy", np.full((3, 32, 32), 3e38, "f4"))
    assert "huge.npy: " in corewise("vision", "run", file, tmp_path / "huge.npy").err


def test_an_empty_name_is_not_the_current_folder(corewise, file):
    assert "must be a path" in corewise("vision", "run", file, "").refusal


def test_quantize_names_what_is_not_int8(corewise, tmp_path):
    model, folder = fragile_cnn(tmp_path / "a.onnx"), write_photos(tmp_path / "photos", 40)
    flags = "--calibration", folder, "-o", tmp_path / "b.onnx", "--min-agreement", 0.9, "--threads", 1
    report = corewise("vision", "quantize", model, *flags, "--json").json
    assert {"name": "depthwise", "kind": "depthwise"} in report["float_layers"]
    assert (report["held_out_images"], report["agreement"] >= 0.9) == (20, True)
    for found in report["engines"].values():
        assert any("Conv" in op["op"] and 0 <= op["share"] < 1 for op in found["float_ops"])
    assert report["engines"]["onnxruntime"]["layout_changes"]
    assert "--force" in corewise("vision", "quantize", model, *flags).refusal
    assert "\ndepthwise  depthwise\n" in corewise("vision", "quantize", model, *flags, "--force").out
    assert (
        corewise("vision", "run", tmp_path / "b.onnx", folder, "--json").json["settings"]["precision"]
        == "int8"
    )


def test_quantize_refuses_early(corewise, file, tmp_path):
    folder = write_photos(tmp_path / "photos", 4)
    for flags, cause in [
        (["-o", file, "--force"], "part of the input"),
        (["-o", folder / "000.png", "--force"], "part of the input"),
        (["-o", tmp_path / "absent" / "b.onnx"], "no folder"),
        (["-o", folder, "--force"], "is a folder"),
        (["-o", tmp_path / "b.onnx", "--min-agreement", 98], "from 0 to 1"),
    ]:
        assert cause in corewise("vision", "quantize", file, "--calibration", folder, *flags).refusal


def test_the_output_is_checked_before_the_model_is_opened(corewise, tmp_path):
    folder, damaged = write_photos(tmp_path / "photos", 4), tmp_path / "damaged.onnx"
    damaged.write_text("rubbish")
    for command in ("quantize", damaged, "--calibration", folder), ("run", damaged, folder):
        assert "no folder" in corewise("vision", *command, "-o", tmp_path / "absent" / "out").refusal
        assert "part of the input" in corewise("vision", *command, "-o", damaged, "--force").refusal


def test_the_cache_lists_exports_and_tunings(corewise, tmp_path, monkeypatch):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path))
    (tmp_path / "vision").mkdir()
    for name in (
        "a" * 32 + "-export1.onnx",
        "a" * 32 + "-int8.onnx",
        "a" * 32 + "-latency.json",
        "mine.onnx",
    ):
        (tmp_path / "vision" / name).write_bytes(b"12")
    report = corewise("cache", "prune", "--json").json
    assert (report["cnns"], report["measurements"]["files"]) == ({"files": 2, "bytes": 4}, 1)
    assert [path.name for path in (tmp_path / "vision").iterdir()] == ["mine.onnx"]


def test_an_output_may_have_the_longest_name(corewise, file, tmp_path):
    np.save(tmp_path / "in.npy", np.zeros((1, 3, 32, 32)))
    assert (
        corewise("vision", "run", file, tmp_path / "in.npy", "-o", out := tmp_path / ("é" * 127)).status == 0
    )
    assert out.stat().st_size
