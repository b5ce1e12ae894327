"""Speculative decoding: drafts from n-grams or a draft model, and how many of them to verify.

Drafts never change an output, only how soon it arrives, so only speed is at stake: `auto` takes
the drafts that give the most expected tokens per second, which may be none.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice, takewhile
from operator import mul
from typing import NamedTuple

from corewise._engine.config import MAX_DEPTH
from corewise._engine.drafting import DraftModel
from corewise._engine.request import Request
from corewise._engine.scheduler import DecodeCostModel

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)

_NGRAM_PRIORS = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.92)
"""The chance that a proposal is right, for each of `MATCH_LENGTHS`, until it has been measured."""
_DRAFT_PRIOR = 0.65
_DRAFT_COST_PRIOR = 0.15
"""A step of the draft model as a share of the target's, until it has been measured."""
_LEAST_CHANCE = 0.08
_MARGIN = 1.02
"""A gain smaller than this is within the error of the estimates."""
_TRUSTED_MATCH = 4
"""At a fixed depth, a match of this length is preferred to the draft model."""
_CODE_POINTS = 0x110000


class NgramProposal(NamedTuple):
    matched: int
    """How many of the latest tokens had appeared before, in this order."""
    tokens: list[int]


class NgramIndex:
    """Prompt lookup. It holds the tokens as a string, whose search runs in C and needs no upkeep."""

    def __init__(self) -> None:
        self._text = ""

    def propose(self, tokens: Sequence[int], depth: int) -> NgramProposal:
        """`tokens` must begin with those of the call before."""
        self._text += "".join([chr(token % _CODE_POINTS) for token in tokens[len(self._text) :]])
        matched, end = 0, len(tokens) - 1
        for length in MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        # Where the match's continuation reaches the sequence's end, the text is looping: propose more of it.
        return NgramProposal(
            matched, list(islice(cycle(tokens[end : end + depth]), depth)) if matched else []
        )


class AcceptanceRate:
    """A moving average of acceptance, shrunk towards a prior: a constant, or the rate over all requests."""

    def __init__(self, prior: "AcceptanceRate | float") -> None:
        self._prior, self._hits, self._tries = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, AcceptanceRate) else self._prior
        return (self._hits + 6 * prior) / (self._tries + 6)

    def observe(self, hit: bool) -> None:
        self.decay(0.98)
        self._hits += hit
        self._tries += 1
        if isinstance(self._prior, AcceptanceRate):
            self._prior.observe(hit)

    def decay(self, factor: float) -> None:
        self._hits *= factor
        self._tries *= factor


@dataclass
class _SpeculationState:
    """One request's acceptance rates, and its proposal for the present step."""

    ngram_rates: list[AcceptanceRate]
    draft_rate: AcceptanceRate
    index: NgramIndex = field(default_factory=NgramIndex)
    proposal: NgramProposal = field(default_factory=lambda: NgramProposal(0, []))
    drafted: Sequence[int] = ()

    def ngram_rate(self, depth: int) -> AcceptanceRate:
        """A proposal that has held so far is a longer match."""
        return self.ngram_rates[bisect_right(MATCH_LENGTHS, self.proposal.matched + depth) - 1]

    def ngram_chances(self) -> list[float]:
        return _chances(self.ngram_rate(depth).value for depth in range(len(self.proposal.tokens)))


def _chances(rates: Iterator[float]) -> list[float]:
    """The chance that each draft is kept, which needs all before it to be."""
    return list(takewhile(lambda chance: chance >= _LEAST_CHANCE, accumulate(rates, mul)))


class Speculator:
    def __init__(self, depth: int | None, cost: DecodeCostModel, draft_model: DraftModel | None) -> None:
        """A `depth` of None is `auto`."""
        self._depth, self._cost, self._draft_model = depth, cost, draft_model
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
        from_ngrams, drafted = (
            self._fixed_plan(limits, room) if self._depth else self._best_plan(limits, room)
        )
        drafts = {
            request: self._states[request].proposal.tokens[:depth] for request, depth in from_ngrams.items()
        }
        if self._draft_model and drafted:
            for request, tokens in self._draft_model.draft(drafted).items():
                drafts[request] = self._states[request].drafted = tokens
        return drafts

    def observe(self, request: Request, kept: Sequence[int]) -> None:
        """Learns from a step's tokens. A proposal can be scored even if it was not worth verifying."""
        if not (state := self._states.get(request)):
            return
        for depth, (token, proposed) in enumerate(zip(kept, state.proposal.tokens, strict=False)):
            state.ngram_rate(depth).observe(token == proposed)
            if token != proposed:
                break
        for token, drafted in zip(kept, state.drafted, strict=False):
            state.draft_rate.observe(token == drafted)
        if self._draft_model:
            self._draft_model.roll_back(request)
            if not state.drafted:  # old failures fade, so that the draft model is tried again now and then
                state.draft_rate.decay(0.995)
                self._draft_rate.decay(0.998)
        state.proposal, state.drafted = NgramProposal(0, []), ()

    def forget(self, request: Request) -> None:
        self._states.pop(request, None)
        if self._draft_model:
            self._draft_model.forget(request)

    def _open(self, request: Request) -> _SpeculationState:
        self._states[request] = _SpeculationState(
            [AcceptanceRate(rate) for rate in self._ngram_rates], AcceptanceRate(self._draft_rate)
        )
        return self._states[request]

    def _fixed_plan(
        self, limits: dict[Request, int], room: int
    ) -> tuple[dict[Request, int], dict[Request, int]]:
        from_ngrams: dict[Request, int] = {}
        drafted: dict[Request, int] = {}
        for request, limit in limits.items():
            proposal = self._states[request].proposal
            uses_model = self._draft_model and proposal.matched < _TRUSTED_MATCH
            if depth := min(limit if uses_model else len(proposal.tokens), room):
                (drafted if uses_model else from_ngrams)[request] = depth
                room -= depth
        return from_ngrams, drafted

    def _best_plan(
        self, limits: dict[Request, int], room: int
    ) -> tuple[dict[Request, int], dict[Request, int]]:
        """Depths to take from the n-gram proposals, and from the draft model."""
        ngrams = {request: self._states[request].ngram_chances() for request in limits}
        speed, from_ngrams = self._best_depths(ngrams, room, overhead_s=0.0)
        drafted: dict[Request, int] = {}
        if not self._draft_model:
            return from_ngrams, drafted
        # Requests whose proposal is the less likely go to the model, all to one depth: they share its steps.
        rates = {request: self._states[request].draft_rate.value for request in limits}
        weak = [r for r, limit in limits.items() if limit and sum(ngrams[r][:1]) < 0.85 * rates[r]]
        catch_up_s = sum(self._catch_up_s(self._draft_model, request) for request in weak)
        strong = {request: chances for request, chances in ngrams.items() if request not in weak}
        speed *= _MARGIN
        for depth in range(1, min(MAX_DEPTH, room // len(weak)) + 1) if weak else ():
            depths = {request: min(depth, limits[request]) for request in weak}
            sure = [rates[request] ** level for request in weak for level in range(depths[request] + 1)]
            overhead_s = catch_up_s + depth * self._draft_s(self._draft_model, len(weak))
            tried, others = self._best_depths(strong, room - sum(depths.values()), overhead_s, sure)
            if tried > speed:
                speed, from_ngrams, drafted = tried, others, depths
            elif (
                depth > max(drafted.values(), default=0) + 2
            ):  # costs rise in jumps, so look a little further
                break
        return from_ngrams, drafted

    def _best_depths(
        self, chances: dict[Request, list[float]], room: int, overhead_s: float, besides: Sequence[float] = ()
    ) -> tuple[float, dict[Request, int]]:
        """The best expected tokens per second and its depths, in a step that also has rows `besides`."""
        rows, expected = len(chances) + len(besides), len(chances) + sum(besides)
        ranked = sorted(
            ((chance, request) for request in chances for chance in chances[request]),
            key=lambda pair: -pair[0],
        )
        best, taken = expected / (self._cost.seconds(rows) + overhead_s), 0
        for count, (chance, _) in enumerate(ranked[:room], start=1):
            expected += chance
            speed = expected / (self._cost.seconds(rows + count) + overhead_s)
            if speed > best * (1 if taken else _MARGIN):
                best, taken = speed, count
        return best, Counter(request for _, request in ranked[:taken])

    def _draft_s(self, draft_model: DraftModel, tokens: int) -> float:
        if draft_model.cost.is_measured and self._cost.is_measured:
            return draft_model.cost.seconds(tokens)
        return _DRAFT_COST_PRIOR * self._cost.seconds(tokens)

    def _catch_up_s(self, draft_model: DraftModel, request: Request) -> float:
        """What the draft model's backlog costs, spread over the steps that are likely to be left."""
        steps = min(request.remaining, 48 + request.generated) / 2
        return (
            self._draft_s(draft_model, draft_model.backlog(request)) - self._draft_s(draft_model, 1)
        ) / steps
