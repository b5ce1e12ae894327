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

ROOT = Path(__file__).parents[3]

SMOLLM2 = {  # hidden size, MLP size, layers, heads, KV heads
    "135M": (576, 1536, 30, 9, 3),
    "360M": (960, 2560, 32, 15, 5),
    "1.7B": (2048, 8192, 24, 32, 32),
}

# `corewise bench` on two cores of a Zen 3, with 32 output tokens: model, batch, context, p50 TTFT in seconds
# and peak RSS in MB. The 135M's RSS gave the planner its process size, and the 1.7B's was noted too coarsely.
MEASURED = [
    ("135M", 1, 256, 0.287, None),
    ("135M", 16, 256, 1.65, None),
    ("135M", 1, 4096, 7.25, None),
    ("135M", 16, 4096, 57.7, None),
    ("360M", 1, 256, 0.554, 364),
    ("360M", 16, 256, 4.21, 458),
    ("360M", 1, 4096, 15.8, 460),
    ("360M", 16, 4096, 132, 812),
    ("1.7B", 1, 256, 2.43, None),
    ("1.7B", 16, 256, 19.1, None),
    ("1.7B", 1, 4096, 45.3, None),
    ("1.7B", 16, 4096, 428, None),
]

# The int8 peaks measured beside those rows ran from 425 to 599 GOP/s. Prefill is bound by compute, so the
# bandwidth need only be plausible.
ZEN_3 = HardwareSpec(name="Zen 3", isa="avx2", cores=2, int8=512e9, memory=(MemorySpec("DDR", 16e9, 20e9),))


@pytest.fixture
def errors(cost_of):
    """The relative errors of the predicted TTFT and peak memory, over `MEASURED`."""

    def compute():
        costs = {name: cost_of(config_of(*sizes)) for name, sizes in SMOLLM2.items()}
        ttft, memory = [], []
        for name, batch, context, ttft_s, rss_mb in MEASURED:
            cost, config = costs[name]
            prediction = predict(cost, BurstWorkload(batch, context - 32, 32), config, roofline.OnCpu(ZEN_3))
            ttft.append(abs(prediction.ttft.p50 / ttft_s - 1))
            if rss_mb:
                memory.append(abs(sum(prediction.footprint) / 1e6 / rss_mb - 1))
        return ttft, memory

    return compute


def config_of(hidden, inner, layers, heads, kv_heads):
    return {
        "model_type": "llama",
        "vocab_size": 49_152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def is_within_drift(ttft_errors):
    """That machine's peak drifted by 17% either way."""
    return median(ttft_errors) < 0.2 and max(ttft_errors) < 0.4


def test_held_out_measurements_are_predicted(errors):
    ttft, memory = errors()
    assert is_within_drift(ttft), ttft
    assert max(memory) < 0.03


@pytest.mark.parametrize("constant", ["_DOT2_INT4", "_INT8_ATTENTION"])
def test_the_measurements_reject_a_wrong_efficiency(errors, monkeypatch, constant):
    monkeypatch.setattr(roofline, constant, getattr(roofline, constant) / 1.5)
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
