"""Hardware as the planner sees it, and the TOML that describes it: a user's file or a preset.

Sizes are in bytes, and rates are per second.
"""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from corewise import _checks as check
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._files import is_file, read_text

_CORE_BANDWIDTH = 25e9
"""The most that one core reads, however much its socket could."""
_GPU_DISPATCH_S = 15e-6
_PACKED_INT8_PER_BF16 = 0.15


class PeakOps(NamedTuple):
    """Peak operations for each type of arithmetic. A multiply-add counts as two."""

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
"""Per core and cycle, with two full-width vector units, or four on Arm."""


class MemorySpec(NamedTuple):
    name: str
    size: float
    bandwidth: float
    """Sustained read bandwidth."""
    is_cache: bool = False
    """A cache holds copies of the other tiers' data, so it adds no capacity."""


class LinkSpec(NamedTuple):
    bandwidth: float
    """Nominal, in each direction."""
    latency_s: float


class GpuSpec(NamedTuple):
    name: str
    memory: MemorySpec
    bf16: float
    link: LinkSpec
    cards: int
    """Layers are split between the cards, so more of them add capacity but not speed."""
    int8: float
    """The peak of packed integer dot products, which corewise uses in place of matrix units."""
    dispatch_s: float = _GPU_DISPATCH_S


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
        """The same machine with at most this many cores of each socket in use."""
        if cores >= self.cores:
            return self

        def slowed(tier: MemorySpec) -> MemorySpec:
            per_core = max(_CORE_BANDWIDTH, tier.bandwidth / self.cores)
            return tier._replace(bandwidth=min(tier.bandwidth, cores * per_core))

        int8 = self.int8 * cores / self.cores
        return replace(self, cores=cores, int8=int8, memory=tuple(map(slowed, self.memory)))


# The TOML format.
_MAX_FILE_BYTES = 100_000
_SUSTAINED = 0.76
"""Sustained DRAM read bandwidth, as a share of the channels' nominal rate."""

_BYTES = {"MB": 1e6, "GB": 1e9, "TB": 1e12, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_BANDWIDTH = {f"{unit}/s": size for unit, size in _BYTES.items()}
_LINK_RATE = _BANDWIDTH | {"Mbit/s": 1e6 / 8, "Gbit/s": 1e9 / 8}
_OPERATIONS = {"GOP/s": 1e9, "TOP/s": 1e12, "TOPS": 1e12, "GFLOPS": 1e9, "TFLOPS": 1e12}
_CLOCK = {"MHz": 1e6, "GHz": 1e9}
_TIME = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3}
_QUANTITY = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([^\s\d.,]\S*)\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")

_NOTES = ("source", "derived", "assumed")
_KEYS = (
    "base", "name", "price", "isa", "cores", "clock", "int8", "memory",
    "sockets", "socket_link", "hosts", "host_link", "gpu", *_NOTES,
)  # fmt: skip


class _Table(ConfigReader):
    """A TOML table of a hardware file."""

    @classmethod
    def of(cls, members: object, where: str, *keys: str) -> Self:
        """It may have only these keys."""
        if not isinstance(members, dict):
            raise check.invalid(where, members, f"a table of {', '.join(keys)}")
        check.known_keys(where, members, keys)
        return cls(members, where)

    def either(self, first: str, second: str) -> str:
        if (first in self) == (second in self):
            raise CorewiseError(f"{self.source} must have either {first} or {second}, and only one of them.")
        return first if first in self else second

    def line(self, key: str, default: str) -> str:
        name, value = self.entry(key, default)
        if not isinstance(value, str) or _CONTROL.search(value):
            raise check.invalid(name, value, "text with no control characters")
        return " ".join(value.split())

    def quantity(self, key: str, units: Mapping[str, float], default: str | None = None) -> float:
        """Case matters, as it does between Gb and GB."""
        name, value = self.entry(key, default)
        match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
        if not match or not float(match[1]):
            raise check.invalid(
                name, value, f"a number above zero and a unit ({', '.join(units)}), in quotes"
            )
        if match[2] not in units:
            raise CorewiseError(f"{name} has the unit {match[2][:20]!r}. Use one of {', '.join(units)}.")
        return float(match[1]) * units[match[2]]


@cache
def hardware_presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("machines.toml").read_text(encoding="utf-8"))


def open_hardware(name: str) -> HardwareSpec:
    """A file, or else a preset."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)
    if not is_file(path) and name.lower() in hardware_presets():
        return parse_hardware({"base": name.lower()}, name.lower(), name.lower())
    if not is_file(path) and path.suffix.lower() != ".toml":
        raise CorewiseError(
            f"The hardware {name!r:.200} is neither a file nor a preset. Name a TOML file, here, all, "
            f"or one of {', '.join(hardware_presets())}."
        )
    try:
        members = tomllib.loads(read_text(path, _MAX_FILE_BYTES))
    except (ValueError, RecursionError) as error:
        raise CorewiseError(f"{name} is not valid TOML ({error}). Correct it.") from None
    return parse_hardware(members, name, path.stem)


def parse_hardware(members: dict[str, Any], where: str, name: str) -> HardwareSpec:
    table = _Table.of(_with_base(members, where), where, *_KEYS)
    isa, cores = table.choice("isa", PEAKS_PER_CYCLE), table.integer("cores", high=4096)
    sockets, hosts = (table.integer(key, 1, high=1024) for key in ("sockets", "hosts"))
    if table.either("clock", "int8") == "int8":
        int8 = table.quantity("int8", _OPERATIONS)
    else:
        int8 = cores * table.quantity("clock", _CLOCK) * PEAKS_PER_CYCLE[isa].int8
    source, derived, assumed = (table.line(key, "") for key in _NOTES)
    return HardwareSpec(
        name=table.line("name", name) or name,
        isa=isa,
        cores=cores,
        int8=int8,
        memory=_memory(*table.entry("memory")),
        sockets=sockets,
        socket_link=_link(*table.entry("socket_link")) if sockets > 1 or "socket_link" in table else None,
        hosts=hosts,
        host_link=_link(*table.entry("host_link")) if hosts > 1 or "host_link" in table else None,
        gpu=_gpu(*table.entry("gpu")) if "gpu" in table else None,
        price=check.number(*table.entry("price"), 0, 1e15, above_low=True) if "price" in table else None,
        source=source,
        derived=derived,
        assumed=assumed,
    )


def _with_base(members: dict[str, Any], where: str) -> dict[str, Any]:
    """Merges in the `base` preset. A key replaces the preset's value, but notes are appended."""
    if "base" not in members:
        return members
    presets = hardware_presets()
    base = _with_base(presets[check.choice(f"{where}: base", members["base"], presets)], where)
    if "clock" in members or "int8" in members:
        base = {key: value for key, value in base.items() if key not in ("clock", "int8")}
    elif "int8" in base and ("cores" in members or "isa" in members):
        raise CorewiseError(f"{where} changes its base's cores or isa, so it must give clock or int8 too.")
    notes = {key: f"{base[key]} {members[key]}" for key in _NOTES if key in base and key in members}
    return base | members | notes


def _memory(where: str, value: object) -> tuple[MemorySpec, ...]:
    tiers = []
    for number, members in enumerate(value if isinstance(value, list) else [value], 1):
        table = _Table.of(
            members, f"{where} {number}", "name", "size", "bandwidth", "nominal_bandwidth", "cache"
        )
        tiers.append(_tier(table, "memory")._replace(is_cache=table.flag("cache", False)))
    if all(tier.is_cache for tier in tiers):
        raise CorewiseError(f"{where} has no tier that is not a cache. Add one.")
    return tuple(sorted(tiers, key=lambda tier: -tier.bandwidth))


def _tier(table: _Table, name: str) -> MemorySpec:
    key = table.either("bandwidth", "nominal_bandwidth")
    bandwidth = table.quantity(key, _BANDWIDTH) * (1 if key == "bandwidth" else _SUSTAINED)
    return MemorySpec(table.line("name", name), table.quantity("size", _BYTES), bandwidth)


def _link(where: str, members: object) -> LinkSpec:
    table = _Table.of(members, where, "bandwidth", "latency")
    return LinkSpec(table.quantity("bandwidth", _LINK_RATE), table.quantity("latency", _TIME))


def _gpu(where: str, members: object) -> GpuSpec:
    table = _Table.of(
        members, where, "name", "size", "bandwidth", "nominal_bandwidth", "bf16", "int8", "link", "count"
    )
    memory, cards = _tier(table, "GPU"), table.integer("count", 1, high=1024)
    bf16 = table.quantity("bf16", _OPERATIONS)
    int8 = table.quantity("int8", _OPERATIONS) if "int8" in table else bf16 * _PACKED_INT8_PER_BF16
    return GpuSpec(memory.name, memory, bf16, _link(*table.entry("link")), cards, int8)
