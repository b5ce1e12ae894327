import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from corewise import CorewiseError
from corewise._cnn import int8, onnx_files
from corewise._cnn.engines import open_ort
from corewise._cnn.images import find_images
from corewise._cnn.int8.accuracy import smallest_passing, split_images, wilson_interval
from corewise._cnn.int8.calibration import ActivationObserver, CalibratedGraph, equalize_channels
from corewise._cnn.int8.network import ConvLayer, FloatGraph
from corewise._cnn.int8.qdq import as_float, plan
from corewise._cnn.int8.rounding import ActivationScale, PatchStats, quantize_layer
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.profile import profile
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnSettings
from support.cnn_zoo import MEAN, STEM, Net
from support.cnns import LABELS, Builder, fragile_cnn, tiny_cnn, write_photos

ENGINES = installed_engines()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return find_images([write_photos(tmp_path_factory.mktemp("photos"), 60)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_onnx_model(tiny_cnn(tmp_path_factory.mktemp("cnn") / "tiny.onnx"))


def outputs(model, samples, engine="onnxruntime"):
    return int8.outputs_of(
        model, CnnSettings(engine, "int8" if model.is_quantized else "fp32", 1, 1, 1), samples
    )


def relative_error(exact, found):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("form", [{}, {"batch": 2, "opset": 11, "softmax": True}], ids=str)
def test_the_file_is_standard_and_close_in_each_engine(tmp_path, photos, form):
    model = open_onnx_model(tiny_cnn(tmp_path / "a.onnx", **form))
    outcome = int8.quantize(model, photos, tmp_path / "b.onnx", min_agreement=0.9, threads=1)
    onnx.checker.check_model(proto := onnx.load(tmp_path / "b.onnx"), full_check=True)
    assert [opset.domain for opset in proto.opset_import] == [""]
    scales = {each.name: each.dims for each in proto.graph.initializer}
    assert [scales[f"{name}:weight:scale"][0] for name in outcome.kinds] == [16, 32, 32, 16, 32, 10]
    quantized, samples = open_onnx_model(tmp_path / "b.onnx"), int8.read_samples(model, outcome.held_out)
    assert (quantized.is_quantized, quantized.labels, quantized.scoring) == (
        True,
        tuple(LABELS),
        model.scoring,
    )
    for engine in ENGINES:
        assert relative_error(outputs(model, samples), outputs(quantized, samples, engine)) < 0.01


def test_the_guard_keeps_the_fragile_layers_in_float(tmp_path, photos):
    model = open_onnx_model(fragile_cnn(tmp_path / "a.onnx"))
    outcome = int8.quantize(model, photos, tmp_path / "b.onnx", min_agreement=0.95, threads=1)
    assert sorted(outcome.float_layers) == ["depthwise", "expand"]
    assert outcome.unguarded_agreement < 0.7
    samples, quantized = int8.read_samples(model, outcome.held_out), open_onnx_model(tmp_path / "b.onnx")
    for engine in ENGINES:
        found = int8.agreement(outputs(model, samples), outputs(quantized, samples, engine))
        assert found == outcome.agreements[engine] >= 0.95


def test_a_target_out_of_reach_writes_nothing(model, tmp_path, photos, monkeypatch):
    monkeypatch.setattr(int8.quantization, "agreement", lambda *_: 0.5)
    with pytest.raises(CorewiseError, match=r"best was 50\.0%"):
        int8.quantize(model, photos[:4], tmp_path / "b.onnx", threads=1)
    assert not list(tmp_path.iterdir())


def test_an_engine_that_lacks_an_op_is_left_out(tmp_path, photos, caplog):
    body = f"{STEM} z = Relu(r) {MEAN} l = Gemm(f, W(8, 5)) m = Reshape(l, I(-1, 5, 1, 1)) y = Det(m)"
    model = open_onnx_model(Net(body).save(tmp_path / "a.onnx"))
    outcome = int8.quantize(model, photos[:4], tmp_path / "b.onnx", min_agreement=0, threads=1)
    assert list(outcome.agreements) == ["onnxruntime"]
    assert ("not checked in openvino" in caplog.text) == ("openvino" in ENGINES)
    assert ".cpp" not in caplog.text


def test_a_full_temporary_folder_is_named(model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
    with pytest.raises(CorewiseError, match="set TMPDIR"):
        FloatGraph(model)


@pytest.mark.parametrize("engine", ENGINES)
def test_engines_compute_in_float_just_what_is_kept(model, tmp_path, engine):
    calibrated = CalibratedGraph(model, model.noise(2), 1)
    onnx_files.write(calibrated.to_onnx(calibrated.layers.keys() - {"depthwise"}), tmp_path / "b.onnx")
    quantized = replace(model, path=tmp_path / "b.onnx", is_quantized=True)
    ops = profile(quantized, CnnSettings(engine, "int8", 1, 1, 1), runs=1)
    assert [op.kind for op in ops if "Conv" in op.op and op.op != "Convert" and op.is_float] == ["depthwise"]


def test_balancing_evens_channels_and_changes_no_result(tmp_path):
    net, gains = Builder(), np.geomspace(1, 300, 8)[:, None, None, None]
    x = net.op("Relu", "a.relu", net.conv("a", "pixels", 3, 8, 3, gains=gains))
    x = net.op("Add", "sum", net.conv("b", x, 8, 8, 3, groups=8), x)
    x = net.op("Sigmoid", "gate", net.conv("c", x, 8, 4, 1, groups=2, gains=0.01))
    model = open_onnx_model(
        net.save(tmp_path / "a.onnx", {"pixels": ["n", 3, 8, 8]}, {net.conv("d", x, 4, 2, 1): ["n", 2, 8, 8]})
    )
    network, samples = FloatGraph(model), model.noise(4)
    observer = ActivationObserver(model, network, samples, 1, lambda _: None)
    bounds = observer.bounds(plan(network, network.layers.keys()).quantized)
    spread = bounds["a.relu"][1].max() / bounds["a.relu"][1].min()
    equalize_channels(network, bounds)
    exact = ReferenceEvaluator(str(model.path)).run(None, {"pixels": samples})[0]
    assert open_ort(as_float(network).SerializeToString(), 1).run(None, {"pixels": samples})[
        0
    ] == pytest.approx(exact, abs=1e-4)
    for name, found in observer.bounds(bounds).items():
        assert found == pytest.approx(bounds[name], rel=1e-3, abs=1e-5)
    assert bounds["a.relu"][1].max() < spread / 5 * bounds["a.relu"][1].min()


def test_a_branch_needs_no_range_below_what_its_relu_hides(model):
    network = FloatGraph(model)
    observer = ActivationObserver(model, network, model.noise(2), 1, lambda _: None)
    alone, beside = observer.bounds({"project"}), observer.bounds({"project", "pool"})
    assert (beside["project"][0] >= -beside["pool"][1]).all()
    assert (alone["project"][0] < -beside["pool"][1]).any()


@pytest.mark.parametrize(("inputs", "groups", "dilation"), [(3, 1, 1), (96, 1, 1), (8, 2, 2), (8, 8, 1)])
def test_rounding_beats_the_nearest_codes_and_cannot_saturate(inputs, groups, dilation):
    random = np.random.default_rng(0)
    weight = (random.standard_normal((8, inputs // groups, 3, 3)) + 0.5).astype("f4")
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"], group=groups, dilations=[dilation] * 2)
    layer = ConvLayer(node, weight, np.ones(8, "f4"), groups, [dilation] * 2)
    noise = random.standard_normal((13, inputs, 24, 24))
    smooth = (3 + noise.cumsum(axis=2).cumsum(axis=3) / 10).astype("f4")
    patches = PatchStats(layer)
    for image in smooth[1:]:
        patches.add(image[None])
    codes, scales, bias = quantize_layer(layer, ActivationScale(0.01, 0), patches)
    steps = scales[:, None, None, None]

    def error(weights, bias):
        feeds = {"x": smooth[:1], "w": (weights - weight).astype("f4"), "b": (bias - 1).astype("f4")}
        return np.linalg.norm(ReferenceEvaluator(node).run(None, feeds)[0])

    assert error(codes * steps, bias * scales * 0.01) < 0.6 * error(
        np.rint(weight / steps) * steps, layer.bias
    )
    if groups < inputs:  # x86 pairs neighbours in this order, and 255 times their sum must fit 16 bits
        pairs = codes.astype(int).transpose(0, 2, 3, 1).reshape(8, -1)
        pairs = pairs[:, :-1] + pairs[:, 1:] if inputs % 2 else pairs[:, ::2] + pairs[:, 1::2]
        assert 100 < abs(pairs).max() <= 128


def test_a_silent_channel_keeps_its_bias():
    layer = ConvLayer(
        helper.make_node("Gemm", ["x"], ["y"]), np.zeros((2, 4), "f4"), np.array([5, 0], "f4"), 1, []
    )
    (patches := PatchStats(layer)).add(np.zeros((1, 4), "f4"))
    _, scales, bias = quantize_layer(layer, ActivationScale(0.01, 0), patches)
    assert bias * scales * 0.01 == pytest.approx([5, 0])


def test_no_image_is_on_both_sides(model, photos, tmp_path, caplog):
    copies = [shutil.copy(photo, tmp_path) for photo in photos[:10]]
    (tmp_path / "bad.png").write_bytes(b"rubbish")
    calibration, held_out, files = split_images(model, [*photos[:10], *copies, tmp_path / "bad.png"])
    assert (
        len(np.unique(np.concatenate([calibration, held_out]), axis=0)) == len(calibration) + len(files) == 10
    )
    assert "bad.png is damaged" in caplog.text
    assert "Left out 10 of the images" in caplog.text
    with pytest.raises(CorewiseError, match="at least 4 different images, and found 1"):
        split_images(model, photos[:1] * 9)


@pytest.mark.parametrize("most", [0, 1, 2, 7, 53])
def test_the_search_finds_the_least_count(most):
    assert [smallest_passing(needed.__le__, most) for needed in range(1, most + 2)] == [
        *range(1, most + 1),
        None,
    ]


def test_wilson_interval():
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
