"""The search for a CNN's fastest settings: precision, thread layout and batch size."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from statistics import median
from typing import NamedTuple, TypeAlias

from corewise._cnn.settings import CnnSettings
from corewise._measure.bench.cnn.timing import TimedInterval, speedups
from corewise._runtime.placement import place
from corewise._runtime.topology import Topology

_HALVINGS = 3
_INSTANCE_SIZES = 4

HEAT = 4
"""How many candidates are loaded at once. The final also holds the baseline, which is small."""
FINAL = "final"
Race: TypeAlias = Callable[[str, Sequence[CnnSettings]], dict[CnnSettings, list[TimedInterval]]]
"""Times the candidates of a named stage, and returns the intervals of those that could run."""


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
    if layouts:  # also try SMT, with the smallest instances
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
    """The layouts to tune over. Threads and instances given by the user replace the search."""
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
    """Divisors from 1 up, each at least twice the one before."""
    divisors = [1]
    for divisor in range(2, number + 1):
        if not number % divisor and divisor >= 2 * divisors[-1]:
            divisors.append(divisor)
    return divisors


class SearchSpace(NamedTuple):
    """The choices for one engine. The search starts from the first of each."""

    engine: str
    precisions: Sequence[str]
    layouts: Sequence[ThreadLayout]
    batches: Sequence[int]


class TuningResult(NamedTuple):
    winner: CnnSettings
    baseline: CnnSettings
    """The first candidate that ran. Unless flags narrowed the search, that is what runs with no tuning."""
    speedup: float


class _Ranking:
    """Relative speeds. Every race includes the leader so far, which makes separate races comparable."""

    def __init__(self, goal: str, race: Race) -> None:
        self._goal, self._race = goal, race
        self.speeds: dict[CnnSettings, float] = {}

    @property
    def fastest_first(self) -> list[CnnSettings]:
        return sorted(self.speeds, key=self.speeds.__getitem__, reverse=True)

    def add(self, stage: str, candidates: Iterable[CnnSettings], heat: int = HEAT) -> None:
        waiting = [each for each in dict.fromkeys(candidates) if each not in self.speeds]
        while waiting:
            leader = self.fastest_first[:1]
            entrants, waiting = waiting[: heat - len(leader)], waiting[heat - len(leader) :]
            if intervals := self._race(stage, [*leader, *entrants]):
                anchor = next(iter(intervals))
                anchor_speed = self.speeds.get(anchor, 1.0)
                for settings, own in intervals.items():
                    self.speeds[settings] = anchor_speed * median(
                        speedups(self._goal, own, intervals[anchor])
                    )


def search(goal: str, spaces: Sequence[SearchSpace], race: Race) -> TuningResult | None:
    """None if nothing could run."""
    rankings = [
        ranking for space in spaces if (ranking := _coordinate_search(space, _Ranking(goal, race))).speeds
    ]
    firsts = [next(iter(ranking.speeds)) for ranking in rankings]
    finalists = [*firsts[:1], *(settings for ranking in rankings for settings in ranking.fastest_first[:2])]
    (final := _Ranking(goal, race)).add(FINAL, finalists, heat=len(finalists))
    if not final.speeds:
        return None
    return TuningResult(winner := final.fastest_first[0], next(iter(final.speeds)), final.speeds[winner])


def _coordinate_search(space: SearchSpace, ranking: _Ranking) -> _Ranking:
    """Settles the precision, then the thread layout, then the batch size."""
    starts = (
        CnnSettings(space.engine, each, *space.layouts[0], space.batches[0]) for each in space.precisions
    )
    ranking.add("precision", starts)
    if not (by_precision := ranking.fastest_first):
        return ranking
    ranking.add("layout", (by_precision[0]._replace(**layout._asdict()) for layout in space.layouts))
    best, *others = (each for each in ranking.fastest_first if each.precision == by_precision[0].precision)
    # Fewer and wider instances gain more from a batch, so the second layout gets a try with the largest.
    batches = [best._replace(batch=batch) for batch in space.batches]
    ranking.add("batch", [*batches, *(each._replace(batch=max(space.batches)) for each in others[:1])])
    # Two precisions that were close at the start may have changed places.
    ranking.add(
        "precision",
        (ranking.fastest_first[0]._replace(precision=each.precision) for each in by_precision[1:2]),
    )
    return ranking
