"""Graphs as other exporters write them, in both engines and in INT8."""

import json

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._cnn import int8, onnx_files
from corewise._cnn.engines import open_ort
from corewise._cnn.int8.calibration import CalibratedGraph
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnSettings
from corewise.vision import Classifier
from support.cnn_zoo import CLASSIFIERS, IMAGE, LOGITS, STEM, TAIL, Net
from support.cnns import photo

PROBABILITIES = {"tf2onnx": 1, "squeezenet": 1, "one_score": 1, "tflite": 1 / 256}
"""What the output is multiplied by, of those that give no logits."""


def samples_for(model, count):
    if len(model.sample.shape) != 3:
        return model.noise(count)
    return np.stack([model.prepare(photo(seed)) for seed in range(count)])


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scores_are_those_of_the_plain_graph(tmp_path, capfd, name):
    model = open_onnx_model(path := CLASSIFIERS[name].save(tmp_path / "a.onnx"))
    sample = samples_for(model, 1)
    raw = open_ort(path, 1).run(["y"], {"x": sample})[0].ravel()
    wanted = raw * PROBABILITIES[name] if name in PROBABILITIES else np.exp(raw) / np.exp(raw).sum()
    for engine in installed_engines():
        with Classifier(path, engine=engine, threads=1) as classifier:
            top = classifier.classify(sample[0])
        assert {index: score for _, score, index in top} == pytest.approx(dict(enumerate(wanted)), abs=5e-3)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", sorted(CLASSIFIERS.keys() - {"tflite"}))
def test_int8_stays_close(tmp_path, name):
    model = open_onnx_model(CLASSIFIERS[name].save(tmp_path / "a.onnx"))
    calibrated = CalibratedGraph(model, samples := samples_for(model, 4), 1)
    onnx_files.write(calibrated.to_onnx(calibrated.layers.keys()), tmp_path / "b.onnx")
    exact = int8.outputs_of(model, CnnSettings("onnxruntime", "fp32", 1, 1, 1), samples)
    for engine in installed_engines():
        found = int8.outputs_of(
            open_onnx_model(tmp_path / "b.onnx"), CnnSettings(engine, "int8", 1, 1, 1), samples
        )
        assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)


def test_labels_choose_among_outputs_and_otherwise_the_choice_is_told(tmp_path, caplog):
    path = Net(f"{STEM} {TAIL}", IMAGE, f"float[n, 8] f, {LOGITS}").save(tmp_path / "a.onnx")
    assert len(Classifier(path, labels=[*"abcde"], threads=1).classify(photo(0), top_k=9)) == 5
    assert "several outputs" not in caplog.text
    assert len(Classifier(path, threads=1).classify(photo(0), top_k=9)) == 8
    assert "several outputs that may be scores (f, y)" in caplog.text


def test_scaled_pixels_are_not_squeezed_into_bytes(tmp_path):
    path = CLASSIFIERS["bytes"].save(tmp_path / "a.onnx")
    with pytest.raises(CorewiseError, match="takes pixels as bytes"):
        open_onnx_model(path, preprocessor={"size": 16})
    model = open_onnx_model(path, preprocessor={"size": 16, "do_rescale": False})
    assert np.array_equal(model.prepare(image := photo(0, (16, 16))).transpose(1, 2, 0), image)


def test_a_detector_runs_whatever_preprocessing_lies_beside_it(tmp_path):
    path = Net("y = Neg(x)", IMAGE, "float[n, 3, 16, 16] y").save(tmp_path / "a.onnx")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 800, "do_pad": True}))
    assert (Classifier(path, threads=1).run(np.ones((1, 3, 16, 16)))["y"] == -1).all()


def test_a_map_of_undeclared_shape_is_not_taken_for_scores(tmp_path):
    model = open_onnx_model(path := Net(f"{STEM} y = Relu(r)", IMAGE, "float[] y").save(tmp_path / "a.onnx"))
    with pytest.raises(CorewiseError, match=r"gives \[8, 16, 16\] for an image"):
        Classifier(path, threads=1).classify(photo(0))
    with pytest.raises(CorewiseError, match="not a score for each class"):
        int8.outputs_of(model, CnnSettings("onnxruntime", "fp32", 1, 1, 1), model.noise(1))
