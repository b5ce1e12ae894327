"""The ways to put a model on a machine. corewise runs those on the CPU; the others are for comparison."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from corewise._graph import buffer_bytes
from corewise._plan.demand import ModelCost
from corewise._plan.hardware import GpuSpec, HardwareSpec
from corewise._plan.roofline import (
    StepTime,
    all_reduce_s,
    bytes_read,
    cpu_device,
    gpu_device,
    overlapped,
    transfer_s,
)
from corewise._plan.schedule import StepTrace

_GPU_ROOM = 0.9
"""Of a GPU's memory, what its driver and its allocator leave."""


@dataclass(frozen=True)
class OnCpu:
    """`instances` copies of the model, each split over `ranks` teams, each of which has `sockets`."""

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
        """For each rank."""
        return self.sockets * self.hardware.room

    def time(self, demand: ModelCost, steps: StepTrace) -> StepTime:
        hardware, ranks = self.hardware, self.ranks
        resident = demand.weight_bytes / ranks + steps.peak_pages * demand.page_bytes * demand.kv_share(ranks)
        time = cpu_device(hardware, self.sockets).time(demand.traffic(steps, ranks), resident)
        if ranks == 1:
            return time
        local, sums = min(ranks, hardware.sockets), demand.exchanges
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
        return _GPU_ROOM * self.gpu.cards * self.gpu.memory.size

    def time(self, demand: ModelCost, steps: StepTrace) -> StepTime:
        return gpu_device(self.gpu).time(demand.traffic(steps), _state_bytes(demand, steps))


@dataclass(frozen=True)
class _Spilling(OnGpu):
    """What the GPU cannot hold lies in the memory of the socket that it hangs on."""

    @property
    def room(self) -> float:
        return super().room + self.hardware.room

    def share_on_gpu(self, demand: ModelCost, steps: StepTrace) -> float:
        spare = super().room - buffer_bytes(demand.shape.graph, int(steps.tokens.max()))
        return min(1, max(0, spare) / _state_bytes(demand, steps))


@dataclass(frozen=True)
class Offloaded(_Spilling):
    """The GPU computes everything, and fetches the rest for every step while it does."""

    kind: ClassVar = "offload"
    label: ClassVar = "GPU with offloading"

    def time(self, demand: ModelCost, steps: StepTrace) -> StepTime:
        own = super().time(demand, steps)
        fetched = (1 - self.share_on_gpu(demand, steps)) * bytes_read(demand.traffic(steps))
        waiting = overlapped(own.total, transfer_s(self.gpu.link, fetched)) - own.total
        return replace(own, link=waiting)


@dataclass(frozen=True)
class LayerSplit(_Spilling):
    """Each computes the layers that it holds, one after the other. Only activations cross the link."""

    kind: ClassVar = "split"
    label: ClassVar = "CPU-GPU layer split"

    def time(self, demand: ModelCost, steps: StepTrace) -> StepTime:
        graph = demand.shape.graph
        share = math.floor(self.share_on_gpu(demand, steps) * len(graph.attentions)) / len(graph.attentions)
        on_gpu = super().time(demand, steps) * share
        if share == 1:
            return on_gpu
        rest = [kind.scaled(1 - share) for kind in demand.traffic(steps)]
        resident = min(self.hardware.room, _state_bytes(demand, steps) * (1 - share))
        crossing = StepTime(link=transfer_s(self.gpu.link, 4 * steps.tokens * graph.head.matrix.width))
        return on_gpu + crossing + cpu_device(self.hardware).time(rest, resident)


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


def _state_bytes(demand: ModelCost, steps: StepTrace) -> int:
    return demand.weight_bytes + steps.peak_pages * demand.page_bytes
