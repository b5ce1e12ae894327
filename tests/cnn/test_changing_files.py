"""Whatever is done to a CNN's files, it has the weights that it was opened with, or is refused."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from corewise import CorewiseError
from corewise._cnn import loading as export
from corewise._cnn import onnx_files
from corewise._cnn.runtimes import installed_engines
from corewise.vision import Classifier
from support.cnns import photo, tiny_cnn


def biased(where, bias):
    """y = x + bias, with the bias stored in the given kind of place."""
    header = """<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
        biased (float[1, 4096] x) => (float[1, 4096] y)"""
    stored = f"float[1, 4096] bias = {{{', '.join(map(str, bias))}}}"
    constant = f"bias = Constant <value = {stored}> ()"
    branch = f"branch () => (float[1, 4096] z) <{stored}> {{ z = Add(x, bias) }}"
    body = {
        "initializer": f"<{stored}> {{ y = Add(x, bias) }}",
        "constant": f"{{ {constant} y = Add(x, bias) }}",
        "subgraph": f"""{{
            peak = ReduceMax <keepdims = 0> (x) test = Cast <to = 9> (peak)
            y = If (test) <then_branch = {branch}, else_branch = {branch}> }}""",
        "function": f"""{{ y = local.Biased(x) }}
            <domain: "local", opset_import: ["" : 18]> Biased (x) => (y) {{ {constant} y = Add(x, bias) }}""",
    }[where]
    model = onnx.parser.parse_model(f"{header} {body}")
    # Only raw data can be saved externally.
    for tensor in (*model.graph.initializer, *onnx_files._node_tensors(model)):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    return model


@pytest.mark.parametrize("is_huge", [False, True], ids=["small", "past protobuf's limit"])
@pytest.mark.parametrize("where", ["initializer", "constant", "subgraph", "function"])
@pytest.mark.parametrize("engine", installed_engines())
def test_a_running_cnn_outlives_a_write_to_its_external_data(tmp_path, monkeypatch, engine, where, is_huge):
    if (engine, where) == ("openvino", "function"):
        pytest.skip("OpenVINO does not load local functions")
    path, x, bias = tmp_path / "a.onnx", np.ones((1, 4096), np.float32), np.arange(4096, dtype=np.float32)
    onnx.save(
        biased(where, bias), path, save_as_external_data=True, location="a.data", convert_attribute=True
    )
    if is_huge:
        monkeypatch.setattr(onnx_files, "MAX_BYTES", bias.nbytes)
    with Classifier(path, engine=engine, threads=1) as running:
        assert np.array_equal(running.run(x)["y"], x + bias)
        with (tmp_path / "a.data").open("r+b") as file:
            file.write(bytes((tmp_path / "a.data").stat().st_size))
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
