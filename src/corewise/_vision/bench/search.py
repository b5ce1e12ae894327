"""The search for the fastest settings: one choice at a time for each engine, and then a final."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import NamedTuple, TypeAlias

from corewise._vision.bench.layouts import ThreadLayout
from corewise._vision.bench.track import TimedInterval, speedups
from corewise._vision.settings import CnnSettings

HEAT = 4
"""How many candidates are in memory at once. The final also holds the first one, which is small."""
FINAL = "final"

Race: TypeAlias = Callable[[str, Sequence[CnnSettings]], dict[CnnSettings, list[TimedInterval]]]
"""From a stage's name and its entrants, to the turns of those that could run."""


class SearchSpace(NamedTuple):
    """What one engine may try. The first of each is where it begins."""

    engine: str
    precisions: Sequence[str]
    layouts: Sequence[ThreadLayout]
    batches: Sequence[int]


class TuningResult(NamedTuple):
    winner: CnnSettings
    baseline: CnnSettings
    """The first candidate that ran. Unless flags narrowed the search, that is what runs with no tuning."""
    speedup: float


class _Ladder:
    """Every heat has the leader so far in it, through whom the speeds of different heats can be compared."""

    def __init__(self, goal: str, race: Race) -> None:
        self._goal, self._race = goal, race
        self.speeds: dict[CnnSettings, float] = {}

    @property
    def ranking(self) -> list[CnnSettings]:
        return sorted(self.speeds, key=self.speeds.__getitem__, reverse=True)

    def challenge(self, stage: str, candidates: Iterable[CnnSettings], heat: int = HEAT) -> None:
        waiting = [each for each in dict.fromkeys(candidates) if each not in self.speeds]
        while waiting:
            leader = self.ranking[:1]
            entrants, waiting = waiting[: heat - len(leader)], waiting[heat - len(leader) :]
            if turns := self._race(stage, [*leader, *entrants]):
                pacer = next(iter(turns))
                pace = self.speeds.get(pacer, 1.0)
                for settings, own in turns.items():
                    self.speeds[settings] = pace * median(speedups(self._goal, own, turns[pacer]))


def search(goal: str, fields: Sequence[SearchSpace], race: Race) -> TuningResult | None:
    """None if nothing could run."""
    ladders = [ladder for field in fields if (ladder := _climb(field, _Ladder(goal, race))).speeds]
    firsts = [next(iter(ladder.speeds)) for ladder in ladders]
    finalists = [*firsts[:1], *(settings for ladder in ladders for settings in ladder.ranking[:2])]
    (final := _Ladder(goal, race)).challenge(FINAL, finalists, heat=len(finalists))
    if not final.speeds:
        return None
    return TuningResult(winner := final.ranking[0], next(iter(final.speeds)), final.speeds[winner])


def _climb(field: SearchSpace, ladder: _Ladder) -> _Ladder:
    starts = (
        CnnSettings(field.engine, each, *field.layouts[0], field.batches[0]) for each in field.precisions
    )
    ladder.challenge("precision", starts)
    if not (by_precision := ladder.ranking):
        return ladder
    ladder.challenge("layout", (by_precision[0]._replace(**layout._asdict()) for layout in field.layouts))
    best, *others = (each for each in ladder.ranking if each.precision == by_precision[0].precision)
    # Fewer and wider instances gain more from a batch, so the second layout gets a try with the largest.
    batches = [best._replace(batch=batch) for batch in field.batches]
    ladder.challenge("batch", [*batches, *(each._replace(batch=max(field.batches)) for each in others[:1])])
    # Two precisions that were close at the start may have changed places.
    ladder.challenge(
        "precision", (ladder.ranking[0]._replace(precision=each.precision) for each in by_precision[1:2])
    )
    return ladder
