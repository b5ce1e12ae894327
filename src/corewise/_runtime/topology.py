"""The cores, caches and memory that this process may really use, which in a container is not the host's."""

import itertools
import math
import os
import platform
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from corewise._runtime.nodes import NumaNode, read_nodes
from corewise._runtime.sysfs import read_list, read_number, read_sysfs

# For when the system does not say: small enough that tiles sized by them fit nearly any CPU.
_FALLBACK_CACHE_BYTES = {1: 32 * 1024, 2: 512 * 1024}
_MOST_HYBRID_CORES = 64
_SLOW_CAPACITY = 0.8  # of the fastest core's; cores of one kind differ by less


@dataclass(frozen=True)
class Topology:
    cpu_name: str
    cores: tuple[
        tuple[int, ...], ...
    ]  # physical, the fast first; each as its logical CPUs in the affinity mask
    quota: float | None  # CPUs' worth of time that the control groups allow
    l1_bytes: int  # data cache per core
    l2_bytes: int  # per core, also where several share one
    memory_bytes: int  # what can still be allocated
    can_pin: bool
    sockets: tuple[frozenset[int], ...] = ()  # as logical CPUs, like the next two
    l3_groups: tuple[frozenset[int], ...] = ()
    slow_cpus: frozenset[int] = frozenset()
    nodes: tuple[NumaNode, ...] = ()  # all of the machine's; sub-NUMA clusters are several in one socket

    @cached_property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core)

    @property
    def local_nodes(self) -> list[NumaNode]:
        """The nodes of these cores, and those without CPUs that are nearest to them."""
        own = {node.id for node in self.nodes if node.cpus & self.cpus}
        return [node for node in self.nodes if node.nearest_cpu_nodes & own]

    def restricted_to(self, cpus: Set[int]) -> Self:
        cores = (tuple(cpu for cpu in core if cpu in cpus) for core in self.cores)
        return replace(self, cores=tuple(core for core in cores if core))

    def split_by(self, groups: Iterable[frozenset[int]]) -> list[Self]:
        """A part for each group of CPUs that has some of these cores, and one for any that are left."""
        parts, left = [], self.cpus
        for group in (*groups, self.cpus):
            if shared := group & left:
                parts.append(self.restricted_to(shared))
                left -= shared
        return parts

    @property
    def threads(self) -> int:
        """One per physical core, but never above the quota: a throttled thread stalls every barrier."""
        return max(1, min(len(self.cores), math.floor(self.quota or len(self.cores))))

    @property
    def threads_reason(self) -> str:
        if self.quota is not None and self.threads < len(self.cores):
            return f"a CPU quota of {self.quota:g} on {len(self.cores)} physical cores"
        return "one per physical core"


def detect_topology(root: Path = Path("/")) -> Topology:
    """Reads /sys and /proc under `root`, and asks psutil on systems that have neither."""
    cpus = root / "sys/devices/system/cpu"
    cores = _read_cores(cpus) if hasattr(os, "sched_getaffinity") else _guess_cores()
    # A CPU with two kinds of core numbers one kind first and the other last.
    caches = [_read_caches(cpus / f"cpu{core[0]}") for core in (cores[0], cores[-1])]
    quotas = [quota for group in _control_groups(root, "cpu") if (quota := _read_quota(group))]
    headrooms = [room for group in _control_groups(root, "memory") for room in _read_headrooms(group)]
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
    """Intel's efficiency cores have counters of their own. Other hybrids give each core a capacity."""
    if (atoms := read_list(root / "sys/devices/cpu_atom/cpus")) or len(cores) > _MOST_HYBRID_CORES:
        return atoms
    capacities = {
        core: read_number(root / f"sys/devices/system/cpu/cpu{core[0]}/cpu_capacity") or 0 for core in cores
    }
    least = _SLOW_CAPACITY * max(capacities.values())
    return frozenset(cpu for core in cores if capacities[core] < least for cpu in core)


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
    """Windows and macOS number a core's logical CPUs consecutively, and cores that have two come first."""
    import psutil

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
    import psutil

    return int(psutil.virtual_memory().available)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its visible ancestors, whose limits all apply."""
    memberships = re.findall(r"^\d+:([^:]*):(.*)", read_sysfs(root / "proc/self/cgroup"), re.MULTILINE)
    groups = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    version_1 = controller in groups  # a controller is in one version at a time, and version 2 has no name
    if (group := groups.get(controller if version_1 else "")) is None:
        return
    mounts = list(_mounts(root, controller if version_1 else None))
    below = [(point, group.relative_to(top)) for top, point in mounts if group.is_relative_to(top)]
    below = [(point, path) for point, path in below if ".." not in path.parts]
    # In a namespace the two files can name the group differently. What is mounted is then our own.
    for point, path in below or [(point, PurePosixPath()) for _, point in mounts]:
        yield from (point / ancestor for ancestor in (path, *path.parents))


def _mounts(root: Path, controller: str | None) -> Iterator[tuple[str, Path]]:
    """The topmost group and the folder of each mount of a version 1 controller or, for None, of version 2."""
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
    """The bytes left under each of a group's limits. Cached files count as free: the kernel drops them."""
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
