"""The product for many tokens. Time goes to arithmetic, so weights are unpacked into L1 for all to share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from corewise._jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Array,
    Value,
    concat,
    dot8,
    i8,
    i32,
    interleave,
    lanes,
    loop,
    minimum,
    scratch,
    select,
    shuffle,
    target,
    tiles,
    u8,
    var,
    when,
)
from corewise._kernels.inputs import SLAB_BYTES
from corewise._kernels.operands import SLAB_STEPS, Operands, uses_tiles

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
