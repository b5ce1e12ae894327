"""Draws the next token from each row of logits, with no sort and no generator state.

The draw is a race. Every token gets an exponential waiting time, hashed from the row's key and the token's
id, and the least time over probability wins, which is exactly a draw from those probabilities. Two models
that race under one key tend to pick the same token, and that is all that speculation needs.

The best k tokens of the vocabulary are among the best k of the stretches. So each stretch gives only those,
and the usual sampler draws the same token from a row in which every other logit is hopeless.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from corewise._runtime.jit import (
    LANES,
    Array,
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
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

NO_TOKEN = -1
"""The draw from a row that holds a NaN or an infinity, or in which every token is ruled out."""

_REACH = 26.0
"""Waiting times span a factor of e²⁶, so a token that is less likely than that can never win."""

_NEVER = float("-inf")

STRIPES = 8 * LANES
"""A top-k up to this is found without a look at most tokens' odds."""


class SamplingMetadata(NamedTuple, Generic[A]):
    """How to draw each token. The first axis of each array is the draw, unless it says otherwise."""

    rows: A
    """`i64`: the row of logits."""
    shaping: A
    """`f32[3]`: temperature (0 for greedy), top_p, min_p."""
    top_k: A
    """`i64`, at least 1."""
    keys: A
    """`u64`"""
    edit_spans: A
    """`i64[2]`: the draw's stretch of the edits."""
    edit_ids: A
    """`i32[edit]`"""
    edits: A
    """`f32[edit, 2]`: the repetition penalty of a token, and what is then added to its logit."""
    masked: A
    """`i64`: whether `masks` applies."""
    masks: A
    """`u16[vector]`: a bit for each token that is allowed."""


@kernel
def sample(
    team: ThreadContext,
    out: Array,
    logits: Array,
    count: Array,
    draws: SamplingMetadata[Array],
    *,
    vocab_size: int,
) -> None:
    """Edits, mask, temperature, top-k, top-p and min-p, in that order. Ties at a cut stay in."""
    row = scratch(f32, round_up(vocab_size, STRIPES))
    field = Candidates(row.width)
    for index in team.parallel_for(count[0]):
        sound = edit(row, logits.at(draws.rows[index]), draws, index, range(vocab_size))
        stripes = stripe_peaks(row)
        temperature, top_p, min_p = (draws.shaping[index, i] for i in range(3))
        out[index] = NO_TOKEN
        with when(sound & (reduce_max(stripes) > _NEVER)):
            field.admit(row, stripes, temperature, draws.top_k[index])
            with when(top_p < 1.0):
                field.keep_best(top_p * field.weight(lambda odds: odds), lambda odds: odds)
            field.least_odds.set(maximum(min_p, field.least_odds))
            out[index] = select(temperature > 0.0, field.race(draws.keys[index]), field.ids[0].to(i64))


def edit(row: Array, logits: Array, draws: SamplingMetadata[Array], index: Value, ids: range) -> Value:
    """Copies the logits of `ids`, which log-probabilities need, and changes them. True if all were finite."""
    poison = var(zeros(f32))
    for start in loop(len(ids), step=LANES):
        row[lanes(start)] = values = logits[lanes(start)]
        poison.set(poison + values * 0.0)
    for id in loop(row.width, start=len(ids)):
        row[id] = _NEVER
    for each in loop(draws.edit_spans[index, 1], start=draws.edit_spans[index, 0]):
        id, penalty = draws.edit_ids[each].to(i64) - ids.start, draws.edits[each, 0]
        with when((id >= 0) & (id < len(ids))):
            row[id] = select(row[id] > 0.0, row[id] / penalty, row[id] * penalty) + draws.edits[each, 1]
    with when(draws.masked[index] > 0):
        bits = constant(i32[LANES], [1 << bit for bit in range(LANES)])
        for start in loop(len(ids), step=LANES):
            allowed = (bits & draws.masks[index, (ids.start + start) // LANES].to(i32)) > 0
            row[lanes(start)] = select(allowed, row[lanes(start)], _NEVER)
    return reduce_sum(poison).equals(0.0)


def stripe_peaks(row: Array) -> Value:
    """The largest logit among the ids of each remainder modulo the width of a few vectors."""
    peaks = var(zeros(f32, STRIPES) + _NEVER)
    for start in loop(row.width, step=peaks.type.lanes):
        peaks.set(maximum(row[lanes(start, peaks.type.lanes)], peaks))
    return peaks.get()


class Candidates:
    """The tokens that are in the race, in order of id, each with its odds against the best one."""

    def __init__(self, capacity: int) -> None:
        self.ids, self.odds = scratch(i32, capacity + LANES), scratch(f32, capacity + LANES)
        self.size, self.least_odds = var(0), var(0.0)

    def admit(self, row: Array, stripes: Value, temperature: Value, top_k: Value) -> None:
        """Those of the top k that could win."""
        best, top_k = reduce_max(stripes), select(temperature > 0.0, top_k, 1)
        # Each stripe holds a token at least as good as the least of their peaks.
        floor = select(top_k <= STRIPES, reduce_min(stripes), _NEVER)
        self._enter(row, maximum(floor, best - _REACH * temperature), best, temperature)
        with when(top_k < self.size):
            self.keep_best(top_k.to(f32), lambda odds: odds * 0.0 + 1.0)

    def _enter(self, row: Array, floor: Value, best: Value, temperature: Value) -> None:
        self.size.set(0)
        self.least_odds.set(1e-30)
        for start in loop(row.width, step=LANES):
            bits = var(movemask(row[lanes(start)] >= floor))
            for _ in while_loop(lambda: bits > 0):  # noqa: B023 (the loop is traced once)
                id = start + count_trailing_zeros(bits).to(i64)
                self.ids[self.size], self.odds[self.size] = id.to(i32), row[id]
                self.size.set(self.size + 1)
                bits.set(bits & (bits - 1))
        self.odds[lanes(self.size)] = _NEVER
        for start in loop(self.size, step=LANES):
            self.odds[lanes(start)] = exp((self.odds[lanes(start)] - best) / maximum(temperature, 1e-30))

    def weight(self, weigh: Callable[[Value], Value], least_odds: Value | None = None) -> Value:
        """The total weight of the tokens that have at least these odds, or of all that are left."""
        least = self.least_odds.get() if least_odds is None else least_odds
        sums = var(zeros(f32))
        for start in loop(self.size, step=LANES):
            odds = self.odds[lanes(start)]
            sums.set(sums + select(odds >= least, weigh(odds), 0.0))
        return reduce_sum(sums)

    def keep_best(self, wanted: Value, weigh: Callable[[Value], Value]) -> None:
        """Raises `least_odds` as far as leaves the wanted weight. Positive floats order as their bits do."""
        low, high = var(self.least_odds.view(i32)), var(constant(f32, 1.0).view(i32))
        for _ in while_loop(lambda: low < high):
            middle = (low + high + 1) >> 1
            enough = self.weight(weigh, middle.view(f32)) >= wanted
            low.set(select(enough, middle, low))
            high.set(select(enough, high, middle - 1))
        self.least_odds.set(low.view(f32))

    def race(self, key: Value) -> Value:
        speeds, winners = var(zeros(f32)), var(zeros(i32))
        for start in loop(self.size, step=LANES):
            ids, odds = self.ids[lanes(start)], self.odds[lanes(start)]
            speed = select(odds >= self.least_odds, odds / _waiting_time(key, ids), 0.0)
            winners.set(select(speed > speeds, ids, winners))
            speeds.set(maximum(speed, speeds))
        return reduce_min(select(speeds.equals(reduce_max(speeds)), winners, 0x7FFFFFFF)).to(i64)


def _waiting_time(key: Value, ids: Value) -> Value:
    """An exponential variate for each id: the id's output of a SplitMix64 stream, as -log(1 - uniform)."""
    state = ids.view(u32).to(u64) * 0x9E3779B97F4A7C15 + key
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> shift)) * multiplier
    uniform = minimum(((state >> 33).to(i32).to(f32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The shortest times are those that let unlikely tokens win, and 1 - uniform would round them away.
    return -select(uniform < 0.25, log1p(-uniform), log(1.0 - uniform))


MAX_TOP_K = STRIPES

SPARE_ENTRIES = 2
"""Room in a shortlist for ties at the cut, which stay in."""

_NEARLY = 1 - 1e-5
"""Odds this close to the cut may round to a tie once they are held against another stretch's best."""

_HOPELESS = -1e30
"""Finite, also after any penalty."""

_UNUSED = -1
_NAN = float("nan")


@kernel
def shortlist(
    team: ThreadContext,
    out: Array,
    logits: Array,
    lists: Array,
    count: Array,
    draws: SamplingMetadata[Array],
    *,
    ids: range,
) -> None:
    """Fills `out[entry]`, an id and the bits of its unedited logit, for `lists[i]`: a draw and its entries.

    A list that cannot stand for its stretch holds a NaN, so that the draw gives `NO_TOKEN`.
    """
    row = scratch(f32, round_up(len(ids), STRIPES))
    field = Candidates(row.width)
    for index in team.parallel_for(count[0]):
        draw, first, end = (lists[index, i] for i in range(3))
        raw, entry = logits.at(draws.rows[draw]), var(first)
        sound = edit(row, raw, draws, draw, ids)
        stripes = stripe_peaks(row)
        with when(sound & (reduce_max(stripes) > float("-inf"))):
            field.admit(row, stripes, draws.shaping[draw, 0], draws.top_k[draw])
            for place in loop(field.size):
                with when(field.odds[place] >= field.least_odds * _NEARLY):
                    with when(entry < end):
                        id = field.ids[place]
                        out[entry, 0], out[entry, 1] = id + ids.start, raw[id.to(i64)].view(i32)
                    entry.set(entry + 1)
        for spare in loop(end, start=entry.get()):
            out[spare, 0] = _UNUSED
        with when(~sound | (entry > end)):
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
    """`out[rows[draw]]` from `entries[stretch, entry]`."""
    for index in team.parallel_for(count[0]):
        row, found = out.at(rows[lists[index, 0]]), var(0)
        for start in loop(vocab_size, step=LANES):
            row[lanes(start)] = _HOPELESS
        for stretch in loop(entries.length):
            for entry in loop(lists[index, 2], start=lists[index, 1]):
                id = entries[stretch, entry, 0].to(i64)
                with when((id >= 0) & (id < vocab_size)):
                    row[id] = entries[stretch, entry, 1].view(f32)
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
    """`out[rows[i]]` is `parts[stretch, i]` of each stretch in turn. Each begins at a whole vector."""
    for index in team.parallel_for(count[0]):
        for stretch, ids in enumerate(vocab_ranges):
            for start in loop(len(ids), step=LANES):
                out[rows[index], lanes(ids.start + start)] = parts[stretch, index, lanes(start)]
