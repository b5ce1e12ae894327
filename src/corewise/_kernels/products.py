"""The matmul's inner loops: a weight format supplies the unpacking, an instruction set the dot product.

With few tokens the time goes to reading weights, so each group is unpacked in registers and used at once.
With many it goes to arithmetic, so a block of weights is unpacked into L1 and every token passes over it.
Each leaves the same bits in `sums[token, panel]`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from corewise._jit import (
    LANES,
    LINE,
    TILE_ROWS,
    Array,
    Value,
    Var,
    bf16,
    buckets,
    concat,
    dot8,
    f32,
    i8,
    i32,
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
from corewise._kernels.inputs import SLAB_BYTES, Prepared
from corewise._quant import Stored, WeightFormat

BLOCK_PANELS = 4
_SLAB_STEPS = SLAB_BYTES // 4
_PREFETCH_BYTES = 4096

Tile = Sequence[Sequence[Var]]


@dataclass
class Operands:
    format: WeightFormat
    weights: Stored
    x: Prepared[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return _SLAB_STEPS // self.format.steps

    @property
    def words(self) -> Array:
        """The inputs as `[slab, row, step]`."""
        return self.x.values.view(f32 if self.format.input_type == f32 else i32)

    def multiply(self, tile: Tile, panels: Sequence[Iterator[Value]], first_row: Value, group: Value) -> None:
        slab, place = group // self.slab_groups, group % self.slab_groups
        self.format.multiply(
            tile,
            panels,
            lambda token, step: splat(self.words[slab, first_row + token, place * self.format.steps + step]),
            lambda token, _: splat(self.x.group_totals[slab, first_row + token, place]),
        )

    def prefetch(self, panel: Value, group: Value) -> None:
        """Groups may be counted on past a panel's end, into the next."""
        for name, array in self.weights.items():
            if name != "scales":
                size = array.strides[0] // self.groups
                for offset in range(0, size, LINE):
                    prefetch(array.address(panel), group * size + offset)

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_quantized else result


def _heights() -> list[int]:
    """The token counts that have a streamed loop of their own, up to half the registers."""
    tallest = 8 if target().has_tiles else target().vectors // 2
    return [height for height in (1, 2, 3, 4, 6, 8, 12, 16) if height <= tallest]


def few_tokens(format: WeightFormat) -> int:
    """Up to this many tokens, streaming is the faster way."""
    if not _uses_tiles(format):
        return 2 * _heights()[-1]
    # Tiles round floats in an order of their own, so for equal bits they must take every token count.
    return _heights()[-1] if format.is_quantized else 0


def _uses_tiles(format: WeightFormat) -> bool:
    return target().has_tiles and format.input_type in (i8, bf16)


def streamed_product(
    operands: Operands, sums: Array, first_panel: Value, panels: int, first_row: Value, tokens: Value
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
                restarts = format.is_quantized and 4 * height <= heights[-1]
                for group in loop(operands.groups):
                    operands.prefetch(first_panel + column, group + ahead)
                    tile = [[var(zeros(format.sum_type)) if restarts else each] for each in running]
                    vectors = format.unpack(operands.weights, first_panel + column, group)
                    operands.multiply(tile, [vectors], first_row + first, group)
                    for each, (part,) in zip(running, tile, strict=True) if restarts else ():
                        each.set(each + part)
                for token, each in enumerate(running):
                    sums[first + token, column, :] = each


class _Blocked:
    """Unpacks `across` panels as deep as half of L1 holds, and passes register tiles over them."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.format = operands, operands.format
        self.height, self.across = self._tile_shape()
        slabs = max(1, target().l1_bytes // 2 // (self.across * _SLAB_STEPS * LINE))
        self.depth = slabs * operands.slab_groups

    @contextmanager
    def session(self, in_use: Value) -> Iterator[None]:
        yield

    def run(self, sums: Array, first_panel: Value, first_row: Value, tokens: Value) -> None:
        for token in loop((tokens + self.height - 1) // self.height * self.height):
            for panel in range(BLOCK_PANELS):
                sums[token, panel, :] = 0
        for column in loop(BLOCK_PANELS, step=self.across):
            for start in loop(self.operands.groups, step=self.depth):
                groups = minimum(self.operands.groups - start, self.depth)
                block = self._unpack(first_panel + column, start, groups)
                is_last = start + self.depth >= self.operands.groups
                next_panel = first_panel + column + select(is_last, self.across, 0)
                next_start = select(is_last, 0, start + self.depth)
                for token in loop(tokens, step=self.height):
                    # The first tiles each fetch a panel of the next block, so that memory works meanwhile.
                    ahead = next_panel + minimum(token // self.height, self.across - 1), next_start
                    self._pass(sums.after(token), column, block, first_row + token, start, groups, ahead)

    def _tile_shape(self) -> tuple[int, int]:
        return target().tile

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        return vectors

    def _unpack(self, first_panel: Value, start: Value, groups: Value) -> Array:
        """`[panel, vector]`, with each group's vectors in a row."""
        for column in loop(self.across):
            for group in loop(groups):
                vectors = self._arrange(
                    list(self.format.unpack(self.operands.weights, first_panel + column, start + group))
                )
                self._group_vectors, type = len(vectors), vectors[0].type
                block = scratch(type.scalar, self.across, self.depth * len(vectors), type.lanes)
                for index, vector in enumerate(vectors):
                    block[column, group * len(vectors) + index, :] = vector
        return block

    def _vectors(self, block: Array, panel: int, group: Value) -> Iterator[Value]:
        return (block[panel, group * self._group_vectors + index, :] for index in range(self._group_vectors))

    def _pass(
        self,
        sums: Array,
        column: Value,
        block: Array,
        row: Value,
        start: Value,
        groups: Value,
        ahead: tuple[Value, Value],
    ) -> None:
        tile = [[var(sums[token, column + i, :]) for i in range(self.across)] for token in range(self.height)]
        for group in loop(groups):
            self.operands.prefetch(ahead[0], ahead[1] + group)
            panels = [self._vectors(block, panel, group) for panel in range(self.across)]
            self.operands.multiply(tile, panels, row, start + group)
        for token, line in enumerate(tile):
            for i, running in enumerate(line):
                sums[token, column + i, :] = running


class _Paired(_Blocked):
    """For `dot8`, which takes two steps of two rows against two steps of two tokens."""

    @staticmethod
    def _zip(a: Value, b: Value) -> list[Value]:
        """Lanes of `a` and `b` in turn: the first eight of each, then the last."""
        orders = ([first + i // 2 + LANES * (i % 2) for i in range(LANES)] for first in (0, LANES // 2))
        return [shuffle(a.view(i32), order, b.view(i32)) for order in orders]

    def _arrange(self, vectors: list[Value]) -> list[Value]:
        return [
            half.view(u8)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            for half in self._zip(a, b)
        ]

    def _pass(
        self,
        sums: Array,
        column: Value,
        block: Array,
        row: Value,
        start: Value,
        groups: Value,
        ahead: tuple[Value, Value],
    ) -> None:
        pairs, operands = range(0, self.height, 2), self.operands
        tile = [[var(half) for half in self._zip(sums[t, column, :], sums[t + 1, column, :])] for t in pairs]
        for group in loop(groups):
            operands.prefetch(ahead[0], ahead[1] + group)
            slab, first_step = (
                (start + group) // operands.slab_groups,
                group % operands.slab_groups * self.format.steps,
            )
            for index, weights in enumerate(self._vectors(block, 0, group)):
                for t, halves in zip(pairs, tile, strict=True):
                    steps = [
                        operands.words[slab, row + t + i, lanes(first_step + index // 2 * 2, 2)]
                        for i in range(2)
                    ]
                    halves[index % 2].set(dot8(halves[index % 2], weights, concat(steps * 4).view(i8)))
        for t, (low, high) in zip(pairs, tile, strict=True):
            for i in range(2):
                sums[t + i, column, :] = shuffle(low.get(), range(i, 2 * LANES, 2), high.get())


class _Tiled(_Blocked):
    """AMX. Sixteen steps of a panel are a tile as they lie, and so are sixteen steps of sixteen tokens."""

    _INPUTS, _WEIGHTS = 4, 6  # two tiles each, after the four of sums

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self._tiles = tiles()

    @contextmanager
    def session(self, in_use: Value) -> Iterator[None]:
        with when(in_use):
            self._tiles.configure()
        yield
        with when(in_use):
            self._tiles.release()

    def _tile_shape(self) -> tuple[int, int]:
        return 2 * TILE_ROWS, 2

    def _unpack(self, first_panel: Value, start: Value, groups: Value) -> Array:
        block, steps = super()._unpack(first_panel, start, groups), groups * self.format.steps
        for step in loop((steps + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, start=steps):  # a ragged last tile
            for panel in range(self.across):
                block[panel, step, :] = 0
        return block

    def _pass(
        self,
        sums: Array,
        column: Value,
        block: Array,
        row: Value,
        start: Value,
        groups: Value,
        ahead: tuple[Value, Value],
    ) -> None:
        words, steps = self.operands.words, self.format.steps
        places = [sums.address(half * TILE_ROWS, column + panel) for half in range(2) for panel in range(2)]
        for tile, place in enumerate(places):
            self._tiles.load(tile, place, sums.strides[0])
        for step in loop(groups * steps, step=TILE_ROWS):
            for panel in range(2):  # there may be only this one pass, so it fetches for both panels
                for group in range(TILE_ROWS // steps):
                    self.operands.prefetch(ahead[0] + panel, ahead[1] + step // steps + group)
            slab, place = (start * steps + step) // _SLAB_STEPS, step % _SLAB_STEPS
            for i in range(2):
                self._tiles.load(
                    self._INPUTS + i, words.address(slab, row + i * TILE_ROWS, place), SLAB_BYTES
                )
                self._tiles.load(self._WEIGHTS + i, block.address(i, step), LINE)
            for tile in range(4):
                self._tiles.multiply(
                    tile, self._INPUTS + tile // 2, self._WEIGHTS + tile % 2, self.format.input_type
                )
        for tile, place in enumerate(places):
            self._tiles.store(tile, place, sums.strides[0])


def blocked_product(operands: Operands) -> _Blocked:
    if _uses_tiles(operands.format):
        return _Tiled(operands)
    return _Paired(operands) if target().has_dot8 and operands.format.is_quantized else _Blocked(operands)
