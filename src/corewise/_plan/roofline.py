"""The time of steps on a device. Every efficiency constant is here, and docs/planning.md gives its origin."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from corewise._plan.demand import KernelCost
from corewise._plan.hardware import GpuSpec, HardwareSpec, LinkSpec, MemorySpec
from corewise._plan.schedule import Floats, StepTrace

# The share of read bandwidth that kernels reach.
_MATMUL_READ = 0.95
_ATTENTION_READ = 0.6
_LINK = 0.85

# The share of the matching peak that they reach.
_DOT4 = 0.88
_DOT2_INT4 = 0.61
_DOT2_INT8 = 0.40
_AMX = 0.2
_GROUPED = 0.56
_FLOAT = 0.8
_INT8_ATTENTION = 0.2
_FLOAT_ATTENTION = 0.5
_GPU = 0.6

_STEP_S = 300e-6
_SEQUENCE_S = 100e-6
_KERNEL_S = 3e-6


@dataclass(frozen=True)
class StepTime:
    """Seconds for each step, by what sets the pace."""

    memory: Floats | float = 0.0
    compute: Floats | float = 0.0
    link: Floats | float = 0.0
    overhead: Floats | float = 0.0

    def __add__(self, other: "StepTime") -> "StepTime":
        return StepTime(**{bound: seconds + getattr(other, bound) for bound, seconds in vars(self).items()})

    def __mul__(self, share: float) -> "StepTime":
        return StepTime(**{bound: seconds * share for bound, seconds in vars(self).items()})

    @property
    def total(self) -> Floats:
        return np.asarray(self.memory + self.compute + self.link + self.overhead, np.float64)


class Device(NamedTuple):
    memory: tuple[MemorySpec, ...]
    """Fastest first."""
    rates: Mapping[str, float]
    """The operations a second that each kind of arithmetic sustains."""

    def time(self, traffic: Iterable[KernelCost], resident_bytes: float) -> StepTime:
        kinds = list(traffic)
        byte_s, time = self._byte_seconds(resident_bytes, bytes_read(kinds)), StepTime()
        for arithmetic, size, operations in kinds:
            reading = size * byte_s / (_ATTENTION_READ if "attention" in arithmetic else _MATMUL_READ)
            computing = operations / self.rates[arithmetic]
            both = overlapped(reading, computing)
            time += StepTime(memory=both * (reading >= computing), compute=both * (reading < computing))
        return time

    def _byte_seconds(self, resident_bytes: float, read_bytes: Floats) -> Floats:
        """Data fills the fastest tier first.

        A step reads everything once, in order. A cache serves all of that while it fits, and nothing once it
        is twice too much, when every line is displaced before its next use.
        """
        seconds, left = np.zeros_like(read_bytes), resident_bytes
        for tier in (tier for tier in self.memory if not tier.is_cache):
            held = min(left, tier.size)
            seconds, left = seconds + held / resident_bytes / tier.bandwidth, left - held
        for cache in (tier for tier in reversed(self.memory) if tier.is_cache):
            hits = np.clip(2 * cache.size / read_bytes - 1, 0, 1)
            seconds = hits / cache.bandwidth + (1 - hits) * seconds
        return seconds


def cpu_device(hardware: HardwareSpec, sockets: int = 1) -> Device:
    """One team of threads. On several sockets its pages are interleaved, so some reads cross the link."""
    peaks, has_tiles = hardware.peaks, hardware.isa == "amx"
    int4, int8 = (_DOT2_INT4, _DOT2_INT8) if hardware.isa in ("avx2", "avx512") else (_DOT4, _DOT4)
    rates = {
        "int4": peaks.int8 * (_AMX if has_tiles else int4),
        "int8": peaks.int8 * (_AMX if has_tiles else int8),
        "grouped": peaks.vector_int8 * _GROUPED,
        "bf16": peaks.bf16 * (_AMX if has_tiles else _FLOAT),
        "fp32": peaks.fp32 * _FLOAT,
        "int8 attention": peaks.vector_int8 * _INT8_ATTENTION,
        "float attention": peaks.fp32 * _FLOAT_ATTENTION,
    }
    most = math.inf
    if sockets > 1 and hardware.socket_link:
        most = _LINK * hardware.socket_link.bandwidth * sockets / (sockets - 1)
    memory = tuple(
        tier._replace(size=sockets * tier.size, bandwidth=sockets * min(tier.bandwidth, most))
        for tier in hardware.memory
    )
    return Device(memory, {arithmetic: sockets * rate for arithmetic, rate in rates.items()})


def gpu_device(gpu: GpuSpec) -> Device:
    """Every format is multiplied at the BF16 rate, as engines that unpack weights in their kernels do."""
    return Device((gpu.memory._replace(size=math.inf),), defaultdict(lambda: gpu.bf16 * _GPU))


def bytes_read(traffic: Iterable[KernelCost]) -> Floats:
    return np.asarray(sum(kind.bytes for kind in traffic), np.float64)


def overlapped(a: Floats, b: Floats) -> Floats:
    """The longer of two times, and a quarter more where they are equal: a roofline with a rounded ridge."""
    return np.asarray(np.cbrt(a**3 + b**3), np.float64)


def overhead(steps: StepTrace, kernels: int) -> StepTime:
    """Python and sampling, and a barrier or launch for each kernel."""
    return StepTime(overhead=_STEP_S + _SEQUENCE_S * steps.sequences + _KERNEL_S * kernels)


def transfer_s(link: LinkSpec, size: Floats) -> Floats:
    return link.latency_s + size / (_LINK * link.bandwidth)


def all_reduce_s(link: LinkSpec | None, members: int, size: Floats) -> Floats:
    """A reduce-scatter by halving and an all-gather by doubling."""
    if members == 1 or link is None:
        return np.zeros_like(size)
    rounds = math.ceil(math.log2(members))
    return 2 * rounds * transfer_s(link, size * (members - 1) / members / rounds)
