"""The native side of the thread team: its shared state, work stealing, the barrier and the worker loop.

The state is `int64[shared word + thread, ROW_WORDS]`: a row for each `SharedWord`, then one for each thread.
Threads sleep on CPython's locks, called through C pointers. Those need no GIL and exist on every platform.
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

    ARRIVALS = 0
    RELEASED = 1
    SLEEPERS = 2
    PROGRAM = 3
    PROGRAM_LENGTH = 4
    SPINS = 5
    ACQUIRE = 6
    RELEASE = 7


class ThreadWord(IntEnum):
    """Columns of a thread's row. Other threads touch only those from `NEXT_TASK` on."""

    INDEX = 0
    TEAM_SIZE = 1
    PHASE = 2
    SCRATCH = 3
    CLOCKS = 4  # while profiling, the address of int64[kernel, (total ticks, barrier ticks)]
    BARRIER_TICKS = 5
    NEXT_TASK = (
        _FALSE_SHARING_WORDS  # double-buffered by phase, so one counter is reset while the other is in use
    )
    ASLEEP = _FALSE_SHARING_WORDS + 2
    LOCK = _FALSE_SHARING_WORDS + 3


def allocate_team_state(size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The shared words, and the threads' rows. A kernel finds both from the address of its thread's row."""
    rows = ArraySpec(i64, (len(SharedWord) + size, ROW_WORDS)).allocate()
    thread_rows = rows[len(SharedWord) :]
    thread_rows[:, ThreadWord.INDEX], thread_rows[:, ThreadWord.TEAM_SIZE] = range(size), size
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
        self._counters_used = False

    def parallel_for(self, tasks: Index) -> Iterator[Value]:
        """Distributes `range(tasks)` over the team, with work stealing. Allowed once between barriers.

        Each thread first runs its own contiguous range, which keeps its reads sequential and its counter in
        its own cache. It then steals from each other thread's range in turn.
        """
        if self._counters_used:
            raise jit.TraceError("parallel_for may be used only once between barriers")
        self._counters_used = True
        parity = self._row[ThreadWord.PHASE] & 1
        for position in loop(self.index + self.size, start=self.index):
            owner = jit.select(position < self.size, position, position - self.size)
            start, stop = owner * tasks // self.size, (owner + 1) * tasks // self.size
            counter = self._thread_rows.address(owner, parity + ThreadWord.NEXT_TASK)
            with when(start + jit.atomic_load(counter) < stop):  # a load keeps the cache line shared
                task = var(start + jit.atomic_add(counter, 1))
                for _ in while_loop(lambda: task < stop):  # noqa: B023 (the loop is traced once)
                    yield task.get()
                    task.set(start + jit.atomic_add(counter, 1))

    def barrier(self) -> None:
        """Waits for the whole team, spinning briefly and then sleeping. One follows every kernel."""
        self._counters_used = False
        arrived = self._clock()
        phase = self._row[ThreadWord.PHASE] + 1
        self._row[ThreadWord.PHASE] = phase
        self._row[(phase & 1) + ThreadWord.NEXT_TASK] = 0
        with when(
            (jit.atomic_add(self._shared.address(SharedWord.ARRIVALS), 1) + 1).equals(phase * self.size)
        ):
            jit.atomic_swap(self._shared.address(SharedWord.RELEASED), phase)
            with when(jit.atomic_load(self._shared.address(SharedWord.SLEEPERS)) > 0):
                self._wake_all()

        def waiting() -> Value:
            return jit.atomic_load(self._shared.address(SharedWord.RELEASED)) < phase

        spins = var(self._shared[SharedWord.SPINS, 0])
        for _ in while_loop(lambda: waiting() & (spins > 0)):
            jit.spin_hint()
            spins.set(spins - 1)
        for _ in while_loop(waiting):
            self._sleep(waiting)
        self._row[ThreadWord.BARRIER_TICKS] += self._clock() - arrived

    def _sleep(self, waiting: Callable[[], Value]) -> None:
        """Blocks on this thread's lock. Any other thread that clears `ASLEEP` must release that lock once."""
        flag, sleepers = self._row.address(ThreadWord.ASLEEP), self._shared.address(SharedWord.SLEEPERS)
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
        jit.atomic_add(sleepers, -1)

    def _wake_all(self) -> None:
        release = self._shared.view(pointer)[SharedWord.RELEASE, 0]
        for other in loop(self.size):
            with when(jit.atomic_swap(self._thread_rows.address(other, ThreadWord.ASLEEP), 0) > 0):
                jit.call(release, self._thread_rows.view(pointer)[other, ThreadWord.LOCK])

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
