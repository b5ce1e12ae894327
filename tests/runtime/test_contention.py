"""A default team gives way to other processes."""

import dataclasses
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from corewise._runtime import contention, jit
from corewise._runtime.contention import Contention
from corewise._runtime.team import Program, Team
from corewise._runtime.thread_context import kernel
from corewise._runtime.topology import detect_topology
from support.engine import corewise_threads

ISA = jit.ISAS["generic"]


@kernel
def count_threads(team, out):
    jit.atomic_add(out.address(0), 1)


@pytest.fixture
def pass_a_second(monkeypatch):
    """A machine of eight CPUs. Takes the CPU seconds spent by this process and, by kind, on each CPU."""
    clock = SimpleNamespace(wall=0.0, own=0.0)
    cpus = [SimpleNamespace(user=0.0, system=0.0, nice=0.0) for _ in range(8)]
    monkeypatch.setattr(contention, "perf_counter", lambda: clock.wall)
    monkeypatch.setattr(contention, "process_time", lambda: clock.own)
    monkeypatch.setattr(contention.psutil, "cpu_times", lambda percpu: cpus)
    monkeypatch.setattr(contention.psutil.Process, "nice", lambda _: 0)

    def advance(own=0.0, **kinds):
        clock.wall, clock.own = clock.wall + 1, clock.own + own
        for kind, seconds in kinds.items():
            for cpu, spent in zip(cpus, seconds, strict=False):
                setattr(cpu, kind, getattr(cpu, kind) + spent)

    return advance


@pytest.mark.parametrize(
    ("second", "free"),
    [
        ({"own": 4, "user": [1] * 4}, 4),
        ({"own": 3.8, "user": [1] * 4}, 4),
        ({"own": 3.5, "user": [1] * 4}, 3),
        ({"own": 2, "user": [1, 1, 0.5, 0.5], "system": [0, 0, 0.5, 0.5]}, 2),
        ({"user": [1] * 4}, 1),
        ({"user": [0] * 4 + [1] * 4}, 4),  # on CPUs that are not the team's
        ({"nice": [1] * 4}, 4),
        ({"own": 4}, 4),  # a sandbox that reports no times
    ],
)
def test_free_cpus(pass_a_second, second, free):
    watcher = Contention(set(range(4)))
    pass_a_second(**second)
    assert watcher.free_cpus() == free


def threads_in(team, **options):
    count = np.zeros(1, np.int64)
    team.run(Program([count_threads.bind(ISA, count)]), **options)
    return count[0]


def test_only_brief_programs_of_a_default_team_shrink_and_they_grow_back(pass_a_second):
    topology = dataclasses.replace(
        detect_topology(), cores=((0,), (1,), (2,), (3,)), quota=None, can_pin=False
    )
    before = corewise_threads()
    with Team(ISA, topology) as default, Team(ISA, topology, threads=4) as fixed:
        for busy in (1, 2, 0, 3, 1):
            pass_a_second(user=[1] * busy)
            assert threads_in(default, is_brief=True) == 4 - busy
            assert threads_in(default) == threads_in(fixed, is_brief=True) == 4
    assert corewise_threads() <= before


@pytest.mark.skipif(sys.platform != "linux" or detect_topology().threads < 2, reason="needs two cores")
def test_a_leader_is_pinned_only_while_it_leads_the_whole_team(monkeypatch):
    topology, masks = detect_topology(), []
    topology = dataclasses.replace(topology, cores=topology.cores[:2], quota=None)

    def lead(team):
        team.pin_leader()
        for free in (1, 2):
            monkeypatch.setattr(Contention, "free_cpus", lambda _, free=free: free)
            threads_in(team, is_brief=True)
            masks.append(os.sched_getaffinity(0))

    with Team(ISA, topology) as team:
        thread = threading.Thread(target=lead, args=[team])
        thread.start()
        thread.join()
    assert masks == [topology.cpus, set(topology.cores[0])]
