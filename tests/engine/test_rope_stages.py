"""LongRoPE and dynamic NTK, whose frequencies depend on how long a sequence is."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.api.loading import ModelSource
from corewise._kernels import KV_FORMATS
from corewise._measure.evaluate.likelihood import likelihoods
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import CacheLayout, NumpyReference
from support.engine import engine_of, held, start_watched
from support.models import kl_divergence, random_tokens, write_model
from support.stored_logits import transformers_logits

TRAINED = 100
SHORT = {"rope_scaling": {"rope_type": "factors", "factors": [1.5] * 8, "attention_factor": 1.1}}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": list(range(2, 10))}
_LONGROPE |= {"original_max_position_embeddings": TRAINED, "attention_factor": 1.1}
SCALINGS = {
    "longrope": {"rope_scaling": _LONGROPE},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": TRAINED},
}
EXACT = {"weights": "fp32", "kv": "fp32"}
TOKENS = random_tokens(400)


@pytest.fixture(scope="module", params=SCALINGS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp(request.param), **SCALINGS[request.param])


def reference_logits(folder, tokens):
    opened = ModelSource.open(folder)
    return NumpyReference(checked_tensors(opened.checkpoint, opened.graph).read, [tokens]).run(
        opened.graph.logits
    )


def page_bytes(folder, kv):
    return CacheLayout(ModelSource.open(folder).graph, KV_FORMATS[kv]).page_bytes


@pytest.mark.parametrize(("name", "unextended"), [("longrope", SHORT), ("dynamic", {})])
def test_inside_the_trained_context_nothing_is_stretched(tmp_path, name, unextended):
    with LLM(write_model(tmp_path / "extended", **SCALINGS[name]), **EXACT) as llm:
        assert llm.max_context > TRAINED
        logits = llm.logits(TOKENS[:TRAINED])
    with LLM(write_model(tmp_path / "plain", **unextended), **EXACT) as llm:
        assert np.array_equal(logits, llm.logits(TOKENS[:TRAINED]))


def test_the_size_of_the_cache_changes_no_bit(model):
    with LLM(model, **EXACT) as roomy, LLM(model, **EXACT, kv_memory=3 * page_bytes(model, "fp32")) as tight:
        assert tight.max_context == 192
        for length in (50, 150):
            assert np.array_equal(tight.logits(TOKENS[:length]), roomy.logits(TOKENS[:length]))


def test_a_growing_sequence_always_has_the_logits_of_a_fresh_one_of_its_length(model):
    with LLM(model, **EXACT) as llm:
        output, rows = start_watched(llm, TOKENS[:90], max_tokens=120, ignore_eos=True, seed=1)()
    tokens = TOKENS[:90] + output.token_ids
    for length in (90, 100, 101, 102, 200, 201, 209):
        assert abs(rows[length - 90] - reference_logits(model, tokens[:length])[-1]).max() < 2e-4


def test_cached_prefixes_serve_only_their_own_stage(model):
    with LLM(model) as llm:
        cached = [llm.generate(TOKENS[:n], max_tokens=1).stats.cached_tokens for n in (80, 150, 90, 160)]
    assert cached == [0, 0, 80, 150]


def test_batching_caching_preemption_and_speculation_change_no_bit(model):
    prompts = [TOKENS[:95], TOKENS[:100], TOKENS[:101], TOKENS[:8] * 11, TOKENS[:8] * 24]

    def start(llm, prompt):
        return start_watched(llm, prompt, max_tokens=30, ignore_eos=True, temperature=0)

    with LLM(model, threads=1, speculate="off", prefix_cache=False) as llm:
        wanted = [start(llm, prompt)() for prompt in prompts]
    for settings in (
        {"speculate": 7, "draft": model},
        {"speculate": 4, "batching": "static", "max_batch_sequences": 3},
        {"kv_memory": 6 * page_bytes(model, "int8"), "max_batch_tokens": 33},
    ):
        with LLM(model, **settings) as llm:
            with held(llm):
                waits = [start(llm, prompt) for prompt in prompts]
            results = [wait() for wait in waits]
            assert engine_of(llm).runner.pool.available == engine_of(llm).runner.pool.size
        for (output, rows), (right, right_rows) in zip(results, wanted, strict=True):
            assert output.token_ids == right.token_ids, settings
            assert np.array_equal(rows, right_rows), settings


def test_a_draft_model_changes_its_stage_too(model):
    never_repeats = {"temperature": 1, "top_k": 0, "top_p": 1, "presence_penalty": 2, "seed": 0}
    with LLM(model, speculate=3, draft=model) as llm:
        output = llm.generate(TOKENS[:90], max_tokens=60, ignore_eos=True, **never_repeats)
    assert output.stats.drafted_tokens > 40
    assert output.stats.acceptance_rate == 1


def test_a_short_item_is_not_scored_by_a_long_one_that_starts_with_it(model):
    pairs = [(TOKENS[:60], TOKENS[60:end]) for end in (70, 150)]
    with LLM(model) as llm:
        assert likelihoods(model_of(llm), pairs).logprobs == [
            likelihoods(model_of(llm), [pair]).logprobs[0] for pair in pairs
        ]


def test_an_outsized_key_bias_turns_with_each_stages_frequencies(tmp_path):
    def enlarge(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"] *= 40
            tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] /= 10

    folder = write_model(tmp_path, edit=enlarge, attention_bias=True, **SCALINGS["longrope"])
    with LLM(folder, weights="fp32", kv="int8") as llm:
        for tokens in (TOKENS[:90], TOKENS[:150]):
            assert kl_divergence(reference_logits(folder, tokens), llm.logits(tokens)) < 2e-3


@pytest.mark.reference
def test_against_transformers(model):
    """Dynamic NTK equals it past the trained context wherever a length needs no rounding."""
    with LLM(model, **EXACT) as llm:
        for length in (30, 100, 200, 400):
            assert (
                kl_divergence(transformers_logits(model, TOKENS[:length]), llm.logits(TOKENS[:length])) < 1e-9
            )


@pytest.mark.cluster
def test_ranks_follow_the_stage(model):
    with LLM(model, **EXACT, threads=1, ranks=2) as llm:
        for tokens in (TOKENS[:90], TOKENS[:150]):
            assert kl_divergence(reference_logits(model, tokens), llm.logits(tokens)) < 1e-9
