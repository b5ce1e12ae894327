import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image, ImageSequence

from corewise import CorewiseError, EngineError
from corewise._cnn import images, tuning_cache
from corewise._cnn.engines import InferenceInstance
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnSettings
from corewise._cnn.tuning_cache import save_tuning
from corewise.vision import Classifier
from support.cnns import LABELS, PREPROCESSOR, Builder, photo, tiny_cnn, write_photos

ENGINES = installed_engines()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny_cnn(tmp_path_factory.mktemp("cnn") / "tiny.onnx")


@pytest.fixture(scope="module")
def classifier(file):
    with Classifier(file, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def wanted(file):
    """The probabilities of the first photos, by ONNX's own implementation."""
    samples = np.stack([open_onnx_model(file).prepare(photo(seed)) for seed in range(5)])
    logits = ReferenceEvaluator(str(file)).run(None, {"pixels": samples})[0]
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def scores(top):
    return [each.score for each in sorted(top, key=lambda each: each.index)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("form", [{}, {"batch": 1}, {"batch": 4}, {"softmax": True}, {"opset": 11}], ids=str)
def test_scores_are_those_of_the_reference(tmp_path, wanted, engine, form):
    batch = None if "batch" in form else 3
    with Classifier(tiny_cnn(tmp_path / "a.onnx", **form), engine=engine, threads=1, batch=batch) as loaded:
        results = list(loaded.classify_all(map(photo, range(5)), top_k=99))
    assert np.array([scores(result.top) for result in results]) == pytest.approx(wanted, abs=1e-4)
    assert [each.label for each in results[0].top] == [LABELS[index] for index in np.argsort(-wanted[0])]


def test_every_kind_of_source(classifier, file, tmp_path):
    photo(0).save(path := tmp_path / "a.png")
    sample = open_onnx_model(file).prepare(photo(0))
    np.save(tmp_path / "a.npy", sample)
    pixels = np.asarray(photo(0))
    sources = (
        path,
        str(path),
        path.read_bytes(),
        pixels,
        sample,
        sample[None].astype(float),
        tmp_path / "a.npy",
    )
    assert [classifier.classify(source) for source in sources] == [classifier.classify(photo(0))] * 7
    assert [len(list(classifier.classify_all(one))) for one in (path, photo(0), pixels, sample)] == [1] * 4
    assert len(list(classifier.classify_all(np.stack([sample] * 2)))) == 2


def test_a_bad_image_stops_no_other(classifier, tmp_path):
    (write_photos(tmp_path, 40) / "007.png").write_bytes(b"rubbish")
    results = list(
        classifier.classify_all([tmp_path, tmp_path / "absent.png", 7, np.full((3, 32, 32), np.nan)])
    )
    assert [index for index, result in enumerate(results) if result.error] == [7, 40, 41, 42]
    assert (results[39].file, results[39].top) == (str(tmp_path / "039.png"), classifier.classify(photo(39)))
    with pytest.raises(CorewiseError, match=r"007\.png is damaged"):
        classifier.classify(tmp_path / "007.png")


def test_decoding_overlaps_inference(classifier, monkeypatch, tmp_path):
    running, decoded, decode, run = threading.Event(), threading.Event(), images.decode, InferenceInstance.run

    def decoding(data, name):
        if (image := decode(data, name)).width == 9:
            assert running.wait(60)
            decoded.set()
        return image

    photo(0).save(tmp_path / "a.png")
    photo(1, (9, 9)).save(tmp_path / "b.png")
    monkeypatch.setattr(images, "decode", decoding)
    monkeypatch.setattr(
        InferenceInstance, "run", lambda *given: running.set() or (decoded.wait(60) and run(*given))
    )
    assert all(result.top for result in classifier.classify_all(tmp_path))


def test_a_source_may_be_endless_and_reuse_its_buffer(classifier, wanted):
    def camera():
        frame = np.array(photo(0))
        for index in range(10**9):
            frame[:] = photo(index % 5)
            yield frame

    found = [
        scores(result.top)
        for _, result in zip(range(5), classifier.classify_all(camera(), top_k=10), strict=False)
    ]
    assert np.array(found) == pytest.approx(wanted, abs=1e-4)


def test_pillow_images_may_be_closed_or_moved_on_once_given(classifier, wanted, tmp_path):
    photo(0).save(path := tmp_path / "a.tif", save_all=True, append_images=[photo(1), photo(2), photo(3)])
    (exif := Image.Exif())[0x0112] = 3
    photo(4).rotate(180).save(tmp_path / "b.png", exif=exif)

    def pictures():
        with Image.open(path) as pages:
            yield from ImageSequence.Iterator(pages)
        with Image.open(tmp_path / "b.png") as turned:
            yield turned
        with Image.open(tmp_path / "b.png") as unread:
            pass
        yield unread

    *results, last = classifier.classify_all(pictures(), top_k=10)
    assert np.array([scores(result.top) for result in results]) == pytest.approx(wanted, abs=1e-4)
    assert "closed before Pillow had read it" in last.error


def test_what_names_no_image_has_its_own_error(classifier, tmp_path):
    results = list(classifier.classify_all([photo(0), tmp_path, "", "a\0", photo(0)]))
    assert [result.file for result in results if result.error] == [str(tmp_path), "", "a\0"]
    assert results[0].top == results[4].top == classifier.classify(photo(0))


def test_a_tilde_is_the_home_folder(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_cnn(tmp_path / "a.onnx", described=False)
    write_photos(tmp_path / "photos", 1)
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    (tmp_path / "pre.json").write_text(json.dumps(PREPROCESSOR))
    with Classifier("~/a.onnx", labels="~/labels.txt", preprocessor="~/pre.json", threads=1) as loaded:
        (result,) = loaded.classify_all("~/photos")
        assert result.top == loaded.classify("~/photos/000.png") == classifier.classify(photo(0))


def test_a_forked_child_is_refused_and_does_not_hang(classifier, monkeypatch):
    classifier.classify(photo(0))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(EngineError, match="fork"):
        classifier.classify(photo(0))


def test_results_outlive_a_dropped_classifier(file):
    results = Classifier(file, threads=1).classify_all([photo(0)])
    gc.collect()
    assert next(results).top


def test_threads_share_one(classifier, wanted):
    with ThreadPoolExecutor(5) as threads:
        found = list(threads.map(lambda seed: scores(classifier.classify(photo(seed), top_k=10)), range(5)))
    assert np.array(found) == pytest.approx(wanted, abs=1e-4)


def test_its_threads_end_with_it(file):
    before, closed, dropped = threading.active_count(), Classifier(file), Classifier(file)
    assert closed.classify(photo(0)) == dropped.classify(photo(0))
    closed.close()
    del dropped
    gc.collect()
    assert threading.active_count() <= before
    with pytest.raises(EngineError, match="was closed"):
        closed.classify(photo(0))


@pytest.mark.parametrize("engine", ENGINES)
def test_any_other_cnn_runs_on_arrays(tmp_path, engine):
    net, shape = Builder(), ["n", 4, "h", "w"]
    net.op("Add", "map", net.conv("conv", "x", 4, 4, 3), "y")
    path = net.save(tmp_path / "a.onnx", {"x": shape, "y": shape}, {"map": shape})
    feeds = dict(zip("xy", np.random.default_rng(0).random((2, 2, 4, 5, 7), "f4"), strict=True))
    with Classifier(path, engine=engine, threads=1) as loaded:
        assert loaded.run(feeds)["map"] == pytest.approx(
            ReferenceEvaluator(str(path)).run(None, feeds)[0], abs=1e-5
        )
        for bad, cause in (
            (feeds["x"], "named x, y"),
            (feeds | {"y": np.ones(3)}, r"y must be float32 \[any, 4"),
        ):
            with pytest.raises(CorewiseError, match=cause):
                loaded.run(bad)
        with pytest.raises(CorewiseError, match="only on whole arrays"):
            loaded.classify(photo(0))


def test_a_bare_file_says_what_it_assumes(tmp_path, caplog, classifier):
    bare = tiny_cnn(tmp_path / "bare.onnx", described=False)
    assert Classifier(bare).classify(photo(0))[0].label.isdecimal()
    assert "ImageNet's crop" in caplog.text
    caplog.clear()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}))
    assert Classifier(bare, threads=1).classify(photo(0)) == classifier.classify(photo(0))
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join("abcdefghié").encode("utf-8-sig")),
        ("a.txt", "\n".join("abcdefghié\n").encode("utf-16")),
        ("a.JSON", json.dumps([*"abcdefghié"]).encode()),
        ("a.json", json.dumps({"id2label": dict(reversed([*enumerate("abcdefghié")]))}).encode()),
        ("a.json", json.dumps({i: [f"n{i}", name] for i, name in enumerate("abcdefghié")}).encode()),
    ],
    ids=range(5),
)
def test_labels(file, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Classifier(file, labels=tmp_path / name).labels == tuple("abcdefghié")


def test_a_slip_in_the_labels_is_placed(file, tmp_path):
    (tmp_path / "a.json").write_text('["a" "b"]')
    with pytest.raises(CorewiseError, match="line 1 column 6"):
        Classifier(file, labels=tmp_path / "a.json")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"labels": ["cat"]}, "10 classes, but there are 1 labels"),
        ({"labels": ["background", *LABELS]}, "background class, remove it"),
        ({"labels": LABELS[1:]}, "background, add a label"),
        ({"labels": "a\0"}, "must be a path"),
        ({"preprocessor": {"size": 64}}, "64 x 64"),
        ({"engine": "tensorrt"}, "engine must be one of"),
        ({"precision": "int8"}, "vision quantize"),
        ({"precision": "bf16", "engine": "onnxruntime"}, "does not compute in bf16"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1024, "instances": 1024}, "fewer threads"),
        ({"tuned": "latency"}, "has not been tuned"),
        ({"revision": "main"}, "only hub models"),
    ],
    ids=str,
)
def test_bad_arguments(file, keywords, cause):
    with pytest.raises(CorewiseError, match=cause):
        Classifier(file, **keywords)


def test_bad_models(file, tmp_path):
    newer = onnx.load(file)
    newer.metadata_props[0].value = '{"version": 2}'
    contents = {
        b"": "not an ONNX",
        b"version https://git-lfs": "not an ONNX",
        file.read_bytes()[:9000]: "damaged",
    }
    for content, cause in (contents | {newer.SerializeToString(): "newer corewise"}).items():
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(CorewiseError, match=cause):
            Classifier(tmp_path / "a.onnx")
    for model, cause in ("absent.onnx", "No such file"), (tmp_path, r"has no config\.json"), ("", "must be"):
        with pytest.raises(CorewiseError, match=cause):
            Classifier(model)


def test_weights_may_lie_beside_the_graph(file, tmp_path, classifier):
    onnx.save(onnx.load(file), tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    assert Classifier(tmp_path / "a.onnx", threads=1).classify(photo(0)) == classifier.classify(photo(0))
    (tmp_path / "a.data").unlink()
    with pytest.raises(CorewiseError, match=r"Cannot read .*a\.data"):
        Classifier(tmp_path / "a.onnx")


def test_overrides_go_before_the_latest_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path))
    model = open_onnx_model(path := tiny_cnn(tmp_path / "a.onnx"))
    save_tuning(model, "throughput", model, CnnSettings(ENGINES[-1], "fp32", 1, 1, 7))
    tuned = {
        "engine": ENGINES[-1],
        "precision": "fp32",
        "threads": 1,
        "instances": 1,
        "batch": 7,
        "tuned": "throughput",
    }
    assert Classifier(path).settings == tuned
    assert Classifier(path, batch=2).settings == tuned | {"batch": 2}
    assert Classifier(path, tuned="off").settings["batch"] == 1


@pytest.mark.parametrize(("tuned", "reads"), [("auto", 1), ("latency", 1), ("off", 0)])
def test_the_tuning_s_key_is_computed_once(tmp_path, monkeypatch, tuned, reads):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path))
    model = open_onnx_model(path := tiny_cnn(tmp_path / "a.onnx"))
    save_tuning(model, "latency", model, CnnSettings("onnxruntime", "fp32", 1, 1, 7))
    monkeypatch.setattr(tuning_cache, "detect_topology", detect := Mock(wraps=tuning_cache.detect_topology))
    assert (Classifier(path, tuned=tuned).settings["batch"], detect.call_count) == (7 if reads else 1, reads)


def test_without_the_extra_the_error_gives_the_command():
    program = "import sys; sys.modules['onnxruntime'] = None; import corewise.vision"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "CNNs need onnxruntime. Run `pip install '.[vision]'`" in done.stderr.splitlines()[-1]


def test_neither_engine_s_telemetry_starts():
    program = """
import os, sys
from corewise._cnn import runtimes
runtimes.onnxruntime()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
if "openvino" in runtimes.installed_engines():
    assert runtimes.openvino().convert_model
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
