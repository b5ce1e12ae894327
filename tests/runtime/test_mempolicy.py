"""Binding on the machine at hand, and tiers on a stand-in."""

import errno
import os
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._runtime import mempolicy as binding
from corewise._runtime.memory import reserve
from corewise._runtime.mempolicy import MemoryPolicy
from corewise._runtime.placement import place
from corewise._runtime.tiering import FRAME_BYTES, MemoryRegion, Tiering
from corewise._runtime.topology import detect_topology
from support.engine import engine_of
from support.nodes import FakeNodes, tiers_of


@pytest.fixture
def node():
    nodes = [node for node in detect_topology().local_nodes if node.is_usable]
    if not nodes:
        pytest.skip("this system shows no nodes")
    try:
        binding.move_pages(np.zeros(0, np.int64))
        binding.thread_policy()
    except OSError:
        pytest.skip("this system refuses to bind memory")
    return nodes[0].id


def mapping_of(array):
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return [fields for fields in lines if int(fields[0], 16) <= array.ctypes.data][-1]


@pytest.mark.parametrize("count", [1, 2])
def test_an_llm_binds_its_own_threads_and_weights_and_nothing_else(tiny_model, node, count):
    cores = [set(core) for core in detect_topology().cores[-count:]]
    mask, policy, others = os.sched_getaffinity(0), binding.thread_policy(), set(threading.enumerate())
    with LLM(tiny_model, cores=set().union(*cores), numa=node, threads=len(cores)) as llm:
        llm.generate([3, 4], max_tokens=2)
        own = [thread for thread in set(threading.enumerate()) - others if thread.name.startswith("corewise")]
        assert sorted((os.sched_getaffinity(thread.native_id) for thread in own), key=min) == cores
        assert engine_of(llm).between_steps(binding.thread_policy) == (binding.PolicyMode.BIND, {node})
        fields = mapping_of(engine_of(llm).runner._weights.block)
        assert fields[1] == f"bind:{node}"
        assert [field.split("=")[0] for field in fields if field.startswith("N")] == [f"N{node}"]
        assert (os.sched_getaffinity(0), binding.thread_policy()) == (mask, policy)


def test_only_the_default_gives_way_to_a_refusal(node, monkeypatch):
    def refuse(_):
        raise OSError(errno.EPERM, "set_mempolicy: Operation not permitted")

    monkeypatch.setattr(binding, "set_thread_policy", refuse)
    placement, before = place(detect_topology(), numa=node), binding.thread_policy()
    with replace(placement, numa="auto").applied():
        assert binding.thread_policy() == before
    with pytest.raises(CorewiseError, match="Operation not permitted"), placement.applied():
        pass


def test_the_kernel_says_where_pages_are(node):
    block = reserve(2 * FRAME_BYTES)
    binding.bind(block, MemoryPolicy(binding.PolicyMode.PREFERRED, frozenset({node})))
    block[0] = 1
    pages = block.ctypes.data + np.array([0, FRAME_BYTES])
    assert binding.move_pages(pages[:1], np.array([node], np.int32)).tolist() == [node]
    assert (binding.move_pages(pages) == node).tolist() == [True, False]
    assert mapping_of(block)[1] == f"prefer:{node}"


def test_tiers_fill_from_the_hottest_and_follow_the_heat(monkeypatch):
    nodes = FakeNodes()
    monkeypatch.setattr(binding, "move_pages", nodes.move_pages)
    frames, heat = reserve(5 * FRAME_BYTES).reshape(5, -1), np.array([0.1, 1, 0.5, 0.01, 1])
    block = MemoryRegion(frames, np.arange(5) * FRAME_BYTES, lambda: heat)
    assert not Tiering(tiers_of(5 * FRAME_BYTES, 0), [block]).spills
    tiering = Tiering(tiers_of(2 * FRAME_BYTES, 2 * FRAME_BYTES, 0), [block])
    assert tiering.spills
    tiering.rebalance()
    assert list(map(nodes.of, frames)) == [1, 0, 1, 2, 0]
    heat[2], nodes.moves = 1.1, []
    tiering.rebalance()
    assert nodes.moves == []
    heat[1] = 0.5
    tiering.rebalance()
    assert (list(map(nodes.of, frames)), nodes.moves) == ([1, 1, 0, 2, 0], [1, 0])
