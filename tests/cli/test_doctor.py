import json
import os
import tempfile

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.llm import model_of
from corewise._kernels.formats import TwoLevelFormat
from corewise._kernels.kv_formats import Int8KV
from corewise._measure import doctor as measurement
from corewise._measure import selftest
from corewise._measure.plan.shapes import llama_config
from corewise._models.convert import conversion
from corewise._models.graph.ops import elementwise
from corewise._runtime.cpu import choose_isa
from corewise._runtime.jit import compiler
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("corewise._gpu.device.find_spec", lambda name: None)


def verdicts(out):
    return [line.split()[0] for line in out.split("\n\n")[1].splitlines()]


def test_a_healthy_machine_passes_and_nothing_is_left_behind(corewise, tmp_path, monkeypatch):
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("COREWISE_CACHE", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    report = corewise("doctor", "--json").json
    assert [check["passed"] for check in report["self_test"]] == [True] * 6
    assert (report["isa"], report["threads"]) == (
        choose_isa().name,
        place(detect_topology()).topology.threads,
    )
    assert (report["cache_folder"], report["cache_writable"]) == (str(cache), True)
    assert [*cache.glob("weights/*"), *scratch.iterdir()] == []
    assert os.environ["COREWISE_CACHE"] == str(cache)


def test_wrong_arithmetic_fails(corewise, monkeypatch):
    monkeypatch.setitem(elementwise.ACTIVATIONS, "silu", np.tanh)
    status, out, _ = corewise("doctor")
    assert (status, verdicts(out)) == (1, ["FAILED", "ok", "ok", "ok", "FAILED", "ok"])


def test_one_bit_that_depends_on_threads_fails(corewise, monkeypatch, tmp_path):
    real = LLM.logits

    def logits(self, tokens):
        result = real(self, tokens)
        result.view(np.uint32)[0, 0] ^= model_of(self).engine.runner.team.size == 1
        return result

    monkeypatch.setattr(LLM, "logits", logits)
    (tmp_path / "file").touch()
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "file"))
    status, out, _ = corewise("doctor")
    assert (status, verdicts(out)) == (1, ["ok", "FAILED", "ok", "ok", "ok", "FAILED"])
    assert "not writable" in out


def test_an_unknown_instruction_set_is_a_mistake(corewise, monkeypatch):
    monkeypatch.setenv("COREWISE_ISA", "mmx")
    assert "'mmx'" in corewise("doctor").refusal


def test_measurements_cover_every_core_count_and_size(corewise, monkeypatch):
    monkeypatch.setattr(selftest, "self_test", lambda has_gpu: [])
    small = {"WIDTHS": [64], "TOKENS": [1, 16], "LEAST_ARRAY_BYTES": 1 << 20, "ARRAY_BYTES_PER_CORE": 0}
    for name, value in (small | {"host_isas": lambda: [choose_isa()]}).items():
        monkeypatch.setattr(measurement, name, value)
    before = detect_topology().cpus
    measured = corewise("doctor", "--measure", "--numa", "off", "--json").json["measured"]
    counts = [row["cores"] for row in measured["bandwidth"]]
    assert (counts[0], counts[-1]) == (1, detect_topology().threads)
    assert all(row["triad_bytes_per_s"] > 0 for row in measured["bandwidth"])
    assert [(row["width"], row["tokens"]) for row in measured["matmul"]] == [(64, 1), (64, 16)]
    assert detect_topology().cpus == before


def failures():
    return [result.name for result in selftest.self_test() if not result.passed]


@pytest.mark.parametrize(
    ("kernel", "owner", "method", "factor", "failed"),
    [
        ("matmul", TwoLevelFormat, "finish", 1.001, "int4 matmul: against NumPy"),
        ("paged_attention", Int8KV, "scores", 1.1, "int4 weights, int8 KV: against NumPy"),
    ],
    ids=["matmul", "attention"],
)
def test_a_kernel_that_is_slightly_wrong_fails(monkeypatch, kernel, owner, method, factor, failed):
    """The faulty code is loaded into a copy of the table, and cached in the self-test's scratch folder."""
    others = {key: code for key, code in compiler._loaded.items() if not key.startswith(f"{kernel}-")}
    monkeypatch.setattr(compiler, "_loaded", others)
    monkeypatch.setattr(selftest._TestModel, "test_fp32", lambda _: [])
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: right(*arguments) * factor)
    assert failures() == [failed]


def test_weights_that_are_packed_badly_fail(monkeypatch):
    """The kernels agree with NumPy on such weights, so only the comparison with the originals can tell."""

    def pack_matrix(out, *arguments):
        right(out, *arguments)
        if out.format.is_rotated:
            out.arrays["scales"] *= 1.1

    right = conversion.pack_matrix
    monkeypatch.setattr(conversion, "pack_matrix", pack_matrix)
    assert failures() == ["int4 weights: against the originals"]


def test_a_report_has_each_number_of_threads_and_names_no_folder(
    corewise, tmp_path, monkeypatch, cache_folder
):
    monkeypatch.setattr(selftest, "self_test", lambda has_gpu: [])
    monkeypatch.setattr(measurement, "measure_hardware", lambda *_: {"bandwidth": [], "matmul": []})
    monkeypatch.setattr("corewise._measure.scaling.SHAPES", {"tiny": llama_config(64, 96, 2, 4, 2)})
    monkeypatch.setattr("corewise._measure.scaling.thread_counts", lambda most: [1, 2])
    outcome = corewise("doctor", "--report", path := tmp_path / "report.json")
    assert (outcome.status, "tiny: prefill, decode" in outcome.out) == (0, True)
    report = json.loads(path.read_bytes())
    assert ([row["threads"] for row in report["scaling"]], report["physical_cores"] > 0) == ([1, 2], True)
    assert all(min(row["barrier_s"], *row["tokens_per_s"]["tiny"].values()) > 0 for row in report["scaling"])
    assert cache_folder.name not in path.read_text()
    assert "exists. Choose another name" in corewise("doctor", "--report", path).refusal
