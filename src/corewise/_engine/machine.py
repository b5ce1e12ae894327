"""What the models of one process share: thread teams, and a ledger of memory."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from corewise._runtime.jit import Isa
from corewise._runtime.placement import Placement
from corewise._runtime.team import Team


@dataclass(eq=False)
class Reservation:
    """Memory that a model has been promised. The system counts a page only once it is touched."""

    untouched_bytes: Callable[[], int]


class MemoryLedger:
    def __init__(self) -> None:
        self._reservations: set[Reservation] = set()
        self.planning = threading.Lock()
        """Held from asking what is available until the plan is reserved."""

    def available_bytes(self, free_bytes: int) -> int:
        """`free_bytes` is what the system could still allocate."""
        return max(0, free_bytes - sum(each.untouched_bytes() for each in list(self._reservations)))

    @contextmanager
    def reserving(self, size: int) -> Iterator[Reservation]:
        """Its owner replaces `untouched_bytes` as it touches the memory."""
        self._reservations.add(reservation := Reservation(lambda: size))
        try:
            yield reservation
        finally:
            self._reservations.remove(reservation)


class _TeamLease:
    """Every user of a team holds the one lease, and the team closes when the last lets go of it."""

    def __init__(self, team: Team) -> None:
        self.team = team
        weakref.finalize(self, team.close)


class Machine:
    """Two teams on the same cores would spin against each other, so models there take turns on one."""

    def __init__(self) -> None:
        self.memory = MemoryLedger()
        # Letting go takes no lock, since the collector may close a model on a thread that holds any.
        self._leases = weakref.WeakValueDictionary[Hashable, _TeamLease]()
        self._starting = threading.Lock()

    @contextmanager
    def team(self, isa: Isa, placement: Placement, threads: int | None) -> Iterator[Team]:
        """To be entered under `placement.applied()`, which a new team's threads inherit."""
        topology = placement.topology
        key = isa, topology.cores, placement.tiers and placement.policy, threads or topology.threads
        with self._starting:
            lease = self._leases[key] = self._leases.get(key) or _TeamLease(Team(isa, topology, threads))
        try:
            yield lease.team
        finally:
            del lease  # a traceback may keep this frame


def this_machine() -> Machine:
    """The default for every model of this process. A forked child gets its own, as threads do not survive."""
    return _machine_of(os.getpid())


@cache
def _machine_of(pid: int) -> Machine:
    return Machine()
