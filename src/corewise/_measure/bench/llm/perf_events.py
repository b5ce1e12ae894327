"""Hardware performance counters, through Linux's perf_event_open. Most VMs and containers have none."""

import ctypes
import os
import struct
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias

from corewise._measure.bench.llm.results import UNAVAILABLE, PerfCounters, Ratio
from corewise._runtime import system

# The numbers are those of linux/perf_event.h.
_HARDWARE, _CACHE = 0, 3
_NODE_READ_MISSES = 6 | 1 << 16
_WITH_TIMES = 0b11
_DISABLED, _INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR, _ENABLE_ON_EXEC = (
    1 << n for n in (0, 1, 5, 6, 12)
)
_CLOSE_ON_EXEC = 1 << 3
_ATTRIBUTES = struct.Struct("=IIQ16xQQ16x")  # type, size, config, read_format, flags

EVENTS = {
    "cycles": (_HARDWARE, 0),
    "instructions": (_HARDWARE, 1),
    "cache_misses": (_HARDWARE, 3),
    "remote_reads": (_CACHE, _NODE_READ_MISSES),
}


class _Count(NamedTuple):
    value: int
    enabled_ns: int
    running_ns: int


Reading: TypeAlias = dict[str, _Count]


class PerfEvents:
    """Counts events in the programs that this thread starts from now on, with their threads and children.

    Only user space is counted, which needs no privilege.
    """

    def __init__(self, events: Mapping[str, tuple[int, int]] = EVENTS) -> None:
        self._files = {name: file for name, event in events.items() if (file := _open(*event)) >= 0}

    def read(self) -> Reading:
        counts = {name: os.read(file, 24) for name, file in self._files.items()}
        return {name: _Count(*struct.unpack("=3Q", data)) for name, data in counts.items() if data}

    def since(self, before: Reading) -> dict[str, float]:
        """The counts since a reading. Multiplexed events are scaled up to the whole time, as perf does."""
        totals = {}
        for name, now in self.read().items():
            value, enabled_ns, running_ns = (a - b for a, b in zip(now, before.get(name, now), strict=True))
            if running_ns:
                totals[name] = value * enabled_ns / running_ns
        return totals

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def ratios(totals: Mapping[str, float]) -> PerfCounters:
    def ratio(part: str, whole: str, scale: float = 1) -> Ratio:
        return scale * totals[part] / totals[whole] if part in totals and totals.get(whole) else UNAVAILABLE

    return PerfCounters(
        ipc=ratio("instructions", "cycles"),
        llc_misses_per_1k_instructions=ratio("cache_misses", "instructions", 1000),
        remote_reads_per_1k_instructions=ratio("remote_reads", "instructions", 1000),
    )


def _open(kind: int, config: int) -> int:
    """A file descriptor, or -1."""
    flags = _DISABLED | _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR | _ENABLE_ON_EXEC
    attributes = ctypes.create_string_buffer(
        _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, config, _WITH_TIMES, flags)
    )
    this_thread, any_cpu, no_group = 0, -1, -1
    try:
        return system.syscall(
            "perf_event_open", ctypes.addressof(attributes), this_thread, any_cpu, no_group, _CLOSE_ON_EXEC
        )
    except OSError:
        return -1
