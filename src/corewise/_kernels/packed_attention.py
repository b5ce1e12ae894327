"""Attention within each of several sequences whose rows are packed end to end, with no KV cache.

A sequence is cut into *blocks* of 32 rows. The kernel first rearranges each block's keys and values as the
right operands of the two products. Then a task takes one head's block of queries over the keys that it sees,
a chunk at a time, with an online softmax in base 2.

Blocks and chunks count from the sequence's first row, so its bits do not depend on what it is packed with.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.attention_layer import Heads
from corewise._kernels.elementwise import NormSpec, normalized
from corewise._kernels.rows import spans, store_first, vector_spans
from corewise._runtime.jit import (
    LANES,
    TILE_ROWS,
    Array,
    Index,
    Value,
    bf16,
    f32,
    fma,
    i32,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    scratch,
    select,
    splat,
    target,
    tiles,
    transpose,
    u32,
    var,
    when,
    zeros,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

BLOCK = 2 * LANES
"""The rows in a block of queries or keys."""

_CHUNK_BLOCKS = 8
"""The blocks of keys whose scores are held at once. They fill most of L1."""

_LOWEST = -1e30
"""A row's maximum before it has seen a key. It is finite, so that subtracting it from -inf gives no NaN."""

_EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(7)]
_EXP2_CUBIC = [0.99992807, 0.69326099, 0.24261112, 0.05517166]
"""Minimax on ±½. Its relative error of 8e-5 is far below `bf16`'s rounding."""
_BIASED_ROUNDER = 1.5 * 2**23 + 127
"""Adding this leaves a float's nearest integer, as a biased exponent, in the low bits of the sum."""


class PackedBlocks(NamedTuple, Generic[A]):
    """The blocks of a step's sequences. Both are `i64`."""

    sequences: A
    """`[block, (first row, rows, first block)]` of the sequence to which each block belongs."""
    size: A
    """`[1]`: the number of blocks."""


class PackedAttentionParams(NamedTuple):
    scale: float
    before: int | None = None
    """How many earlier keys a query sees, if not all."""
    after: int | None = None
    """How many later ones. Zero makes it causal."""
    rotary_dim: int = 0
    """RoPE turns channel `i` with `i + rotary_dim / 2`."""
    norm_eps: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """For the RMSNorm of each query, key and value head. Zero means none."""
    in_bf16: bool = False
    """Whether the products' operands are rounded to `bf16`, for AMX."""


class PackedAttentionWeights(NamedTuple, Generic[A]):
    angles: A | None = None
    """`f32[row, cosines and then sines]`"""
    query_norm: A | None = None
    key_norm: A | None = None
    bias: A | None = None
    """`f32[head, distance]`, added to scaled scores. Its middle column is for a query's own key, and it
    reaches a `BLOCK` beyond the longest sequence on either side."""


def packed_kv_layout(heads: Heads, blocks: int, *, in_bf16: bool) -> dict[str, ArraySpec]:
    """`[step, vector, lane]` in 32-bit words, block after block. A step is one `f32` or two `bf16`."""
    slots, dim_steps, key_steps = blocks * heads.num_kv_heads, *_steps(heads.head_dim, in_bf16)
    return {
        "keys": ArraySpec(f32, (slots * dim_steps, BLOCK // LANES, LANES)),
        "values": ArraySpec(f32, (slots * key_steps, -(-heads.head_dim // LANES), LANES)),
    }


def _steps(head_dim: int, in_bf16: bool) -> tuple[int, int]:
    """The steps along a head's channels, and along a block's keys."""
    return (round_up(head_dim, BLOCK) // 2, BLOCK // 2) if in_bf16 else (round_up(head_dim, LANES), BLOCK)


@kernel
def packed_attention(
    team: ThreadContext,
    out: Array,
    qkv: tuple[Array, Array, Array],
    blocks: PackedBlocks[Array],
    weights: PackedAttentionWeights[Array],
    workspace: dict[str, Array],
    *,
    heads: Heads,
    params: PackedAttentionParams,
) -> None:
    """`out` and each of `qkv` are `f32[row, its heads * head_dim]`. `workspace` is `packed_kv_layout`."""
    attention = _Attention(qkv, weights, workspace, heads, params)
    for task in team.parallel_for(blocks.size[0] * heads.num_kv_heads):
        attention.pack_keys_and_values(_Block.of(blocks, task, heads.num_kv_heads), task)
    team.barrier()
    with attention.product.session():
        for task in team.parallel_for(blocks.size[0] * heads.num_heads):
            attention.attend(out, _Block.of(blocks, task, heads.num_heads))


@dataclass(frozen=True, eq=False)
class _Block:
    """One head's block of a sequence. Tasks go by sequence, head and block, so keys stay in the cache."""

    head: Value
    position: Value
    """Of its first row, within the sequence."""
    first_row: Value
    rows: Value
    sequence_rows: Value
    sequence_blocks: Value
    sequence_first_block: Value

    @classmethod
    def of(cls, blocks: PackedBlocks[Array], task: Value, heads: int) -> "_Block":
        first_row, rows, first_block = (blocks.sequences[task // heads, column] for column in range(3))
        count, index = (rows + BLOCK - 1) // BLOCK, task - first_block * heads
        position = index % count * BLOCK
        own_rows = minimum(rows - position, BLOCK)
        return cls(index // count, position, first_row + position, own_rows, rows, count, first_block)


class _Attention:
    """One thread's scratch memory, and the work of its tasks."""

    def __init__(
        self,
        qkv: tuple[Array, Array, Array],
        weights: PackedAttentionWeights[Array],
        workspace: dict[str, Array],
        heads: Heads,
        params: PackedAttentionParams,
    ) -> None:
        self._qkv, self._weights, self._heads, self._params = qkv, weights, heads, params
        self._keys, self._values = workspace["keys"], workspace["values"]
        self._dim_steps, self._key_steps = _steps(heads.head_dim, params.in_bf16)
        self.product = _TileProduct() if params.in_bf16 else _VectorProduct()
        self._staged = scratch(f32, BLOCK, self._dim_steps * (2 if params.in_bf16 else 1))
        self._queries = scratch(f32, BLOCK, self._dim_steps)
        self._scores = scratch(f32, BLOCK, _CHUNK_BLOCKS * BLOCK + LANES)  # an odd number of cache lines
        self._outputs = scratch(f32, BLOCK, round_up(heads.head_dim, LANES))
        self._maxima, self._sums = scratch(f32, BLOCK, LANES), scratch(f32, BLOCK, LANES)

    def pack_keys_and_values(self, block: _Block, slot: Value) -> None:
        """Rows past the sequence's end become zeros."""
        keys, values = self._keys.after(slot * self._dim_steps), self._values.after(slot * self._key_steps)
        self._stage(1, block, BLOCK)
        for half in loop(BLOCK // LANES):
            for first in loop(self._dim_steps, step=LANES):
                rows = [self._words(self._staged.at(half * LANES + row), first) for row in range(LANES)]
                for step, vector in enumerate(transpose(rows)):
                    keys[first + step, half, :] = vector
        self._stage(2, block, BLOCK)
        for key in loop(self._key_steps):
            for index in range(values.item_shape[0]):
                vector = self._staged[key, lanes(index * LANES)]
                if self._params.in_bf16:
                    vector = _paired(vector, self._staged[key + LANES, lanes(index * LANES)])
                values[key, index, :] = vector

    def attend(self, out: Array, block: _Block) -> None:
        params, heads, rows = self._params, self._heads, self.product.live_rows(block.rows)
        self._stage(0, block, rows)
        for row in loop(rows):
            for first in range(0, self._dim_steps, LANES):
                words = self._words(self._staged.at(row), first, params.scale / math.log(2))
                self._queries[row, lanes(first)] = words
            self._maxima[row, :], self._sums[row, :] = _LOWEST, 0.0
            for first in range(0, self._outputs.width, LANES):
                self._outputs[row, lanes(first)] = 0.0

        start = 0 if params.before is None else maximum(block.position - params.before, 0) // BLOCK
        stop = block.sequence_blocks
        if params.after is not None:
            stop = minimum(stop, (block.position + block.rows - 1 + params.after) // BLOCK + 1)
        slot = block.sequence_first_block * heads.num_kv_heads
        slot += block.head // heads.group * block.sequence_blocks
        for chunk in loop(stop, start=start, step=_CHUNK_BLOCKS):
            count = minimum(stop - chunk, _CHUNK_BLOCKS)
            for index in loop(count):
                keys = self._keys.after((slot + chunk + index) * self._dim_steps)
                depth = self._dim_steps if params.in_bf16 else heads.head_dim
                self.product.multiply(self._scores, index * BLOCK, self._queries, keys, rows, depth)
            for row in loop(rows):
                self._raise_maximum(row, self._masked_maximum(block, row, chunk * BLOCK, count))
            for row in loop(rows):
                self._exponentiate(row, count)
            values, steps = self._values.after((slot + chunk) * self._key_steps), count * self._key_steps
            self.product.multiply(self._outputs, 0, self._scores, values, rows, steps, accumulates=True)

        for row in loop(block.rows):
            inverse = 1.0 / reduce_sum(self._sums[row, :])
            for first, size in vector_spans(heads.head_dim):
                result = self._outputs[row, lanes(first)] * inverse
                store_first(out.at(block.first_row + row), block.head * heads.head_dim + first, size, result)

    def _stage(self, part: int, block: _Block, padded_rows: Index) -> None:
        """Copies a block of queries (0), keys (1) or values (2), after any norm and RoPE, and pads it."""
        staged, dim, angles = self._staged, self._heads.head_dim, self._weights.angles
        weight = (self._weights.query_norm, self._weights.key_norm, None)[part]
        for row in loop(block.rows):
            source = self._qkv[part].at(block.first_row + row).after(block.head * dim)
            for first, vector in normalized(source, dim, weight, None, NormSpec(self._params.norm_eps[part])):
                staged[row, lanes(first)] = vector
            if round_up(dim, LANES) < staged.width:
                staged[row, lanes(staged.width - LANES)] = 0.0
        for row in loop(padded_rows, start=block.rows):
            for first in range(0, staged.width, LANES):
                staged[row, lanes(first)] = 0.0
        if angles is None or part == 2:
            return
        pairs, distance = angles.width // 2, self._params.rotary_dim // 2
        for row in loop(block.rows):
            for first, size in spans(pairs):
                cos, sin = (angles[block.first_row + row, lanes(at + first, size)] for at in (0, pairs))
                a, b = (staged[row, lanes(at + first, size)] for at in (0, distance))
                staged[row, lanes(first, size)] = a * cos - b * sin
                staged[row, lanes(distance + first, size)] = b * cos + a * sin

    def _words(self, row: Array, first: Index, factor: float = 1.0) -> Value:
        """Sixteen steps of a staged query or key."""
        if not self._params.in_bf16:
            return row[lanes(first)] * factor
        return _paired(row[lanes(2 * first)] * factor, row[lanes(2 * first + LANES)] * factor)

    def _masked_maximum(self, block: _Block, row: Value, first_key: Value, count: Value) -> Value:
        """Applies the bias and the masks to a row's scores for `count` blocks, and returns their maximum."""
        params, bias, scores = self._params, self._weights.bias, self._scores.at(row)
        query, keys = block.position + row - first_key, block.sequence_rows - first_key
        lowest = None if params.before is None else (query - params.before).to(i32)
        highest = (keys - 1 if params.after is None else minimum(keys - 1, query + params.after)).to(i32)
        peak = var(self._maxima[row, :])

        def visit(start: Value, *, masks: bool) -> None:
            halves = []
            for first in (start, start + LANES):
                vector, key = scores[lanes(first)], iota() + first.to(i32)
                if bias is not None:
                    added = bias[block.head, lanes(bias.width // 2 + first - query)]
                    vector = fma(added, 1 / math.log(2), vector)
                if masks:
                    is_seen = key <= highest if lowest is None else (key <= highest) & (key >= lowest)
                    vector = select(is_seen, vector, -math.inf)
                if masks or bias is not None:
                    scores[lanes(first)] = vector
                halves.append(vector)
            peak.set(maximum(maximum(*halves), peak))

        is_banded = params.before is not None or bool(params.after)
        for start in loop((count - 1) * BLOCK, step=BLOCK):
            visit(start, masks=is_banded)
        visit((count - 1) * BLOCK, masks=True)
        return splat(reduce_max(peak.get()))

    def _raise_maximum(self, row: Value, maximum: Value) -> None:
        """The online softmax's step: rescales what the earlier chunks added."""
        with when(self._maxima[row, 0] > _LOWEST):
            factor = _exp2(self._maxima[row, :] - maximum, _EXP2_SERIES)
            self._sums[row, :] *= factor
            for first in range(0, self._outputs.width, LANES):
                self._outputs[row, lanes(first)] *= factor
        self._maxima[row, :] = maximum

    def _exponentiate(self, row: Value, count: Value) -> None:
        """Turns a row's scores into the steps of the second product, in place."""
        scores, peak, total = self._scores.at(row), self._maxima[row, :], var(self._sums[row, :])
        series = _EXP2_CUBIC if self._params.in_bf16 else _EXP2_SERIES
        for index in loop(count):
            a, b = (_exp2(scores[lanes(index * BLOCK + half)] - peak, series) for half in (0, LANES))
            total.set(total + (a + b))
            if self._params.in_bf16:
                scores[lanes(index * LANES)] = _paired(a, b)
            else:
                scores[lanes(index * BLOCK)], scores[lanes(index * BLOCK + LANES)] = a, b
        self._sums[row, :] = total


def _exp2(x: Value, series: list[float]) -> Value:
    """For x ≤ 0. Exactly zero from -127 down."""
    x = maximum(x, -127.0)
    shifted = x + _BIASED_ROUNDER
    rest = x - (shifted - _BIASED_ROUNDER)
    result = fma(rest, series[-1], series[-2])
    for coefficient in reversed(series[:-2]):
        result = fma(result, rest, coefficient)
    return result * (shifted.view(i32) << 23).view(f32)


def _paired(low: Value, high: Value) -> Value:
    """Two vectors as `bf16`, one in each half of a word.

    So a step holds elements `i` and `i + 16`, not two neighbours. That needs no shuffle, and a sum does not
    mind, as long as both of its operands agree.
    """
    low, high = (each.view(u32) + 0x8000 for each in (low, high))
    return ((low >> 16) | (high & 0xFFFF0000)).view(f32)


class _VectorProduct:
    """`out[:rows, column:] = left[:rows, :steps] @ right[:steps]` in `f32`, in register tiles."""

    def __init__(self) -> None:
        vectors = target().vectors
        self._height, self._width = (8, 3) if vectors >= 32 else (4, 1) if vectors >= 8 else (2, 1)

    @contextmanager
    def session(self) -> Iterator[None]:
        yield

    def live_rows(self, rows: Value) -> Value:
        """Whole tiles are computed, and stale memory in their last rows could be subnormal, which is slow."""
        return (rows + self._height - 1) // self._height * self._height

    def multiply(
        self,
        out: Array,
        column: Index,
        left: Array,
        right: Array,
        rows: Value,
        steps: Index,
        *,
        accumulates: bool = False,
    ) -> None:
        for first, width in _column_tiles(right.item_shape[0], self._width):
            for top in loop(rows, step=self._height):
                places = [
                    [(top + row, lanes(column + (first + i) * LANES)) for i in range(width)]
                    for row in range(self._height)
                ]
                tile = [[var(out[at] if accumulates else zeros(f32)) for at in line] for line in places]
                for step in loop(steps):
                    operands = [right[step, first + i, :] for i in range(width)]
                    for row, line in enumerate(tile):
                        word = splat(left[top + row, step])
                        for sums, operand in zip(line, operands, strict=True):
                            sums.set(fma(word, operand, sums))
                for line, own in zip(tile, places, strict=True):
                    for sums, at in zip(line, own, strict=True):
                        out[at] = sums


class _TileProduct:
    """The same on AMX, in `bf16`. All of a block's rows are computed, and `steps` are whole tiles."""

    _LEFT, _RIGHT = 4, 6  # tile registers: two each, after four accumulators

    def __init__(self) -> None:
        self._unit, self._zeros = tiles(), scratch(f32, TILE_ROWS, LANES)

    @contextmanager
    def session(self) -> Iterator[None]:
        for row in loop(TILE_ROWS):
            self._zeros[row, :] = 0.0
        self._unit.configure()
        yield
        self._unit.release()

    def live_rows(self, rows: Value) -> Value:
        return rows

    def multiply(
        self,
        out: Array,
        column: Index,
        left: Array,
        right: Array,
        rows: Value,
        steps: Index,
        *,
        accumulates: bool = False,
    ) -> None:
        unit = self._unit
        for first, width in _column_tiles(right.item_shape[0], 2):
            places = {
                2 * half + i: out.address(half * TILE_ROWS, column + (first + i) * LANES)
                for half in range(2)
                for i in range(width)
            }
            for tile, place in places.items():
                source = (
                    (place, out.strides[0]) if accumulates else (self._zeros.base, self._zeros.strides[0])
                )
                unit.load(tile, *source)
            for step in loop(steps, step=TILE_ROWS):
                for half in range(2):
                    unit.load(self._LEFT + half, left.address(half * TILE_ROWS, step), left.strides[0])
                for i in range(width):
                    unit.load(self._RIGHT + i, right.address(step, first + i), right.strides[0])
                for tile in places:
                    unit.multiply(tile, self._LEFT + tile // 2, self._RIGHT + tile % 2, bf16)
            for tile, place in places.items():
                unit.store(tile, place, out.strides[0])


def _column_tiles(vectors: int, most: int) -> Iterator[tuple[Index, int]]:
    """Yields each tile's first vector and its width: a run-time loop over even tiles, then any rest."""
    width = -(-vectors // -(-vectors // most))
    whole = vectors - vectors % width
    for first in loop(whole, step=width):
        yield first, width
    if whole < vectors:
        yield whole, vectors - whole
