"""Divides a machine between processes: the ranks of one model, or instances of it."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from corewise import _checks as check
from corewise._runtime.placement import best_sockets, choose_cores, place
from corewise._runtime.sysfs import format_cpu_list
from corewise._runtime.topology import Topology
from corewise._runtime.wishes import POLICIES, check_cores, check_numa

T = TypeVar("T")

MAX_PLACES = 1024


class Partition(NamedTuple):
    """The first three are keywords of `LLM` and `place`."""

    cores: str | None  # None on a system that cannot pin
    numa: str
    threads: int
    memory_bytes: int  # its share of the memory that it would find available
    oversubscribed: bool  # whether it takes turns on its cores with other places

    @property
    def flags(self) -> list[str]:
        cores = ["--cores", self.cores] if self.cores else []
        return [*cores, "--numa", self.numa, "--threads", str(self.threads)]


def partition_machine(
    machine: Topology, count: int | str = "auto", *, cores: object = None, numa: object = "auto"
) -> list[Partition]:
    """`count` places within `cores` and `numa`. With `auto`, one for each NUMA node that has cores.

    Cuts fall between sockets, then nodes, then L3 caches. With fewer places than sockets, each has one
    socket unless the keywords ask for more. With more places than cores, each has one thread and is crowded.
    """
    cores, numa = check_cores(cores), check_numa(numa)
    whole, _ = choose_cores(machine, cores, numa)
    by_node = [node.cpus for node in whole.nodes]
    if count == "auto":
        count = min(len(whole.split_by(by_node)), whole.threads)
    count = check.integer("The number of processes", count, 1, MAX_PLACES)
    if cores is None and numa == "auto" and count < len(sockets := best_sockets(whole)):
        whole = whole.restricted_to({cpu for socket in sockets[:count] for cpu in socket.cpus})
    parts = _cut(whole, count, [whole.sockets, by_node])
    names = [format_cpu_list(part.cpus) if machine.can_pin else None for part in parts]
    nodes = [_numa_of(machine, name, numa) for name in names]
    rooms = [place(machine, cores=name, numa=its).topology for name, its in zip(names, nodes, strict=True)]
    most_threads = max(1, math.floor(whole.quota / count)) if whole.quota else len(whole.cores)
    places = []
    for part, name, its_nodes, room in zip(parts, names, nodes, rooms, strict=True):
        shares_cores = parts.count(part) > 1
        threads = 1 if shares_cores else min(len(part.cores), most_threads)
        memory_bytes = min(room.memory_bytes // nodes.count(its_nodes), machine.memory_bytes // count)
        places.append(
            Partition(name, its_nodes, threads, memory_bytes, shares_cores or count > whole.threads)
        )
    return places


def _numa_of(machine: Topology, cores: str | None, numa: str) -> str:
    """A place keeps to its own nodes, so that no two count on the same memory, if the system will bind."""
    placement = place(machine, cores=cores, numa=numa)
    allowed = {node.id for tier in placement.tiers for node in tier}
    own = allowed & {node.id for node in placement.topology.local_nodes}
    if numa == "interleave" or not own or (own == allowed and numa in POLICIES):
        return numa
    return format_cpu_list(own)


def _cut(whole: Topology, count: int, levels: Sequence[Sequence[frozenset[int]]]) -> list[Topology]:
    if not levels:
        return _cut_cores(whole, count)
    groups = whole.split_by(levels[0])
    if count < len(groups):
        return [
            whole.restricted_to({cpu for each in run for cpu in each.cpus}) for run in _runs(groups, count)
        ]
    shares = [1] * len(groups)
    for _ in range(count - len(groups)):
        shares[max(range(len(groups)), key=lambda i: len(groups[i].cores) / (shares[i] + 1))] += 1
    return [
        part for group, share in zip(groups, shares, strict=True) for part in _cut(group, share, levels[1:])
    ]


def _cut_cores(whole: Topology, count: int) -> list[Topology]:
    """Each part gets its share of the fast cores, and of the slow."""
    if count > len(whole.cores):
        return [whole] * count
    cores = [core for group in whole.split_by(whole.l3_groups) for core in group.cores]
    fast = _runs([core for core in cores if core[0] not in whole.slow_cpus], count)
    slow = _runs([core for core in reversed(cores) if core[0] in whole.slow_cpus], count)[::-1]
    return [
        whole.restricted_to({cpu for core in a + b for cpu in core}) for a, b in zip(fast, slow, strict=True)
    ]


def _runs(items: list[T], count: int) -> list[list[T]]:
    """Consecutive and nearly equal, the longer first."""
    size, longer = divmod(len(items), count)
    ends = accumulate((size + (index < longer) for index in range(count)), initial=0)
    return [items[start:end] for start, end in pairwise(ends)]
