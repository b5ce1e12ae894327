"""Finds how many of a team's threads help one kind of step, by timing the steps themselves.

A small model's kernels are over before a large team has passed a barrier, and an efficiency core that holds
the last task delays all the others. Neither can be told from a description of the machine.
"""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Self

from corewise._runtime.team import Team

_LEAST_THREADS = 4
_SAMPLES = 5
_PATIENCE = 64
"""Steps after which a trial is given up, if they have not been like any that the best count ran."""
_LEAST_GAIN = 1.05
_EXACT_TOKENS = 8


class ThreadTuner:
    """Tries ever fewer threads for as long as that is faster. `threads` is what the next step should use."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._best, *self._untried = sorted(set(counts), reverse=True)
        self.threads, self._steps = self._best, 0
        self._times: defaultdict[int, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        """Seconds per token, by the number of threads and the size of the step."""

    @classmethod
    def for_decode(cls, team: Team) -> Self:
        """After the fast cores alone, it tries half as many, and so on."""
        fast = min(team.size, team.fast_cores)
        halves = (
            count for shift in range(1, fast.bit_length()) if (count := fast >> shift) >= _LEAST_THREADS
        )
        return cls([team.size, fast, *halves] if team.is_elastic and fast else [team.size])

    @classmethod
    def for_prefill(cls, team: Team) -> Self:
        fast = min(team.size, team.fast_cores)
        return cls([team.size, fast] if team.is_elastic and fast else [team.size])

    def observe(self, threads: int, tokens: int, seconds: float) -> None:
        """A step that a busy machine has run on fewer threads than were asked for says nothing."""
        if threads != self.threads or (threads == self._best and not self._untried):
            return
        size = tokens if tokens <= _EXACT_TOKENS else 1 << tokens.bit_length()
        (own := self._times[threads][size]).append(seconds / tokens)
        best, self._steps = self._times[self._best][size], self._steps + 1
        is_known = min(len(own), len(best)) >= _SAMPLES
        if is_known and (threads == self._best or _LEAST_GAIN * median(own) < median(best)):
            self._best, self._steps = threads, 0
            self.threads = self._untried.pop(0) if self._untried else threads
        elif threads != self._best and (is_known or self._steps > _PATIENCE):
            self.threads, self._untried = self._best, []
