"""CPU affinity and NUMA policy: the `cores` and `numa` options, and a machine's partition among processes."""

import logging
import math
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._runtime import mempolicy as binding
from corewise._runtime.mempolicy import MemoryPolicy, PolicyMode
from corewise._runtime.topology import NumaNode, Topology, format_cpu_list, parse_cpu_list

POLICIES = ("auto", "interleave", "off")
_MAX_CPU = 8191  # Linux can be built for no more CPUs
_SPAN = re.compile(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", re.ASCII)

Tier: TypeAlias = tuple[NumaNode, ...]
"""NUMA nodes with the same access cost from a team's cores."""

_log = logging.getLogger("corewise")

T = TypeVar("T")

MAX_PARTITIONS = 1024


def check_cores(value: object) -> str | None:
    if value is None:
        return None
    return _check_cpu_list("cores", value, "CPU numbers such as '0-15,32' (for how many, use threads)")


def check_numa(value: object) -> str:
    if isinstance(value, str) and value in POLICIES:
        return value
    nodes = [value] if type(value) is int else value
    return _check_cpu_list("numa", nodes, f"{', '.join(POLICIES)} or node numbers such as '0' or '0-3,8'")


def _check_cpu_list(name: str, value: object, wanted: str) -> str:
    """Normalizes a string or a collection of numbers to Linux's list format."""
    if isinstance(value, str):
        spans = [_SPAN.fullmatch(span) for span in set(value.split(",", _MAX_CPU))]
        if all(span and int(span[1]) <= int(span[2] or span[1]) <= _MAX_CPU for span in spans):
            return format_cpu_list(parse_cpu_list("".join(value.split())))
    elif isinstance(value, Collection) and not isinstance(value, bytes) and len(value):
        return format_cpu_list(check.integer(f"each of {name}", each, 0, _MAX_CPU) for each in value)
    raise check.invalid(name, value, wanted)


@dataclass(frozen=True)
class Placement:
    """The cores that a thread team runs on, and the NUMA nodes that its memory comes from."""

    topology: Topology  # only the cores and the memory that may be used
    tiers: tuple[Tier, ...]  # the fastest first; none if memory is left to the system
    cores: str | None  # as the caller gave it, as is `numa`
    numa: str
    confines: bool  # whether some CPUs of the affinity mask are left out
    cores_reason: str
    memory_reason: str

    @property
    def policy(self) -> MemoryPolicy:
        """The memory policy for hot data: the fastest tier, interleaved if that has several nodes."""
        nodes = frozenset(node.id for node in self.tiers[0])
        if len(nodes) > 1:
            return MemoryPolicy(PolicyMode.INTERLEAVE, nodes)
        return MemoryPolicy(
            PolicyMode.PREFERRED if self.numa in POLICIES or self.tiers[1:] else PolicyMode.BIND, nodes
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Sets the calling thread's affinity and memory policy in the block. New threads keep them."""
        with ExitStack() as undo:
            if sys.platform == "linux":  # also undoes `Team.pin_leader`
                undo.callback(_restore_affinity, os.sched_getaffinity(0))
            if self.confines and sys.platform == "linux":
                with self._binding_errors(explicit=self.cores is not None or self.numa not in POLICIES):
                    os.sched_setaffinity(0, self.topology.cpus)
            if self.tiers:
                with self._binding_errors(explicit=self.numa != "auto"):
                    policy = binding.thread_policy()
                    binding.set_thread_policy(self.policy)
                    undo.callback(binding.set_thread_policy, policy)
            yield

    @contextmanager
    def _binding_errors(self, *, explicit: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if explicit:
                raise _binding_error(error) from error
            _log.info(f"Running without CPU or NUMA binding, which the system refused ({error.strerror}).")


def place(
    machine: Topology, *, cores: object = None, numa: object = "auto", threads: int | None = None
) -> Placement:
    """Resolves `cores` and `numa`. Explicit values are honoured or refused; defaults fall back silently."""
    cores, numa = check_cores(cores), check_numa(numa)
    team, cores_reason = choose_cores(machine, cores, numa)
    if cores is None and numa == "auto" and machine.can_pin:
        team, cores_reason = _default_cores(machine, threads)
    nodes, binds, memory_reason = _choose_nodes(machine, numa)
    if len(nodes) < sum(node.total_bytes > 0 for node in machine.nodes):
        free_bytes = sum(node.available_bytes for node in nodes)
        team = replace(team, memory_bytes=min(team.memory_bytes, free_bytes))
    tiers = _tiers(team, nodes) if binds else ()
    return Placement(team, tiers, cores, numa, team.cpus != machine.cpus, cores_reason, memory_reason)


def choose_cores(machine: Topology, cores: str | None, numa: str) -> tuple[Topology, str]:
    """Every core that `cores` and `numa` allow, and the reason for `doctor` to show."""
    if cores is not None:
        if not machine.can_pin:
            raise CorewiseError("This system cannot keep threads on given cores. Leave cores out.")
        if missing := parse_cpu_list(cores) - machine.cpus:
            raise CorewiseError(
                f"cores names CPU {format_cpu_list(missing)}, but this process may use only "
                f"{format_cpu_list(machine.cpus)}. Choose among those."
            )
        return machine.restricted_to(parse_cpu_list(cores)), "set by cores"
    if numa in POLICIES:
        return machine, "all that this process may use"
    nearest_cpu_nodes = {home for node in named_nodes(machine, numa) for home in node.nearest_cpu_nodes}
    if cpus := machine.cpus & {
        cpu for node in machine.nodes if node.id in nearest_cpu_nodes for cpu in node.cpus
    }:
        return machine.restricted_to(cpus), f"those of node {numa}"
    raise CorewiseError(
        f"This process may use none of the CPUs of node {numa}. Choose another node, or name the cores too."
    )


def named_nodes(machine: Topology, numa: str) -> list[NumaNode]:
    """The nodes that `numa` lists or, for a policy, all whose memory may be used."""
    usable = {node.id: node for node in machine.nodes if node.is_usable}
    if not usable and numa not in ("auto", "off"):
        raise CorewiseError(f"numa is {numa!r}, but this system reports no NUMA nodes. Leave numa out.")
    if missing := parse_cpu_list(numa) - set(usable):
        raise CorewiseError(
            f"numa names node {format_cpu_list(missing)}, but this process may use the memory only of node "
            f"{format_cpu_list(usable)}. Choose among those."
        )
    return [usable[id] for id in sorted(parse_cpu_list(numa) or usable)]


def best_sockets(machine: Topology) -> list[Topology]:
    """Sockets by core count and then by free memory, so that a second process picks another socket."""

    def preference(socket: Topology) -> tuple[int, int]:
        return len(socket.cores), sum(node.available_bytes for node in socket.local_nodes if node.is_usable)

    return sorted(machine.split_by(machine.sockets), key=preference, reverse=True)


def _default_cores(machine: Topology, threads: int | None) -> tuple[Topology, str]:
    sockets = best_sockets(machine)
    totals = accumulate(len(socket.cores) for socket in sockets)
    count = next((count for count, total in enumerate(totals, 1) if total >= (threads or 1)), len(sockets))
    team = machine.restricted_to({cpu for socket in sockets[:count] for cpu in socket.cpus})
    if team.cpus & team.slow_cpus:
        fast = team.restricted_to(team.cpus - team.slow_cpus)
        if len(fast.cores) >= (threads or team.threads):
            return fast, "the fast ones, which are enough for the threads"
    if count > 1:
        return team, f"{count} sockets, since {threads} threads do not fit on fewer"
    if sockets[1:]:
        return team, f"one socket of {len(sockets)}, since a team that spans them waits for their link"
    return team, "all that this process may use"


def _choose_nodes(machine: Topology, numa: str) -> tuple[list[NumaNode], bool, str]:
    """The nodes that may be used, whether to bind to them, and why."""
    nodes, is_explicit = named_nodes(machine, numa), numa not in ("auto", "off")
    has_choice = sum(node.is_usable for node in machine.nodes) > 1
    if not has_choice and not is_explicit:  # no call is made, since some sandboxes end a process that tries
        return nodes, False, "there is only one node to use"
    try:
        inherited = binding.thread_policy()
    except OSError as error:
        if is_explicit and has_choice:
            raise _binding_error(error) from error
        return nodes, False, f"the system refuses {error.strerror}"
    if is_explicit:
        return nodes, True, "set by numa"
    if inherited.is_strict:
        nodes = [node for node in nodes if node.id in inherited.nodes] or nodes
    if numa == "off":
        return nodes, False, "numa is off"
    if inherited != MemoryPolicy():
        return nodes, False, "this process was started with a memory policy"
    return nodes, True, "the fastest that is local comes first"


def _tiers(team: Topology, nodes: list[NumaNode]) -> tuple[Tier, ...]:
    """Groups nodes by access cost from the team's cores, cheapest first."""
    local = {node.id for node in team.local_nodes}
    cpu_nodes = [node for node in team.nodes if node.cpus & team.cpus] or team.nodes

    def cost(node: NumaNode) -> tuple[int, bool]:
        if node.id in local and node.kind != "slow":
            return 0, node.kind != "fast"
        return min(home.distances[node.id] for home in cpu_nodes), node.kind == "slow"

    return tuple(tuple(tier) for _, tier in groupby(sorted(nodes, key=cost), cost))


def _restore_affinity(cpus: set[int]) -> None:
    if sys.platform == "linux" and os.sched_getaffinity(0) != cpus:
        with suppress(OSError):  # the cpuset has lost them all meanwhile
            os.sched_setaffinity(0, cpus)


def _binding_error(error: OSError) -> CorewiseError:
    return CorewiseError(
        f"The system refused the placement that cores or numa asks for ({error.strerror}). "
        "Leave them out or, in a container, grant SYS_NICE."
    )


class Partition(NamedTuple):
    """One process's share of a machine. The first three fields are keywords of `LLM` and `place`."""

    cores: str | None  # None on a system that cannot pin
    numa: str
    threads: int
    memory_bytes: int  # its share of the memory that it would find available
    oversubscribed: bool  # whether it shares cores with other partitions

    @property
    def flags(self) -> list[str]:
        cores = ["--cores", self.cores] if self.cores else []
        return [*cores, "--numa", self.numa, "--threads", str(self.threads)]


def partition_machine(
    machine: Topology, count: int | str = "auto", *, cores: object = None, numa: object = "auto"
) -> list[Partition]:
    """`count` partitions within `cores` and `numa`. With `auto`, one for each NUMA node that has cores.

    Boundaries follow sockets, then nodes, then L3 caches. With fewer partitions than sockets, each gets one
    socket unless the keywords ask for more. With more partitions than cores, each has one thread.
    """
    cores, numa = check_cores(cores), check_numa(numa)
    allowed, _ = choose_cores(machine, cores, numa)
    by_node = [node.cpus for node in allowed.nodes]
    if count == "auto":
        count = min(len(allowed.split_by(by_node)), allowed.threads)
    count = check.integer("The number of processes", count, 1, MAX_PARTITIONS)
    if cores is None and numa == "auto" and count < len(sockets := best_sockets(allowed)):
        allowed = allowed.restricted_to({cpu for socket in sockets[:count] for cpu in socket.cpus})
    parts = _split_by_level(allowed, count, [allowed.sockets, by_node])
    names = [format_cpu_list(part.cpus) if machine.can_pin else None for part in parts]
    nodes = [_nodes_of_partition(machine, name, numa) for name in names]
    shares = [
        place(machine, cores=name, numa=own_nodes).topology
        for name, own_nodes in zip(names, nodes, strict=True)
    ]
    max_threads = max(1, math.floor(allowed.quota / count)) if allowed.quota else len(allowed.cores)
    partitions = []
    for part, name, own_nodes, share in zip(parts, names, nodes, shares, strict=True):
        shares_cores = parts.count(part) > 1
        threads = 1 if shares_cores else min(len(part.cores), max_threads)
        memory_bytes = min(share.memory_bytes // nodes.count(own_nodes), machine.memory_bytes // count)
        partitions.append(
            Partition(name, own_nodes, threads, memory_bytes, shares_cores or count > allowed.threads)
        )
    return partitions


def _nodes_of_partition(machine: Topology, cores: str | None, numa: str) -> str:
    """A partition's `numa`: its local nodes, so that no two budget the same memory, if binding works."""
    placement = place(machine, cores=cores, numa=numa)
    allowed = {node.id for tier in placement.tiers for node in tier}
    own = allowed & {node.id for node in placement.topology.local_nodes}
    if numa == "interleave" or not own or (own == allowed and numa in POLICIES):
        return numa
    return format_cpu_list(own)


def _split_by_level(
    allowed: Topology, count: int, levels: Sequence[Sequence[frozenset[int]]]
) -> list[Topology]:
    if not levels:
        return _split_cores(allowed, count)
    groups = allowed.split_by(levels[0])
    if count < len(groups):
        return [
            allowed.restricted_to({cpu for each in run for cpu in each.cpus})
            for run in _even_chunks(groups, count)
        ]
    shares = [1] * len(groups)
    for _ in range(count - len(groups)):
        shares[max(range(len(groups)), key=lambda i: len(groups[i].cores) / (shares[i] + 1))] += 1
    return [
        part
        for group, share in zip(groups, shares, strict=True)
        for part in _split_by_level(group, share, levels[1:])
    ]


def _split_cores(allowed: Topology, count: int) -> list[Topology]:
    """Gives each part an equal share of the performance cores and of the efficiency cores."""
    if count > len(allowed.cores):
        return [allowed] * count
    cores = [core for group in allowed.split_by(allowed.l3_groups) for core in group.cores]
    fast = _even_chunks([core for core in cores if core[0] not in allowed.slow_cpus], count)
    slow = _even_chunks([core for core in reversed(cores) if core[0] in allowed.slow_cpus], count)[::-1]
    return [
        allowed.restricted_to({cpu for core in a + b for cpu in core})
        for a, b in zip(fast, slow, strict=True)
    ]


def _even_chunks(items: list[T], count: int) -> list[list[T]]:
    """Consecutive chunks of nearly equal length, the longer first."""
    size, longer = divmod(len(items), count)
    ends = accumulate((size + (index < longer) for index in range(count)), initial=0)
    return [items[start:end] for start, end in pairwise(ends)]
