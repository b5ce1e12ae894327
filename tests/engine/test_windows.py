"""Models with sliding windows, end to end: pages are let go of behind the window, and no bit changes."""

import json

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._engine.pages import PagingSpec
from corewise._kernels import KV_FORMATS
from corewise._models.graph import CacheLayout, NumpyReference
from support.engine import engine_of, held, start_watched, wait_until
from support.models import kl_divergence, random_tensors, random_tokens, write_model

CONTEXT = 1024
PATTERNS = {"mixed": "wwwwwfwwwwwfw", "windowed": "ww"}
"""Eleven windowed layers and two full ones make groups of two, of which one is a layer short."""
STEM = random_tokens(450)
REQUESTS = [
    ([5], {"seed": 2, "temperature": 1.0}),  # two that start small, and then outgrow a small pool
    ([6, 7], {"temperature": 0}),
    ([*STEM, 9], {"temperature": 0}),
    ([*STEM[:330], *STEM[:54]], {"seed": 1, "temperature": 0.3}),
    (STEM[10:20] * 25, {"seed": 3, "frequency_penalty": -0.5}),
]
PLAIN = {"threads": 1, "speculate": "off", "prefix_cache": False}


def write_windowed(folder, pattern, window=70, **changes):
    return write_model(
        folder,
        model_type="mistral",
        architectures=["MistralForCausalLM"],
        max_position_embeddings=CONTEXT,
        num_hidden_layers=len(pattern),
        layer_types=["sliding_attention" if kind == "w" else "full_attention" for kind in pattern],
        sliding_window=window,
        **changes,
    )


@pytest.fixture(scope="module", params=PATTERNS)
def pattern(request):
    return PATTERNS[request.param]


@pytest.fixture(scope="module")
def model(tmp_path_factory, pattern):
    return write_windowed(tmp_path_factory.mktemp("target"), pattern)


@pytest.fixture(scope="module")
def draft(tmp_path_factory, pattern):
    """The target's weights under other windows, so that its drafts are sometimes kept and sometimes not."""
    return write_windowed(tmp_path_factory.mktemp("draft"), pattern[:-1] + "f", window=64)


def one_context(*models, context, step_tokens):
    """The least `kv_memory` that holds it."""
    graphs = [ModelSource.open(model).graph for model in models]
    return sum(
        CacheLayout(graph, KV_FORMATS["int8"]).page_bytes
        * PagingSpec.of(CacheLayout(graph, KV_FORMATS["int8"]), step_tokens).footprint(context)
        for graph in graphs
    )


def run(llm):
    with held(llm):
        waits = [
            start_watched(llm, prompt, max_tokens=140, ignore_eos=True, **keywords)
            for prompt, keywords in REQUESTS
        ]
    return [wait() for wait in waits]


def assert_every_page_is_back(llm):
    core = engine_of(llm).core
    for runner in filter(None, [core.runner, core._draft and core._draft.runner]):
        assert runner.pool.available == runner.pool.size


def test_chunks_cache_preemption_and_speculation_change_nothing_past_the_window(model, draft):
    with LLM(model, max_batch_sequences=1, **PLAIN) as llm:
        wanted = run(llm)

    def cramped(*models, step_tokens):
        kv_memory = one_context(*models, context=640, step_tokens=step_tokens)
        return {"kv_memory": kv_memory, "max_context": 640, "max_batch_tokens": step_tokens}

    for toggle in [
        {"max_batch_tokens": 7},
        {"prefix_cache": True, "speculate": 3, "max_batch_tokens": 100},
        cramped(model, step_tokens=50),
        cramped(model, draft, step_tokens=33) | {"speculate": 5, "draft": draft, "prefix_cache": True},
    ]:
        with LLM(model, **PLAIN | toggle) as llm:
            results = run(llm)
            for (output, rows), (right, right_rows) in zip(results, wanted, strict=True):
                assert output.token_ids == right.token_ids, toggle
                assert np.array_equal(rows, right_rows), toggle
            assert_every_page_is_back(llm)

            # Each toggle really took effect.
            stats = [output.stats for output, _ in results]
            assert (engine_of(llm).scheduler.preemptions > 0) == ("kv_memory" in toggle)
            if "kv_memory" not in toggle:
                assert (stats[3].cached_tokens >= 320) == ("prefix_cache" in toggle)
            if "speculate" in toggle:
                assert any(0 < (each.acceptance_rate or 0) < 1 for each in stats)


def test_logits_match_numpy_while_released_pages_are_used_again(model):
    opened, tokens = ModelSource.open(model), random_tokens(500)
    tensors = random_tensors(json.loads((model / "config.json").read_text()))
    reference = NumpyReference(lambda name: tensors[name].astype(np.float32), [tokens]).run(
        opened.graph.logits
    )
    with LLM(model, weights="fp32", kv="fp32", max_batch_tokens=50, **PLAIN) as llm:
        assert kl_divergence(reference, llm.logits(tokens)) < 1e-6


def test_a_long_generation_holds_only_its_windows(model, pattern, monkeypatch):
    with LLM(model, **PLAIN) as llm:
        runner, in_use = engine_of(llm).runner, []
        step, pool = runner.step, runner.pool
        monkeypatch.setattr(
            runner,
            "step",
            lambda *args, **named: in_use.append(pool.size - pool.available) or step(*args, **named),
        )
        assert len(llm.generate([5], ignore_eos=True).token_ids) == CONTEXT - 1
        assert max(in_use) == (16 + 6 * 4 if "f" in pattern else 4)
        assert_every_page_is_back(llm)


def test_the_whole_context_and_a_second_turn_fit_in_just_the_planned_memory(model):
    least = one_context(model, context=CONTEXT, step_tokens=64)
    with pytest.raises(CorewiseError, match="Raise kv_memory"):
        LLM(model, kv_memory=least - 1, max_context=CONTEXT, max_batch_tokens=64)
    greedy = {"temperature": 0, "ignore_eos": True}
    with LLM(model, kv_memory=least, max_batch_tokens=64, threads=1) as llm:
        assert llm.max_context == CONTEXT
        prompt = random_tokens(700)
        prompt += llm.generate(prompt, max_tokens=100, **greedy).token_ids + STEM[:150]
        second = llm.generate(prompt, **greedy)
        assert (second.stats.cached_tokens, len(second.token_ids)) == (799, CONTEXT - 950)
    with LLM(model, **PLAIN) as llm:
        assert llm.generate(prompt, **greedy).token_ids == second.token_ids


def test_samples_share_a_long_prompt_and_a_cancelled_one_gives_its_pages_back(model):
    with LLM(model, max_batch_tokens=100, **PLAIN) as llm:
        samples = llm.generate(STEM[:449], n=3, max_tokens=5, temperature=0, ignore_eos=True)
        assert [sample.stats.cached_tokens for sample in samples] == [0, 448, 448]
        assert samples[0].token_ids == samples[1].token_ids == samples[2].token_ids
        with llm.stream(STEM, n=2, ignore_eos=True) as stream:
            next(stream)
        wait_until(lambda: engine_of(llm).scheduler.is_idle)
        engine_of(llm).between_steps(lambda: None)
        assert_every_page_is_back(llm)
