import errno
import io
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from support.models import kl_divergence, log_softmax, write_model
from support.quantized_models import write_fp8, write_quantized

TEXT = "".join(f"Hello world, this is line {number} of the café's menu.\n\n" for number in range(12))
SMALL = ("--context", 32, "--threads", 1)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


@pytest.fixture
def evaluate(corewise, tiny_model, text):
    return lambda *flags, model=tiny_model: corewise("eval", model, "--text", text, *SMALL, *flags)


def estimate(values):
    return {"value": pytest.approx(np.mean(values)), "error": pytest.approx(np.std(values, ddof=1) / 3**0.5)}


def test_figures_are_those_of_the_logits(evaluate, tiny_model):
    found = evaluate("--weights", "int4,fp32", "--kv", "fp32", "--kv", "int8", "--limit", 3, "--json").json
    assert (found["chunks"], found["scored_tokens"]) == (3, 45)
    names = [(each["weights"], each["kv"], each["reference"]) for each in found["results"]]
    assert names == [("fp32", "fp32", True)] + [
        (w, k, False) for w in ("int4", "fp32") for k in ("fp32", "int8")
    ]
    reference, _, int4, same, _ = found["results"]
    assert (same["kl"]["value"], same["top1_agreement"]["value"]) == (0, 1)
    assert same["perplexity"] == reference["perplexity"]

    chunks = np.reshape(
        ModelSource.open(tiny_model).tokenizer.encode(TEXT, add_special_tokens=False)[:96], (3, 32)
    )
    logits, losses = {}, {}
    for weights, kv in (("fp32", "fp32"), ("int4", "int8")):
        with LLM(tiny_model, weights=weights, kv=kv, threads=1) as llm:
            logits[weights] = np.array([llm.logits(chunk)[16:-1] for chunk in chunks])
        losses[weights] = -np.take_along_axis(log_softmax(logits[weights]), chunks[:, 17:, None], 2).mean(
            (1, 2)
        )
    assert int4["weight_bytes"] == llm.weight_bytes
    assert int4["kl"] == estimate(list(map(kl_divergence, logits["fp32"], logits["int4"])))
    assert int4["top1_agreement"] == estimate((logits["fp32"].argmax(2) == logits["int4"].argmax(2)).mean(1))
    assert int4["perplexity"]["value"] == pytest.approx(math.exp(losses["int4"].mean()))
    ratio, gaps = (
        int4["perplexity"]["value"] / reference["perplexity"]["value"],
        losses["int4"] - losses["fp32"],
    )
    assert int4["perplexity_change"] == pytest.approx(
        {"value": ratio - 1, "error": ratio * gaps.std(ddof=1) / 3**0.5}
    )


def test_any_spelling_of_the_text_gives_the_same_table(evaluate, text):
    clean = evaluate("--limit", 2)
    assert [line.split()[0] for line in clean.out.splitlines()] == ["Weights/KV", "fp32/fp32", "int4/int8"]
    for encoding in ("utf-8-sig", "utf-16"):
        text.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
        assert evaluate("--limit", 2).out == clean.out


def test_a_quantized_model_needs_its_reference_named(evaluate, tmp_path):
    quantized, twin = write_quantized(tmp_path)
    alone = evaluate("--limit", 1, "--json", model=quantized)
    assert "perplexity alone" in alone.err
    (result,) = alone.json["results"]
    assert (result["kl"], result["perplexity"]["error"]) == (None, None)
    reference, paired = evaluate("--limit", 1, "--json", "--reference", twin, model=quantized).json["results"]
    assert (reference["model"], paired["perplexity"]) == (str(twin), result["perplexity"])
    assert 0 < paired["kl"]["value"] < 0.05
    assert (
        "already quantized"
        in evaluate("--reference", twin, "--weights", "auto,int8", model=quantized).refusal
    )


def test_an_fp8_model_is_its_own_reference(evaluate, tmp_path):
    reference, kept = evaluate("--limit", 1, "--json", model=write_fp8(tmp_path)[0]).json["results"]
    assert (reference["weights"], reference["reference"]) == ("fp32", True)
    assert kept["kl"]["value"] < 0.01


def test_a_saved_file_measures_as_its_weights_do_at_load(evaluate, corewise, tiny_model, tmp_path):
    assert corewise("quantize", tiny_model, "-o", tmp_path / "saved.safetensors").status == 0
    saved = evaluate("--limit", 2, "--reference", tiny_model, model=tmp_path / "saved.safetensors")
    assert (saved.status, saved.out) == (0, evaluate("--limit", 2).out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weights", "int4,int5"], "not 'int5'"),
        (["--kv", ","], "--kv is empty"),
        (["--limit", 0], "--limit must be"),
        (["--context", 3], "--context must be"),
        (["--context", 513], "holds 512"),
        (["--context", 500], "tokens, and a chunk takes 500"),
        (["--max-context", 16], "holds 16"),
        (["--tasks", "piqa"], "either --text"),
        (["--data", "."], "goes with --tasks"),
        (["--text", "absent.txt"], "Cannot read absent.txt"),
        (["--reference-weights", "int4"], "one of fp32, bf16"),
    ],
)
def test_mistakes_are_refused_before_loading(evaluate, forbid_loading, flags, message):
    forbid_loading()
    assert message in evaluate(*flags).refusal


def test_a_reference_must_have_the_same_tokens(evaluate, tmp_path):
    assert "tokens differ" in evaluate("--reference", write_model(tmp_path / "wide", vocab_size=352)).refusal


def test_a_disk_that_is_too_small_or_fills_up(evaluate, monkeypatch):
    class Full(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        "corewise._measure.evaluate.logits.tempfile", SimpleNamespace(TemporaryFile=lambda dir: Full())
    )
    filled = evaluate()
    assert (filled.status, filled.out) == (2, "")
    assert "No space left on device. Use fewer chunks" in filled.err
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=30_000))
    assert "19.2 kB a chunk, or 38.4 kB for 2" in evaluate("--limit", 2).refusal


def test_what_to_give_and_what_to_install(corewise, tiny_model, monkeypatch):
    assert "--text FILE" in corewise("eval", tiny_model).refusal
    monkeypatch.delitem(sys.modules, "corewise._measure.evaluate.harness", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.setitem(sys.modules, "lm_eval.models", None)
    assert "pip install '.[eval]'" in corewise("eval", tiny_model, "--tasks", "piqa").refusal
