"""The promise: nothing but the model, `weights` and `kv` changes one bit of a request's logits."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._kernels import KV_FORMATS
from corewise._models.graph import CacheLayout
from support.engine import engine_of, held, start_watched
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
