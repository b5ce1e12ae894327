"""The planner against figures that it was not fitted to.

Its AMX and link efficiencies were chosen with the papers' results in view, so agreeing with the papers at
those values proves nothing. The evidence here is our own held-out measurements, and the published winners
that hold whatever those efficiencies are.
"""

import importlib.util
from pathlib import Path
from statistics import median

import pytest

from corewise._measure.plan import roofline
from corewise._measure.plan.hardware import HardwareSpec, MemorySpec
from corewise._measure.plan.prediction import predict
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import llama_config

ROOT = Path(__file__).parents[3]

SMOLLM2 = {  # hidden size, MLP size, layers, heads, KV heads
    "135M": (576, 1536, 30, 9, 3),
    "360M": (960, 2560, 32, 15, 5),
}
SMOLLM2_SHARED = {"vocab_size": 49_152, "max_position_embeddings": 8192, "tie_word_embeddings": True}

# `corewise bench` on two cores of an Ice Lake, with 32 output tokens: model, batch, context, the int8 peak
# measured beside it in GOP/s, p50 TTFT in seconds and peak RSS in MB. The first row's RSS gave the planner
# its process size.
MEASURED = [
    ("135M", 1, 512, 1070, 0.167, 254),
    ("135M", 8, 512, 1107, 0.809, 303),
    ("135M", 1, 3072, 1190, 2, 291),
    ("135M", 8, 3072, 1121, 8.89, 487),
    ("360M", 1, 256, 1150, 0.179, 384),
    ("360M", 4, 256, 1188, 0.595, 409),
    ("360M", 12, 256, 1216, 1.27, 456),
    ("360M", 1, 1024, 1357, 0.767, 413),
    ("360M", 4, 1024, 1112, 2.2, 480),
    ("360M", 12, 1024, 1291, 6.17, 660),
]


def ice_lake(peak):
    """Prefill is bound by compute, so the bandwidth need only be plausible."""
    memory = MemorySpec("DDR", 16e9, 23e9)
    return HardwareSpec(name="Ice Lake", isa="avx512vnni", cores=2, int8=peak * 1e9, memory=(memory,))


@pytest.fixture
def errors(cost_of):
    """The relative errors of the predicted TTFT and peak memory, over `MEASURED`."""

    def compute():
        costs = {name: cost_of(llama_config(*sizes) | SMOLLM2_SHARED) for name, sizes in SMOLLM2.items()}
        ttft, memory = [], []
        for name, batch, context, peak, ttft_s, rss_mb in MEASURED:
            cost, config = costs[name]
            workload = BurstWorkload(batch, context - 32, 32)
            prediction = predict(cost, workload, config, roofline.OnCpu(ice_lake(peak)))
            ttft.append(abs(prediction.ttft.p50 / ttft_s - 1))
            memory.append(abs(sum(prediction.footprint) / 1e6 / rss_mb - 1))
        return ttft, memory

    return compute


def is_within_drift(ttft_errors):
    """That machine's speed drifts even within a row."""
    return median(ttft_errors) < 0.15 and max(ttft_errors) < 0.2


def test_held_out_measurements_are_predicted(errors):
    ttft, memory = errors()
    assert is_within_drift(ttft), ttft
    assert max(memory) < 0.03


@pytest.mark.parametrize("constant", ["_DOT4", "_INT8_ATTENTION"])
def test_the_measurements_reject_a_wrong_efficiency(errors, monkeypatch, constant):
    monkeypatch.setattr(roofline, constant, getattr(roofline, constant) * 1.5)
    assert not is_within_drift(errors()[0])


@pytest.fixture
def papers():
    """A fresh copy of the script, since it caches its predictions."""
    spec = importlib.util.spec_from_file_location("papers", ROOT / "benchmarks/papers.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(("amx", "link"), [(0.1, 1.0), (0.4, 0.6)])
def test_published_winners_hold_with_other_efficiencies(papers, monkeypatch, amx, link):
    """The exceptions are what papers.md says that they decide: finding 5, and one socket against two."""
    monkeypatch.setattr(roofline, "_AMX", amx)
    monkeypatch.setattr(roofline, "_LINK", link)
    papers.BATCHES = (1, 32)
    rows = [row for row in papers.rows() if row.finding != "5" and "two sockets" not in row.claim]
    assert {row.finding for row in rows} == {*"1234", "He et al."}
    assert [row.claim for row in rows if not row.same_winner] == []


def test_the_page_holds_the_present_predictions(papers):
    assert papers.report() in (ROOT / "benchmarks/papers.md").read_text(encoding="utf-8")
