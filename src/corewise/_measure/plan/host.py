"""This machine as a `HardwareSpec`. Its roofline is measured once and cached."""

import json
import logging
import time
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from corewise._cache import roofline_file, source_digest
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._files import read_json
from corewise._kernels import Roofline, measure_roofline, trusted_isa
from corewise._measure.gpu import measure_gpu
from corewise._measure.plan.hardware import GpuSpec, HardwareSpec, LinkSpec, MemorySpec
from corewise._measure.plan.roofline import GPU_DOT4, GPU_MATMUL_READ, GPU_ROOM
from corewise._runtime.atomic import write_atomically
from corewise._runtime.memory import reserve
from corewise._runtime.placement import place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology

_log = logging.getLogger("corewise")

HERE = "here"

_SMALLEST_BYTES = 4 << 20
_BYTES_PER_THREAD = 64 << 20
"""Far more than any core's share of a last-level cache."""
_ROUNDS = 3
_LEAST_S = 6.0
"""Long enough to outlast a shared machine's slow spells, since the result is cached."""
_CACHE_GAIN = 1.3
"""How much faster than memory a block must read, to count as lying in a cache and not as noise."""
_PIPE_BYTES_PER_S = 1e9
"""Rows reach the GPU through its process's pipe, which is slower than PCIe."""


class HostRoofline(NamedTuple):
    int8: float
    bandwidth: float
    cache_bytes: float
    """Zero if no block read faster than memory does."""
    cache_bandwidth: float


def measure_host(threads: int | None = None, *, remeasure: bool = False) -> HardwareSpec:
    """It counts as one socket, since it is measured with the one team that `LLM` would start."""
    isa, placement = trusted_isa(), place(detect_topology(), threads=threads)
    topology = placement.topology
    threads = threads or topology.threads
    key = f"{topology.cpu_name}, {threads} of {len(topology.cores)} cores, {isa.name}"
    if remeasure or not (kept := _load_cached(key)):
        is_busy = _idle_cpus(topology.cpus) < 0.75 * min(threads, topology.threads)
        with placement.applied(), Team(isa, topology, threads) as team:
            most_bytes = min(max(8, threads) * _BYTES_PER_THREAD, topology.memory_bytes // 4)
            kept = _measure(team, most_bytes), time.strftime("%Y-%m-%d %H:%M")
        if is_busy:
            _log.warning("This machine is busy, so its speed may be measured too low, and is not kept.")
        else:
            _save_cached(key, *kept)
    found, when = kept
    cache = MemorySpec("cache", found.cache_bytes, found.cache_bandwidth, is_cache=True)
    memory = MemorySpec("memory", topology.memory_bytes, found.bandwidth)
    return HardwareSpec(
        name=HERE,
        isa=isa.name,
        cores=threads,
        int8=found.int8,
        memory=(cache, memory) if cache.size else (memory,),
        source=f"{topology.cpu_name}, measured on {when}; --measure does it again.",
    )


def with_gpu(host: HardwareSpec) -> HardwareSpec:
    """Adds the GPU that `gpu_layers` would use. Its trial is short, and its free memory changes."""
    name, room_bytes, rates = measure_gpu()
    memory = MemorySpec(name, room_bytes / GPU_ROOM, rates.read_bytes_per_s / GPU_MATMUL_READ)
    link, int8 = LinkSpec(_PIPE_BYTES_PER_S, rates.round_trip_s / 2), rates.operations_per_s / GPU_DOT4
    return replace(host, gpu=GpuSpec(name, memory, int8, link, 1, int8, rates.dispatch_s))


def summarize(int8: float, bandwidths: dict[int, float]) -> HostRoofline:
    """Finds the last-level cache from read bandwidth by block size. The largest block fits no cache."""
    floor = _CACHE_GAIN * bandwidths[max(bandwidths)]
    slow = min(size for size, bandwidth in bandwidths.items() if bandwidth < floor)
    cached = max((size for size in bandwidths if size < slow), default=0)
    within = [bandwidth for size, bandwidth in bandwidths.items() if size <= cached]
    beyond = [bandwidth for size, bandwidth in bandwidths.items() if size > 2 * cached]
    return HostRoofline(int8, median(beyond or [bandwidths[slow]]), cached, min(within, default=0))


def _idle_cpus(cpus: frozenset[int]) -> float:
    """Idle CPUs among `cpus`, or among all if the system numbers them differently, as some containers do."""
    import psutil

    idle = [1 - percent / 100 for percent in psutil.cpu_percent(0.2, percpu=True)]
    return sum(idle[cpu] for cpu in cpus) if max(cpus) < len(idle) else sum(idle)


def _measure(team: Team, most_bytes: int) -> HostRoofline:
    sizes = [_SMALLEST_BYTES << step for step in range(max(1, (most_bytes // _SMALLEST_BYTES).bit_length()))]
    block = reserve(sizes[-1])
    block[:] = 1  # untouched pages are all one page of zeros
    # The sizes are interleaved, so that a busy moment is not mistaken for the cache's size.
    rounds: list[dict[int, Roofline]] = []
    end = time.monotonic() + _LEAST_S
    while len(rounds) < _ROUNDS or time.monotonic() < end:
        rounds.append({size: measure_roofline(team, block[:size]) for size in sizes})
    int8 = median(float(each.int8_operations_per_s) for sized in rounds for each in sized.values())
    return summarize(int8, {n: median(float(sized[n].read_bytes_per_s) for sized in rounds) for n in sizes})


def _entries() -> ConfigReader:
    with suppress(CorewiseError):
        kept = ConfigReader(read_json(roofline_file()), "the cache")
        if kept.get("version") == _version():
            return kept
    return ConfigReader({}, "the cache")


def _load_cached(key: str) -> tuple[HostRoofline, str] | None:
    with suppress(CorewiseError):
        entry = _entries().section(key)
        found = HostRoofline(*entry.numbers("ceilings", len(HostRoofline._fields), low=0, high=1e18))
        if found.int8 and found.bandwidth and bool(found.cache_bytes) == bool(found.cache_bandwidth):
            return found, entry.text("when")
    return None


def _save_cached(key: str, found: HostRoofline, when: str) -> None:
    entries = {**_entries().members, "version": _version(), key: {"ceilings": found, "when": when}}
    with suppress(OSError), write_atomically(roofline_file()) as file:
        file.write(json.dumps(entries).encode())


def _version() -> str:
    return source_digest("_kernels/roofline.py", "_measure/plan/host.py")
