"""NUMA nodes: their CPUs, their memory, how far apart they are, and which memory is fast."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from corewise._runtime.sysfs import parse_cpu_list, read_list, read_number, read_sysfs

_LOCAL_DISTANCE, _REMOTE_DISTANCE = 10, 20  # ACPI's, for a node itself and for any other if nothing is known
_XEON_MAX_HBM_DISTANCE = 13


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: frozenset[int]  # all of them, in the affinity mask or not; none for HBM and CXL
    distances: Mapping[int, int]
    total_bytes: int
    available_bytes: int  # cached files count, since the kernel drops them
    allowed: bool  # by the cpuset
    rated_bandwidth: int | None  # MB/s for reads by the nearest CPUs, if the firmware has an HMAT
    tier: int | None  # the kernel's; less is faster
    cache_bytes: int  # of memory that caches this node's, as HBM does in cache mode
    nearest_cpu_nodes: frozenset[int] = frozenset()  # the nodes whose CPUs are nearest
    kind: Literal["fast", "plain", "slow"] = "plain"  # beside the memory of those nodes

    @property
    def is_usable(self) -> bool:
        return self.allowed and self.total_bytes > 0


def read_nodes(root: Path, cpu_name: str) -> tuple[NumaNode, ...]:
    """None on a system that does not tell."""
    folder = root / "sys/devices/system/node"
    online = sorted(read_list(folder / "online"))
    mems = re.search(r"^Mems_allowed_list:(.*)", read_sysfs(root / "proc/self/status"), re.MULTILINE)
    allowed = parse_cpu_list(mems[1]) if mems else frozenset(online)
    tiers = {
        node: int(tier.name.removeprefix("memory_tier"))
        for tier in root.glob("sys/devices/virtual/memory_tiering/memory_tier[0-9]*")
        for node in read_list(tier / "nodelist")
    }
    nodes = [_read_node(folder / f"node{id}", id, online, id in allowed, tiers.get(id)) for id in online]
    with_cpus = [node for node in nodes if node.cpus]
    return tuple(_housed(node, with_cpus, cpu_name) for node in nodes) if with_cpus else ()


def _read_node(folder: Path, id: int, online: list[int], allowed: bool, tier: int | None) -> NumaNode:
    kilobytes = {
        name: int(size) for name, size in re.findall(r"(\S+): +(\d+) kB", read_sysfs(folder / "meminfo"))
    }
    free = sum(
        kilobytes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    )
    guesses = {other: _LOCAL_DISTANCE if other == id else _REMOTE_DISTANCE for other in online}
    # Class 1 is rated from CPUs. Class 0, which older kernels have alone, may be from a GPU.
    ratings = (read_number(folder / f"access{each}/initiators/read_bandwidth") for each in (1, 0))
    return NumaNode(
        id=id,
        cpus=read_list(folder / "cpulist"),
        distances=guesses
        | dict(zip(online, map(int, read_sysfs(folder / "distance").split()), strict=False)),
        total_bytes=kilobytes.get("MemTotal", 0) * 1024,
        available_bytes=free * 1024,
        allowed=allowed,
        rated_bandwidth=next(filter(None, ratings), None),
        tier=tier,
        cache_bytes=read_number(folder / "memory_side_cache/index1/size") or 0,
    )


def _housed(node: NumaNode, with_cpus: list[NumaNode], cpu_name: str) -> NumaNode:
    if node.cpus:
        return replace(node, nearest_cpu_nodes=frozenset({node.id}))
    distance = min(other.distances[node.id] for other in with_cpus)
    nearest_cpu_nodes = [other for other in with_cpus if other.distances[node.id] == distance]
    kind: Literal["fast", "slow"] = "fast" if _is_faster(node, nearest_cpu_nodes[0], cpu_name) else "slow"
    return replace(node, nearest_cpu_nodes=frozenset(home.id for home in nearest_cpu_nodes), kind=kind)


def _is_faster(node: NumaNode, home: NumaNode, cpu_name: str) -> bool:
    """Distances stand for latency, in which HBM is no better than DDR, so they alone cannot tell."""
    if home.distances[node.id] >= _REMOTE_DISTANCE:  # a GPU's memory, however it is rated
        return False
    if re.search(r"Xeon.* Max ", cpu_name) and home.distances[node.id] <= _XEON_MAX_HBM_DISTANCE:
        return True
    if node.rated_bandwidth and home.rated_bandwidth:
        return node.rated_bandwidth > home.rated_bandwidth
    return node.tier is not None and home.tier is not None and node.tier < home.tier
