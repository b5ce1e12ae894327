"""Decides what to draft for each request, and from where.

Drafts never change an output, only how soon it arrives, so everything here is a bet on speed: `auto` takes
the drafts that give the most expected tokens per second, which may be none.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import mul

from corewise._engine.costs import DecodeCostModel
from corewise._engine.drafter import DraftModel
from corewise._engine.ngrams import MATCH_LENGTHS, NgramIndex, NgramProposal
from corewise._engine.request import Request
from corewise._engine.sampling import MAX_DEPTH

_NGRAM_PRIORS = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.92)
"""The chance that a guess is right, for each of `MATCH_LENGTHS`, until it has been measured."""
_DRAFT_PRIOR = 0.65
_DRAFT_COST_PRIOR = 0.15
"""A step of the draft model as a share of the target's, until it has been measured."""
_LEAST_CHANCE = 0.08
_MARGIN = 1.02
"""A gain smaller than this is within the error of the estimates."""
_TRUSTED_MATCH = 4
"""At a fixed depth, a match of this length is preferred to the draft model."""


class AcceptanceRate:
    """A chance of success, estimated from recent tries and drawn towards a wider estimate."""

    def __init__(self, prior: "AcceptanceRate | float") -> None:
        self._prior, self._hits, self._tries = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, AcceptanceRate) else self._prior
        return (self._hits + 6 * prior) / (self._tries + 6)

    def observe(self, hit: bool) -> None:
        self.fade(0.98)
        self._hits += hit
        self._tries += 1
        if isinstance(self._prior, AcceptanceRate):
            self._prior.observe(hit)

    def fade(self, factor: float) -> None:
        self._hits *= factor
        self._tries *= factor


@dataclass
class _SpeculationState:
    """One request's record, and its guess for the present step."""

    ngram_rates: list[AcceptanceRate]
    draft_rate: AcceptanceRate
    index: NgramIndex = field(default_factory=NgramIndex)
    proposal: NgramProposal = field(default_factory=lambda: NgramProposal(0, []))
    drafted: Sequence[int] = ()

    def ngram_rate(self, depth: int) -> AcceptanceRate:
        """A guess that has held so far is a longer match."""
        return self.ngram_rates[bisect_right(MATCH_LENGTHS, self.proposal.matched + depth) - 1]

    def ngram_chances(self) -> list[float]:
        return _chances(self.ngram_rate(depth).value for depth in range(len(self.proposal.tokens)))


def _chances(rates: Iterator[float]) -> list[float]:
    """The chance that each draft is kept, which needs all before it to be."""
    return list(takewhile(lambda chance: chance >= _LEAST_CHANCE, accumulate(rates, mul)))


class Speculator:
    def __init__(self, depth: int | None, cost: DecodeCostModel, drafter: DraftModel | None) -> None:
        """A `depth` of None is `auto`."""
        self._depth, self._cost, self._drafter = depth, cost, drafter
        self._ngram_rates = [AcceptanceRate(prior) for prior in _NGRAM_PRIORS]
        self._draft_rate = AcceptanceRate(_DRAFT_PRIOR)
        self._states: dict[Request, _SpeculationState] = {}

    def propose(
        self, requests: Sequence[Request], room: int, *, beside_prompts: bool
    ) -> dict[Request, list[int]]:
        """Drafts for requests that are decoding, `room` tokens at most."""
        if beside_prompts and self._depth is None:
            return {}  # such a step is bound by arithmetic, so no token in it is free
        limits = {request: min(self._depth or MAX_DEPTH, request.remaining - 1) for request in requests}
        for request, limit in limits.items():
            state = self._states.get(request) or self._open(request)
            state.proposal = state.index.propose(request.tokens, limit)
        guessed, drafted = self._fixed_plan(limits, room) if self._depth else self._best_plan(limits, room)
        drafts = {
            request: self._states[request].proposal.tokens[:depth] for request, depth in guessed.items()
        }
        if self._drafter and drafted:
            for request, tokens in self._drafter.draft(drafted).items():
                drafts[request] = self._states[request].drafted = tokens
        return drafts

    def observe(self, request: Request, kept: Sequence[int]) -> None:
        """Learns from a step's tokens. A guess can be scored even if it was not worth verifying."""
        if not (state := self._states.get(request)):
            return
        for depth, (token, guessed) in enumerate(zip(kept, state.proposal.tokens, strict=False)):
            state.ngram_rate(depth).observe(token == guessed)
            if token != guessed:
                break
        for token, drafted in zip(kept, state.drafted, strict=False):
            state.draft_rate.observe(token == drafted)
        if self._drafter:
            self._drafter.settle(request)
            if not state.drafted:  # old failures fade, so that the draft model is tried again now and then
                state.draft_rate.fade(0.995)
                self._draft_rate.fade(0.998)
        state.proposal, state.drafted = NgramProposal(0, []), ()

    def forget(self, request: Request) -> None:
        self._states.pop(request, None)
        if self._drafter:
            self._drafter.forget(request)

    def _open(self, request: Request) -> _SpeculationState:
        self._states[request] = _SpeculationState(
            [AcceptanceRate(rate) for rate in self._ngram_rates], AcceptanceRate(self._draft_rate)
        )
        return self._states[request]

    def _fixed_plan(
        self, limits: dict[Request, int], room: int
    ) -> tuple[dict[Request, int], dict[Request, int]]:
        guessed: dict[Request, int] = {}
        drafted: dict[Request, int] = {}
        for request, limit in limits.items():
            proposal = self._states[request].proposal
            uses_model = self._drafter and proposal.matched < _TRUSTED_MATCH
            if depth := min(limit if uses_model else len(proposal.tokens), room):
                (drafted if uses_model else guessed)[request] = depth
                room -= depth
        return guessed, drafted

    def _best_plan(
        self, limits: dict[Request, int], room: int
    ) -> tuple[dict[Request, int], dict[Request, int]]:
        """Depths to take from the n-gram guesses, and from the draft model."""
        ngrams = {request: self._states[request].ngram_chances() for request in limits}
        speed, guessed = self._best_depths(ngrams, room, overhead_s=0.0)
        drafted: dict[Request, int] = {}
        if not self._drafter:
            return guessed, drafted
        # Requests whose guess is the worse bet go to the model, all to one depth: they share its steps.
        rates = {request: self._states[request].draft_rate.value for request in limits}
        weak = [r for r, limit in limits.items() if limit and sum(ngrams[r][:1]) < 0.85 * rates[r]]
        catch_up_s = sum(self._catch_up_s(self._drafter, request) for request in weak)
        strong = {request: chances for request, chances in ngrams.items() if request not in weak}
        speed *= _MARGIN
        for depth in range(1, min(MAX_DEPTH, room // len(weak)) + 1) if weak else ():
            depths = {request: min(depth, limits[request]) for request in weak}
            sure = [rates[request] ** level for request in weak for level in range(depths[request] + 1)]
            overhead_s = catch_up_s + depth * self._draft_s(self._drafter, len(weak))
            tried, others = self._best_depths(strong, room - sum(depths.values()), overhead_s, sure)
            if tried > speed:
                speed, guessed, drafted = tried, others, depths
            elif (
                depth > max(drafted.values(), default=0) + 2
            ):  # costs rise in steps, so look a little further
                break
        return guessed, drafted

    def _best_depths(
        self, chances: dict[Request, list[float]], room: int, overhead_s: float, besides: Sequence[float] = ()
    ) -> tuple[float, dict[Request, int]]:
        """The best expected tokens per second and its depths, in a step that also has rows `besides`."""
        rows, expected = len(chances) + len(besides), len(chances) + sum(besides)
        ranked = sorted(
            ((chance, request) for request in chances for chance in chances[request]), key=lambda bet: -bet[0]
        )
        best, taken = expected / (self._cost.seconds(rows) + overhead_s), 0
        for count, (chance, _) in enumerate(ranked[:room], start=1):
            expected += chance
            speed = expected / (self._cost.seconds(rows + count) + overhead_s)
            if speed > best * (1 if taken else _MARGIN):
                best, taken = speed, count
        return best, Counter(request for _, request in ranked[:taken])

    def _draft_s(self, drafter: DraftModel, tokens: int) -> float:
        if drafter.cost.is_measured and self._cost.is_measured:
            return drafter.cost.seconds(tokens)
        return _DRAFT_COST_PRIOR * self._cost.seconds(tokens)

    def _catch_up_s(self, drafter: DraftModel, request: Request) -> float:
        """What the draft model's backlog costs, spread over the steps that are likely to be left."""
        steps = min(request.remaining, 48 + request.generated) / 2
        return (self._draft_s(drafter, drafter.backlog(request)) - self._draft_s(drafter, 1)) / steps
