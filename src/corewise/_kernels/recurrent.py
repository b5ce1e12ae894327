"""The recurrent kernels: a causal depthwise convolution, the gated delta rule and Mamba-2.

The last two are both gated linear attention. Each head has a state `S[key channel, value channel]`, and

    S = decay * S + outer(k, beta * (v - correction))        out = q @ S

where the delta rule's correction is `k @ (decay * S)`, and Mamba-2 has none. A state's columns are
independent, so a tile is a strip of one head's columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.elementwise import UnaryOps, apply_unary, sigmoid, softplus
from corewise._kernels.rows import load_padded, spans, store_first, vector_spans
from corewise._kernels.state import LayerState, StateMetadata, Update, prefetch_ahead, updates
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    Var,
    clamp,
    constant,
    exp,
    f32,
    fma,
    lanes,
    loop,
    reduce_sum,
    select,
    splat,
    sqrt,
    target,
    var,
    when,
    zeros,
)
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")
N = TypeVar("N", int, Value)

CONV_CHANNELS = 128
"""The most channels in one tile of a convolution's state."""

L2_NORM_EPS = 1e-6

_STRIP = 2 * LANES
"""With 128 key channels, a tile of this many columns fills half of L1."""
_LEAST_LOG_DECAY = -40.0
"""Below this a decay is zero. It would only make subnormal products, which some CPUs take long over."""


def conv_tile_channels(width: int) -> int:
    """Tiles cover the width, rounded up to whole vectors, exactly."""
    return math.gcd(round_up(width, LANES), CONV_CHANNELS)


@kernel
def causal_conv(
    team: ThreadContext,
    out: Array,
    x: Array,
    metadata: StateMetadata[Array],
    state: LayerState[Array],
    taps: Array,
    bias: Array | None,
    *,
    dilation: int,
    unary_ops: UnaryOps,
) -> None:
    """`out[t] = unary_ops(Σ taps[i] * x[t - (size - 1 - i) * dilation] + bias)`, in each channel.

    `taps` is `f32[1, size, channel]`, padded to whole vectors as `bias` is. A tile holds its channels' last
    inputs, oldest first.
    """
    size, channels = taps.item_shape[0], conv_tile_channels(taps.width)
    history = (size - 1) * dilation
    for tile, row, old, new, result in updates(team, out, x, metadata, state, (history, channels)):
        prefetch_ahead(row, x, tile * channels, channels)
        for start in loop(channels, step=LANES):
            place = lanes(tile * channels + start)
            window = [*(old[age, lanes(start)] for age in range(history)), row[place]]
            total = zeros(f32) if bias is None else bias[place]
            for tap in range(size):
                total = fma(window[tap * dilation], taps[0, tap, place], total)
            result[place] = apply_unary(unary_ops, total)
            for age in range(history):
                new[age, lanes(start)] = window[age + 1]


@dataclass(frozen=True)
class StateHeads:
    """The heads of gated linear attention. Several heads may share one query and key."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False
    """Whether head `h` has key head `h % num_key_heads`. Otherwise neighbouring heads share one."""

    def key_head(self, head: N) -> N:
        return head % self.num_key_heads if self.tiled else head // (self.num_heads // self.num_key_heads)

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.key_dim, math.gcd(round_up(self.value_dim, LANES), _STRIP)

    @property
    def strips(self) -> int:
        """Tiles in each head."""
        return -(-self.value_dim // self.tile_shape[1])

    @property
    def operand_starts(self) -> tuple[int, int, int, int, int]:
        """In a row of operands, where the queries, keys, values, decays and betas begin."""
        values = round_up(2 * self.key_width, LANES)
        decays = values + self.num_heads * round_up(self.value_dim, LANES)
        return 0, self.key_width, values, decays, decays + round_up(self.num_heads, LANES)

    @property
    def operand_width(self) -> int:
        return self.operand_starts[-1] + round_up(self.num_heads, LANES)


class GateWeights(NamedTuple, Generic[A]):
    """All are `f32[head]`. With `step = softplus(dt + dt_bias)`, the decay is `exp(-exp(a_log) * step)`."""

    a_log: A
    dt_bias: A
    skip: A | None = None
    """Mamba-2's D: how much of each head's value is added to its output."""


@kernel
def gated_delta_rule(
    team: ThreadContext,
    out: Array,
    qkv: Array,
    gates: Array,
    count: Array,
    operands: Array,
    metadata: StateMetadata[Array],
    state: LayerState[Array],
    weights: GateWeights[Array],
    *,
    heads: StateHeads,
) -> None:
    """A row of `qkv` has all queries, keys and values, and one of `gates` all dts and beta's logits."""
    _, _, _, decays, betas = heads.operand_starts
    for token in team.parallel_for(count[0]):
        row, source = operands.at(token), qkv.at(token)
        for head in loop(2 * heads.num_key_heads):
            gain = select(head < heads.num_key_heads, constant(f32, heads.key_dim**-0.5), 1.0)
            _l2_normalize(row.after(head * heads.key_dim), source.after(head * heads.key_dim), heads, gain)
        _copy_values(row, source.after(2 * heads.key_width), heads)
        for start, size, dt in _time_steps(gates.at(token), weights, heads):
            row[lanes(decays + start)] = _decay(dt, load_padded(weights.a_log, start, size))
            row[lanes(betas + start)] = sigmoid(load_padded(gates.at(token), heads.num_heads + start, size))
    team.barrier()
    _recur(team, out, operands, metadata, state, heads, None, corrects=True)


@kernel
def mamba2_scan(
    team: ThreadContext,
    out: Array,
    xbc: Array,
    gates: Array,
    count: Array,
    operands: Array,
    metadata: StateMetadata[Array],
    state: LayerState[Array],
    weights: GateWeights[Array],
    *,
    heads: StateHeads,
    dt_limits: tuple[float, float],
) -> None:
    """A row of `xbc` has all values (x), keys (B) and queries (C), and one of `gates` each head's dt."""
    queries, keys, _, decays, betas = heads.operand_starts
    for token in team.parallel_for(count[0]):
        row, source = operands.at(token), xbc.at(token)
        for to, first in ((keys, heads.value_width), (queries, heads.value_width + heads.key_width)):
            for start, size in spans(heads.key_width):
                row[lanes(to + start, size)] = source[lanes(first + start, size)]
        _copy_values(row, source, heads)
        for start, size, dt in _time_steps(gates.at(token), weights, heads):
            row[lanes(betas + start)] = dt = clamp(dt, *dt_limits)
            row[lanes(decays + start)] = _decay(dt, load_padded(weights.a_log, start, size))
    team.barrier()
    _recur(team, out, operands, metadata, state, heads, weights.skip, corrects=False)


def _l2_normalize(out: Array, head: Array, heads: StateHeads, gain: Value) -> None:
    vectors = [load_padded(head, start, size) for start, size in vector_spans(heads.key_dim)]
    factor = gain / sqrt(reduce_sum(reduce(add, (x * x for x in vectors))) + L2_NORM_EPS)
    for (start, size), x in zip(vector_spans(heads.key_dim), vectors, strict=True):
        store_first(out, start, size, x * factor)


def _copy_values(row: Array, values: Array, heads: StateHeads) -> None:
    """Pads each head with zeros to whole vectors."""
    for head in loop(heads.num_heads):
        to = heads.operand_starts[2] + head * round_up(heads.value_dim, LANES)
        for start, size in vector_spans(heads.value_dim):
            row[lanes(to + start)] = load_padded(values, head * heads.value_dim + start, size)


def _time_steps(
    gates: Array, weights: GateWeights[Array], heads: StateHeads
) -> Iterator[tuple[Index, int, Value]]:
    for start, size in spans(heads.num_heads):
        dt, bias = load_padded(gates, start, size), load_padded(weights.dt_bias, start, size)
        yield start, size, softplus(dt + bias)


def _decay(dt: Value, a_log: Value) -> Value:
    log_decay = -exp(a_log) * dt
    return select(log_decay < _LEAST_LOG_DECAY, 0.0, exp(log_decay))


def _recur(
    team: ThreadContext,
    out: Array,
    operands: Array,
    metadata: StateMetadata[Array],
    state: LayerState[Array],
    heads: StateHeads,
    skip: Array | None,
    *,
    corrects: bool,
) -> None:
    (key_dim, strip), (queries, keys, values, decays, betas) = heads.tile_shape, heads.operand_starts
    for update in updates(team, out, operands, metadata, state, heads.tile_shape):
        row, head, column = update.x, update.tile // heads.strips, update.tile % heads.strips * strip
        q, k = (first + heads.key_head(head) * key_dim for first in (queries, keys))
        v = values + head * round_up(heads.value_dim, LANES) + column
        for first, count in ((q, key_dim), (k, key_dim), (v, strip), (decays + head, 1), (betas + head, 1)):
            prefetch_ahead(row, operands, first, count)
        decay, value = splat(row[decays + head]), [row[lanes(v + i)] for i in range(0, strip, LANES)]
        delta = value
        if corrects:
            delta = [fma(-decay, x, y) for x, y in zip(_recall(update.old, row.after(k)), value, strict=True)]
        delta = [x * row[betas + head] for x in delta]
        result = _update_and_query(update, decay, row.after(k), delta, row.after(q))
        if skip is not None:
            result = [fma(x, skip[head], y) for x, y in zip(value, result, strict=True)]
        _store_strip(update.out.after(head * heads.value_dim), column, result, heads.value_dim)


def _partial_sums(tile: Array, chains: int) -> list[list[Var]]:
    """`[chain, vector]`. Rows take the chains in turn, so that an FMA need not wait for the one before."""
    assert isinstance(tile.length, int)
    return [
        [var(zeros(f32)) for _ in range(tile.width // LANES)] for _ in range(math.gcd(chains, tile.length))
    ]


def _totals(sums: list[list[Var]]) -> list[Value]:
    return [reduce(add, (each.get() for each in column)) for column in zip(*sums, strict=True)]


def _recall(tile: Array, key: Array) -> list[Value]:
    """`key @ tile`"""
    sums = _partial_sums(tile, 4 if target().vectors >= 32 else 2)
    for first in loop(tile.length, step=len(sums)):
        for offset, chain in enumerate(sums):
            k = splat(key[first + offset])
            for i, total in enumerate(chain):
                total.set(fma(tile[first + offset, lanes(i * LANES)], k, total))
    return _totals(sums)


def _update_and_query(
    update: Update, decay: Value, key: Array, delta: list[Value], query: Array
) -> list[Value]:
    """`new = decay * old + outer(key, delta)`. Returns `query @ new`."""
    sums = _partial_sums(update.old, 2 if target().vectors >= 32 else 1)
    for first in loop(update.old.length, step=len(sums)):
        for offset, chain in enumerate(sums):
            k, q = splat(key[first + offset]), splat(query[first + offset])
            for i, total in enumerate(chain):
                place = first + offset, lanes(i * LANES)
                update.new[place] = updated = fma(delta[i], k, update.old[place] * decay)
                total.set(fma(updated, q, total))
    return _totals(sums)


def _store_strip(head: Array, column: Value, vectors: list[Value], value_dim: int) -> None:
    """Heads lie side by side with no padding, so the last vector of each may be partial."""
    for i, vector in enumerate(vectors):
        start, ragged = column + i * LANES, value_dim % LANES
        if not ragged:
            head[lanes(start)] = vector
            continue
        with when(start + LANES <= value_dim):
            head[lanes(start)] = vector
        with when(start + LANES > value_dim):
            store_first(head, start, ragged, vector)
