import dataclasses
import gc
import os
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from corewise import CorewiseError
from corewise._runtime import jit
from corewise._runtime.team import Program, Team
from corewise._runtime.thread_context import kernel
from corewise._runtime.topology import detect_topology

ISA = jit.ISAS["generic"]


@kernel
def tally(team, visits):
    for task in team.parallel_for(visits.length):
        jit.atomic_add(visits.address(task), 1)


@kernel
def pass_on(team, out, earlier):
    """Right only if every task of the kernel before has finished."""
    for task in team.parallel_for(out.length):
        out[task] = earlier[(task + 7) % out.length] + 1


@kernel
def straggle(team, owners, done):
    """Whoever takes task 0 stays in it until all the others are done."""
    for task in team.parallel_for(owners.length):
        owners[task] = team.index
        for _ in jit.while_loop(
            lambda t=task: t.equals(0) & (jit.atomic_load(done.address(0)) < owners.length - 1)
        ):
            jit.spin_hint()
        jit.atomic_add(done.address(0), 1)


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("corewise-")]


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 17, 50])
def test_every_task_runs_exactly_once(threads):
    visits = [np.zeros(tasks, np.int64) for tasks in (0, 1, 2, 7, 1000)]
    with Team(ISA, detect_topology(), threads) as team:
        program = Program(tally.bind(ISA, array) for array in visits)
        for _ in range(50):
            team.run(program)
    assert all((array == 50).all() for array in visits)


@pytest.mark.parametrize("threads", [2, 5, 35])
def test_barriers_hold_whether_threads_spin_or_sleep(threads):
    a, b = np.zeros((2, 64), np.int64)
    with Team(ISA, detect_topology(), threads) as team:
        program = Program([pass_on.bind(ISA, b, a), pass_on.bind(ISA, a, b)] * 50)
        for round in range(40):
            team.run(program)
            time.sleep(0.003 * (round % 2))
    assert (a == 4000).all()


def test_timed_and_untimed_programs_may_follow_each_other_at_once():
    """With more threads than cores, a worker is often still leaving one program as the next is set up."""
    a, b = np.zeros((2, 64), np.int64)
    with Team(ISA, detect_topology(), 5) as team:
        program = Program([pass_on.bind(ISA, b, a), pass_on.bind(ISA, a, b)])
        for _ in range(500):
            team.run(program)
            team.run_timed(program)
    assert (a == 2000).all()


def test_others_take_over_a_slow_thread_s_share():
    owners = np.zeros(100, np.int64)
    with Team(ISA, detect_topology(), 2) as team:
        team.run(Program([straggle.bind(ISA, owners, np.zeros(1, np.int64))]))
    assert (owners[1:50] != owners[0]).all()


def test_another_group_takes_over_when_a_whole_group_is_slow(monkeypatch):
    monkeypatch.setattr("corewise._runtime.team._GROUP_THREADS", 1)
    owners = np.zeros(99, np.int64)
    with Team(ISA, detect_topology(), 3) as team:
        for _ in range(3):
            team.run(Program([straggle.bind(ISA, owners, np.zeros(1, np.int64))]))
            assert (owners[1:33] != owners[0]).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs each thread's CPU time")
def test_an_idle_team_uses_no_cpu():
    others = workers()
    with Team(ISA, detect_topology(), 2) as team:
        team.run(Program([tally.bind(ISA, np.zeros(10, np.int64))]))
        (worker,) = set(workers()) - set(others)
        deadline = time.monotonic() + 30
        while psutil.Process(worker.native_id).status() != psutil.STATUS_SLEEPING:
            assert time.monotonic() < deadline
        clock = time.pthread_getcpuclockid(worker.ident)
        time.sleep(0.1)
        before = time.clock_gettime(clock)
        time.sleep(0.2)
        assert time.clock_gettime(clock) == before


def test_a_forgotten_team_ends_its_threads():
    before = len(workers())
    team = Team(ISA, detect_topology(), 4)
    assert len(workers()) == before + 3
    del team
    gc.collect()
    assert len(workers()) == before


def test_a_refused_thread_is_an_error_that_leaves_none_behind(monkeypatch):
    before, start = len(workers()), threading.Thread.start

    def start_only_two(thread):
        if len(workers()) == before + 2:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_only_two)
    with pytest.raises(CorewiseError, match="refused to start 6 threads"):
        Team(ISA, detect_topology(), 6)
    assert len(workers()) == before


@pytest.mark.skipif(sys.platform != "linux" or detect_topology().threads < 2, reason="needs two cores")
def test_threads_are_pinned_only_when_the_team_has_every_core():
    topology = detect_topology()
    topology = dataclasses.replace(topology, cores=topology.cores[:2], quota=None)
    mask, others = os.sched_getaffinity(0), workers()
    with Team(ISA, topology) as team:
        team.run(Program([tally.bind(ISA, np.zeros(10, np.int64))]))
        (worker,) = set(workers()) - set(others)
        assert os.sched_getaffinity(worker.native_id) == set(topology.cores[1])
    assert os.sched_getaffinity(0) == mask
    for threads, quota in [(1, None), (3, None), (2, 1.5)]:
        with Team(ISA, dataclasses.replace(topology, quota=quota), threads) as team:
            assert not team.pinned


@kernel
def spill(team, out, x):
    """More vectors are live at once than four pages of stack hold."""
    vectors = [x[index, :] + 1 for index in range(400)]
    for index, vector in enumerate(reversed(vectors)):
        out[index, :] = vector


def test_a_frame_may_be_larger_than_a_guard_page():
    x = np.arange(400 * 16, dtype=np.int32).reshape(400, 16)
    call = spill.bind(ISA, out := np.zeros_like(x), x)
    with Team(ISA, detect_topology(), 2) as team:  # a new thread's stack has not grown yet
        team.run(Program([call]))
    assert np.array_equal(out, x[::-1] + 1)
    windows = dataclasses.replace(ISA, triple="x86_64-pc-windows-msvc")
    assert b"__chkstk" in spill.bind(windows, out, x).code.image


def test_crews_of_several_sizes_take_turns_and_only_a_few_are_kept():
    visits, before = np.zeros(100, np.int64), len(workers())
    with Team(ISA, detect_topology(), 20) as team:
        program = Program([tally.bind(ISA, visits)])
        sizes = [3, 20, 18, 1, 2, 3, 20, 5]
        assert [team.run(program, threads=size) for size in sizes] == sizes
        assert len(workers()) - before == sum(size - 1 for size in (20, 2, 3, 5))
    assert (visits == len(sizes)).all()
