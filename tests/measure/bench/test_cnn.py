"""`corewise vision bench` on a tiny CNN. Where a winner is looked at, the timings are scripted."""

import csv
import json
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from corewise import CorewiseError
from corewise._cli import main
from corewise._cnn import int8
from corewise._cnn.loading import open_onnx_model
from corewise._cnn.runtimes import ENGINES
from corewise._cnn.settings import CnnOverrides, CnnSettings
from corewise._cnn.tuning_cache import load_tuning
from corewise._measure.bench.cnn import job, timing
from corewise._measure.bench.cnn.cold_start import CnnColdStart, cold_start
from corewise._measure.bench.cnn.timing import TimedInterval
from corewise._runtime.topology import Topology, detect_topology
from corewise.vision import Classifier
from support.cnns import tiny_cnn, write_photos

COLD = CnnColdStart(imports_s=0.5, load_s=0.25, first_run_s=0.125, peak_rss_bytes=2000, model_bytes=1000)
ALONE = CnnSettings("onnxruntime", "fp32", threads=1, instances=1, batch=1)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "cache"))
    return tiny_cnn(tmp_path / "=tiny <b>.onnx")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 8)


@pytest.fixture
def bench(model, monkeypatch, capsys):
    """Returns the status, stdout (parsed, with --json) and stderr. No process is started."""
    monkeypatch.setattr(job, "cold_start", lambda *_: COLD)
    monkeypatch.setattr(timing, "await_quiet", lambda: None)

    def invoke(flags, *others, model=model):
        status = main(["vision", "bench", str(model), "--seconds=0.003", *flags.split(), *map(str, others)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out and "--json" in flags else out, err

    return invoke


@pytest.fixture
def scripted(monkeypatch):
    """Every CPU has BF16, which is the fastest, and then comes INT8. OpenVINO is the faster engine."""

    @contextmanager
    def enter(model, settings):
        assert model.is_quantized == (settings.precision == "int8")
        rate = {"fp32": 10, "int8": 30, "bf16": 50}[settings.precision] + (settings.engine == "openvino")
        yield lambda seconds: TimedInterval([1 / rate], rate)

    for name in ("whole_batches", "one_at_a_time", "full_queue"):
        monkeypatch.setattr(timing, name, enter)
    monkeypatch.setattr(job, "profile", lambda *_: [])
    monkeypatch.setattr(job, "precisions", lambda _, engine: ["fp32", "bf16"][: 1 + (engine == "openvino")])
    monkeypatch.setattr(job, "_agreement", lambda *_: 0.25)


def test_every_form_has_rows_in_every_file(bench, tmp_path):
    files = [tmp_path / f"run.{suffix}" for suffix in ("json", "csv", "html")]
    status, text, _ = bench("--threads 1 --batch 2,1 --precision fp32,int8", *(f"-o{file}" for file in files))
    found = json.loads(files[0].read_text())
    assert (status, found["skipped"]) == (0, [])
    assert {CnnSettings(**row["settings"]) for row in found["results"]} == {
        CnnSettings(engine, precision, 1, 1, batch)
        for engine in ("onnxruntime", "openvino")
        for precision in ("fp32", "int8")
        for batch in (1, 2)
    }
    assert all(row["latency_s"]["count"] >= 3 for row in found["results"])
    for form in found["forms"]:
        assert form["is_timing_only"] == (form["precision"] == "int8") != form["may_win"]
        assert form["ops_s"].keys() == {"1x1", "3x3", "depthwise", "layout", "other"}
        assert sum(form["ops_s"].values()) > 0
    lines = list(csv.DictReader(files[1].read_text().splitlines()))
    assert [float(line["images_per_s"]) for line in lines] == [
        row["images_per_s"] for row in found["results"]
    ]
    assert all(word in text for word in ("int8*", "* Timing only", "Depthwise", "875"))
    assert "=tiny &lt;b&gt;.onnx" in files[2].read_text("utf-8")
    marked = [line for line in text.splitlines() if "<- " in line]
    assert all("fp32" in line for line in marked)
    assert [sum(label in line for line in marked) for label in ("lowest latency", "most throughput")] == [
        1,
        1,
    ]


def test_a_cold_start_is_a_process_of_its_own(model):
    cold = cold_start(open_onnx_model(model), ALONE, largest_batch=2)
    assert min(cold.imports_s, cold.load_s, cold.first_run_s) > 0
    assert 0 < cold.model_bytes < cold.peak_rss_bytes


def test_agreement_is_that_of_the_wished_settings_with_fp32(model, photos, monkeypatch):
    def outputs_of(model, settings, samples):
        outputs = real(model, settings, samples)
        outputs[:2] *= -1 if settings.engine == "openvino" else 1
        return outputs

    real = int8.outputs_of
    monkeypatch.setattr(int8, "outputs_of", outputs_of)
    assert (
        job._agreement(open_onnx_model(model), CnnOverrides("openvino", threads=1), sorted(photos.iterdir()))
        == 6 / 8
    )


@pytest.mark.parametrize("enter", [timing.whole_batches, timing.full_queue])
def test_all_instances_take_part_in_a_turn(model, enter):
    with enter(open_onnx_model(model), ALONE._replace(instances=2, batch=4)) as loop:
        assert all(len(loop(0).latencies_s) >= 2 for _ in range(2))


@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_a_winner_is_what_runs_from_then_on(bench, model, goal):
    status, found, _ = bench(
        f"--tune {goal} --engine onnxruntime --precision fp32 --threads 1 --batch 2 --json"
    )
    winner = found["tuning"]["winner"]
    assert (status, winner["batch"]) == (0, 1 if goal == "latency" else 2)
    with Classifier(model) as classifier:
        assert classifier.settings == {**winner, "tuned": goal}


@pytest.mark.usefixtures("scripted")
def test_no_lower_precision_wins_unmeasured(bench, model):
    _, text, _ = bench("--tune latency --threads 1 --batch 1")
    assert load_tuning(open_onnx_model(model), "latency")[1] == ("openvino", "fp32", 1, 1, 1)
    assert "1.10 times as fast as onnxruntime, fp32" in text
    assert "only with --calibration" in text
    (chosen,) = (line for line in text.splitlines() if line.endswith("<- chosen"))
    assert re.search(r"openvino +fp32", chosen)
    assert "It has no BF16 convolutions" in text


@pytest.mark.usefixtures("scripted")
def test_a_lower_precision_wins_if_it_agrees_and_keeps_its_file(bench, model, photos, tmp_path):
    flags = "--threads 1 --batch 1 --json --tune"
    _, first, _ = bench(f"{flags} latency --min-agreement 0.5 --calibration", photos)
    assert (first["tuning"]["winner"]["precision"], first["calibration"]["held_out"]) == ("int8", 4)
    assert [form["may_win"] for form in first["forms"]] == [True, True, True, False, True]
    winner, _ = load_tuning(opened := open_onnx_model(model), "latency")
    content = winner.path.read_bytes()

    _, second, _ = bench(
        f"{flags} throughput --min-agreement 0.25 --calibration", write_photos(tmp_path / "p", 6)
    )
    assert second["tuning"]["winner"]["precision"] == "bf16"
    assert second["calibration"]["int8_path"] != first["calibration"]["int8_path"] == str(winner.path)
    assert load_tuning(opened, "latency")[0].path.read_bytes() == content

    _, third, _ = bench(f"{flags} latency --precision int8", model=winner.path)
    assert (third["tuning"]["winner"]["precision"], third["forms"][0]["is_timing_only"]) == ("int8", False)


@pytest.mark.usefixtures("scripted")
def test_nothing_is_remembered_if_nothing_is_accurate(bench, model, photos, monkeypatch):
    def fall_short(*_, **__):
        raise CorewiseError("It falls short.")

    monkeypatch.setattr(int8, "quantize", fall_short)
    status, found, _ = bench("--tune latency --precision bf16,int8 --threads 1 --json --calibration", photos)
    assert (status, found["tuning"]["winner"], load_tuning(open_onnx_model(model), "latency")) == (
        1,
        None,
        None,
    )
    assert {"what": "int8", "reason": "It falls short."} in found["skipped"]
    assert [form["agreement"] for form in found["forms"]] == [0.25]


@pytest.mark.usefixtures("scripted")
def test_rows_keep_within_memory_and_a_fixed_batch(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "detect_topology", lambda: replace(detect_topology(), memory_bytes=4000))
    _, found, _ = bench(
        "--precision fp32 --threads 1,1024 --json", model=tiny_cnn(tmp_path / "3.onnx", batch=3)
    )
    races = [(row["race"], row["settings"]["batch"]) for row in found["results"]]
    assert races == [(1, 1), (1, 1), (2, 2), (2, 2), (3, 3), (3, 3)]
    assert ["Ask for fewer" in each["reason"] for each in found["skipped"]] == [True] * 3


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize(("memory_bytes", "most"), [(10**9, [32, 128]), (54_000, [8, 8])])
def test_tuning_128_cores_is_bounded_by_memory_and_loading(bench, monkeypatch, memory_bytes, most):
    machine = Topology("", tuple((cpu,) for cpu in range(128)), None, 1, 1, memory_bytes, True)
    monkeypatch.setattr(job, "detect_topology", lambda: machine)
    monkeypatch.setattr(job, "resolve_settings", lambda *_: None)
    _, found, _ = bench("--tune throughput --precision fp32 --json")
    tried = [row["settings"] for row in found["tuning"]["trials"]]
    assert [max(each["instances"] for each in tried if each["engine"] == name) for name in ENGINES] == most
    assert len(tried) <= 30


@pytest.mark.usefixtures("scripted")
def test_an_engine_that_cannot_start_costs_only_its_rows(bench, monkeypatch):
    def start(model, settings, batch):
        if settings.engine == "openvino":
            raise CorewiseError("It crashed.")
        return COLD

    monkeypatch.setattr(job, "cold_start", start)
    _, found, _ = bench("--precision fp32 --batch 1 --json")
    assert [row["settings"]["engine"] for row in found["results"]] == ["onnxruntime"]
    assert found["skipped"] == [{"what": "openvino, fp32", "reason": "It crashed."}]
    status, _, error = bench("--precision fp32 --engine openvino")
    assert (status, error.endswith("It crashed.\n")) == (2, True)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--engine torch", "one of onnxruntime, openvino"),
        ("--batch 1,0", "from 1 to 256"),
        ("--threads two", "a whole number"),
        ("--threads 1024", "Ask for fewer"),
        ("--seconds nan", "above 0"),
        ("--tune speed", "one of latency, throughput"),
        ("--tune latency --precision int8", "Add --calibration"),
        ("--min-agreement 0.9", "Give --calibration"),
        ("--calibration nowhere", "no folder nowhere"),
        ("--calibration . --min-agreement 98", "from 0 to 1"),
        ("--calibration . --precision fp32", "is for bf16 and int8"),
        ("--engine onnxruntime --precision bf16", "no BF16 convolutions"),
        ("-o run.txt", "must end in"),
        ("-o kept.csv", "kept.csv exists"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(bench, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "cold_start", lambda *_: pytest.fail("it began"))
    (tmp_path / "kept.csv").touch()
    status, out, error = bench(flags)
    assert (status, out, error.count("\n"), complaint in error) == (2, "", 1, True), error
