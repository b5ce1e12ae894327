"""Drafts that need no second model, from text that has been seen and logits that have been computed.

Two sources are blended. *Suffix matching* proposes what followed the latest tokens where they last appeared,
in the request itself or an earlier one. *Token recycling* proposes what the model found likely after them.
"""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from corewise._engine.sampling import TOP_TOKENS, Distribution

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)
_MATCH_WEIGHTS = (0.04, 0.11, 0.25, 0.45, 0.68, 0.82, 0.93, 0.97)
"""About the chance that a match of each length goes on."""
_LONG_MATCH = 4
_SEQUEL_TOKENS = 64
_PRIOR_VISITS = {2: 3, 1: 6}
"""For each length of context, longest first: the visits after which its mean distribution counts by half."""
_JACOBI_WEIGHT = 0.3

_MOST_CONTEXTS = 8192
_MOST_ARCHIVED_TOKENS = 65_536
"""Together they bound a history at about 7 MB."""
_MOST_VISITS = 16
"""A context's mean distribution follows about its last so many."""
_CODE_POINTS = 0x110000


class Guess(NamedTuple):
    token: int
    score: float
    """From 0 to 1. It rises with the chance that the token is right."""


class _Successors(NamedTuple):
    visits: int
    mean: Distribution


class History:
    """What the requests that share it have left behind. Drafts reveal it, so it must not join two callers."""

    def __init__(self) -> None:
        self.archive = ""
        """The tokens of finished requests, as code points."""
        self.successors: dict[tuple[int, ...], _Successors] = {}  # least recently updated first

    def record(self, context: Sequence[int], distribution: Distribution) -> None:
        """Keeps the model's likeliest tokens after the end of `context`."""
        for length in _PRIOR_VISITS:
            key = tuple(context[-length:])
            visits, mean = self.successors.pop(key, (0, {}))
            visits = min(visits + 1, _MOST_VISITS)
            mean = {token: share * (1 - 1 / visits) for token, share in mean.items()}
            _blend(mean, distribution, 1 / visits)
            if len(mean) > TOP_TOKENS:
                mean = dict(nlargest(TOP_TOKENS, mean.items(), key=itemgetter(1)))
            self.successors[key] = _Successors(visits, mean)
            if len(self.successors) > _MOST_CONTEXTS:
                del self.successors[next(iter(self.successors))]

    def add_text(self, tokens: Sequence[int]) -> None:
        self.archive = (self.archive + _as_text(tokens[-_MOST_ARCHIVED_TOKENS:]))[-_MOST_ARCHIVED_TOKENS:]


class _Match(NamedTuple):
    length: int = 0
    """How many of the latest tokens had appeared before, in this order."""
    sequel: str = ""


class HistoryDrafter:
    """One request's guesses. It holds tokens as a string, whose search runs in C and needs no index."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.lookahead: Distribution = {}
        """What the last step gave for the next position, though after a refused draft (Jacobi decoding)."""
        self._text = ""
        self._first_match = self._match = _Match()  # before any drafts, and after the latest

    def guess(self, tokens: Sequence[int], drafts: Sequence[int]) -> Guess | None:
        """The token after `drafts`, which are either none or one more than in the call before.

        `tokens` must begin with those of the call before.
        """
        context = [*tokens[-_MATCH_LENGTHS[-1] :], *drafts]
        if drafts:
            self._match = self._next_match(self._match, _as_text(drafts[-1:]), context)
        else:
            self._text += (added := _as_text(tokens[len(self._text) :]))
            self._match = self._first_match = self._next_match(self._first_match, added, context)

        scores: Distribution = {}
        rest = 1.0  # each source takes a share of what the more specific ones leave
        if self._match.length:
            weight = _MATCH_WEIGHTS[bisect_right(_MATCH_LENGTHS, self._match.length) - 1]
            scores[ord(self._match.sequel[0])], rest = weight, 1 - weight
        for length, prior_visits in _PRIOR_VISITS.items():
            if found := self.history.successors.get(tuple(context[-length:])):
                weight = rest * found.visits / (found.visits + prior_visits)
                _blend(scores, found.mean, weight)
                rest -= weight
        if not drafts:
            _blend(scores, self.lookahead, rest * _JACOBI_WEIGHT)
        return Guess(*max(scores.items(), key=itemgetter(1))) if scores else None

    def _next_match(self, old: _Match, added: str, context: Sequence[int]) -> _Match:
        """A long match that still holds needs no search."""
        length, rest = old.length + len(added), old.sequel[len(added) :]
        if rest and length > _LONG_MATCH and old.sequel.startswith(added):
            return _Match(length, rest)
        return self._longest_match(_as_text(context))

    def _longest_match(self, context: str) -> _Match:
        """Of equally long ones, the latest."""
        best = _Match()
        for text in (self._text, self.history.archive):
            end = len(text) - 1
            for length in _MATCH_LENGTHS[bisect_right(_MATCH_LENGTHS, best.length) :]:
                if length > len(context) or (start := text.rfind(context[-length:], 0, end)) < 0:
                    break
                end = start + length
                best = _Match(length, text[end : end + _SEQUEL_TOKENS])
        return best


def _blend(total: Distribution, part: Distribution, weight: float) -> None:
    for token, share in part.items():
        total[token] = total.get(token, 0.0) + weight * share


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % _CODE_POINTS) for token in tokens])
