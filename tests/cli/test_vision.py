import json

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
    assert "exists" in corewise(*command).refusal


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
        (["-o", file, "--force"], "the model itself"),
        (["-o", folder / "000.png", "--force"], "one of the images"),
        (["-o", tmp_path / "absent" / "b.onnx"], "not a folder"),
        (["-o", folder, "--force"], "is a folder"),
        (["-o", tmp_path / "b.onnx", "--min-agreement", 98], "from 0 to 1"),
    ]:
        assert cause in corewise("vision", "quantize", file, "--calibration", folder, *flags).refusal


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
