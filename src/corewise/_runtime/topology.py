"""The cores, caches, NUMA nodes and memory that this process may use. Linux's are read here."""

import itertools
import math
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Literal, Self

import psutil

from corewise import _checks as check
from corewise._runtime import macos, windows
from corewise._runtime.system import Processors

MEMORY_VARIABLE = "COREWISE_MEMORY"

_LOCAL_DISTANCE, _REMOTE_DISTANCE = 10, 20  # ACPI SLIT defaults
_XEON_MAX_HBM_DISTANCE = 13

# For when the system does not say: small enough that tiles sized by them fit nearly any CPU.
_FALLBACK_CACHE_BYTES = {1: 32 * 1024, 2: 512 * 1024}
_MAX_HYBRID_CORES = 64
_SLOW_CAPACITY = 0.8  # of the fastest core's; cores of one kind differ by less


def read_sysfs(path: Path, limit_bytes: int = -1) -> str:
    """A small file of /sys or /proc. Empty where it is missing, as many are in sandboxes."""
    try:
        with path.open("rb", buffering=0) as file:
            return os.fsdecode(file.read(limit_bytes)).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    return int(text) if (text := read_sysfs(path)).isdecimal() else None


def read_list(path: Path) -> frozenset[int]:
    return parse_cpu_list(read_sysfs(path))


def parse_cpu_list(text: str) -> frozenset[int]:
    """Parses Linux's list format for CPUs and nodes, such as `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(each for first, last in spans for each in range(int(first), int(last or first) + 1))


def format_cpu_list(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: frozenset[int]  # regardless of the affinity mask; empty for HBM and CXL
    distances: Mapping[int, int]
    total_bytes: int
    available_bytes: int  # including the page cache, which the kernel can drop
    allowed: bool  # by the cpuset
    rated_bandwidth: int | None  # MB/s for reads by the nearest CPUs, if the firmware has an HMAT
    tier: int | None  # the kernel's memory tier; lower is faster
    cache_bytes: int  # of a memory-side cache, such as HBM in cache mode
    nearest_cpu_nodes: frozenset[int] = frozenset()  # itself, if it has CPUs
    kind: Literal["fast", "plain", "slow"] = "plain"  # relative to the memory of those nodes

    @property
    def is_usable(self) -> bool:
        return self.allowed and self.total_bytes > 0


def read_nodes(root: Path, cpu_name: str) -> tuple[NumaNode, ...]:
    """The online NUMA nodes. Empty on a system that does not report them."""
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
    return tuple(_with_locality(node, with_cpus, cpu_name) for node in nodes) if with_cpus else ()


def _read_node(folder: Path, id: int, online: list[int], allowed: bool, tier: int | None) -> NumaNode:
    kilobytes = {
        name: int(size) for name, size in re.findall(r"(\S+): +(\d+) kB", read_sysfs(folder / "meminfo"))
    }
    free = sum(
        kilobytes.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    )
    guesses = {other: _LOCAL_DISTANCE if other == id else _REMOTE_DISTANCE for other in online}
    # Access class 1 has only CPUs as initiators. Class 0, the only one in older kernels, may have a GPU.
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


def _with_locality(node: NumaNode, with_cpus: list[NumaNode], cpu_name: str) -> NumaNode:
    """Fills in `nearest_cpu_nodes` and `kind`, which depend on the other nodes."""
    if node.cpus:
        return replace(node, nearest_cpu_nodes=frozenset({node.id}))
    distance = min(other.distances[node.id] for other in with_cpus)
    nearest_cpu_nodes = [other for other in with_cpus if other.distances[node.id] == distance]
    kind: Literal["fast", "slow"] = "fast" if _is_faster(node, nearest_cpu_nodes[0], cpu_name) else "slow"
    return replace(node, nearest_cpu_nodes=frozenset(home.id for home in nearest_cpu_nodes), kind=kind)


def _is_faster(node: NumaNode, home: NumaNode, cpu_name: str) -> bool:
    """Whether a CPU-less node is HBM. Distances alone cannot tell: they model latency, not bandwidth."""
    if home.distances[node.id] >= _REMOTE_DISTANCE:  # a GPU's memory, however it is rated
        return False
    if re.search(r"Xeon.* Max ", cpu_name) and home.distances[node.id] <= _XEON_MAX_HBM_DISTANCE:
        return True
    if node.rated_bandwidth and home.rated_bandwidth:
        return node.rated_bandwidth > home.rated_bandwidth
    return node.tier is not None and home.tier is not None and node.tier < home.tier


@dataclass(frozen=True)
class Topology:
    """The hardware available to a process, within its affinity mask and cgroup limits."""

    cpu_name: str
    cores: tuple[tuple[int, ...], ...]
    """Physical cores, performance cores first. Each is its logical CPUs that are in the affinity mask."""
    quota: float | None  # the cgroup CPU quota, in CPUs
    l1_bytes: int  # data cache per core
    l2_bytes: int  # per core, also where several share one
    memory_bytes: int  # what can still be allocated
    can_pin: bool
    sockets: tuple[frozenset[int], ...] = ()  # sets of logical CPUs, as are the next two
    l3_groups: tuple[frozenset[int], ...] = ()
    slow_cpus: frozenset[int] = frozenset()
    nodes: tuple[NumaNode, ...] = ()  # all of the machine's; sub-NUMA clusters are several in one socket
    processor_groups: tuple[frozenset[int], ...] = ()  # Windows's, of up to 64 CPUs

    @cached_property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core)

    @property
    def local_nodes(self) -> list[NumaNode]:
        """The NUMA nodes of these cores, and the CPU-less nodes nearest to them."""
        own = {node.id for node in self.nodes if node.cpus & self.cpus}
        return [node for node in self.nodes if node.nearest_cpu_nodes & own]

    def restricted_to(self, cpus: Set[int]) -> Self:
        """The same machine with only these logical CPUs."""
        cores = (tuple(cpu for cpu in core if cpu in cpus) for core in self.cores)
        return replace(self, cores=tuple(core for core in cores if core))

    def split_by(self, groups: Iterable[frozenset[int]]) -> list[Self]:
        """One topology for each group of CPUs that overlaps these cores, and one for any cores left over."""
        parts, left = [], self.cpus
        for group in (*groups, self.cpus):
            if shared := group & left:
                parts.append(self.restricted_to(shared))
                left -= shared
        return parts

    def cache_domains(self) -> list[Self]:
        """These cores, cut wherever an L3 cache or a NUMA node ends."""
        by_node = self.split_by(node.cpus for node in self.nodes)
        return [part for node in by_node for part in node.split_by(self.l3_groups)]

    def spread(self, threads: int) -> list[tuple[int, ...]]:
        """A processor group for each thread, or nothing if there is only one.

        Before Windows 11, a process's threads all stay in one group unless they are moved.
        """
        groups = self.split_by(self.processor_groups)
        homes = [tuple(sorted(group.cpus)) for group in groups for _ in group.cores]
        return [homes[index * len(homes) // threads] for index in range(threads)] if groups[1:] else []

    @property
    def threads(self) -> int:
        """One per physical core, but never above the quota: a throttled thread stalls every barrier."""
        return max(1, min(len(self.cores), math.floor(self.quota or len(self.cores))))

    @property
    def threads_reason(self) -> str:
        if self.quota is not None and self.threads < len(self.cores):
            return f"a CPU quota of {self.quota:g} on {len(self.cores)} physical cores"
        return "one per physical core"


def detect_topology() -> Topology:
    """This machine's. `COREWISE_MEMORY` overrides the memory that the system reports."""
    if sys.platform == "win32":
        topology = topology_of(windows.describe_processors(), psutil.virtual_memory().available)
    elif sys.platform == "darwin":
        topology = topology_of(macos.describe_processors(), macos.available_bytes())
    else:
        topology = read_topology(Path("/"))
    if stated := os.environ.get(MEMORY_VARIABLE, "").strip():
        return replace(topology, memory_bytes=check.size(MEMORY_VARIABLE, stated))
    return topology


def topology_of(processors: Processors, memory_bytes: int) -> Topology:
    """For a system on which threads are not pinned, and memory is not bound."""
    return Topology(
        cpu_name=processors.name,
        cores=tuple(sorted(processors.cores, key=lambda core: core[0] in processors.slow_cpus)),
        quota=None,
        l1_bytes=processors.l1_bytes or _FALLBACK_CACHE_BYTES[1],
        l2_bytes=processors.l2_bytes or _FALLBACK_CACHE_BYTES[2],
        memory_bytes=memory_bytes,
        can_pin=False,
        sockets=processors.sockets,
        l3_groups=processors.l3_groups,
        slow_cpus=processors.slow_cpus,
        processor_groups=processors.groups,
    )


def read_topology(root: Path) -> Topology:
    """From /sys and /proc under `root`. What they lack is asked of psutil."""
    cpus = root / "sys/devices/system/cpu"
    cores = _read_cores(cpus) if hasattr(os, "sched_getaffinity") else _guess_cores()
    # A CPU with two kinds of core numbers one kind first and the other last.
    caches = [_read_caches(cpus / f"cpu{core[0]}") for core in (cores[0], cores[-1])]
    quotas = [quota for group in _cgroups(root, "cpu") if (quota := _read_quota(group))]
    headrooms = [room for group in _cgroups(root, "memory") for room in _read_headrooms(group)]
    name, slow = _read_cpu_name(root), _read_slow_cpus(root, cores)
    return Topology(
        cpu_name=name,
        cores=tuple(sorted(cores, key=lambda core: core[0] in slow)),
        quota=min(quotas, default=None),
        l1_bytes=min(cache[1] for cache in caches),
        l2_bytes=min(cache[2] for cache in caches),
        memory_bytes=max(0, min([_read_available_bytes(root), *headrooms])),
        can_pin=hasattr(os, "sched_setaffinity"),
        sockets=_read_groups(cpus, cores, "topology/core_siblings_list"),
        l3_groups=_read_groups(cpus, cores, "cache/index3/shared_cpu_list"),
        slow_cpus=slow,
        nodes=read_nodes(root, name),
    )


def _read_groups(cpus: Path, cores: tuple[tuple[int, ...], ...], file: str) -> tuple[frozenset[int], ...]:
    """The sets of CPUs that `file` lists. It is read once for each set, not for each CPU."""
    groups: list[frozenset[int]] = []
    for cpu, *_ in cores:
        if not any(cpu in group for group in groups):
            if not (group := read_list(cpus / f"cpu{cpu}" / file)):
                break
            groups.append(group)
    return tuple(groups)


def _read_slow_cpus(root: Path, cores: tuple[tuple[int, ...], ...]) -> frozenset[int]:
    """Efficiency cores. Intel lists them under the `cpu_atom` PMU; other hybrids report `cpu_capacity`."""
    if (atoms := read_list(root / "sys/devices/cpu_atom/cpus")) or len(cores) > _MAX_HYBRID_CORES:
        return atoms
    capacities = {
        core: read_number(root / f"sys/devices/system/cpu/cpu{core[0]}/cpu_capacity") or 0 for core in cores
    }
    threshold = _SLOW_CAPACITY * max(capacities.values())
    return frozenset(cpu for core in cores if capacities[core] < threshold for cpu in core)


def _read_cores(cpus: Path) -> tuple[tuple[int, ...], ...]:
    allowed = os.sched_getaffinity(0)
    cores: list[tuple[int, ...]] = []
    for cpu in sorted(allowed):
        if cpu in allowed:
            siblings = read_list(cpus / f"cpu{cpu}/topology/thread_siblings_list")
            cores.append(tuple(sorted(allowed & siblings | {cpu})))
            allowed = allowed - set(cores[-1])
    return tuple(cores)


def _guess_cores() -> tuple[tuple[int, ...], ...]:
    """For a system such as BSD: it is taken to number a core's logical CPUs consecutively."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    process = psutil.Process()
    allowed = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(logical))
    width, wider = divmod(logical, physical)
    starts = [core * width + min(core, wider) for core in range(physical + 1)]
    cores = (tuple(cpu for cpu in range(*span) if cpu in allowed) for span in itertools.pairwise(starts))
    return tuple(core for core in cores if core)


def _read_caches(cpu: Path) -> dict[int, int]:
    """This core's share of each level of data cache, in bytes."""
    sizes = dict(_FALLBACK_CACHE_BYTES)
    siblings = len(read_list(cpu / "topology/thread_siblings_list")) or 1
    for cache in cpu.glob("cache/index*"):
        level, size = (
            read_number(cache / "level"),
            re.fullmatch(r"([1-9]\d*)([KM])", read_sysfs(cache / "size")),
        )
        if level and size and read_sysfs(cache / "type") != "Instruction":
            sharers = len(read_list(cache / "shared_cpu_list")) // siblings or 1
            sizes[level] = int(size[1]) * (2**10 if size[2] == "K" else 2**20) // sharers
    return sizes


def _read_cpu_name(root: Path) -> str:
    # The kernel writes this file as it is read, slowly on a large machine; the first CPU is enough.
    name = re.search(r"^model name\s*: *(.+)", read_sysfs(root / "proc/cpuinfo", 1024), re.MULTILINE)
    return " ".join(name[1].split()) if name else platform.machine() or "unknown CPU"


def _read_available_bytes(root: Path) -> int:
    if kilobytes := re.search(r"^MemAvailable: *(\d+)", read_sysfs(root / "proc/meminfo"), re.MULTILINE):
        return int(kilobytes[1]) * 1024
    return int(psutil.virtual_memory().available)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, whose limits all apply."""
    memberships = re.findall(r"^\d+:([^:]*):(.*)", read_sysfs(root / "proc/self/cgroup"), re.MULTILINE)
    groups = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    version_1 = controller in groups  # a controller is in one version at a time, and version 2 has no name
    if (group := groups.get(controller if version_1 else "")) is None:
        return
    mounts = list(_mounts(root, controller if version_1 else None))
    below = [(point, group.relative_to(top)) for top, point in mounts if group.is_relative_to(top)]
    below = [(point, path) for point, path in below if ".." not in path.parts]
    # In a namespace the two files can name the group differently. The mount's root is then our cgroup.
    for point, path in below or [(point, PurePosixPath()) for _, point in mounts]:
        yield from (point / ancestor for ancestor in (path, *path.parents))


def _mounts(root: Path, controller: str | None) -> Iterator[tuple[str, Path]]:
    """The root cgroup and mount point of each mount of a cgroup v1 controller or, for None, of cgroup v2."""
    for line in read_sysfs(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, point = (_unescape(field) for field in mount.split(" ")[3:5])
            yield top, root / point.lstrip("/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read_quota(group: Path) -> float | None:
    text = read_sysfs(group / "cpu.max") or " ".join(
        read_sysfs(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")
    )
    limit = re.fullmatch(r"(\d+) ([1-9]\d*)", text)  # no limit is "max" in version 2, and -1 in version 1
    return int(limit[1]) / int(limit[2]) if limit else None


def _read_headrooms(group: Path) -> list[int]:
    """The bytes left under each of a cgroup's memory limits. The page cache counts as free."""
    stat = {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", read_sysfs(group / "memory.stat"))}
    if (used := read_number(group / "memory.current")) is not None:
        limits = [read_number(group / "memory.max"), read_number(group / "memory.high")]
        reclaimable = ["active_file", "inactive_file", "slab_reclaimable"]
    else:
        used = read_number(group / "memory.usage_in_bytes") or 0
        limits = [read_number(group / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
        reclaimable = ["total_active_file", "total_inactive_file"]
    held = max(0, used - sum(stat.get(key, 0) for key in reclaimable))
    return [limit - held for limit in limits if limit is not None]
