"""Blocked microkernels for `GroupedFormat` on matrix instructions: Arm's i8mm and Intel's AMX.

Each subgroup's integer sums are scaled into floats before the next subgroup's are added, so these
instructions help less than they do with a rotated format. Both leave the bits that `BlockedProduct` does.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from corewise._kernels.formats import GroupedFormat
from corewise._kernels.matmul_input import SLAB_BYTES
from corewise._kernels.microkernels import (
    BlockedProduct,
    GroupRows,
    Operands,
    WeightBlock,
    accumulators,
    interleave_words,
)
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Array,
    Value,
    concat,
    dot8,
    f32,
    i8,
    i32,
    lanes,
    loop,
    minimum,
    scratch,
    select,
    shuffle,
    tiles,
    u8,
    var,
    when,
)


class _TokenPair(NamedTuple):
    """Two tokens' inputs as one token's, lane by lane in turn, as `dot8` arranges its sums."""

    inputs: GroupRows

    def word(self, token: int, step: int) -> Value:
        """Two steps of each."""
        words, column = self.inputs.rows["words"], self.inputs.group * self.inputs.format.steps + 2 * step
        return concat([words[i, lanes(column, 2)] for i in range(2)] * 4)

    def statistic(self, kind: str, token: int, subgroup: int = 0) -> Value:
        a, b = (self.inputs.statistic(kind, i, subgroup) for i in range(2))
        return shuffle(a, [0, LANES] * (LANES // 2), b)


class GroupedDot8Product(BlockedProduct):
    """A vector of sums holds half of a panel's rows for two tokens. More tokens would spill the registers."""

    format: GroupedFormat

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands, height=2, tile_panels=1)

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        """The panel's two halves in turn. Steps are taken in pairs, and each factor is doubled."""
        steps, each = self.format.subgroup // 4, len(vectors) * self.format.subgroup // self.format.group
        pairs: list[tuple[Value, Value]] = []
        for start in range(0, len(vectors), each):
            weights, factors = vectors[start : start + steps], vectors[start + steps : start + each]
            pairs += [*zip(weights[::2], weights[1::2], strict=True), *zip(factors, factors, strict=True)]
        return [half.view(u8) for a, b in pairs for half in interleave_words(a, b)]

    def _multiply_tile(self, sums: Array, column: Value, block: WeightBlock, row: Value) -> None:
        format, steps = self.format, self.format.subgroup // 8
        low, high = (var(half.view(f32)) for half in interleave_words(sums[0, column, :], sums[1, column, :]))
        for group, inputs in self.operands.each_group(row, block.start, block.groups):
            both, vectors = _TokenPair(inputs), block.group(0, group)
            for subgroup in range(format.group // format.subgroup):
                exact = [format.initial_sum(both, 0, subgroup)] * 2
                for step in range(subgroup * steps, (subgroup + 1) * steps):
                    exact = [dot8(each, next(vectors), both.word(0, step).view(i8)) for each in exact]
                factors = [next(vectors) for _ in range(2 * format.factors)]
                format.add_scaled(
                    [[low, high]], [exact], [iter(factors[i::2]) for i in range(2)], both, subgroup
                )
        for token in range(2):
            sums[token, column, :] = shuffle(low.get(), range(token, 2 * LANES, 2), high.get())


class GroupedAmxProduct(BlockedProduct):
    """A tile of inputs spans two groups, so each subgroup's tile of weights is zero outside its own steps.

    The tiles' sums go through memory, and are scaled one span later, when their stores have finished.
    """

    format: GroupedFormat
    _INPUTS, _WEIGHTS = 4, 5
    """Tile registers, after one of sums for each subgroup of a span. Two hold weights in turn."""

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands, height=TILE_ROWS, tile_panels=1)
        self._unit, self._subgroups = tiles(), self.format.group // self.format.subgroup
        self.depth = operands.slab_groups
        self._weights = scratch(i32, self.depth, self._subgroups, TILE_ROWS, LANES)
        self._factors = scratch(u8, self.depth, self._subgroups, self.format.factors, CACHE_LINE)
        self._exact = scratch(i32, self.depth, self._subgroups, TILE_ROWS, LANES)

    def session(self, in_use: Value) -> AbstractContextManager[None]:
        for group in loop(select(in_use, self.depth, 0)):
            for subgroup in range(self._subgroups):
                for step in loop(TILE_ROWS):
                    self._weights[group, subgroup, step, :] = 0
        return self._unit.session(in_use)

    def _store(self, first_panel: Value, start: Value, groups: Value) -> tuple[Array, int]:
        format, steps = self.format, self.format.subgroup // 4
        for group in loop(groups):
            vectors: Iterator[Value] = format.unpack(self.operands.weights, first_panel, start + group)
            for subgroup in range(self._subgroups):
                for step in range(subgroup * steps, (subgroup + 1) * steps):
                    self._weights[group, subgroup, group % 2 * format.steps + step, :] = next(vectors).view(
                        i32
                    )
                for index in range(format.factors):
                    self._factors[group, subgroup, index, :] = next(vectors)
        return self._weights, 0

    def _multiply_tile(self, sums: Array, column: Value, block: WeightBlock, row: Value) -> None:
        slab = block.start // self.depth
        with accumulators(sums, column, self.height) as tile:
            for first in loop(block.groups + 2, step=2):
                with when(first < block.groups):
                    self._multiply_span(slab, row, first)
                for group in loop(minimum(first, block.groups), start=first - minimum(first, 2)):
                    inputs = self.operands.group_rows(slab, row, group)
                    for subgroup in range(self._subgroups):
                        exact = [
                            [
                                self._exact[group, subgroup, token, :]
                                + self.format.initial_sum(inputs, token, subgroup)
                            ]
                            for token in range(self.height)
                        ]
                        factors = (self._factors[group, subgroup, i, :] for i in range(self.format.factors))
                        self.format.add_scaled(tile, exact, [factors], inputs, subgroup)

    def _multiply_span(self, slab: Value, row: Value, first: Value) -> None:
        """Groups `first` and the next. If there is no next, its sums are never read."""
        unit, places = self._unit, [(first + i, j) for i in range(2) for j in range(self._subgroups)]
        unit.load(self._INPUTS, self.operands.words.address(slab, row, first * self.format.steps), SLAB_BYTES)
        for sums, place in enumerate(places):
            unit.zero(sums)
            unit.load(self._WEIGHTS + sums % 2, self._weights.address(*place), CACHE_LINE)
            unit.multiply(sums, self._INPUTS, self._WEIGHTS + sums % 2, i8)
        for sums, place in enumerate(places):
            unit.store(sums, self._exact.address(*place), CACHE_LINE)
