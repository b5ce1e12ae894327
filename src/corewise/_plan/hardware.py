"""What a machine is, as far as a prediction goes. Sizes are in bytes, and rates are for a second."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

_CORE_BANDWIDTH = 25e9
"""The most that one core reads, however much its socket could."""


class PeakOps(NamedTuple):
    """Operations, of which a multiply-add is two."""

    int8: float
    vector_int8: float
    """Without AMX, which attention and grouped formats do not use."""
    bf16: float
    fp32: float


PEAKS_PER_CYCLE = {
    "generic": PeakOps(16, 16, 8, 8),
    "neon": PeakOps(128, 128, 32, 32),
    "avx2": PeakOps(96, 96, 32, 32),
    "avx512": PeakOps(128, 128, 64, 64),
    "avxvnni": PeakOps(128, 128, 32, 32),
    "avx512vnni": PeakOps(256, 256, 64, 64),
    "amx": PeakOps(2048, 256, 1024, 64),
}
"""Of a core with two full-width vector units, or on Arm four."""


class MemorySpec(NamedTuple):
    name: str
    size: float
    bandwidth: float
    """As a loop that only reads would get it."""
    is_cache: bool = False
    """Whether it holds copies of what the other tiers hold, and so adds no room."""


class LinkSpec(NamedTuple):
    bandwidth: float
    """Nominal, in each direction."""
    latency_s: float


class GpuSpec(NamedTuple):
    name: str
    memory: MemorySpec
    bf16: float
    link: LinkSpec
    cards: int = 1
    """They take a step's layers in turn, so more of them add room but not speed."""


@dataclass(frozen=True, kw_only=True)
class HardwareSpec:
    """`cores`, `int8` and `memory` are those of one socket, and `sockets` those of one host."""

    name: str
    isa: str
    cores: int
    int8: float
    memory: tuple[MemorySpec, ...]
    sockets: int = 1
    socket_link: LinkSpec | None = None
    hosts: int = 1
    host_link: LinkSpec | None = None
    gpu: GpuSpec | None = None
    price: float | None = None
    source: str = ""
    derived: str = ""
    assumed: str = ""

    @property
    def peaks(self) -> PeakOps:
        per_cycle = PEAKS_PER_CYCLE[self.isa]
        return PeakOps(*(self.int8 * each / per_cycle.int8 for each in per_cycle))

    @property
    def room(self) -> float:
        return sum(tier.size for tier in self.memory if not tier.is_cache)

    def with_cores(self, cores: int) -> Self:
        """Only so many cores of each socket at work."""
        if cores >= self.cores:
            return self

        def slowed(tier: MemorySpec) -> MemorySpec:
            per_core = max(_CORE_BANDWIDTH, tier.bandwidth / self.cores)
            return tier._replace(bandwidth=min(tier.bandwidth, cores * per_core))

        int8 = self.int8 * cores / self.cores
        return replace(self, cores=cores, int8=int8, memory=tuple(map(slowed, self.memory)))
