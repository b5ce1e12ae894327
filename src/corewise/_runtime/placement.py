"""Which cores a team runs on, and from which nodes its memory comes."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import TypeAlias

from corewise._errors import CorewiseError
from corewise._runtime import binding
from corewise._runtime.binding import MemoryPolicy, PolicyMode
from corewise._runtime.nodes import NumaNode
from corewise._runtime.sysfs import format_cpu_list, parse_cpu_list
from corewise._runtime.topology import Topology
from corewise._runtime.wishes import POLICIES, check_cores, check_numa

Tier: TypeAlias = tuple[NumaNode, ...]
"""Nodes that serve a team equally well."""

_log = logging.getLogger("corewise")


@dataclass(frozen=True)
class Placement:
    topology: Topology  # only the cores and the memory that may be used
    tiers: tuple[Tier, ...]  # the fastest first; none if memory is left to the system
    cores: str | None  # as asked for, like `numa`
    numa: str
    confines: bool  # whether some CPUs of the affinity mask are left out
    cores_reason: str
    memory_reason: str

    @property
    def policy(self) -> MemoryPolicy:
        """For hot data. Every thread reads all of it, so several nodes each hold a share of everything."""
        nodes = frozenset(node.id for node in self.tiers[0])
        if len(nodes) > 1:
            return MemoryPolicy(PolicyMode.INTERLEAVE, nodes)
        return MemoryPolicy(
            PolicyMode.PREFERRED if self.numa in POLICIES or self.tiers[1:] else PolicyMode.BIND, nodes
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Binds the calling thread meanwhile, and for good the threads that it starts meanwhile. No other."""
        with ExitStack() as undo:
            if sys.platform == "linux":  # also undoes `Team.pin_leader`
                undo.callback(_restore_affinity, os.sched_getaffinity(0))
            if self.confines and sys.platform == "linux":
                with self._refusable(asked=self.cores is not None or self.numa not in POLICIES):
                    os.sched_setaffinity(0, self.topology.cpus)
            if self.tiers:
                with self._refusable(asked=self.numa != "auto"):
                    policy = binding.thread_policy()
                    binding.set_thread_policy(self.policy)
                    undo.callback(binding.set_thread_policy, policy)
            yield

    @contextmanager
    def _refusable(self, *, asked: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if asked:
                raise _refusal(error) from error
            _log.info(f"Going on unplaced, since the system refused ({error.strerror}).")


def place(
    machine: Topology, *, cores: object = None, numa: object = "auto", threads: int | None = None
) -> Placement:
    """What was asked for is honoured or refused. Only the defaults give way to the system."""
    cores, numa = check_cores(cores), check_numa(numa)
    team, cores_reason = choose_cores(machine, cores, numa)
    if cores is None and numa == "auto" and machine.can_pin:
        team, cores_reason = _default_cores(machine, threads)
    nodes, binds, memory_reason = _choose_nodes(machine, numa)
    if len(nodes) < sum(node.total_bytes > 0 for node in machine.nodes):
        room = sum(node.available_bytes for node in nodes)
        team = replace(team, memory_bytes=min(team.memory_bytes, room))
    tiers = _tiers(team, nodes) if binds else ()
    return Placement(team, tiers, cores, numa, team.cpus != machine.cpus, cores_reason, memory_reason)


def choose_cores(machine: Topology, cores: str | None, numa: str) -> tuple[Topology, str]:
    """All that the keywords allow, and why."""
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
    """Those that `numa` lists or, for a policy, all whose memory may be used."""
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
    """By their cores, and then by their free memory, which sends a second process to another socket."""

    def merit(socket: Topology) -> tuple[int, int]:
        return len(socket.cores), sum(node.available_bytes for node in socket.local_nodes if node.is_usable)

    return sorted(machine.split_by(machine.sockets), key=merit, reverse=True)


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
    nodes, is_asked = named_nodes(machine, numa), numa not in ("auto", "off")
    has_choice = sum(node.is_usable for node in machine.nodes) > 1
    if not has_choice and not is_asked:  # no call is made, since some sandboxes end a process that tries
        return nodes, False, "there is only one node to use"
    try:
        inherited = binding.thread_policy()
    except OSError as error:
        if is_asked and has_choice:
            raise _refusal(error) from error
        return nodes, False, f"the system refuses {error.strerror}"
    if is_asked:
        return nodes, True, "set by numa"
    if inherited.is_strict:
        nodes = [node for node in nodes if node.id in inherited.nodes] or nodes
    if numa == "off":
        return nodes, False, "numa is off"
    if inherited != MemoryPolicy():
        return nodes, False, "this process was started with a memory policy"
    return nodes, True, "the fastest that is local comes first"


def _tiers(team: Topology, nodes: list[NumaNode]) -> tuple[Tier, ...]:
    local = {node.id for node in team.local_nodes}
    seats = [node for node in team.nodes if node.cpus & team.cpus] or team.nodes

    def cost(node: NumaNode) -> tuple[int, bool]:
        if node.id in local and node.kind != "slow":
            return 0, node.kind != "fast"
        return min(seat.distances[node.id] for seat in seats), node.kind == "slow"

    return tuple(tuple(tier) for _, tier in groupby(sorted(nodes, key=cost), cost))


def _restore_affinity(cpus: set[int]) -> None:
    if sys.platform == "linux" and os.sched_getaffinity(0) != cpus:
        with suppress(OSError):  # the cpuset has lost them all meanwhile
            os.sched_setaffinity(0, cpus)


def _refusal(error: OSError) -> CorewiseError:
    return CorewiseError(
        f"The system refused the placement that cores or numa asks for ({error.strerror}). "
        "Leave them out or, in a container, grant SYS_NICE."
    )
