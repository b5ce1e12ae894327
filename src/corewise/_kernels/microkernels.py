"""The matmul's inner loops: streamed for few tokens, and blocked in L1 for many.

A weight format supplies the unpacking and an instruction set the dot product. Every inner loop leaves the
same bits in `sums[token, panel]`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from corewise._kernels.formats import GroupedFormat, GroupInputs, MatrixArrays, WeightFormat
from corewise._kernels.matmul_input import SLAB_BYTES, PackedInput
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Array,
    Index,
    Value,
    bf16,
    buckets,
    concat,
    dot8,
    f32,
    i8,
    i32,
    interleave,
    lanes,
    loop,
    minimum,
    prefetch,
    scratch,
    select,
    shuffle,
    splat,
    target,
    tiles,
    u8,
    var,
    when,
    zeros,
)

SLAB_STEPS = SLAB_BYTES // 4


@dataclass
class Operands:
    format: WeightFormat
    weights: MatrixArrays
    x: PackedInput[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return SLAB_STEPS // self.format.steps

    @property
    def words(self) -> Array:
        """The inputs as `[slab, row, step]`."""
        return self.x.values.view(f32 if self.format.input_type == f32 else i32)

    def each_group(
        self, row: Value, start: Value | int, count: Value | int
    ) -> Iterator[tuple[Value, GroupInputs]]:
        """Counts groups from `start`, where a slab begins, each with its inputs from `row` on."""
        for first in loop(count, step=self.slab_groups):
            slab = (start + first) // self.slab_groups
            arrays = {kind: getattr(self.x, f"group_{kind}") for kind in ("totals", "scales", "sums")}
            rows = {
                kind: array.at(slab).after(row) for kind, array in {**arrays, "words": self.words}.items()
            }
            for group in loop(minimum(count - first, self.slab_groups)):
                yield first + group, _GroupInputs(self.format, rows, group)

    def prefetch(self, panel: Value, group: Value) -> None:
        """Groups may be counted on past a panel's end, into the next."""
        for name, array in self.weights.items():
            if name != "scales":
                common = math.gcd(array.strides[0], self.groups)
                size, groups = array.strides[0] // common, self.groups // common
                for offset in range(0, -(-size // groups), CACHE_LINE):
                    prefetch(array.address(panel), group * size // groups + offset)

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_rotated else result


class _GroupInputs(NamedTuple):
    format: WeightFormat
    rows: dict[str, Array]
    group: Value

    def word(self, token: int, step: int) -> Value:
        return self._load("words", self.format.steps, token, step)

    def note(self, kind: str, token: int, part: int = 0) -> Value:
        format = self.format
        parts = format.group // format.part if isinstance(format, GroupedFormat) and kind != "scales" else 1
        return self._load(kind, parts, token, part)

    def _load(self, kind: str, per_group: int, token: int, index: int) -> Value:
        """From one address for the whole group and a constant offset, which spares the scalar registers."""
        rows = self.rows[kind]
        return splat(replace(rows, base=rows.address(0, self.group * per_group))[token, index])


def uses_tiles(format: WeightFormat) -> bool:
    return target().has_tiles and (format.is_rotated or format.input_type == bf16)


_PREFETCH_BYTES = 4096


def _heights() -> list[int]:
    """The token counts that have a streamed loop of their own, up to half the registers."""
    tallest = 8 if target().has_tiles else target().vectors // 2
    return [height for height in (1, 2, 3, 4, 6, 8, 12, 16) if height <= tallest]


def few_tokens(format: WeightFormat) -> int:
    """Up to this many tokens, streaming is the faster way."""
    if not uses_tiles(format):
        return 2 * _heights()[-1]
    # Tiles round floats in an order of their own, so for equal bits they must take every token count.
    return _heights()[-1] if format.is_rotated else 0


def streamed_product(
    operands: Operands, sums: Array, first_panel: Value, panels: Index, first_row: Value, tokens: Value
) -> None:
    """One panel at a time: a single stream reads faster than several."""
    format, heights = operands.format, _heights()
    ahead = _PREFETCH_BYTES * operands.groups // operands.weights["codes"].strides[0]
    for column in loop(panels):
        if "scales" in operands.weights:
            prefetch(operands.weights["scales"].address(first_panel + column + panels))
        for first in loop(tokens, step=heights[-1]):
            for height in buckets(minimum(tokens - first, heights[-1]), heights):
                running = [var(zeros(format.sum_type)) for _ in range(height)]
                # So few sums would wait on each other. Integers, whose order is free, restart each group.
                restarts = format.is_rotated and 4 * height <= heights[-1]
                for group, inputs in operands.each_group(first_row + first, 0, operands.groups):
                    operands.prefetch(first_panel + column, group + ahead)
                    tile = [[var(zeros(format.sum_type)) if restarts else each] for each in running]
                    vectors = format.unpack(operands.weights, first_panel + column, group)
                    format.multiply(tile, [vectors], inputs)
                    for each, (part,) in zip(running, tile, strict=True) if restarts else ():
                        each.set(each + part)
                for token, each in enumerate(running):
                    sums[first + token, column, :] = each


BLOCK_PANELS = 4


class _Block(NamedTuple):
    """Weights in scratch, and where the ones after them begin."""

    vectors: Array
    """`[panel, vector]`, with each group's vectors in a row."""
    group_vectors: int
    start: Value
    groups: Value
    next_panel: Value
    next_start: Value

    def group(self, panel: int, group: Value) -> Iterator[Value]:
        vectors = self.vectors.at(panel).after(group * self.group_vectors)
        return (vectors[i, :] for i in range(self.group_vectors))


class _Blocked:
    """Unpacks `across` panels as deep as half of L1 holds, and passes register tiles over them."""

    def __init__(self, operands: Operands, height: int, across: int) -> None:
        self.operands, self.format, self.height, self.across = operands, operands.format, height, across
        slabs = max(1, target().l1_bytes // 2 // (across * SLAB_STEPS * CACHE_LINE))
        self.depth = slabs * operands.slab_groups

    @contextmanager
    def session(self, in_use: Value) -> Iterator[None]:
        yield

    def run(self, sums: Array, first_panel: Value, first_row: Value, tokens: Value) -> None:
        passes, whole = (tokens + self.height - 1) // self.height, self.across * self.depth
        share = (whole + passes - 1) // passes
        for token in loop(passes * self.height):
            for panel in range(BLOCK_PANELS):
                sums[token, panel, :] = 0
        for column in loop(BLOCK_PANELS, step=self.across):
            for start in loop(self.operands.groups, step=self.depth):
                block = self._unpack(first_panel + column, start)
                for index in loop(passes):
                    self._fetch(block, index * share, minimum((index + 1) * share, whole))
                    first = index * self.height
                    self._pass(sums.after(first), column, block, first_row + first)

    def _fetch(self, block: _Block, start: Value, stop: Value) -> None:
        """Each pass asks for its share of the next block's groups, so that memory works meanwhile."""
        for ahead in loop(stop, start=start):
            self.operands.prefetch(
                block.next_panel + ahead // self.depth, block.next_start + ahead % self.depth
            )

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        return vectors

    def _unpack(self, first_panel: Value, start: Value) -> _Block:
        groups = minimum(self.operands.groups - start, self.depth)
        for column in loop(self.across):
            for group in loop(groups):
                unpacked = self.format.unpack(self.operands.weights, first_panel + column, start + group)
                vectors = self._arrange(list(unpacked))
                count, type = len(vectors), vectors[0].type
                array = scratch(type.scalar, self.across, self.depth * count, type.lanes)
                for index, vector in enumerate(vectors):
                    array[column, group * count + index, :] = vector
        is_last = start + self.depth >= self.operands.groups
        following = first_panel + select(is_last, self.across, 0), select(is_last, 0, start + self.depth)
        return _Block(array, count, start, groups, *following)

    def _pass(self, sums: Array, column: Value, block: _Block, row: Value) -> None:
        tile = [[var(sums[token, column + i, :]) for i in range(self.across)] for token in range(self.height)]
        for group, inputs in self.operands.each_group(row, block.start, block.groups):
            self.format.multiply(tile, [block.group(panel, group) for panel in range(self.across)], inputs)
        for token, line in enumerate(tile):
            for i, running in enumerate(line):
                sums[token, column + i, :] = running


class _Paired(_Blocked):
    """For `dot8`, which takes two steps of two rows against two steps of two tokens."""

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [half.view(u8) for a, b in pairs for half in _riffle(a, b)]

    def _pass(self, sums: Array, column: Value, block: _Block, row: Value) -> None:
        pairs, operands = range(0, self.height, 2), self.operands
        tile = [[var(half) for half in _riffle(sums[t, column, :], sums[t + 1, column, :])] for t in pairs]
        for group in loop(block.groups):
            words = operands.words.at((block.start + group) // operands.slab_groups)
            first_step = group % operands.slab_groups * self.format.steps
            for index, weights in enumerate(block.group(0, group)):
                for t, halves in zip(pairs, tile, strict=True):
                    x = [words[row + t + i, lanes(first_step + index // 2 * 2, 2)] for i in range(2)]
                    halves[index % 2].set(dot8(halves[index % 2], weights, concat(x * 4).view(i8)))
        for t, (low, high) in zip(pairs, tile, strict=True):
            for i in range(2):
                sums[t + i, column, :] = shuffle(low.get(), range(i, 2 * LANES, 2), high.get())


def _riffle(a: Value, b: Value) -> list[Value]:
    return interleave(a.view(i32), b.view(i32))


class _Tiled(_Blocked):
    """AMX. Sixteen steps of a panel are a tile as they lie, and so are sixteen steps of sixteen tokens."""

    _INPUTS, _WEIGHTS = 4, 6  # two tiles each, after the four of sums

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands, height=2 * TILE_ROWS, across=2)
        self._tiles = tiles()

    @contextmanager
    def session(self, in_use: Value) -> Iterator[None]:
        with when(in_use):
            self._tiles.configure()
        yield
        with when(in_use):
            self._tiles.release()

    def _unpack(self, first_panel: Value, start: Value) -> _Block:
        block = super()._unpack(first_panel, start)
        steps = block.groups * self.format.steps
        for step in loop((steps + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, start=steps):  # a ragged last tile
            for panel in range(self.across):
                block.vectors[panel, step, :] = 0
        return block

    def _fetch(self, block: _Block, start: Value, stop: Value) -> None:
        """There may be only one pass, and a whole block at once would stall it. So it fetches as it goes."""

    def _pass(self, sums: Array, column: Value, block: _Block, row: Value) -> None:
        unit, words, steps = self._tiles, self.operands.words, self.format.steps
        places = [sums.address(half * TILE_ROWS, column + panel) for half in range(2) for panel in range(2)]
        for tile, place in enumerate(places):
            unit.load(tile, place, sums.strides[0])
        for step in loop(block.groups * steps, step=TILE_ROWS):
            for panel, group in product(range(2), range(TILE_ROWS // steps)):
                self.operands.prefetch(block.next_panel + panel, block.next_start + step // steps + group)
            slab, first = (block.start * steps + step) // SLAB_STEPS, step % SLAB_STEPS
            for i in range(2):
                unit.load(self._INPUTS + i, words.address(slab, row + i * TILE_ROWS, first), SLAB_BYTES)
                unit.load(self._WEIGHTS + i, block.vectors.address(i, step), CACHE_LINE)
            for tile in range(4):
                unit.multiply(
                    tile, self._INPUTS + tile // 2, self._WEIGHTS + tile % 2, self.format.input_type
                )
        for tile, place in enumerate(places):
            unit.store(tile, place, sums.strides[0])


def blocked_product(operands: Operands) -> _Blocked:
    if uses_tiles(operands.format):
        return _Tiled(operands)
    kind = _Paired if target().has_dot8 and operands.format.is_rotated else _Blocked
    return kind(operands, *operands.format.tile())
