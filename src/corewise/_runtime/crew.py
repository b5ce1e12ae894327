"""The native side of a team: what its threads run between and around kernels.

Threads sleep on CPython's own locks, called through C pointers. Those need no GIL and exist on every
platform, so one barrier serves them all.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import wraps
from typing import Any

from corewise import _jit as jit
from corewise._jit import Array, Call, Index, Isa, Value, i32, i64, loop, pointer, repeat_while, var, when

ROW_WORDS = 16
"""Words that different threads write lie this far apart: two lines, which are fetched as a pair."""

STOP = -1
"""The program length that sends the workers home."""


class Shared(IntEnum):
    """Rows of the team's state. Each uses its first word."""

    ARRIVALS = 0
    RELEASED = 1
    SLEEPERS = 2
    PROGRAM = 3
    PROGRAM_LENGTH = 4
    SPINS = 5
    ACQUIRE = 6
    RELEASE = 7


class Own(IntEnum):
    """Words of one thread's state. Other threads touch only those from `CLAIMED` on."""

    INDEX = 0
    TEAM_SIZE = 1
    PHASE = 2
    SCRATCH = 3
    CLAIMED = ROW_WORDS  # two counters, used in turn, so that one can be cleared while the other is read
    ASLEEP = ROW_WORDS + 2
    LOCK = ROW_WORDS + 3


class Member:
    """A thread's view of its team, inside a kernel."""

    def __init__(self) -> None:
        self._own = jit.dense(jit.context(), i64, 2 * ROW_WORDS)
        self.index = self._own[Own.INDEX]
        self.size = self._own[Own.TEAM_SIZE]
        first = jit.dense(jit.context(), i64, self.size, 2 * ROW_WORDS).address(-self.index)
        self._members = jit.dense(first, i64, self.size, 2 * ROW_WORDS)
        self._has_split = False

    def split(self, tasks: Index) -> Iterator[Value]:
        """Shares `range(tasks)` over the team. Allowed once per kernel.

        A thread works through its own stretch, which keeps its reads in order and its counter in its own
        cache, and then helps each of the others with what is left of theirs.
        """
        if self._has_split:
            raise jit.TraceError("a kernel can split its work only once")
        self._has_split = True
        turn = self._own[Own.PHASE] & 1
        for step in loop(self.size):
            owner = jit.select(
                self.index + step < self.size, self.index + step, self.index + step - self.size
            )
            start, stop = owner * tasks // self.size, (owner + 1) * tasks // self.size
            counter = self._members.address(owner, turn + Own.CLAIMED)
            with when(start + jit.atomic_load(counter) < stop):  # reading first leaves the line shared
                task = var(start + jit.atomic_add(counter, 1))
                for _ in repeat_while(lambda: task < stop):  # noqa: B023 (the loop is traced once)
                    yield task.get()
                    task.set(start + jit.atomic_add(counter, 1))

    def _barrier(self, shared: Array) -> None:
        phase = self._own[Own.PHASE] + 1
        self._own[Own.PHASE] = phase
        self._own[(phase & 1) + Own.CLAIMED] = 0
        arrival = jit.atomic_add(shared.address(Shared.ARRIVALS), 1) + 1
        with when(arrival.equals(phase * self.size)):
            jit.atomic_swap(shared.address(Shared.RELEASED), phase)
            with when(jit.atomic_load(shared.address(Shared.SLEEPERS)) > 0):
                self._wake_all(shared)

        def waiting() -> Value:
            return jit.atomic_load(shared.address(Shared.RELEASED)) < phase

        spins = var(shared[Shared.SPINS, 0])
        for _ in repeat_while(lambda: waiting() & (spins > 0)):
            jit.spin_hint()
            spins.set(spins - 1)
        for _ in repeat_while(waiting):
            self._sleep(shared, waiting)

    def _sleep(self, shared: Array, waiting: Callable[[], Value]) -> None:
        """Any other thread that clears this one's `ASLEEP` flag owes it one release of its lock."""
        flag = self._own.address(Own.ASLEEP)
        jit.atomic_swap(flag, 1)
        jit.atomic_add(shared.address(Shared.SLEEPERS), 1)
        withdrew = var(0)
        with when(~waiting()):
            withdrew.set(jit.atomic_swap(flag, 0))
        with when(withdrew.equals(0)):
            acquire, lock = shared.view(pointer)[Shared.ACQUIRE, 0], self._own.view(pointer)[Own.LOCK]
            jit.call(acquire, lock, jit.constant(i32, 1), returns_int=True)
        jit.atomic_add(shared.address(Shared.SLEEPERS), -1)

    def _wake_all(self, shared: Array) -> None:
        for other in loop(self.size):
            with when(jit.atomic_swap(self._members.address(other, Own.ASLEEP), 0) > 0):
                jit.call(
                    shared.view(pointer)[Shared.RELEASE, 0], self._members.view(pointer)[other, Own.LOCK]
                )

    def _run_program(self, shared: Array) -> Value:
        """Waits for the leader, then runs its program with a barrier after each kernel."""
        self._barrier(shared)
        length = shared[Shared.PROGRAM_LENGTH, 0]
        program = jit.dense(shared.view(pointer)[Shared.PROGRAM, 0], pointer, length, 2)
        for step in loop(length):
            jit.call(program[step, 0], program[step, 1], self._own.view(pointer)[Own.SCRATCH], jit.context())
            self._barrier(shared)
        return length


def serve(shared: Array) -> None:
    """The leader, member 0, runs one program and returns. The others run every program until `STOP`."""
    member = Member()
    staying = var(1)
    for _ in repeat_while(lambda: staying > 0):
        length = member._run_program(shared)
        staying.set(jit.select(length > STOP, member.index, 0))


class Kernel:
    """A function that every thread of a team runs, with its `Member` as the first argument."""

    def __init__(self, body: Callable[..., None]) -> None:
        @wraps(body)
        def entry(*arguments: Any, **constants: Any) -> None:
            body(Member(), *arguments, **constants)

        self.entry = entry

    def bind(self, isa: Isa, /, *arguments: Any, **constants: Any) -> Call:
        return jit.bind(self.entry, isa, *arguments, **constants)


kernel = Kernel
