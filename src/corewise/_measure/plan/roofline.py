"""The roofline model of a step's time, and the ways to place a model on a machine.

Every efficiency constant is here, and benchmarks/README.md gives its origin. corewise runs `OnCpu` and
`GpuLayers`. The other placements stand for another engine, for comparison.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from corewise._engine.split_runner import micro_batch_count
from corewise._measure.gpu import DISPATCHES_PER_LAYER
from corewise._measure.plan.cost import KernelCost, ModelCost
from corewise._measure.plan.hardware import GpuSpec, HardwareSpec, LinkSpec, MemorySpec
from corewise._measure.plan.schedule import Floats, StepTrace
from corewise._models.families.decoder import MAX_LAYERS
from corewise._models.graph import buffer_bytes

# The share of read bandwidth that kernels reach.
_MATMUL_READ = 0.95
_ATTENTION_READ = 0.87
GPU_MATMUL_READ = 0.7
_LINK = 0.85

# The share of the matching peak that they reach.
_DOT4 = 0.78
_DOT2_INT4 = 0.82
_DOT2_INT8 = 0.40
_AMX = 0.2
_GROUPED = 0.56
_FLOAT = 0.8
_INT8_ATTENTION = 0.3
_FLOAT_ATTENTION = 0.5
_GPU = 0.6
GPU_DOT4 = 0.6
_GPU_ATTENTION = 0.1

_STEP_S = 300e-6
_SEQUENCE_S = 100e-6
_KERNEL_S = 3e-6

GPU_ROOM = 0.9
"""The share of a GPU's memory that its driver and allocator leave usable."""


@dataclass(frozen=True)
class StepTime:
    """Seconds for each step, by bottleneck."""

    memory: Floats | float = 0.0
    compute: Floats | float = 0.0
    link: Floats | float = 0.0
    overhead: Floats | float = 0.0

    def __add__(self, other: "StepTime") -> "StepTime":
        return StepTime(**{bound: seconds + getattr(other, bound) for bound, seconds in vars(self).items()})

    def __mul__(self, share: Floats | float) -> "StepTime":
        return StepTime(**{bound: seconds * share for bound, seconds in vars(self).items()})

    @property
    def total(self) -> Floats:
        return np.asarray(self.memory + self.compute + self.link + self.overhead, np.float64)


class Device(NamedTuple):
    memory: tuple[MemorySpec, ...]
    """Fastest first."""
    rates: Mapping[str, float]
    """Sustained operations per second, by kind of arithmetic."""

    def time(self, kernel_costs: Iterable[KernelCost], resident_bytes: float) -> StepTime:
        kinds = list(kernel_costs)
        byte_s, time = self._byte_seconds(resident_bytes, bytes_read(kinds)), StepTime()
        for arithmetic, size, operations, _ in kinds:
            reading = size * byte_s / (_ATTENTION_READ if "attention" in arithmetic else _MATMUL_READ)
            computing = operations / self.rates[arithmetic]
            both = overlapped(reading, computing)
            time += StepTime(memory=both * (reading >= computing), compute=both * (reading < computing))
        return time

    def _byte_seconds(self, resident_bytes: float, read_bytes: Floats) -> Floats:
        """Seconds per byte read. Data fills the fastest tier first.

        A step reads everything once, in order, so a cache's hit rate falls from 1 when the data fits to 0
        when it is twice the cache's size.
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


def bytes_read(kernel_costs: Iterable[KernelCost]) -> Floats:
    return np.asarray(sum(kind.bytes for kind in kernel_costs), np.float64)


def overlapped(a: Floats, b: Floats) -> Floats:
    """A smooth maximum: the longer time, and 26% more where they are equal. It rounds the ridge."""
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


@dataclass(frozen=True)
class OnCpu:
    """`instances` replicas, each split over `ranks` thread teams, each of which spans `sockets`."""

    kind: ClassVar = "cpu"
    hardware: HardwareSpec
    sockets: int = 1
    ranks: int = 1
    instances: int = 1

    @property
    def label(self) -> str:
        if self.ranks > 1 or self.instances > 1:
            return f"CPU, {self.ranks} ranks" if self.ranks > 1 else f"CPU, {self.instances} instances"
        if self.sockets > 1:
            return f"CPU, one team on {self.sockets} sockets"
        return "CPU, one socket" if self.hardware.sockets * self.hardware.hosts > 1 else "CPU"

    @property
    def room(self) -> float:
        """The memory of one rank."""
        return self.sockets * self.hardware.room

    def time(self, cost: ModelCost, steps: StepTrace) -> StepTime:
        hardware, ranks = self.hardware, self.ranks
        resident = cost.weight_bytes / ranks + steps.peak_pages * cost.cache.page_bytes * cost.kv_share(ranks)
        time = cpu_device(hardware, self.sockets).time(cost.kernel_costs(steps, ranks), resident)
        if ranks == 1:
            return time
        local, sums = min(ranks, hardware.sockets), cost.all_reduce_widths
        size = 4 * steps.tokens * sum(sums) / len(sums)
        each = all_reduce_s(hardware.socket_link, local, size)
        return time + StepTime(
            link=len(sums) * (each + all_reduce_s(hardware.host_link, ranks // local, size))
        )


@dataclass(frozen=True)
class OnGpu:
    kind: ClassVar = "gpu"
    label: ClassVar = "GPU"
    ranks: ClassVar = 1
    instances: ClassVar = 1
    hardware: HardwareSpec
    gpu: GpuSpec

    @property
    def room(self) -> float:
        return GPU_ROOM * self.gpu.cards * self.gpu.memory.size

    def time(self, cost: ModelCost, steps: StepTrace) -> StepTime:
        return gpu_device(self.gpu).time(cost.kernel_costs(steps), _state_bytes(cost, steps))


@dataclass(frozen=True)
class _Spilling(OnGpu):
    """What does not fit the GPU stays in the memory of its host socket."""

    @property
    def room(self) -> float:
        return super().room + self.hardware.room

    def share_on_gpu(self, cost: ModelCost, steps: StepTrace) -> float:
        spare = super().room - buffer_bytes(cost.shape.graph, int(steps.tokens.max()))
        return min(1, max(0, spare) / _state_bytes(cost, steps))


@dataclass(frozen=True)
class Offloaded(_Spilling):
    """The GPU computes every layer, and overlaps that with fetching the rest over PCIe in every step."""

    kind: ClassVar = "offload"
    label: ClassVar = "GPU with offloading"

    def time(self, cost: ModelCost, steps: StepTrace) -> StepTime:
        own = super().time(cost, steps)
        fetched = (1 - self.share_on_gpu(cost, steps)) * bytes_read(cost.kernel_costs(steps))
        waiting = overlapped(own.total, transfer_s(self.gpu.link, fetched)) - own.total
        return replace(own, link=waiting)


@dataclass(frozen=True)
class LayerSplit(_Spilling):
    """The GPU and then the CPU compute the layers that each holds. Only activations cross the link."""

    kind: ClassVar = "split"
    label: ClassVar = "CPU-GPU layer split"

    def time(self, cost: ModelCost, steps: StepTrace) -> StepTime:
        graph, layers = cost.shape.graph, cost.shape.config.integer("num_hidden_layers", high=MAX_LAYERS)
        share = math.floor(self.share_on_gpu(cost, steps) * layers) / layers
        on_gpu = super().time(cost, steps) * share
        if share == 1:
            return on_gpu
        rest = [kind.scaled(1 - share) for kind in cost.kernel_costs(steps)]
        resident = min(self.hardware.room, _state_bytes(cost, steps) * (1 - share))
        crossing = StepTime(link=transfer_s(self.gpu.link, 4 * steps.tokens * graph.head.matrix.width))
        return on_gpu + crossing + cpu_device(self.hardware).time(rest, resident)


@dataclass(frozen=True)
class GpuLayers(OnGpu):
    """corewise's own split, `gpu_layers`. The head stays on the CPU, and micro-batches overlap."""

    kind: ClassVar = "gpu_layers"
    layers: int
    all_layers: int

    @property
    def label(self) -> str:  # type: ignore[override]
        return f"{self.layers} of {self.all_layers} layers on the GPU"

    @property
    def room(self) -> float:
        return self.hardware.room

    def time(self, cost: ModelCost, steps: StepTrace) -> StepTime:
        share, kinds, gpu = self.layers / self.all_layers, list(cost.kernel_costs(steps)), self.gpu
        memory = MemorySpec(gpu.name, math.inf, gpu.memory.bandwidth * GPU_MATMUL_READ / _MATMUL_READ)
        rates = defaultdict(lambda: gpu.int8 * GPU_DOT4, {"int8 attention": gpu.int8 * _GPU_ATTENTION})
        on_gpu = Device((memory,), rates).time((kind.scaled(share) for kind in kinds if not kind.is_head), 1)
        on_gpu += StepTime(
            link=2 * transfer_s(gpu.link, 4 * steps.tokens * cost.shape.graph.head.matrix.width),
            overhead=self.layers * DISPATCHES_PER_LAYER * gpu.dispatch_s,
        )
        rest = (kind.scaled(1 if kind.is_head else 1 - share) for kind in kinds)
        on_cpu = cpu_device(self.hardware).time(rest, min(self.room, _state_bytes(cost, steps)))
        parts = micro_batch_count(steps.tokens)
        is_slower = on_gpu.total > on_cpu.total
        return on_gpu * np.where(is_slower, 1, 1 / parts) + on_cpu * np.where(is_slower, 1 / parts, 1)


ModelPlacement = OnCpu | OnGpu


def placements(hardware: HardwareSpec) -> Iterator[ModelPlacement]:
    """The simplest first, so that it wins a tie."""
    yield OnCpu(hardware)
    if hardware.sockets > 1:
        yield OnCpu(hardware, sockets=hardware.sockets)
    for count in sorted({hardware.sockets, hardware.sockets * hardware.hosts} - {1}):
        yield OnCpu(hardware, ranks=count)
        yield OnCpu(hardware, instances=count)
    if hardware.gpu:
        yield from (kind(hardware, hardware.gpu) for kind in (OnGpu, Offloaded, LayerSplit))


def _state_bytes(cost: ModelCost, steps: StepTrace) -> int:
    return cost.weight_bytes + steps.peak_pages * cost.cache.page_bytes
