"""How many of a team's CPUs other processes leave free.

A thread that shares its CPU is descheduled for milliseconds at a time, and meanwhile the whole team waits at
a barrier. Where kernels are shorter than that, a smaller team is faster.
"""

import math
from collections.abc import Set
from time import perf_counter, process_time
from typing import NamedTuple

import psutil

_WINDOW_S = 0.25
"""The system counts CPU time in ticks of up to 16 ms."""

_TOLERATED = 0.35
"""The load, in CPUs, that counts as none. A busy process that shares a CPU with our thread shows 0.5."""


class CpuTimes(NamedTuple):
    wall_s: float
    others_s: float
    """Spent on the CPUs by other processes, except those that run at a lower priority and so give way."""


def read_times(cpus: Set[int]) -> CpuTimes:
    is_nice = psutil.POSIX and psutil.Process().nice() > 0
    every = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
    busy_s = sum(times.user + times.system + (times.nice if is_nice else 0) for times in every)
    return CpuTimes(perf_counter(), busy_s - process_time())


class Contention:
    def __init__(self, cpus: Set[int]) -> None:
        self._cpus, self._free, self._last = cpus, len(cpus), read_times(cpus)

    def free_cpus(self) -> int:
        """Logical CPUs, by the load since it was last measured. At least one."""
        if perf_counter() - self._last.wall_s >= _WINDOW_S:
            before, self._last = self._last, read_times(self._cpus)
            load = (self._last.others_s - before.others_s) / (self._last.wall_s - before.wall_s)
            self._free = max(1, len(self._cpus) - max(0, math.ceil(load - _TOLERATED)))
        return self._free
