"""Decides which tokens make up the next step. It sees only lengths and page numbers."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from corewise._engine.images import overlapping
from corewise._engine.pages import PagePool, SequenceBlocks

MAX_PROMPT_LOGIT_ROWS = 512
"""Rows of logits in a step, beyond one a prompt. A row is as wide as the vocabulary, so they add up."""

_TOKENS_PER_READ = 8
"""Until it is measured: about this many tokens' arithmetic takes as long as one read of the weights."""

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)

_FIRST_DOUBT, _LEAST_DOUBT = 4.0, 0.1
"""The variance of a size's factor, before it is measured and ever after, relative to a measurement's."""
_FADE_STEPS, _FADE = 64, 0.99
"""Factors fade towards 1, so that a size that once looked slow is tried again."""

_GAP_STEPS = 4
"""How many decode steps a running stream may be kept waiting by a chunk of somebody's prompt."""


@dataclass(eq=False)
class ScheduledSequence(SequenceBlocks):
    """`num_computed_tokens <= first_logit < len(tokens)` between steps."""

    first_logit: int = 0
    """The first position whose logits are still wanted. Nothing from there on can come from the cache."""
    leader: "ScheduledSequence | None" = None
    """An earlier sequence that starts with the same tokens, whose pages this one waits to share."""
    cached_tokens: int | None = None
    """What the cache supplied when the sequence was first admitted."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def with_whole_images(self, count: int, room: int) -> int:
        """A chunk cannot end inside a bidirectional image. It takes all of it if there is room, else none."""
        start = self.num_computed_tokens
        for image in overlapping(self.images, start + count - 1, start + count):
            if image.is_bidirectional:
                return (image.stop if image.stop <= start + room else max(start, image.start)) - start
        return count


S = TypeVar("S", bound=ScheduledSequence)


class BatchLimits(NamedTuple):
    max_tokens: int
    max_sequences: int
    static: bool = False
    """Admit a batch only when the one before has wholly finished."""


class TokenBudget(NamedTuple):
    """A step's budget of prefill tokens. One at context length n costs `1 + n / attention_breakeven_len`."""

    tokens: float
    attention_breakeven_len: float
    windows: tuple[int | None, ...] = (None,)
    """Each KV group's sliding window."""

    def weight(self, position: int) -> float:
        keys = sum(min(position, window or position) for window in self.windows) / len(self.windows)
        return 1 + keys / self.attention_breakeven_len


class Scheduler(Generic[S]):
    """First come, first served, except that sequences which are decoding go into every step.

    When pages run out the youngest sequence gives up its own, and recomputes them later. The oldest is never
    preempted and the pool holds a whole context, so every sequence finishes.
    """

    def __init__(self, pool: PagePool, limits: BatchLimits) -> None:
        assert limits.max_sequences <= limits.max_tokens
        self.pool, self.limits = pool, limits
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._admissions_left = math.inf  # into the present static batch

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.block_table else self.waiting).remove(sequence)
        self.pool.release(sequence)

    def schedule(self, token_budget: TokenBudget | None = None) -> list[tuple[S, int]]:
        """Sequences, each with the number of its pending tokens to compute."""
        self._requeue_stale()
        self._allocate_or_preempt()
        if self.limits.static and not self.running:
            self._admissions_left = min(len(self.waiting), self.limits.max_sequences)
        step = [(sequence, 1) for sequence in self.running if sequence.pending == 1]
        prefilling = deque(sequence for sequence in self.running if sequence.pending > 1)
        room = self.limits.max_tokens - len(step)
        budget, logit_rows = token_budget.tokens if token_budget else room, MAX_PROMPT_LOGIT_ROWS
        # Admitting as late as possible lets a prompt reuse what those before it have computed. By then they
        # have also taken all the pages that their prompts need.
        while room > 0 and budget > 0 and (prefilling or self._admit()):
            sequence = prefilling.popleft() if prefilling else self.running[-1]
            weight = token_budget.weight(sequence.num_computed_tokens) if token_budget else 1
            unscored = sequence.first_logit - sequence.num_computed_tokens
            count = min(sequence.pending, room, max(1, int(budget / weight)), unscored + max(1, logit_rows))
            if not (count := sequence.with_whole_images(count, room)):
                break
            logit_rows -= max(0, count - unscored)
            step.append((sequence, count))
            room -= count
            budget = budget - count * weight if count == sequence.pending else 0
        return step

    def advance(self, sequence: S, count: int) -> None:
        """Records that `count` more tokens have been computed."""
        sequence.num_computed_tokens += count
        sequence.first_logit = max(sequence.first_logit, sequence.num_computed_tokens)

    def _requeue_stale(self) -> None:
        """A sequence that has grown into the next RoPE stage recomputes all its keys, ahead of the queue."""
        for sequence in [each for each in reversed(self.running) if self.pool.room_in_stage(each) < 0]:
            self.remove(sequence)
            self.waiting.appendleft(sequence)
            self._admissions_left += 1

    def _allocate_or_preempt(self) -> None:
        for sequence in self.running:  # shortened from its end, which a list's iterator allows
            while sequence.block_table and not self.pool.grow(sequence, len(sequence.tokens)):
                youngest = self.running.pop()
                self.pool.release(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or not self._admissions_left or len(self.running) == self.limits.max_sequences:
            return False
        sequence = self.waiting[0]
        leader = sequence.leader
        if leader and leader.block_table and leader.num_computed_tokens < sequence.first_logit:
            return False
        # A block is left for each running sequence to grow into, or the newcomer would soon be preempted.
        spare_pages = len(self.running) * self.pool.groups
        if not self.pool.attach(sequence, sequence.first_logit, spare_pages=spare_pages):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed_tokens
        sequence.leader = None
        self.running.append(self.waiting.popleft())
        self._admissions_left -= 1
        return True


class DecodeCostModel:
    """The time of a decode step by its token count, as an overall level times a factor for each size.

    A machine's speed drifts far more than the factors do. So the level follows every step, and factors learn
    only where a step's size differs from that of the step before: whichever of the two is less known.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._factors = [1.0] * (len(_SIZES) + 1)
        self._doubts = [0.0] + [_FIRST_DOUBT] * len(_SIZES)
        self._last_size = self._steps = 0

    @property
    def is_measured(self) -> bool:
        return self._level is not None

    def seconds(self, tokens: int) -> float:
        prior = math.hypot(1, tokens / _TOKENS_PER_READ)  # flat while memory sets the pace, then linear
        return (self._level or 1.0) * prior * self._factors[bisect_left(_SIZES, tokens)]

    def observe(self, tokens: int, seconds: float) -> None:
        size, last, ratio = bisect_left(_SIZES, tokens), self._last_size, seconds / self.seconds(tokens)
        self._last_size, self._steps = size, self._steps + 1
        if self._level is None:
            self._level = ratio
            return
        error = min(max(math.log(ratio), -0.7), 0.4)  # a stall says little about the next step
        own = others = 0.0
        if size != last:
            total = 1 + self._doubts[size] + self._doubts[last]
            own, others = self._doubts[size] / total, self._doubts[last] / total
            self._correct(size, error, own)
            self._correct(last, -error, others)
        self._level *= math.exp(error * (others + 0.4 * (1 - own - others)))
        if not self._steps % _FADE_STEPS:
            self._factors = [factor**_FADE for factor in self._factors]

    def _correct(self, size: int, error: float, share: float) -> None:
        """The larger sizes that have never been measured follow."""
        if share:
            self._factors[size] *= math.exp(error * share)
            self._doubts[size] = max(self._doubts[size] * (1 - share), _LEAST_DOUBT)
            for larger in takewhile(
                lambda each: self._doubts[each] == _FIRST_DOUBT, range(size + 1, len(self._doubts))
            ):
                self._factors[larger] = self._factors[size]


class PrefillChunker:
    """Chunked prefill: sizes prompt chunks from measured times, so that running streams are not stalled."""

    def __init__(
        self, decode: DecodeCostModel, attention_breakeven_len: float, windows: Sequence[int | None]
    ) -> None:
        self._decode = decode
        self._unlimited = TokenBudget(math.inf, attention_breakeven_len, tuple(windows))
        self._token_s: float | None = None

    def token_budget(self, decoding: int) -> TokenBudget:
        if self._token_s is None or not self._decode.is_measured:
            return self._unlimited._replace(tokens=_GAP_STEPS * _TOKENS_PER_READ)
        return self._unlimited._replace(tokens=self.gap_s(decoding) / self._token_s)

    def gap_s(self, decoding: int) -> float:
        """How long other work may hold up so many running streams."""
        return _GAP_STEPS * self._decode.seconds(decoding) if self._decode.is_measured else 0.0

    def observe(self, chunks: list[tuple[int, int]], seconds: float) -> None:
        """`chunks` are the position and length of each sequence's part of a step that held prompt tokens."""
        work = sum(length * self._unlimited.weight(position + length // 2) for position, length in chunks)
        # Any step reads the weights, so a tiny chunk counts as the tokens that it could have had for free.
        measured = seconds / max(work, _TOKENS_PER_READ)
        self._token_s = measured if self._token_s is None else math.sqrt(self._token_s * measured)
