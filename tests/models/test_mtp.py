"""Drafts from a checkpoint's own head for multi-token prediction."""

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.convert.mixed_precision import choose_quant_specs
from corewise._models.graph import NumpyReference
from corewise._models.graph.ops.hidden import PreviousRow
from support.engine import engine_of
from support.families import mtp_logits, sample, stored, write_variant
from support.saved_files import save
from support.stored_logits import TOKENS
from support.tiny import WITH_MTP

EXACT = {"weights": "fp32", "kv": "fp32", "max_context": 256}
WARM = {"temperature": 3.0, "top_k": 0, "seed": 1, "ignore_eos": True}
"""The noise, which the head shares, then often decides. So even a random head is often right."""


def watch_drafts(llm, monkeypatch):
    """A list that gains the position and logits of each draft."""
    seen, runner = [], engine_of(llm).core._draft.runner
    step = runner.step

    def watched(batch, draws):
        drawn = step(batch, draws)
        seen.extend((draw.position - 1, list(draw.drafts), runner.logits[draw.row].copy()) for draw in draws)
        return drawn

    monkeypatch.setattr(runner, "step", watched)
    return seen


def chained_logits(folder, tokens, draft):
    """Of the second draft: the head reads its own hidden row in place of the model's."""
    model = ModelSource.open(folder)
    read, head = checked_tensors(model.checkpoint, model.graph).read, model.graph.mtp
    own = NumpyReference(read, [tokens]).run(head.fused_ops[-2].output)[-1]
    reference = NumpyReference(read, [[*tokens, draft]])
    for node, value in reference.walk(head.logits):
        if isinstance(node, PreviousRow):
            value[-1] = own
    return value[-1]


@pytest.mark.parametrize("name", WITH_MTP)
def test_the_head_gives_transformers_logits(variant, name):
    assert abs(sample(mtp_logits(variant(name), TOKENS)) - stored(f"{name}.mtp")).max() < 2e-4


@pytest.mark.parametrize("name", WITH_MTP)
def test_drafts_see_the_whole_text_and_change_no_token(variant, name, monkeypatch):
    """Across chunks, accepted and refused drafts, and a second request that starts from the prefix cache."""
    with LLM(variant(name), **EXACT, speculate="off") as llm:
        assert engine_of(llm).core._draft is None
        wanted = llm.generate(TOKENS, max_tokens=40, **WARM).token_ids
    with LLM(variant(name), **EXACT, speculate=3, max_batch_tokens=50) as llm:
        seen = watch_drafts(llm, monkeypatch)
        first, second = (llm.generate(TOKENS, max_tokens=40, **WARM) for _ in range(2))
        pool = engine_of(llm).core._draft.runner.pool
    assert first.token_ids == second.token_ids == wanted
    assert second.stats.cached_tokens > 100
    assert 0 < first.stats.acceptance_rate < 1
    assert pool.available == pool.size
    text = TOKENS + wanted
    reference = mtp_logits(variant(name), text)
    firsts = [(position, logits) for position, drafts, logits in seen if not drafts]
    assert len(firsts) > 5
    for position, logits in firsts:
        np.testing.assert_allclose(logits, reference[position], atol=3e-4)
    position, (draft,), logits = next(each for each in seen if len(each[1]) == 1)
    np.testing.assert_allclose(logits, chained_logits(variant(name), text[:position], draft), atol=3e-4)


def test_a_checkpoint_without_its_head_loads_and_a_saved_file_keeps_one(variant, tmp_path):
    def drop_head(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    with LLM(write_variant(tmp_path / "bare", "qwen3_5", edit=drop_head)) as llm:
        assert engine_of(llm).core._draft is None
        wanted = llm.generate(TOKENS, max_tokens=30, **WARM).token_ids
    with LLM(save(variant("qwen3_5"), tmp_path / "saved.safetensors"), speculate=2) as llm:
        output = llm.generate(TOKENS, max_tokens=30, **WARM)
    assert output.token_ids == wanted
    assert output.stats.acceptance_rate > 0.2


@pytest.mark.parametrize("weights", ["int3", "int4"])
@pytest.mark.parametrize("name", WITH_MTP)
def test_feeding_the_head_changes_no_matrixs_format(variant, name, weights):
    def formats(graph):
        _, specs = choose_quant_specs(weights, graph, None)
        return {part.weight: specs(each, part.weight) for each in graph.matrices for part in each.parts}

    graph = ModelSource.open(variant(name)).graph
    assert formats(graph.feeding_mtp()) == formats(graph)


def test_the_default_weights_give_the_same_logits_with_and_without_the_head(variant):
    with LLM(variant("qwen3_5")) as drafting, LLM(variant("qwen3_5"), speculate="off") as plain:
        assert engine_of(drafting).core._draft
        np.testing.assert_array_equal(drafting.logits(TOKENS), plain.logits(TOKENS))
