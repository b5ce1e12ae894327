"""A tiny random model of every family and variant, against logits stored from transformers."""

import numpy as np
import pytest

from corewise import LLM
from corewise._models.families import FAMILIES
from support import tiny
from support.engine import held, start_watched
from support.families import VARIANTS, WINDOW, reference_logits, sample, stored, write_variant
from support.models import kl_divergence, median_divergence
from support.stored_logits import TOKENS

BOUND = 1e-6
EXACT = {"weights": "fp32", "kv": "fp32", "max_context": len(TOKENS)}
EVERY_OPERATION = ("gemma2", "gpt_oss", "opt-350m", "mpt-clipped")


def test_every_family_has_a_tiny_model():
    assert {config["model_type"] for config in VARIANTS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", VARIANTS)
def test_numpy_reference(variant, name):
    assert abs(sample(reference_logits(variant(name))) - stored(name)).max() < 2e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_prefill_and_decode(variant, name):
    with LLM(variant(name), **EXACT) as llm:
        prefilled = llm.logits(TOKENS)
    with LLM(variant(name), **EXACT, max_batch_tokens=1, threads=1) as llm:
        decoded = llm.logits(TOKENS)
    assert kl_divergence(stored(name), sample(prefilled)) < BOUND
    assert abs(sample(prefilled) - stored(name)).max() < 2e-4
    assert np.array_equal(decoded, prefilled)


def _shift_positions(tensors):
    (name,) = (name for name in tensors if "wpe" in name or "embed_positions" in name)
    tensors[name] = np.roll(tensors[name], 1, axis=0)


def _text(**changes):
    return {"text_config": VARIANTS["gemma3"]["text_config"] | changes}


_WINDOWED = ("mistral", "mixtral", "qwen2-sliding", "gemma2", "gemma3_text", "phi3", "gpt_oss")
_THETA_1000 = (*_WINDOWED, "llama", "qwen2", "qwen3", "qwen3_moe", "gemma", "glm", "glm4")
MISTAKES = [
    *((name, {"sliding_window": WINDOW + step}) for name in _WINDOWED for step in (-1, 1)),
    *((name, {"rope_theta": 1100}) for name in _THETA_1000),
    *((name, {"rope_theta": 11_000}) for name in ("baichuan-rope", "gptj", "falcon-7b", "falcon-40b")),
    *((name, {"edit": _shift_positions}) for name in ("gpt2", "opt", "opt-350m")),
    ("gemma3", _text(sliding_window=WINDOW + 1)),
    ("gemma3", _text(rope_local_base_freq=110)),
    ("gemma2", {"attn_logit_softcapping": None}),
    ("gemma2", {"query_pre_attn_scalar": 16}),
    ("llama-dynamic", {"rope_scaling": {"type": "dynamic", "factor": 4.2}}),
    ("phi3-long", {"original_max_position_embeddings": 256}),
    ("chatglm", {"rope_ratio": 60}),
    ("gpt_neox", {"rotary_pct": 0.25}),
    ("baichuan-alibi", {"alibi": False}),
    ("falcon-rw", {"alibi": False}),
    ("mpt", {"attn_config": {"alibi_bias_max": 9}}),
    ("mpt-clipped", {"attn_config": {"softmax_scale": 0.4}}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("gpt_oss", {"swiglu_limit": 7}),
    *tiny.MISTAKES,
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_the_stored_logits_would_expose_a_small_mistake(tmp_path, name, mistake):
    wrong = reference_logits(write_variant(tmp_path, name, **mistake))
    assert kl_divergence(stored(name), sample(wrong)) > 10 * BOUND


def test_a_mixture_in_bf16_stays_close(variant):
    with LLM(variant("gpt_oss"), weights="bf16", kv="fp16", max_context=len(TOKENS)) as llm:
        assert 0 < median_divergence(reference_logits(variant("gpt_oss")), llm.logits(TOKENS)) < 2e-3


@pytest.mark.parametrize("name", EVERY_OPERATION)
def test_int4_stays_close_and_batching_and_speculation_change_no_bit(variant, name):
    prompts = [TOKENS[:70], TOKENS[:50] + TOKENS[:9], TOKENS[20:25] * 4, TOKENS[:1]]

    def start(llm, prompt):
        return start_watched(llm, prompt, max_tokens=60, ignore_eos=True, temperature=0.8, seed=1)

    with LLM(variant(name), max_context=len(TOKENS), threads=1, speculate="off", prefix_cache=False) as llm:
        assert 0 < median_divergence(reference_logits(variant(name)), llm.logits(TOKENS)) < 0.25
        alone = [start(llm, prompt)() for prompt in prompts]
    busy = {"threads": 2, "max_batch_tokens": 33, "speculate": 3, "draft": variant("gemma2")}
    with LLM(variant(name), max_context=len(TOKENS), **busy) as llm:
        with held(llm):
            waits = [start(llm, prompt) for prompt in prompts]
        together = [wait() for wait in waits]
    assert any(output.stats.acceptance_rate for output, _ in together)
    for (output, rows), (wanted, wanted_rows) in zip(together, alone, strict=True):
        assert output.token_ids == wanted.token_ids
        assert np.array_equal(rows, wanted_rows)
