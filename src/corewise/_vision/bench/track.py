"""Races in short alternating turns, since a shared machine's speed changes from one minute to the next."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from statistics import median
from typing import NamedTuple, Self, TypeAlias, TypeVar

from corewise._errors import CorewiseError
from corewise._progress import progress
from corewise._vision.settings import CnnSettings

K = TypeVar("K")

_LONGEST_TURN_S = 0.4
_FEWEST_ROUNDS = 3
_OVERRUN = 1.5
"""A turn cannot be shorter than its batches, so a race of slow ones has fewer rounds."""
_GLANCE_S = 0.02  # longer than a tick of any system's CPU clock
_MOST_GLANCES = 25


class TimedInterval(NamedTuple):
    latencies_s: list[float]
    images_per_s: float


TimedLoop: TypeAlias = Callable[[float], TimedInterval]
"""Warms up, and then works for about so many seconds: at least once."""


class InterleavedTimer:
    """Holds in memory only the contenders of its latest race."""

    def __init__(self, enter: Callable[[CnnSettings], AbstractContextManager[TimedLoop]]) -> None:
        self._enter = enter
        self._held: dict[CnnSettings, tuple[TimedLoop, ExitStack]] = {}
        self.failures: dict[CnnSettings, str] = {}

    def race(
        self, title: str, entrants: Sequence[CnnSettings], seconds: float
    ) -> dict[CnnSettings, list[TimedInterval]]:
        """`seconds` for each. One that cannot start is left out, with its reason in `failures`."""
        self._keep_only(entrants)
        rounds = max(_FEWEST_ROUNDS, math.ceil(seconds / _LONGEST_TURN_S))
        with progress(title, rounds + 1) as advance:
            for settings in entrants:
                if settings not in self._held:
                    self._load(settings)
                advance(1 / len(entrants))
            contenders = {each: self._held[each][0] for each in entrants if each in self._held}
            deadline, done = time.perf_counter() + _OVERRUN * seconds * len(contenders), []
            for turns in alternate(contenders, rounds, seconds / rounds):
                done.append(turns)
                advance(1)
                if len(done) >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                    break
        return {settings: [turns[settings] for turns in done] for settings in contenders}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._keep_only(())

    def _load(self, settings: CnnSettings) -> None:
        try:
            with ExitStack() as stack:
                contender = stack.enter_context(self._enter(settings))
                contender(0)
                self._held[settings] = contender, stack.pop_all()
        except CorewiseError as error:
            self.failures[settings] = str(error)

    def _keep_only(self, wanted: Sequence[CnnSettings]) -> None:
        for settings in [each for each in self._held if each not in wanted]:
            self._held.pop(settings)[1].close()


def alternate(
    contenders: Mapping[K, TimedLoop], rounds: int, turn_s: float
) -> Iterator[dict[K, TimedInterval]]:
    """Every other round runs backwards, so that a steady drift favours nobody."""
    for index in range(rounds):
        turns = {}
        for key in list(contenders)[:: -1 if index % 2 else 1]:
            await_quiet()
            turns[key] = contenders[key](turn_s)
        yield turns


def await_quiet() -> None:
    """An engine's threads spin for a while after their last run, on the cores that the next one needs."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_S)
        if time.process_time() - before < _GLANCE_S / 4:
            return


def speedups(goal: str, turns: Sequence[TimedInterval], others: Sequence[TimedInterval]) -> list[float]:
    """How many times as fast as `others`, round by round."""
    pairs = zip(turns, others, strict=True)
    if goal == "latency":
        return [median(other.latencies_s) / median(own.latencies_s) for own, other in pairs]
    return [own.images_per_s / other.images_per_s for own, other in pairs]
