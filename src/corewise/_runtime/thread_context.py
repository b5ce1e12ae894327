"""The native side of the thread team: its shared state, work stealing, the barrier and the worker loop.

Threads form *groups* of consecutive numbers, each within one L3 cache or NUMA node. A thread waits and steals
within its group first, so few cache lines cross between groups.

The state is `int64[row, ROW_WORDS]`: a row for each `SharedWord`, each thread, and then each group. Threads
sleep on CPython's locks, called through C pointers. Those need no GIL and exist on every platform.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._runtime import jit
from corewise._runtime.jit import Call, Index, Isa, Value, i32, i64, loop, pointer, var, when, while_loop
from corewise._runtime.memory import ArraySpec

ROW_WORDS = 32
_FALSE_SHARING_WORDS = 16
"""Words that different threads write lie this far apart: two cache lines, which are fetched as a pair."""

STOP = -1
"""The program length that makes the workers exit."""


class SharedWord(IntEnum):
    """Rows of team-wide state. Only the first word of each is used, to avoid false sharing."""

    ARRIVALS = 0  # of whole groups
    PROGRAM = 1
    PROGRAM_LENGTH = 2
    SPINS = 3
    ACQUIRE = 4
    RELEASE = 5


class ThreadWord(IntEnum):
    """Columns of a thread's row. Other threads touch only those from `NEXT_TASK` on."""

    INDEX = 0
    TEAM_SIZE = 1
    PHASE = 2
    SCRATCH = 3
    CLOCKS = 4  # while profiling, the address of int64[kernel, (total ticks, barrier ticks)]
    BARRIER_TICKS = 5
    GROUPS = 6
    GROUP = 7
    GROUP_SIZE = 8
    NEXT_TASK = _FALSE_SHARING_WORDS  # two, so that one phase's counter is reset while the other is in use
    ASLEEP = _FALSE_SHARING_WORDS + 2
    LOCK = _FALSE_SHARING_WORDS + 3
    WAKES_GROUP = _FALSE_SHARING_WORDS + 4


class GroupWord(IntEnum):
    """Columns of a group's row."""

    ARRIVALS = 0
    DRAINED = 8  # the barrier before which all of the group's tasks have been taken
    RELEASED = _FALSE_SHARING_WORDS
    SLEEPERS = _FALSE_SHARING_WORDS + 1


def allocate_team_state(size: int, groups: int = 1) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The shared words, and the threads' rows. A kernel finds all rows from the address of its thread's."""
    assert 1 <= groups <= size
    rows = ArraySpec(i64, (len(SharedWord) + size + groups, ROW_WORDS)).allocate()
    thread_rows = rows[len(SharedWord) :][:size]
    thread_rows[:, ThreadWord.INDEX], thread_rows[:, ThreadWord.TEAM_SIZE] = range(size), size
    thread_rows[:, ThreadWord.GROUPS] = groups
    for group in range(groups):
        members = thread_rows[group * size // groups : (group + 1) * size // groups]
        members[:, ThreadWord.GROUP], members[:, ThreadWord.GROUP_SIZE] = group, len(members)
    return rows[: len(SharedWord), 0], thread_rows


class ThreadContext:
    """A kernel's handle on its thread and team: `index`, `size`, `parallel_for` and `barrier`."""

    def __init__(self) -> None:
        self._row = jit.dense(jit.context(), i64, ROW_WORDS)
        self.index = self._row[ThreadWord.INDEX]
        self.size = self._row[ThreadWord.TEAM_SIZE]
        self._thread_rows = jit.dense(jit.context(), i64, self.size - self.index, ROW_WORDS).after(
            -self.index
        )
        self._shared = self._thread_rows.after(-len(SharedWord))
        self._group_rows = self._thread_rows.after(self.size)
        self._counters_used = False

    def parallel_for(self, tasks: Index) -> Iterator[Value]:
        """Distributes `range(tasks)` over the team, with work stealing. Allowed once between barriers.

        Each thread first runs its own contiguous range, which keeps its reads sequential and its counter in
        its own cache. It then steals from the others of its group, and then from groups that are not drained.
        """
        if self._counters_used:
            raise jit.TraceError("parallel_for may be used only once between barriers")
        self._counters_used = True
        visited = var(0)
        for _ in while_loop(lambda: visited < self.size):
            owner = self._victim(visited.get())
            start, stop = owner * tasks // self.size, (owner + 1) * tasks // self.size
            counter = self._thread_rows.address(
                owner, (self._row[ThreadWord.PHASE] & 1) + ThreadWord.NEXT_TASK
            )
            with when((start < stop) & (start + jit.atomic_load(counter) < stop)):  # a load keeps it shared
                task = var(start + jit.atomic_add(counter, 1))
                for _ in while_loop(lambda: task < stop):  # noqa: B023 (the loop is traced once)
                    yield task.get()
                    task.set(start + jit.atomic_add(counter, 1))
            visited.set(visited + 1)
            with when(self._row[ThreadWord.GROUPS] > 1):
                self._skip_drained_groups(visited)

    def barrier(self) -> None:
        """Waits for the whole team, spinning briefly and then sleeping. One follows every kernel."""
        self._counters_used = False
        arrived = self._clock()
        phase = self._row[ThreadWord.PHASE] + 1
        self._row[ThreadWord.PHASE] = phase
        self._row[(phase & 1) + ThreadWord.NEXT_TASK] = 0
        group, groups = self._row[ThreadWord.GROUP], self._row[ThreadWord.GROUPS]

        def is_last(counter: Value, members: Value) -> Value:
            return (jit.atomic_add(counter, 1) + 1).equals(phase * members)

        with when(
            is_last(self._group_rows.address(group, GroupWord.ARRIVALS), self._row[ThreadWord.GROUP_SIZE])
        ):
            is_complete = var(groups.equals(1))
            with when(groups > 1):
                is_complete.set(is_last(self._shared.address(SharedWord.ARRIVALS), groups))
            with when(is_complete.get()):
                self._release(phase)

        def waiting() -> Value:
            return jit.atomic_load(self._group_rows.address(group, GroupWord.RELEASED)) < phase

        spins = var(0)
        for _ in while_loop(
            lambda: waiting() & (spins < jit.atomic_load(self._shared.address(SharedWord.SPINS)))
        ):
            jit.spin_hint()
            spins.set(spins + 1)
        for _ in while_loop(waiting):
            self._sleep(waiting)
        self._row[ThreadWord.BARRIER_TICKS] += self._clock() - arrived

    def _first_of(self, group: Value) -> Value:
        return group * self.size // self._row[ThreadWord.GROUPS]

    def _group_of(self, thread: Value) -> Value:
        return ((thread + 1) * self._row[ThreadWord.GROUPS] - 1) // self.size

    def _victim(self, visited: Value) -> Value:
        """The thread whose range comes next: round its own group from itself, and then round the team."""
        members, first = self._row[ThreadWord.GROUP_SIZE], self._first_of(self._row[ThreadWord.GROUP])
        near, far = self.index + visited, first + visited
        near, far = (
            near - jit.select(near < first + members, 0, members),
            far - jit.select(far < self.size, 0, self.size),
        )
        return jit.select(visited < members, near, far)

    def _skip_drained_groups(self, visited: jit.Var) -> None:
        """At the end of a group, marks it as drained, and passes over those that others have marked."""
        first, phase = self._first_of(self._row[ThreadWord.GROUP]), self._row[ThreadWord.PHASE] + 1
        finished = self._group_of((first + visited - 1) % self.size)

        def drained(group: Value) -> Value:
            return self._group_rows.address(group, GroupWord.DRAINED)

        def next_group() -> Value:
            return self._group_of((first + visited) % self.size)

        with when(~next_group().equals(finished)):
            with when(jit.atomic_load(drained(finished)) < phase):
                jit.atomic_swap(drained(finished), phase)
            for _ in while_loop(
                lambda: (visited < self.size) & (jit.atomic_load(drained(next_group())) >= phase)
            ):
                visited.set(visited + self._first_of(next_group() + 1) - self._first_of(next_group()))

    def _release(self, phase: Value) -> None:
        """Waking a thread takes microseconds, so only one of each group is woken, to wake the others."""
        for group in loop(self._row[ThreadWord.GROUPS]):
            jit.atomic_swap(self._group_rows.address(group, GroupWord.RELEASED), phase)
            with when(jit.atomic_load(self._group_rows.address(group, GroupWord.SLEEPERS)) > 0):
                self._wake(group, delegates=self._row[ThreadWord.GROUPS] > 1)

    def _sleep(self, waiting: Callable[[], Value]) -> None:
        """Blocks on this thread's lock. Any other thread that clears `ASLEEP` must release that lock once."""
        group = self._row[ThreadWord.GROUP]
        flag, sleepers = (
            self._row.address(ThreadWord.ASLEEP),
            self._group_rows.address(group, GroupWord.SLEEPERS),
        )
        jit.atomic_swap(flag, 1)
        jit.atomic_add(sleepers, 1)
        withdrew = var(0)
        with when(~waiting()):
            withdrew.set(jit.atomic_swap(flag, 0))
        with when(withdrew.equals(0)):
            acquire, lock = (
                self._shared.view(pointer)[SharedWord.ACQUIRE, 0],
                self._row.view(pointer)[ThreadWord.LOCK],
            )
            jit.call(acquire, lock, jit.constant(i32, 1), returns_int=True)
            with when(jit.atomic_swap(self._row.address(ThreadWord.WAKES_GROUP), 0) > 0):
                self._wake(group, delegates=group < 0)
        jit.atomic_add(sleepers, -1)

    def _wake(self, group: Value, delegates: Value) -> None:
        """All the sleepers of a group or, if it `delegates`, the first, who is told to wake the rest."""
        release, other = self._shared.view(pointer)[SharedWord.RELEASE, 0], var(self._first_of(group))
        stop = var(self._first_of(group + 1))
        for _ in while_loop(lambda: other < stop):
            with when(jit.atomic_swap(self._thread_rows.address(other.get(), ThreadWord.ASLEEP), 0) > 0):
                with when(delegates):
                    jit.atomic_swap(self._thread_rows.address(other.get(), ThreadWord.WAKES_GROUP), 1)
                    stop.set(0)
                jit.call(release, self._thread_rows.view(pointer)[other.get(), ThreadWord.LOCK])
            other.set(other + 1)

    def _clock(self) -> Value:
        """The cycle counter while profiling, and otherwise zero."""
        now = var(0)
        with when(self._row[ThreadWord.CLOCKS] > 0):
            now.set(jit.ticks())
        return now.get()

    def _run_program(self) -> Value:
        """Waits for the leader, then runs its program. Returns the program's length."""
        self.barrier()
        row = self._row.view(pointer)
        length = self._shared[SharedWord.PROGRAM_LENGTH, 0]
        program = jit.dense(self._shared.view(pointer)[SharedWord.PROGRAM, 0], pointer, length, 2)
        # Read now: after the last kernel's barrier, the leader may already be setting up the next program.
        is_timed = (self._row[ThreadWord.CLOCKS] > 0) & (length > STOP)
        for step in loop(length):
            clocks, start = jit.dense(row[ThreadWord.CLOCKS], i64, length, 2), self._clock()
            self._row[ThreadWord.BARRIER_TICKS] = 0
            jit.call(program[step, 0], program[step, 1], row[ThreadWord.SCRATCH], jit.context())
            self.barrier()
            with when(start > 0):
                clocks[step, 0], clocks[step, 1] = self._clock() - start, self._row[ThreadWord.BARRIER_TICKS]
        with when(is_timed):
            self.barrier()  # the leader is about to read everyone's clocks
        return length


def worker_loop() -> None:
    """The leader, thread 0, runs one program and returns. Workers run every program until `STOP`."""
    thread = ThreadContext()
    running = var(1)
    for _ in while_loop(lambda: running > 0):
        running.set(jit.select(thread._run_program() > STOP, thread.index, 0))


class Kernel:
    """Decorates a function that every thread of a team runs, with a `ThreadContext` as its first argument."""

    def __init__(self, body: Callable[..., None]) -> None:
        @wraps(body)
        def entry(*arguments: Any, **constants: Any) -> None:
            body(ThreadContext(), *arguments, **constants)

        self.entry = entry

    def bind(self, isa: Isa, /, *arguments: Any, **constants: Any) -> Call:
        return jit.bind(self.entry, isa, *arguments, **constants)


kernel = Kernel
