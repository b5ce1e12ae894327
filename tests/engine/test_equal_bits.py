"""The promise: nothing but the model, `weights` and `kv` changes one bit of a request's logits."""

from itertools import count

import numpy as np
import pytest

from corewise import LLM
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._kernels import KV_FORMATS
from corewise._models.families import FAMILIES, record
from corewise._models.graph import CacheLayout
from support.engine import engine_of, held, start_watched
from support.families import VARIANTS, write_variant
from support.models import random_tokens, write_model

STEM = random_tokens(100)
REQUESTS = [
    ([*STEM, 9, 9], {"temperature": 0}),
    ([*STEM[:70], *STEM[:20]], {"seed": 1, "temperature": 0.3}),
    ([5], {"seed": 2, "temperature": 1.0, "top_k": 0, "top_p": 1.0}),
    (
        STEM[10:20] * 6,
        {"seed": 3, "repetition_penalty": 1.2, "frequency_penalty": -0.5, "logit_bias": {7: 2}},
    ),
    (STEM[:64], {"seed": 4, "regex": "(ab|the )+[0-9]{40}"}),
]
PLAIN = {"threads": 1, "speculate": "off", "prefix_cache": False}


def run(llm, together):
    def start(prompt, keywords):
        return start_watched(llm, prompt, max_tokens=90, ignore_eos=True, **keywords)

    if not together:
        return [start(*request)() for request in REQUESTS]
    with held(llm):
        waits = [start(*request) for request in REQUESTS]
    return [wait() for wait in waits]


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Near enough to the target that its drafts are sometimes kept and sometimes not."""

    def blur(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.6

    return write_model(tmp_path_factory.mktemp("draft"), edit=blur)


@pytest.mark.parametrize(
    ("weights", "kv"), [("int4", "int8"), ("int8", "fp16"), ("bf16", "int8"), ("fp32", "fp32")]
)
def test_batching_chunks_cache_threads_preemption_and_speculation_change_nothing(
    tiny_model, draft, weights, kv
):
    with LLM(tiny_model, weights=weights, kv=kv, **PLAIN) as llm:
        wanted = run(llm, together=False)
        for (prompt, _), (output, rows) in zip(REQUESTS, wanted, strict=True):
            assert np.array_equal(llm.logits(prompt + output.token_ids)[len(prompt) - 1 : -1], rows)

    few_pages = 5 * CacheLayout(ModelSource.open(tiny_model).graph, KV_FORMATS[kv]).page_bytes
    toggles = [
        {},
        {"batching": "static"},
        {"max_batch_tokens": 7},
        {"threads": 3},
        {"prefix_cache": True},
        {"kv_memory": few_pages},
        {"speculate": 3},
        {"speculate": 4, "draft": draft},
        {"speculate": "auto", "draft": draft},
        {
            "speculate": 5,
            "draft": draft,
            "threads": 2,
            "max_batch_tokens": 33,
            "prefix_cache": True,
            "kv_memory": 2 * few_pages,
        },
    ]
    for toggle in toggles:
        with LLM(tiny_model, weights=weights, kv=kv, **PLAIN | toggle) as llm:
            results = run(llm, together=True) + run(llm, together=False)
            for (output, rows), (right, right_rows) in zip(results, wanted * 2, strict=True):
                assert (output.token_ids, output.text) == (right.token_ids, right.text), toggle
                assert np.array_equal(rows, right_rows), toggle

            # Each toggle really took effect.
            engine, stats = engine_of(llm), [output.stats for output, _ in results]
            assert (engine.scheduler.preemptions > 0) == ("kv_memory" in toggle)
            assert any(each.cached_tokens for each in stats) == ("prefix_cache" in toggle)
            if isinstance(toggle.get("speculate"), int):
                assert any(0 < (each.acceptance_rate or 0) < 1 for each in stats)
            assert engine.runner.pool.available == engine.runner.pool.size


EVERY_KIND_OF_LAYER = (
    "qwen3_5_moe",
    "lfm3",
    "mamba2",
    "nemotron_h-moe",
    "gemma4",
    "glm4_moe_lite",
    "ministral3",
)
EVERY_KIND_OF_LAYER += ("qwen4_moe_text-odd",)


def kinds_of_layer(names):
    graphs = (record(PretrainedConfig.parse(ConfigReader(VARIANTS[name], name), FAMILIES)) for name in names)
    ops = [op for graph in graphs for op in graph.fused_ops]
    return {type(op) for op in ops} | {type(op.output) for op in ops if op.state}


def test_no_kind_of_layer_is_left_out():
    assert kinds_of_layer(EVERY_KIND_OF_LAYER) == kinds_of_layer(VARIANTS)


def preempt_now_and_then(scheduler, monkeypatch):
    schedule, steps = scheduler.schedule, count(1)

    def preempting(budget):
        if next(steps) % 37 == 0 and scheduler.running:
            scheduler.remove(youngest := scheduler.running[-1])
            scheduler.waiting.appendleft(youngest)
        return schedule(budget)

    monkeypatch.setattr(scheduler, "schedule", preempting)


@pytest.mark.parametrize("name", EVERY_KIND_OF_LAYER)
def test_every_kind_of_layer_keeps_its_bits(tmp_path, monkeypatch, name):
    def blur(tensors):
        tensors[next(key for key in tensors if "layers.1." in key and "norm" in key)] *= 0.5

    folder, draft = (
        write_variant(tmp_path / "target", name),
        write_variant(tmp_path / "draft", name, edit=blur),
    )
    plain = PLAIN | {"weights": "fp32", "max_context": 256}
    with LLM(folder, **plain) as llm:
        wanted = run(llm, together=False)
    busy = {"threads": 2, "max_batch_tokens": 33, "prefix_cache": True, "speculate": 4, "draft": draft}
    with LLM(folder, **plain | busy) as llm:
        engine = engine_of(llm)
        preempt_now_and_then(engine.scheduler, monkeypatch)
        results = run(llm, together=True) + run(llm, together=False)
        assert engine.runner.pool.available == engine.runner.pool.size
    for (_, rows), (_, right_rows) in zip(results, wanted * 2, strict=True):
        assert np.array_equal(rows, right_rows)
    assert any(output.stats.cached_tokens for output, _ in results)
    assert any(0 < (output.stats.acceptance_rate or 0) < 1 for output, _ in results)
