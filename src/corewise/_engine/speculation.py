"""Speculative decoding: how far to draft, from history or a draft model, and how many drafts to verify.

Drafts never change an output, only how soon it arrives, so only speed is at stake: `auto` takes
the drafts that give the most expected tokens per second, which may be none.

Counts and timing show which drafts were right. A caller who steers the output could thus read, a token at a
time, whatever the drafts were made from. So requests share a history only in a namespace that retains its
pages and has a single owner, and each learns its acceptance rates afresh.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corewise._engine.config import MAX_DEPTH
from corewise._engine.drafting import DraftModel
from corewise._engine.history import Guess, History, HistoryDrafter
from corewise._engine.pages import CacheNamespace
from corewise._engine.request import Request
from corewise._engine.sampling import Distribution
from corewise._engine.scheduler import DecodeCostModel

_HISTORY_PRIOR, _MODEL_PRIOR = (0.75, -0.1), (0.78, 0.4)
"""Each source's calibration, until a request has taught it better."""
_LEARNING_RATE = 0.05
_MODEL_RATE_PRIOR, _PRIOR_TRIES = 0.68, 4
_DRAFT_COST_PRIOR = 0.1
"""A step of the draft model as a share of the target's, until it has been measured."""
_DRAFT_WORTH = 1.2
"""What a right draft is worth, in tokens, with the further drafts that it makes possible."""
_LEAST_CHANCE = 0.06
_MOST_ROW_PRICE = 0.75
"""Where a draft would have to be likelier than this to pay, none is looked for."""
_LEAST_RECYCLED_TOKEN_S = 0.005
"""Recycling a token's logits takes about 0.2 ms, which does not pay if tokens come faster than this."""
_MARGIN = 1.01
"""A gain smaller than this is within the error of the estimates."""
_PROBE_STEPS, _PROBE_MARGIN = 32, 1.2
"""After so many steps with drafts, and sooner at first, a gain must be this large. Without a plain step
now and then, what drafts add to a step would never be timed."""
_TRUSTED_CHANCE = 0.5
"""History overrules the draft model only when it is at least this sure."""
_DOUBT = 0.4
"""How much one source's chance counts against the other's, where they disagree."""


class Calibration:
    """Turns a guess's score into the chance that it is right: Platt scaling, learned online."""

    def __init__(self, slope: float, offset: float) -> None:
        self._slope, self._offset = slope, offset

    def chance(self, score: float) -> float:
        return 1 / (1 + math.exp(-self._slope * _logit(score) - self._offset))

    def observe(self, score: float, hit: bool) -> None:
        error = _LEARNING_RATE * (hit - self.chance(score))
        self._offset += 2 * error
        self._slope += error * _logit(score) / 2


def _logit(score: float) -> float:
    score = min(max(score, 0.01), 0.99)
    return math.log(score / (1 - score))


class _Link(NamedTuple):
    """One draft, and each source's guess for its position."""

    token: int
    chance: float
    """That it is kept, which needs all drafts before it to be."""
    from_history: Guess | None
    from_model: Guess | None


class _Chain:
    """One request's drafts for the present step, and what it has learned of their sources."""

    def __init__(self, request: Request, history: History) -> None:
        self.request, self.drafter = request, HistoryDrafter(history)
        self.links: list[_Link] = []
        self._model_hits = self._model_tries = 0.0
        self._history, self._model = Calibration(*_HISTORY_PRIOR), Calibration(*_MODEL_PRIOR)
        self._next: Guess | None = None
        self._limit = 0

    @property
    def drafts(self) -> list[int]:
        return [link.token for link in self.links]

    @property
    def chance(self) -> float:
        """That all drafts so far are kept."""
        return self.links[-1].chance if self.links else 1.0

    @property
    def history_chance(self) -> float:
        """That history's guess for the next position is right."""
        return self._history.chance(self._next.score) if self._next else 0.0

    @property
    def model_rate(self) -> float:
        """How often the draft model has been right of late, shrunk towards a prior."""
        return (self._model_hits + _PRIOR_TRIES * _MODEL_RATE_PRIOR) / (self._model_tries + _PRIOR_TRIES)

    @property
    def is_open(self) -> bool:
        is_ended = bool(self.links) and self.links[-1].token in self.request.spec.end_tokens
        return len(self.links) < self._limit and not is_ended

    def start(self, depth: int) -> None:
        self.links, self._limit = [], min(depth, self.request.remaining - 1)
        self._ask_history()

    def extend(self, from_model: Guess | None = None) -> None:
        """Without a guess of the model's, `history_chance` must be above 0."""
        best, chance = self._next, self.history_chance
        if from_model:
            own = self._model.chance(from_model.score)
            if best and best.token == from_model.token:
                chance = max(own, chance)
            elif chance < max(own, _TRUSTED_CHANCE):
                best, chance = from_model, own * (1 - _DOUBT * chance)
            else:
                chance *= 1 - _DOUBT * own
        assert best
        self.links.append(_Link(best.token, self.chance * chance, self._next, from_model))
        self._ask_history()

    def learn(self, kept: Sequence[int]) -> None:
        """A guess can be scored even if it was not worth verifying."""
        # Old failures fade even while the draft model rests, so that it is tried again now and then.
        memory = 0.98 if self.links and self.links[0].from_model else 0.995
        self._model_hits, self._model_tries = memory * self._model_hits, memory * self._model_tries
        links = [*self.links, _Link(-1, 0.0, self._next, None)]
        for token, (drafted, _, from_history, from_model) in zip(kept, links, strict=False):
            if from_history:
                self._history.observe(from_history.score, token == from_history.token)
            if from_model:
                self._model.observe(from_model.score, token == from_model.token)
                self._model_hits += token == from_model.token
                self._model_tries += 1
            if token != drafted:
                break
        self.links, self._next = [], None

    def _ask_history(self) -> None:
        self._next = self.drafter.guess(self.request.tokens, self.drafts) if self.is_open else None


class Speculator:
    def __init__(self, depth: int | None, cost: DecodeCostModel, draft_model: DraftModel | None) -> None:
        """A `depth` of None is `auto`."""
        self._depth, self._cost, self._draft_model = depth, cost, draft_model
        self._chains: dict[Request, _Chain] = {}
        self._histories = WeakKeyDictionary[CacheNamespace, History]()
        self._is_drafting = self._is_recycling = True
        self._steps_with_drafts = self._plain_steps = 0

    def propose(
        self, requests: Sequence[Request], room: int, *, beside_prompts: bool
    ) -> dict[Request, list[int]]:
        """Drafts for requests that are decoding, `room` tokens at most."""
        if self._depth is None:
            # A step with a prompt or a large batch is bound by arithmetic, so no token in it is cheap.
            self._is_drafting = self._least_row_price(len(requests)) < _MOST_ROW_PRICE
            self._is_recycling = self._cost.seconds(len(requests)) > _LEAST_RECYCLED_TOKEN_S * len(requests)
            if beside_prompts or not self._is_drafting:
                return {}
        chains = [self._chain_of(request) for request in requests]
        for chain in chains:
            chain.start(self._depth or MAX_DEPTH)
        drafting_s = self._run_model(self._draft_model, chains, room) if self._draft_model else 0.0
        least_chance = 0.0 if self._depth else max(_LEAST_CHANCE, self._least_row_price(len(chains)))
        for chain in chains:
            while chain.chance * chain.history_chance > least_chance:
                chain.extend()
        depths = self._best_depths(chains, room, drafting_s)
        self._steps_with_drafts = self._steps_with_drafts + 1 if depths else 0
        self._plain_steps += not depths
        return {chain.request: chain.drafts[:depth] for chain, depth in depths.items()}

    def observe(
        self, request: Request, kept: int, drafts: Sequence[int], top_tokens: Callable[[int], Distribution]
    ) -> None:
        """Learns from a step that gave a request its last `kept` tokens. `top_tokens` takes a depth."""
        if self._draft_model:
            self._draft_model.roll_back(request)
        if not self._is_drafting:
            return
        chain = self._chain_of(request)
        chain.learn(request.tokens[-kept:])
        chain.drafter.lookahead = {}
        if not self._is_recycling:
            return
        context = request.tokens[-kept - 2 : -kept]
        # The row after the first refused draft is still a sound prediction for its own context.
        tops = [top_tokens(depth) for depth in range(min(kept, len(drafts)) + 1)]
        for depth, top in enumerate(tops):
            chain.drafter.history.record([*context, *drafts[:depth]], top)
        if kept < len(tops):
            chain.drafter.lookahead = tops[kept]

    def forget(self, request: Request) -> None:
        if (chain := self._chains.pop(request, None)) and request.namespace in self._histories:
            chain.drafter.history.add_text(request.tokens[request.cached_tokens :])
        if self._draft_model:
            self._draft_model.forget(request)

    def _chain_of(self, request: Request) -> _Chain:
        if request not in self._chains:
            history, namespace = History(), request.namespace
            if namespace.retains and not namespace.guarded:
                history = self._histories.setdefault(namespace, history)
            self._chains[request] = _Chain(request, history)
        return self._chains[request]

    def _run_model(self, model: DraftModel, chains: list[_Chain], room: int) -> float:
        """Extends chains by a token a step, for as long as that pays. Returns what that was to cost."""
        active, spent_s = chains, 0.0
        while True:
            free_rows = max(0, room - sum(len(chain.links) for chain in chains))
            active = [chain for chain in active if chain.is_open][:free_rows]
            if active and self._depth is None:
                active = self._worth_a_step(model, active, chains, spent_s)
            if not active:
                return spent_s
            spent_s += self._draft_s(model, len(active))
            guesses = model.step({chain.request: chain.drafts for chain in active})
            active = [chain for chain in active if chain.request in guesses]
            for chain in active:
                chain.extend(guesses[chain.request])

    def _worth_a_step(
        self, model: DraftModel, active: list[_Chain], chains: list[_Chain], spent_s: float
    ) -> list[_Chain]:
        """The chains that gain from the model's next token, if together they repay its step."""
        chances = [link.chance for chain in chains for link in chain.links]
        rows = len(chains) + len(chances)
        speed = (len(chains) + sum(chances)) / (self._cost.seconds(rows) + spent_s)
        row_price = speed * (self._cost.seconds(rows + len(active)) - self._cost.seconds(rows)) / len(active)
        gains = {}
        for chain in active:
            worth = _DRAFT_WORTH * chain.chance
            gain = worth * chain.model_rate - max(row_price, worth * chain.history_chance)
            if (gain := gain - speed * self._catch_up_s(model, chain.request)) > 0:
                gains[chain] = gain
        return list(gains) if sum(gains.values()) > speed * self._draft_s(model, len(gains)) else []

    def _best_depths(self, chains: Collection[_Chain], room: int, drafting_s: float) -> Counter[_Chain]:
        """The likeliest drafts, as many as give the most expected tokens per second."""
        ranked = [(link.chance, chain) for chain in chains for link in chain.links]
        ranked = sorted(ranked, key=lambda pair: -pair[0])[:room]
        rows, expected = len(chains), float(len(chains))
        is_due = self._steps_with_drafts >= min(self._plain_steps, _PROBE_STEPS)
        margin = _PROBE_MARGIN if is_due else _MARGIN
        best, taken = margin * expected / (self._cost.seconds(rows) + drafting_s), 0
        for count, (chance, _) in enumerate(ranked, start=1):
            expected += chance
            speed = expected / (self._cost.seconds(rows + count) + drafting_s)
            if speed > best or self._depth:
                best, taken = speed, count
        return Counter(chain for _, chain in ranked[:taken])

    def _least_row_price(self, rows: int) -> float:
        """The fewest tokens that a draft must be expected to give, to repay its row in a step of so many."""
        base_s = self._cost.seconds(rows)
        return min((self._cost.seconds(rows + more) / base_s - 1) * rows / more for more in (1, MAX_DEPTH))

    def _draft_s(self, model: DraftModel, tokens: int) -> float:
        if model.cost.is_measured and self._cost.is_measured:
            return model.cost.seconds(tokens)
        return _DRAFT_COST_PRIOR * self._cost.seconds(tokens)

    def _catch_up_s(self, model: DraftModel, request: Request) -> float:
        """What the draft model's backlog costs, spread over the steps that are likely to be left."""
        steps = min(request.remaining, 48 + request.generated) / 2
        return (self._draft_s(model, max(1, model.backlog(request))) - self._draft_s(model, 1)) / steps
