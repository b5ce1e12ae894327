"""The ways to share out a machine's cores that are worth trying: a handful, however many cores there are."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from corewise._runtime import Topology, place

_HALVINGS = 3
_INSTANCE_SIZES = 4


class ThreadLayout(NamedTuple):
    threads: int  # of each instance
    instances: int


def latency_layouts(machine: Topology) -> list[ThreadLayout]:
    """One instance: on a socket, parts of it, the fast cores, all cores, and all hardware threads."""
    usual = place(machine).topology.threads
    counts = [usual >> halvings for halvings in range(_HALVINGS + 1)]
    counts += [
        min(usual, len(machine.restricted_to(machine.cpus - machine.slow_cpus).cores)),
        machine.threads,
    ]
    if usual == machine.threads:
        counts.append(_hardware_threads(machine))
    return [ThreadLayout(threads, 1) for threads in dict.fromkeys(counts) if threads]


def throughput_layouts(machine: Topology, most_instances: int) -> list[ThreadLayout]:
    """One instance, the smallest instances that there is room for, and one for each node and each socket."""
    cores, nodes = machine.threads, machine.split_by(node.cpus for node in machine.nodes)
    sizes = _spaced_divisors(math.gcd(cores, *(len(node.cores) for node in nodes)))  # none spans two nodes
    counts = [cores // size for size in sizes if cores // size <= most_instances][:_INSTANCE_SIZES]
    counts += [len(nodes), len(machine.split_by(machine.sockets))]
    layouts = [ThreadLayout(cores // count, count) for count in counts if count <= min(cores, most_instances)]
    if layouts:  # a core's second thread can fill the gaps of its first
        finest = layouts[0].instances
        layouts.append(ThreadLayout(_hardware_threads(machine) // finest, finest))
    return list(dict.fromkeys([ThreadLayout(place(machine).topology.threads, 1), *layouts]))


def given_layouts(machine: Topology, threads: Sequence[int], instances: Sequence[int]) -> list[ThreadLayout]:
    """Every combination. With no threads given, instances share the cores as they do in `vision run`."""
    if threads:
        return [ThreadLayout(*each) for each in product(threads, instances or [1])]
    usual = place(machine).topology.threads
    return [ThreadLayout(max(1, machine.threads // n) if n > 1 else usual, n) for n in instances or [1]]


def candidate_layouts(
    machine: Topology, goal: str, threads: Sequence[int], instances: Sequence[int], most_instances: int
) -> list[ThreadLayout]:
    """The user's own threads and instances take the place of a search."""
    if not threads and not instances:
        return latency_layouts(machine) if goal == "latency" else throughput_layouts(machine, most_instances)
    layouts = given_layouts(machine, threads, instances)
    if goal == "throughput" and not instances:
        layouts += [
            ThreadLayout(each, max(1, min(most_instances, machine.threads // each))) for each in threads
        ]
    return list(dict.fromkeys(layouts))


def _hardware_threads(machine: Topology) -> int:
    return min(len(machine.cpus), max(1, math.floor(machine.quota or len(machine.cpus))))


def _spaced_divisors(number: int) -> list[int]:
    """From 1, each at least twice the one before."""
    divisors = [1]
    for divisor in range(2, number + 1):
        if not number % divisor and divisor >= 2 * divisors[-1]:
            divisors.append(divisor)
    return divisors
