"""Samples the next token from each row of logits, with no sort and no generator state.

Sampling is an exponential race, the Gumbel-max trick: every token gets an exponential variate, hashed from
the row's key and the token's id, and the greatest probability over variate wins. Two models that sample under
one key tend to pick the same token, which is all that speculative decoding needs.

Under tensor parallelism each rank holds a range of the vocabulary, and the global top k are among the ranks'
own. So a rank sends only that *shortlist*, and `sample` draws the same token from the merged lists.
"""

from collections.abc import Callable
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    constant,
    count_trailing_zeros,
    exp,
    f32,
    i32,
    i64,
    lanes,
    log,
    log1p,
    loop,
    maximum,
    minimum,
    movemask,
    reduce_max,
    reduce_min,
    reduce_sum,
    scratch,
    select,
    u32,
    u64,
    var,
    when,
    while_loop,
    zeros,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

NO_TOKEN = -1
"""The result for a row that holds a NaN or an infinity, or in which every token is masked."""

_MAX_LOGIT_GAP = 26.0
"""The variates span a factor of e²⁶, so a token that much less likely than the best can never win."""

_INF, _NEG_INF, _MAX_LOGIT = float("inf"), float("-inf"), 3e38

_BLOCK = LANES * LANES
"""Logits whose lane-wise maxima make one vector. A search skips the blocks that these rule out."""

_STRIPES = 8 * LANES
"""A stripe is the block maxima with one remainder modulo this. The kth best stripe bounds the top k."""

MAX_TOP_K = _STRIPES
"""The largest top-k that a shortlist serves."""

SPARE_ENTRIES = 2
"""Room in a shortlist for ties at the top-k cutoff, which are kept."""

_TIE_MARGIN = 1e-5
"""A probability within this share of the cutoff may round to a tie, here or beside another rank's best."""

_EXCLUDED_LOGIT = -1e30
"""For tokens in no shortlist. It stays finite after any penalty."""

_UNUSED = -1
_NAN = float("nan")


class SamplingMetadata(NamedTuple, Generic[A]):
    """A step's sampling requests. The first axis of each array is the request, unless it says otherwise."""

    rows: A
    """`i64`: the row of logits."""
    params: A
    """`f32[4]`: temperature (0 for greedy), top_p, min_p, and a second temperature for after those cuts."""
    top_k: A
    """`i64`, at least 1."""
    keys: A
    """`u64`: the seed of the request's random variates."""
    edit_spans: A
    """`i64[2]`: the request's range of `edit_ids` and `edits`."""
    edit_ids: A
    """`i32[edit]`"""
    edits: A
    """`f32[edit, 2]`: a token's repetition penalty, and the bias that is then added to its logit."""
    masked: A
    """`i64`: whether `masks` applies."""
    masks: A
    """`u16[vocabulary / 16]`: a bit for each token that is allowed."""


class TopTokens(NamedTuple, Generic[A]):
    """Each request's likeliest tokens, best first. Speculation drafts from them."""

    ids: A
    """`i32[request, rank]`"""
    logits: A
    """`f32[request, rank]`, with penalties and mask. Minus infinity where no token is left."""


class ProcessedLogits(NamedTuple, Generic[A]):
    """A request's logits with penalties and mask. As a workspace, it has such a row for each thread."""

    values: A
    """`f32[padded vocabulary]`"""
    maxima: A
    """`f32[padded vocabulary / 16]`: a vector for each block. Infinite if a raw logit was not finite."""


def processed_logits_layout(vocab_size: int, threads: int) -> dict[str, ArraySpec]:
    width = round_up(vocab_size, _STRIPES * LANES)
    return {"values": ArraySpec(f32, (threads, width)), "maxima": ArraySpec(f32, (threads, width // LANES))}


@kernel
def sample(
    team: ThreadContext,
    out: Array,
    logits: Array,
    count: Array,
    metadata: SamplingMetadata[Array],
    top: TopTokens[Array],
    workspace: ProcessedLogits[Array],
    *,
    vocab_size: int,
) -> None:
    """`out[request]` is a token id, for `count[0]` requests. `logits` is `f32[row, padded vocabulary]`.

    Penalties, mask, temperature, top-k, top-p and min-p apply in that order. Ties at a cutoff are kept.
    Where threads outnumber requests, they share the pass over each one's vocabulary.
    """
    requests, blocks = count[0], workspace.values.width // _BLOCK
    parts = minimum(team.size // maximum(requests, 1), blocks)
    is_split = (parts > 1) & (requests > 0)

    def row_of(request: Value) -> ProcessedLogits[Array]:
        return ProcessedLogits._make(each.at(select(is_split, request, team.index)) for each in workspace)

    def process(request: Value, start: Index, stop: Index) -> None:
        raw = logits.at(metadata.rows[request])
        _process_logits(row_of(request), raw, metadata, request, range(vocab_size), start, stop)

    with when(is_split):
        for task in team.parallel_for(requests * parts):
            process(task // parts, *((task % parts + i) * blocks // parts * _BLOCK for i in range(2)))
        team.barrier()
    candidates = _Candidates(workspace.values.width)
    for request in team.parallel_for(requests):
        with when(~is_split):
            process(request, 0, blocks * _BLOCK)
        stripes = _stripe_maxima(row := row_of(request))
        temperature, top_p, min_p, last_temperature = (metadata.params[request, i] for i in range(4))
        out[request] = NO_TOKEN
        with when(_is_finite(reduce_max(stripes))):
            candidates.select_top_k(row, stripes, temperature, metadata.top_k[request])
            with when(top_p < 1.0):
                candidates.raise_cutoff(top_p * candidates.mass(lambda probs: probs), lambda probs: probs)
            candidates.min_prob.set(maximum(min_p, candidates.min_prob))
            with when(~last_temperature.equals(1.0)):
                candidates.temper(last_temperature)
            out[request] = select(
                temperature > 0.0, candidates.draw(metadata.keys[request]), candidates.ids[0].to(i64)
            )
            _take_top(top.ids.at(request), top.logits.at(request), row, stripes)


def _process_logits(
    out: ProcessedLogits[Array],
    logits: Array,
    metadata: SamplingMetadata[Array],
    request: Value,
    ids: range,
    start: Index,
    stop: Index,
) -> None:
    """Fills the whole blocks `[start, stop)` of `out`. `logits` are those of `ids`, and stay as they are."""
    row, end, poison = out.values, minimum(stop, len(ids)), var(zeros(f32))
    for first in loop(end, start=start, step=LANES):
        row[lanes(first)] = values = logits[lanes(first)]
        poison.set(poison + values * 0.0)
    for id in loop(stop, start=maximum(start, end)):
        row[id] = _NEG_INF
    for each in loop(metadata.edit_spans[request, 1], start=metadata.edit_spans[request, 0]):
        id, penalty = metadata.edit_ids[each].to(i64) - ids.start, metadata.edits[each, 0]
        with when((id >= start) & (id < end)):
            penalized = select(row[id] > 0.0, minimum(row[id] / penalty, _MAX_LOGIT), row[id] * penalty)
            row[id] = penalized + metadata.edits[each, 1]
    with when(metadata.masked[request] > 0):
        bits = constant(i32[LANES], [1 << bit for bit in range(LANES)])
        for first in loop(end, start=start, step=LANES):
            allowed = (bits & metadata.masks[request, (ids.start + first) // LANES].to(i32)) > 0
            row[lanes(first)] = select(allowed, row[lanes(first)], _NEG_INF)
    were_finite = reduce_sum(poison).equals(0.0)
    for first in loop(stop, start=start, step=_BLOCK):
        maxima = reduce(maximum, (row[lanes(first + i)] for i in range(0, _BLOCK, LANES)))
        out.maxima[lanes(first // LANES)] = select(were_finite, maxima, _INF)


def _is_finite(logit: Value) -> Value:
    return (logit > _NEG_INF) & (logit < _INF)


def _stripe_maxima(row: ProcessedLogits[Array]) -> Value:
    """The largest logit of each stripe, as `f32[_STRIPES]`."""
    stripes = var(zeros(f32, _STRIPES) + _NEG_INF)
    for start in loop(row.maxima.width, step=_STRIPES):
        stripes.set(maximum(row.maxima[lanes(start, _STRIPES)], stripes))
    return stripes.get()


def _kth_largest(stripes: Value, k: Value) -> Value:
    """Minus infinity if there are fewer than `k`."""
    each, at_least = scratch(f32, _STRIPES), var(zeros(i32, _STRIPES))
    each[lanes(0, _STRIPES)] = stripes
    for index in loop(_STRIPES):
        at_least.set(select(stripes <= each[index], at_least + 1, at_least))
    return reduce_max(select(at_least >= k.to(i32), stripes, _NEG_INF))


def _take_top(ids: Array, logits: Array, row: ProcessedLogits[Array], stripes: Value) -> None:
    """Moves the largest logits out of `row`. Each costs a scan of one stripe, and of one lane of a block."""
    maxima, numbers = var(stripes), constant(i32[_STRIPES], range(_STRIPES))

    def find(best: Value, array: Array, start: Value, stop: Index, step: int) -> tuple[Value, Value]:
        """The first place of `best` in a strided range, and the largest of the others."""
        found, second = var(-1), var(_NEG_INF)
        for place in loop(stop, start=start, step=step):
            is_best = array[place].equals(best) & (found < 0)
            found.set(select(is_best, place, found))
            second.set(select(is_best, second, maximum(array[place], second)))
        return found.get(), second.get()

    for rank in loop(ids.width):
        logits[rank] = best = reduce_max(maxima)
        stripe = reduce_min(select(maxima.equals(best), numbers, _STRIPES - 1))
        entry, of_stripe = find(best, row.maxima, stripe.to(i64), row.maxima.width, _STRIPES)
        block = entry // LANES * _BLOCK
        id, of_lane = find(best, row.values, block + entry % LANES, block + _BLOCK, LANES)
        ids[rank], row.values[id], row.maxima[entry] = id.to(i32), _NEG_INF, of_lane
        maxima.set(select(numbers.equals(stripe), maximum(of_stripe, of_lane), maxima))


class _Candidates:
    """The tokens that may be sampled, in order of id, with probabilities relative to the best one's 1.

    Filters remove nothing from the arrays: they raise the cutoff, `min_prob`.
    """

    def __init__(self, capacity: int) -> None:
        self.ids, self.probs = scratch(i32, capacity + LANES), scratch(f32, capacity + LANES)
        self.size, self.min_prob = var(0), var(0.0)

    def select_top_k(
        self, row: ProcessedLogits[Array], stripes: Value, temperature: Value, top_k: Value
    ) -> None:
        """Keeps the top k, less those too unlikely to win."""
        best, top_k = reduce_max(stripes), select(temperature > 0.0, top_k, 1)
        min_logit = _kth_largest(stripes, top_k) - _TIE_MARGIN * temperature
        self._collect(row, maximum(min_logit, best - _MAX_LOGIT_GAP * temperature), best, temperature)
        with when(top_k < self.size):
            self.raise_cutoff(top_k.to(f32), lambda probs: probs * 0.0 + 1.0)

    def _collect(
        self, row: ProcessedLogits[Array], min_logit: Value, best: Value, temperature: Value
    ) -> None:
        self.size.set(0)
        self.min_prob.set(1e-30)
        for block in loop(row.values.width, step=_BLOCK):
            is_reached = movemask(row.maxima[lanes(block // LANES)] >= min_logit) > 0
            for start in loop(select(is_reached, block + _BLOCK, block), start=block, step=LANES):
                bits = var(movemask(row.values[lanes(start)] >= min_logit))
                for _ in while_loop(lambda: bits > 0):  # noqa: B023 (the loop is traced once)
                    id = start + count_trailing_zeros(bits).to(i64)
                    self.ids[self.size], self.probs[self.size] = id.to(i32), row.values[id]
                    self.size.set(self.size + 1)
                    bits.set(bits & (bits - 1))
        self.probs[lanes(self.size)] = _NEG_INF
        for start in loop(self.size, step=LANES):
            self.probs[lanes(start)] = exp((self.probs[lanes(start)] - best) / maximum(temperature, 1e-30))

    def mass(self, mass_of: Callable[[Value], Value], min_prob: Value | None = None) -> Value:
        """`Σ mass_of(probability)` over the tokens at or above `min_prob`, by default the cutoff."""
        least = self.min_prob.get() if min_prob is None else min_prob
        sums = var(zeros(f32))
        for start in loop(self.size, step=LANES):
            probs = self.probs[lanes(start)]
            sums.set(sums + select(probs >= least, mass_of(probs), 0.0))
        return reduce_sum(sums)

    def raise_cutoff(self, wanted: Value, mass_of: Callable[[Value], Value]) -> None:
        """To the highest that keeps the `wanted` mass, by bisection on the bits of positive floats."""
        low, high = var(self.min_prob.view(i32)), var(constant(f32, 1.0).view(i32))
        for _ in while_loop(lambda: low < high):
            middle = (low + high + 1) >> 1
            enough = self.mass(mass_of, middle.view(f32)) >= wanted
            low.set(select(enough, middle, low))
            high.set(select(enough, high, middle - 1))
        self.min_prob.set(low.view(f32))

    def temper(self, temperature: Value) -> None:
        """Applies a temperature to the tokens that the cuts have left."""
        for start in loop(self.size, step=LANES):
            probs = self.probs[lanes(start)]
            tempered = exp(log(maximum(probs, 1e-30)) / maximum(temperature, 1e-30))
            self.probs[lanes(start)] = select(probs >= self.min_prob, tempered, 0.0)
        self.min_prob.set(1e-30)

    def draw(self, key: Value) -> Value:
        best_ratios, winners = var(zeros(f32)), var(zeros(i32))
        for start in loop(self.size, step=LANES):
            ids, probs = self.ids[lanes(start)], self.probs[lanes(start)]
            ratio = select(probs >= self.min_prob, probs / _exponential(key, ids), 0.0)
            winners.set(select(ratio > best_ratios, ids, winners))
            best_ratios.set(maximum(ratio, best_ratios))
        return reduce_min(select(best_ratios.equals(reduce_max(best_ratios)), winners, 0x7FFFFFFF)).to(i64)


def _exponential(key: Value, ids: Value) -> Value:
    """An exponential variate for each id: the id's output of a SplitMix64 stream, as -log(1 - uniform)."""
    state = ids.view(u32).to(u64) * 0x9E3779B97F4A7C15 + key
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> shift)) * multiplier
    uniform = minimum(((state >> 33).to(i32).to(f32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The smallest variates are those that let unlikely tokens win, and 1 - uniform would round them away.
    return -select(uniform < 0.25, log1p(-uniform), log(1.0 - uniform))


@kernel
def shortlist(
    team: ThreadContext,
    out: Array,
    logits: Array,
    lists: Array,
    count: Array,
    metadata: SamplingMetadata[Array],
    *,
    ids: range,
) -> None:
    """Writes this rank's top k, for the vocabulary range `ids`.

    `lists[i]` is `(request, first entry, end entry)`, and `out[entry]` is `i32 (id, bits of its raw logit)`.
    A list that overflows, or whose logits are not finite, holds a NaN, so that `sample` gives `NO_TOKEN`.
    """
    layout = processed_logits_layout(len(ids), threads=1)
    row = ProcessedLogits(*(scratch(f32, spec.shape[1]) for spec in layout.values()))
    candidates = _Candidates(row.values.width)
    for index in team.parallel_for(count[0]):
        request, first, end = (lists[index, i] for i in range(3))
        raw, entry = logits.at(metadata.rows[request]), var(first)
        _process_logits(row, raw, metadata, request, ids, 0, row.values.width)
        best = reduce_max(stripes := _stripe_maxima(row))
        with when(_is_finite(best)):
            candidates.select_top_k(row, stripes, metadata.params[request, 0], metadata.top_k[request])
            for place in loop(candidates.size):
                with when(candidates.probs[place] >= candidates.min_prob * (1 - _TIE_MARGIN)):
                    with when(entry < end):
                        id = candidates.ids[place]
                        out[entry, 0], out[entry, 1] = id + ids.start, raw[id.to(i64)].view(i32)
                    entry.set(entry + 1)
        for spare in loop(end, start=entry.get()):
            out[spare, 0] = _UNUSED
        with when(best.equals(_INF) | (entry > end)):
            out[first, 0], out[first, 1] = ids.start, constant(f32, _NAN).view(i32)


@kernel
def merge_shortlists(
    team: ThreadContext,
    out: Array,
    entries: Array,
    lists: Array,
    count: Array,
    rows: Array,
    *,
    vocab_size: int,
) -> None:
    """Scatters `entries[rank, entry]` from `shortlist` into the logits `out[rows[request]]`."""
    for index in team.parallel_for(count[0]):
        row, found = out.at(rows[lists[index, 0]]), var(0)
        for start in loop(vocab_size, step=LANES):
            row[lanes(start)] = _EXCLUDED_LOGIT
        for rank in loop(entries.length):
            for entry in loop(lists[index, 2], start=lists[index, 1]):
                id = entries[rank, entry, 0].to(i64)
                with when((id >= 0) & (id < vocab_size)):
                    row[id] = entries[rank, entry, 1].view(f32)
                    found.set(1)
        with when(found.equals(0)):
            row[0] = _NAN


@kernel
def concat_logits(
    team: ThreadContext,
    out: Array,
    parts: Array,
    rows: Array,
    count: Array,
    *,
    vocab_ranges: tuple[range, ...],
) -> None:
    """`out[rows[i]]` is every rank's `parts[rank, i]`, joined. Each vocabulary range is vector-aligned."""
    for index in team.parallel_for(count[0]):
        for rank, ids in enumerate(vocab_ranges):
            for start in loop(len(ids), step=LANES):
                out[rows[index], lanes(ids.start + start)] = parts[rank, index, lanes(start)]
