"""Large teams, on the topologies of machines that have them, give one thread's bits."""

from dataclasses import replace

import numpy as np
import pytest

from corewise import LLM
from corewise._engine.api import loading
from corewise._runtime.topology import detect_topology
from support.engine import engine_of, start_watched
from support.families import write_variant
from support.models import random_tokens


def machine(cores, per_l3, slow=0):
    """Only its description is this large, so its threads are neither pinned nor left to spin."""
    groups = tuple(frozenset(range(first, first + per_l3)) for first in range(0, cores, per_l3))
    described = {"cores": tuple((cpu,) for cpu in range(cores)), "l3_groups": groups, "quota": None}
    return replace(
        detect_topology(), **described, slow_cpus=frozenset(range(cores - slow, cores)), sockets=(), nodes=()
    )


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
@pytest.mark.parametrize(
    ("cores", "per_l3", "slow", "groups"), [(3, 3, 1, 1), (64, 8, 0, 8), (128, 64, 0, 8)]
)
def test_equal_bits(tmp_path, monkeypatch, name, cores, per_l3, slow, groups):
    def logits(llm):
        prompt = random_tokens(290)
        return [llm.logits(prompt), *start_watched(llm, prompt, max_tokens=24, ignore_eos=True, seed=0)()[1]]

    folder = write_variant(tmp_path, name)
    with LLM(folder, threads=1, speculate="off") as llm:
        expected = logits(llm)
    monkeypatch.setattr(loading, "detect_topology", lambda: machine(cores, per_l3, slow))
    monkeypatch.setattr("corewise._runtime.team._SPINS", 1)
    monkeypatch.setattr("corewise._runtime.team.pin_thread", lambda cpus: None)
    monkeypatch.setattr("corewise._runtime.team.Contention.free_cpus", lambda self: cores)
    with LLM(folder, speculate="off") as llm:
        team = engine_of(llm).runner.team
        for actual, right in zip(logits(llm), expected, strict=True):
            np.testing.assert_array_equal(actual, right)
        assert team._crews[cores].groups == (groups if team.pinned else -(-cores // 16))
        assert len(team._crews) > 1, "fewer threads were tried too"
