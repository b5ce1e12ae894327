"""The matmul's microkernels: streamed from memory for few tokens, and blocked in L1 for many.

A weight format supplies the unpacking and an instruction set the dot product. Every microkernel leaves the
same bits in `sums[token, panel, lane]`.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from corewise._kernels.formats import GroupedFormat, MatrixArrays, WeightFormat
from corewise._kernels.formats.base import Sums
from corewise._kernels.formats.paired import PairedGroups, paired
from corewise._kernels.matmul_input import SLAB_BYTES, PackedInput
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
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
    u8,
    var,
    zeros,
)

_SLAB_STEPS = SLAB_BYTES // 4

_PREFETCH_BYTES = 4096
"""How far ahead a stream is prefetched into L1. Into L2, it is twice as far."""

PACE_BITS = 16
"""The fractional bits of a rate of prefetching, which spares the inner loop a division."""

BLOCK_PANELS = 4
"""Panels in a task of the blocked path."""


@dataclass
class Operands:
    """A weight matrix of `groups` groups a panel, and the packed input."""

    format: WeightFormat
    weights: MatrixArrays
    x: PackedInput[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return _SLAB_STEPS // self.format.steps

    @property
    def words(self) -> Array:
        """The input as 32-bit words, `[slab, row, step]`."""
        return self.x.values.view(f32 if self.format.input_type == f32 else i32)

    def each_group(
        self, row: Value, start: Value | int, count: Value | int
    ) -> Iterator[tuple[Value, "GroupRows"]]:
        """Yields `count` groups, numbered from the slab-aligned `start`, with their inputs from `row` on."""
        for first in loop(count, step=self.slab_groups):
            rows = self.group_rows((start + first) // self.slab_groups, row, first)
            for group in loop(minimum(count - first, self.slab_groups)):
                yield first + group, rows._replace(group=group)

    def group_rows(self, slab: Value, row: Value, group: Value) -> "GroupRows":
        """The inputs of one of a slab's groups, from `row` on."""
        arrays = {kind: getattr(self.x, f"group_{kind}") for kind in ("totals", "scales", "sums")}
        rows = {kind: array.at(slab).after(row) for kind, array in {**arrays, "words": self.words}.items()}
        return GroupRows(self.format, rows, group)

    def prefetch(self, panel: Value, group: Value) -> None:
        """Prefetches one group's weights. `group` may run past the panel's end, into the next."""
        for line in self._lines(panel, group):
            prefetch(*line, level=_prefetch_level())

    def unpack(self, panel: Value, group: Value, ahead: tuple[Value, Value]) -> Iterator[Value]:
        """Also prefetches the panel and group `ahead`, a line at a time, since a burst stalls."""
        lines, steps = self._lines(*ahead), self.format.steps
        for step, vector in enumerate(self.format.unpack(self.weights, panel, group)):
            for line in lines[-(-step * len(lines) // steps) : -(-(step + 1) * len(lines) // steps)]:
                prefetch(*line, level=_prefetch_level())
            yield vector

    def _lines(self, panel: Value, group: Value) -> list[tuple[Value, Value]]:
        """A group's cache lines, each as an address and an offset."""
        lines = []
        for name, array in self.weights.items():
            if name != "scales":
                common = math.gcd(array.strides[0], self.groups)
                size, groups = array.strides[0] // common, self.groups // common
                for offset in range(0, -(-size // groups), CACHE_LINE):
                    lines.append((array.address(panel), group * size // groups + offset))
        return lines

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        """Dequantizes a token's finished sums for one panel to `f32`."""
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_rotated else result


def _prefetch_level() -> int:
    """A Xeon's memory is so far away that L1 cannot keep enough lines in flight."""
    return 2 if target().has_tiles else 1


class GroupRows(NamedTuple):
    format: WeightFormat
    rows: dict[str, Array]
    group: Value

    def word(self, token: int, step: int) -> Value:
        if (
            target().has_sdot and self.format.input_type == i8
        ):  # `sdot` can take one word of a register's four
            four = self._rows("words", self.format.steps)[token, lanes(step // 4 * 4, 4)]
            return shuffle(four, [step % 4] * LANES)
        return splat(self._rows("words", self.format.steps)[token, step])

    def statistic(self, kind: str, token: int, subgroup: int = 0) -> Value:
        format, per_group = self.format, self.format.totals_per_group
        if isinstance(format, GroupedFormat) and kind != "scales":
            per_group = format.group // format.subgroup
        return splat(self._rows(kind, per_group)[token, subgroup])

    def prefetch_next_tile(self, height: int) -> None:
        """This group's share of the inputs of the next `height` tokens, which lie in L2 at best."""
        size = height * self.format.steps * i32.size
        for offset in range(0, size, CACHE_LINE):
            prefetch(self.rows["words"].address(height), self.group * size + offset)
        if isinstance(self.format, PairedGroups):
            prefetch(self.rows["totals"].address(height + self.group % height))

    def _rows(self, kind: str, per_group: int) -> Array:
        """Uses one base address for the group and constant offsets, which spares scalar registers."""
        rows = self.rows[kind]
        return replace(rows, base=rows.address(0, self.group * per_group))


def uses_amx(format: WeightFormat) -> bool:
    return target().has_tiles and (format.is_rotated or format.input_type == bf16)


def _streamed_heights() -> list[int]:
    """The token counts that have their own unrolled loop. Accumulators take up to half the registers."""
    limit = target().vectors // 2
    return [height for height in (1, 2, 3, 4, 6, 8, 12, 16) if height <= limit]


def max_streamed_tokens(format: WeightFormat) -> int:
    """Up to this many tokens, `streamed_product` is faster than `blocked_product`."""
    if not uses_amx(format):
        return 2 * _streamed_heights()[-1]
    # AMX sums floats in another order, so for equal bits it must take every token count.
    return 4 if format.is_rotated else 0


def streamed_product(
    operands: Operands, sums: Array, first_panel: Value, panels: Index, first_row: Value, tokens: Value
) -> None:
    """Unpacks weights in registers, one panel at a time: a single stream reads faster than several."""
    format = operands.format
    heights = [height for height in _streamed_heights() if height <= max_streamed_tokens(format)]
    ahead = _PREFETCH_BYTES * _prefetch_level() * operands.groups // operands.weights["codes"].strides[0]
    for column in loop(panels):
        panel = first_panel + column
        if "scales" in operands.weights:
            prefetch(operands.weights["scales"].address(panel + panels))
        for first in loop(tokens, step=heights[-1]):
            for height in buckets(minimum(tokens - first, heights[-1]), heights):
                own = replace(operands, format=format.for_tokens(height))
                running = [var(zeros(format.sum_type)) for _ in range(height)]
                # Few accumulators would be latency-bound. Integer sums may be reordered, so each group
                # gets fresh ones.
                restarts = format.is_rotated and 4 * height <= _streamed_heights()[-1]
                for group, inputs in operands.each_group(first_row + first, 0, operands.groups):
                    tile = [[var(zeros(format.sum_type)) if restarts else each] for each in running]
                    vectors = own.unpack(panel, group, ahead=(panel, group + ahead))
                    own.format.multiply(tile, [vectors], inputs)
                    for each, (group_sums,) in zip(running, tile, strict=True) if restarts else ():
                        each.set(each + group_sums)
                for token, each in enumerate(running):
                    sums[first + token, column, :] = each


def blocked_product(operands: Operands, *, few_tokens: bool) -> "BlockedProduct":
    """`few_tokens` says that most tasks have only a few tiles of tokens, as an expert's do."""
    if pairs := paired(operands.format, operands.groups * operands.format.group):
        x = operands.x._replace(values=operands.x.paired_values, group_totals=operands.x.paired_totals)
        operands = Operands(pairs, operands.weights, x, operands.groups // 2)
    height, tile_panels = operands.format.tile()
    if target().has_dot8 and operands.format.is_rotated:
        return _Dot8Product(operands, height, tile_panels)
    if few_tokens and tile_panels == 1:  # with more registers, that few tokens are streamed
        return _ShortProduct(operands, height)
    return BlockedProduct(operands, height, tile_panels)


@contextmanager
def accumulators(sums: Array, column: Value, height: int, panels: int = 1) -> Iterator[Sums]:
    """Holds a tile of `sums` in registers."""
    tile = [[var(sums[token, column + i, :]) for i in range(panels)] for token in range(height)]
    yield tile
    for token, line in enumerate(tile):
        for i, running in enumerate(line):
            sums[token, column + i, :] = running


class WeightBlock(NamedTuple):
    """Unpacked weights in scratch, and the start of the next block, for prefetching."""

    vectors: Array
    """`[panel, group * group_vectors + vector, lane]`"""
    group_vectors: int
    start: Value
    groups: Value
    next_panel: Value
    next_start: Value

    def group(self, panel: int, group: Value) -> Iterator[Value]:
        vectors = self.vectors.at(panel).after(group * self.group_vectors)
        return (vectors[i, :] for i in range(self.group_vectors))


class BlockedProduct:
    """Unpacks `tile_panels` panels as deep as a share of L1 holds, and passes register tiles over them."""

    def __init__(self, operands: Operands, height: int, tile_panels: int) -> None:
        self.operands, self.format = operands, operands.format
        self.height, self.tile_panels = height, tile_panels
        share = target().l1_bytes // (4 if tile_panels == 1 else 2)  # a single panel's inputs need more of it
        slabs = max(1, share // (tile_panels * _SLAB_STEPS * CACHE_LINE))
        self.depth = slabs * operands.slab_groups

    def session(self, in_use: Value) -> AbstractContextManager[None]:
        """Surrounds a thread's calls of `run`."""
        return nullcontext()

    def run(self, sums: Array, first_panel: Value, first_row: Value, tokens: Value) -> None:
        passes, block_groups = (tokens + self.height - 1) // self.height, self.tile_panels * self.depth
        groups_per_pass = (block_groups + passes - 1) // passes
        for token in loop(passes * self.height):
            for panel in range(BLOCK_PANELS):
                sums[token, panel, :] = 0
        for start in loop(self.operands.groups, step=self.depth):  # outermost, so that its inputs stay in L2
            for column in loop(BLOCK_PANELS, step=self.tile_panels):
                block = self._unpack(first_panel + column, start)
                for index in loop(passes):
                    self._prefetch(
                        block, index * groups_per_pass, minimum((index + 1) * groups_per_pass, block_groups)
                    )
                    first = index * self.height
                    self._multiply_tile(sums.after(first), column, block, first_row + first)

    def _prefetch(self, block: WeightBlock, start: Value, stop: Value) -> None:
        """Each pass prefetches its share of the next block, which overlaps memory with compute."""
        for ahead in loop(stop, start=start):
            self.operands.prefetch(
                block.next_panel + ahead // self.depth, block.next_start + ahead % self.depth
            )

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        return vectors

    def _store(self, first_panel: Value, start: Value, groups: Value) -> tuple[Array, int]:
        """Unpacks a block. Returns its vectors, and how many each group has."""
        for column in loop(self.tile_panels):
            for group in loop(groups):
                unpacked = self.format.unpack(self.operands.weights, first_panel + column, start + group)
                vectors = self._arrange(list(unpacked))
                count, type = len(vectors), vectors[0].type
                array = scratch(type.scalar, self.tile_panels, self.depth * count, type.lanes)
                for index, vector in enumerate(vectors):
                    array[column, group * count + index, :] = vector
        return array, count

    def _unpack(self, first_panel: Value, start: Value) -> WeightBlock:
        groups = minimum(self.operands.groups - start, self.depth)
        array, count = self._store(first_panel, start, groups)
        is_last_column = ((first_panel + self.tile_panels) % BLOCK_PANELS).equals(0)
        goes_deeper = is_last_column & (start + self.depth < self.operands.groups)
        next_panel = first_panel + self.tile_panels - select(goes_deeper, BLOCK_PANELS, 0)
        next_start = select(goes_deeper, start + self.depth, select(is_last_column, 0, start))
        return WeightBlock(array, count, start, groups, next_panel, next_start)

    def _multiply_tile(self, sums: Array, column: Value, block: WeightBlock, row: Value) -> None:
        with accumulators(sums, column, self.height, self.tile_panels) as tile:
            for group, inputs in self.operands.each_group(row, block.start, block.groups):
                if self.tile_panels == 1:  # a wider tile computes for long enough to hide its loads
                    inputs.prefetch_next_tile(self.height)
                panels = [block.group(panel, group) for panel in range(self.tile_panels)]
                self.format.multiply(tile, panels, inputs)


class _ShortProduct(BlockedProduct):
    """For a few tiles of tokens, which repay neither a pass that only unpacks nor a padded last tile.

    So the ragged tile goes first, at its own height, and unpacks the weights for the others as it multiplies.
    """

    def __init__(self, operands: Operands, height: int) -> None:
        super().__init__(operands, height, tile_panels=1)
        assert max_streamed_tokens(self.format) >= height, "`run` needs a whole tile besides the ragged one"
        self._heights = [*(each for each in _streamed_heights() if each < height), height]
        vectors = list(self.format.unpack(operands.weights, 0, 0))  # only to learn their number and type
        self._count, type = len(vectors), vectors[0].type
        self._unpacked = scratch(type.scalar, self.depth, self._count, type.lanes)

    def run(self, sums: Array, first_panel: Value, first_row: Value, tokens: Value) -> None:
        passes = (tokens - 1) // self.height
        whole, pace = passes * self.height, (1 << PACE_BITS) // passes
        for column in loop(BLOCK_PANELS):
            panel = first_panel + column
            for token in loop(whole + self.height):
                sums[token, column, :] = 0
            for start in loop(self.operands.groups, step=self.depth):
                groups = minimum(self.operands.groups - start, self.depth)
                for height in buckets(tokens - whole, self._heights):
                    with accumulators(sums.after(whole), column, height) as tile:
                        for group, inputs in self.operands.each_group(first_row + whole, start, groups):
                            self.format.multiply(tile, [self._unpack_group(panel, start, group)], inputs)
                for index in loop(passes):
                    first = index * self.height
                    with accumulators(sums.after(first), column, self.height) as tile:
                        for group, inputs in self.operands.each_group(first_row + first, start, groups):
                            # The next block is prefetched evenly over all the passes, since a burst stalls.
                            ahead = (index * groups + group) * pace >> PACE_BITS
                            self.operands.prefetch(panel, start + groups + ahead)
                            vectors = (self._unpacked[group, i, :] for i in range(self._count))
                            self.format.multiply(tile, [vectors], inputs)

    def _unpack_group(self, panel: Value, start: Value, group: Value) -> Iterator[Value]:
        for index, vector in enumerate(self.format.unpack(self.operands.weights, panel, start + group)):
            self._unpacked[group, index, :] = vector
            yield vector


class _Dot8Product(BlockedProduct):
    """For Arm's i8mm, whose `dot8` multiplies two steps of two weight rows by two steps of two tokens."""

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [half.view(u8) for a, b in pairs for half in interleave_words(a, b)]

    def _multiply_tile(self, sums: Array, column: Value, block: WeightBlock, row: Value) -> None:
        pairs, operands = range(0, self.height, 2), self.operands
        tile = [
            [var(half) for half in interleave_words(sums[t, column, :], sums[t + 1, column, :])]
            for t in pairs
        ]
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


def interleave_words(a: Value, b: Value) -> list[Value]:
    return interleave(a.view(i32), b.view(i32))
