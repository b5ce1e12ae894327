"""Hot and cold data in a running model, with a stand-in for a second node and frames of one page."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

from corewise import LLM
from corewise._engine import tiering as placement
from corewise._engine.api import loading as assembly
from corewise._models.graph.ops import FusedMoE
from corewise._runtime import mempolicy as binding
from corewise._runtime import tiering
from support.families import write_variant
from support.models import random_tokens, write_model
from support.nodes import FakeNodes, tiers_of


@pytest.fixture
def load(monkeypatch):
    """Loads a model whose fast tier has `room(resident)` bytes."""
    nodes, residents = FakeNodes(), []
    monkeypatch.setattr(binding, "move_pages", nodes.move_pages)
    monkeypatch.setattr(binding, "bind", lambda *_: None)
    monkeypatch.setattr(tiering, "FRAME_BYTES", mmap.PAGESIZE)
    eager = {"_SAMPLE_STEPS": 1, "_SAMPLE_WEIGHT": 0.5, "_LEAST_REST_S": 0, "_REST_PER_WORK": 0}
    for name, value in eager.items():
        monkeypatch.setattr(placement, name, value)

    def loaded(folder, room):
        def settle(given, models):
            residents.extend(models)
            placement.place_in_tiers(replace(given, tiers=tiers_of(room(models[0]), 1 << 30)), models)

        monkeypatch.setattr(assembly, "place_in_tiers", settle)
        return LLM(folder, weights="fp32", kv="fp32", threads=1, speculate="off"), residents[0], nodes

    return loaded


def codes(resident, stack):
    return resident.weights.pieces(stack)[0].arrays["codes"]


def test_an_embedding_that_is_not_the_head_spills_first(load, tmp_path):
    def room(resident):
        return resident.weights.block.nbytes - codes(resident, resident.graph.stacks[0]).nbytes * 0.8

    llm, resident, nodes = load(write_model(tmp_path, tie_word_embeddings=False), room)
    with llm:
        embedding, *others = (nodes.of(codes(resident, stack)) for stack in resident.graph.stacks)
        assert (embedding, set(others)) == (1, {0})


def test_cached_prefixes_give_way_to_live_pages_and_come_back(load, tiny_model):
    llm, resident, nodes = load(tiny_model, lambda it: it.weights.block.nbytes + 2.3 * it.kv.memory[0].nbytes)
    with llm:
        for seed, fast, slow in [(0, 0, 2), (1, 2, 0), (0, 0, 2)]:
            llm.generate(random_tokens(70, seed), max_tokens=8, ignore_eos=True)
            assert [nodes.of(resident.kv.memory[page]) for page in (fast, slow)] == [0, 1]
        assert {nodes.of(codes(resident, stack)) for stack in resident.graph.stacks} == {0}


def test_the_experts_that_routers_choose_are_the_fast_ones(load, tmp_path):
    def favour_the_last_two(tensors):
        for name in [name for name in tensors if name.endswith("router.bias")]:
            tensors[name][-2:] += 100

    def mixes(resident):
        return [step for step in resident.graph.fused_ops if isinstance(step, FusedMoE)]

    def room(resident):
        unchosen = (
            codes(resident, s).nbytes * (1 - 2 / len(s)) for step in mixes(resident) for s in step.stacks
        )
        return resident.weights.block.nbytes - sum(unchosen)

    llm, resident, nodes = load(write_variant(tmp_path, "gpt_oss", edit=favour_the_last_two), room)

    def places():
        stacks = [step.ups for step in mixes(resident)]
        return np.array([[nodes.of(each) for each in np.split(codes(resident, s), len(s))] for s in stacks])

    with llm:
        assert places()[:, -2:].any()
        llm.generate([3, 4], max_tokens=12, ignore_eos=True)
        assert not places()[:, -2:].any()
        assert places()[:, :-2].any()
