"""`corewise quantize --max-kl` and `--max-size`."""

import errno
import json
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._measure.evaluate import budget
from corewise._measure.evaluate.budget import BudgetedQuantizer, BudgetResult, BudgetTexts, QuantBudget
from corewise._measure.evaluate.metrics import Estimate
from corewise._models.convert import conversion
from corewise._models.convert.conversion import checked_tensors
from corewise._models.convert.mixed_precision import exact_logits
from corewise._runtime.topology import detect_topology
from support.models import kl_divergence, random_tokens, write_model
from support.saved_files import split


def test_a_file_meets_its_budget_on_the_held_out_text(quantize, tiny_model, out):
    report = quantize("--max-kl", 5, "--json").json
    assert (report["formats"], report["weights"], [*out.parent.iterdir()]) == ({"int3": 1}, "mixed", [out])
    assert split(out.read_bytes())[0]["__metadata__"]["origin"]["max_kl"] == 5
    model = ModelSource.open(tiny_model)
    texts, read = BudgetTexts.built_in(model), checked_tensors(model.checkpoint, model.graph).read
    with LLM(out, threads=1) as llm:
        found = np.concatenate([llm.logits(each)[1:] for each in texts.held_out])
    exact = [row for each in texts.held_out for row in [*exact_logits(model.graph, read, [each])][1:]]
    assert report["kl"] == pytest.approx(kl_divergence(np.stack(exact), found), rel=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_replaced_file_stays_private_and_a_killed_runs_attempts_go(quantize, out):
    out.touch(0o600)
    (attempts := out.with_name(f"{out.name}.{'0' * 32}.partial")).mkdir()
    (attempts / "trial").touch()
    assert quantize("--max-kl", 5, "--force").status == 0
    assert (out.stat().st_mode & 0o777, [*out.parent.iterdir()]) == (0o600, [out])


def test_a_size_that_is_too_small_gives_the_least_that_will_do(quantize, out):
    least = re.search(r"has ([\d,]+) bytes", quantize("--max-size", "1kB").refusal)[1].replace(",", "")
    assert not [*out.parent.iterdir()]
    assert "held-out tokens" in quantize("--max-size", least).out
    assert out.stat().st_size == int(least)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-kl", 0], "above 0"),
        (["--max-kl", "nan"], "above 0"),
        (["--max-size", "big"], "such as 512MB"),
        (["--max-kl", 0.1, "--weights", "int8"], "Leave out --weights"),
    ],
)
def test_a_bad_budget_is_refused(quantize, flags, words):
    assert words in quantize(*flags).refusal


def test_attempts_share_one_calibration(quantize, monkeypatch):
    runs, run, found = [], conversion.summarize_inputs, iter([9.0, 1.0])
    monkeypatch.setattr(conversion, "summarize_inputs", lambda *given: runs.append(1) or run(*given))
    monkeypatch.setattr(BudgetedQuantizer, "_divergence", lambda *_: Estimate(next(found), None))
    monkeypatch.setattr(budget, "sensitivities", lambda *_: {})
    assert (quantize("--max-kl", 5, "--json").json["formats"], runs) == ({"int8": 1}, [1])


def test_a_machine_that_cannot_check_a_file_is_refused_at_once(quantize, out, monkeypatch):
    def with_disk(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free(folder)))
        return quantize("--max-kl", 1).refusal

    monkeypatch.setattr(budget, "sensitivities", lambda *_: pytest.fail("the long work began"))
    monkeypatch.setattr(budget, "detect_topology", lambda: replace(detect_topology(), memory_bytes=90_000))
    assert "but 90.0 kB of memory is available" in quantize("--max-size", "1MB").refusal
    assert f"Cannot write {out}: it needs" in with_disk(lambda at: 9 if out.parent in at.parents else 1e9)
    assert re.search(r"logits take [\d.]+ MB, and .* 9 B free\. Set COREWISE_CACHE", with_disk(lambda _: 9))
    assert not [*out.parent.iterdir()]


def test_an_error_names_the_file_that_was_asked_for(quantize, out, monkeypatch):
    def fail(*_):
        raise OSError("the disk is gone")

    monkeypatch.setattr(budget, "sensitivities", lambda *_: {})
    monkeypatch.setattr(conversion, "summarize_inputs", fail)
    assert f"Cannot write {out}: the disk is gone" in quantize("--max-kl", 1).err


def test_a_damaged_vector_is_named(quantize, tmp_path):
    model = write_model(tmp_path / "model", edit=lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    assert "model.norm.weight holds NaN" in quantize("--max-kl", 1, model=model).err


def test_a_text_that_repeats_itself_cannot_check_a_budget(quantize, tmp_path):
    (tmp_path / "same.jsonl").write_text((json.dumps({"text": "The same again. " * 10}) + "\n") * 40)
    assert "do not repeat" in quantize("--max-kl", 1, "--calibration", tmp_path / "same.jsonl").refusal


def test_a_long_text_is_split_with_nothing_lost(tiny_model):
    sequences = [random_tokens(200, seed) for seed in range(200)]
    texts = BudgetTexts.split(sequences, ModelSource.open(tiny_model))
    assert sorted([*texts.calibration, *texts.held_out]) == sorted(sequences)
    assert (len(texts.held_out), len(texts.probe)) == (20, 20)


@pytest.fixture
def search(tiny_model, out, monkeypatch):
    """Runs the search where the true divergence is a known function of the predicted one."""
    model = ModelSource.open(tiny_model)
    monkeypatch.setattr(budget, "sensitivities", lambda graph, *_: dict.fromkeys(graph.weights, 1.0))
    texts = BudgetTexts([random_tokens(8)], [random_tokens(8, 1)])
    file, attempts = BudgetedQuantizer(model, texts, type("Team", (), {"size": 1}), {}, print), []

    def run(truth, **limits):
        def attempt(allocation, _, path):
            attempts.append(
                BudgetResult(allocation, Estimate(truth(allocation.kl), None), file._size(allocation))
            )
            path.write_text(str(attempts[-1].kl.value))
            return attempts[-1]

        monkeypatch.setattr(file, "_attempt", attempt)
        return file.write(out, QuantBudget(**limits), replace=True)

    run.attempts = attempts
    return run


@pytest.mark.parametrize(("factor", "attempts"), [(1, 1), (3, 2), (0.3, 2)])
def test_a_measurement_corrects_the_predictions(search, out, factor, attempts):
    outcome = search(lambda kl: factor * kl, max_kl=0.02)
    assert 0.015 < float(out.read_text()) == outcome.kl.value <= 0.02
    assert (len(search.attempts), [*out.parent.iterdir()]) == (attempts, [out])


def test_a_divergence_that_no_bits_remove_does_not_cost_the_largest_file(search):
    assert 0.019 > search(lambda kl: 0.015 + kl, max_kl=0.02).kl.value > 0.018
    assert len(search.attempts) == 3


def test_a_smaller_file_that_cannot_be_made_does_not_cost_one_that_met(search, out, capsys):
    def truth(kl):
        if search.attempts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return 0.001

    assert (search(truth, max_kl=0.02), out.read_text()) == (search.attempts[0], "0.001")
    assert "No space left" in capsys.readouterr().out


def test_the_best_that_is_reported_need_not_be_the_largest(search):
    with pytest.raises(CorewiseError, match=r"The best is 0\.03,"):
        search(lambda _: 0.04 if search.attempts else 0.03, max_kl=0.02)


def test_a_smaller_file_that_misses_does_not_replace_one_that_met(search, out):
    outcome = search(lambda kl: 0.001 if kl < 0.02 else 1, max_kl=0.02)
    assert (outcome, out.read_text(), len(search.attempts)) == (search.attempts[0], "0.001", 2)


def test_a_budget_out_of_reach_gives_the_best_and_keeps_the_old_file(search, out):
    out.write_text("old")
    with pytest.raises(CorewiseError, match=r"0\.02 is out of reach\. The best is 0\.0221, .* bf16"):
        search(lambda kl: 0.021 + kl, max_kl=0.02)
    assert len(search.attempts) <= 4
    assert (out.read_text(), [*out.parent.iterdir()]) == ("old", [out])
    size = search.attempts[-1].size - 20_000
    with pytest.raises(CorewiseError, match="or --max-size"):
        search(lambda kl: kl, max_kl=1e-9, max_size=size)
    assert size - 5000 < search.attempts[-1].size <= size
