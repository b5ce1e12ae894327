"""Whatever is done to a CNN's files, it has the weights that it was opened with, or is refused."""

import numpy as np
import onnx
import pytest

from corewise import CorewiseError
from corewise._cnn import loading as export
from corewise._cnn import onnx_files
from corewise._cnn.runtimes import installed_engines
from corewise.vision import Classifier
from support.cnns import Builder, photo, tiny_cnn


@pytest.mark.parametrize("is_huge", [False, True], ids=["small", "past protobuf's limit"])
@pytest.mark.parametrize("engine", installed_engines())
def test_a_running_cnn_outlives_a_write_to_its_external_data(tmp_path, monkeypatch, engine, is_huge):
    net, path, x = Builder(), tmp_path / "a.onnx", np.ones((1, 4096), np.float32)
    bias = net.random.standard_normal(x.shape, np.float32)
    net.save(path, {"x": x.shape}, {net.op("Add", "y", "x", net.constant("bias", bias)): x.shape})
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="a.data")
    if is_huge:
        monkeypatch.setattr(onnx_files, "MAX_BYTES", bias.nbytes)
    with Classifier(path, engine=engine, threads=1) as running:
        assert np.array_equal(running.run(x)["y"], x + bias)
        with (tmp_path / "a.data").open("r+b") as file:
            file.write(bytes(bias.nbytes))
        assert np.array_equal(running.run(x)["y"], x + bias)


@pytest.mark.parametrize("engine", installed_engines())
def test_new_weights_never_run_under_the_old_labels(tmp_path, engine):
    path = tiny_cnn(tmp_path / "a.onnx")
    with Classifier(path, engine=engine, threads=1) as running, Classifier(path, engine=engine) as unused:
        before = running.classify(photo(0))
        tiny_cnn(path, seed=1)
        assert running.classify(photo(0)) == before
        with pytest.raises(CorewiseError, match="has changed since it was opened"):
            unused.classify(photo(0))


def test_an_export_of_files_that_changed_meanwhile_is_not_kept(tmp_path, monkeypatch):
    def export_slowly(name, folder, path):
        (folder / "model.safetensors").write_text("new")
        tiny_cnn(path)

    for name in (*export.CONFIG_FILES, "model.safetensors"):
        (tmp_path / name).write_text("{}")
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "_EXPORT_PACKAGES", ())
    monkeypatch.setattr(export, "_export", export_slowly)
    with pytest.raises(CorewiseError, match="changed while"):
        Classifier(tmp_path)
    assert not list(tmp_path.glob("cache/vision/*.onnx"))
