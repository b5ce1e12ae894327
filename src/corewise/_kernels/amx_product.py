"""The matmul's microkernel for AMX.

Sixteen steps of a panel are already in a tile's layout, as are sixteen steps of sixteen tokens. A *pass*
multiplies two such tiles of tokens by two panels along their whole width, so its sums stay in registers.

AMX runs beside the vector units, so all other work is spread through the passes: the first unpacks the
weights a little ahead of their use, each writes out the sums of the pass before, and all prefetch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from corewise._kernels.matmul_input import SLAB_BYTES
from corewise._kernels.microkernels import PACE_BITS, Operands
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Index,
    Value,
    i32,
    loop,
    minimum,
    scratch,
    select,
    tiles,
    var,
    when,
)

PASS_TOKENS = 2 * TILE_ROWS

_INPUTS, _WEIGHTS = 4, 6
"""Tile registers: two each, after the four accumulators."""

_LEAD = 2
"""How many tiles the unpacking runs ahead. A tile load cannot take its data from stores in flight."""

_RING = 4
"""A lone pass keeps only this many tiles of each panel, so that they stay in L1."""

_SLAB_TILES = SLAB_BYTES // CACHE_LINE


class AmxProduct:
    height = PASS_TOKENS

    def __init__(self, operands: Operands) -> None:
        self._operands, self._unit = operands, tiles()
        self.session = self._unit.session
        self._tile_groups = TILE_ROWS // operands.format.steps
        self._depth = -(-operands.groups // self._tile_groups)
        """Tiles along the width."""
        self._weights = scratch(i32, self._depth, 2, TILE_ROWS, LANES)
        self._sums = scratch(operands.format.sum_type, PASS_TOKENS, 2, LANES)

    def run(
        self, panel: Value, first_row: Value, tokens: Value, finish: Callable[[Value, Value, Value], None]
    ) -> None:
        """Calls `finish(token, a, b)` with each token's sums for `panel` and the next."""
        depth, passes = self._depth, (tokens + PASS_TOKENS - 1) // PASS_TOKENS
        prefetcher = _Prefetcher(self._operands, panel + 2, passes)
        ragged = (passes - 1) * PASS_TOKENS
        slots = select(passes > 1, -1, _RING - 1)
        # The ragged pass goes first. Unpacking takes longer than its products, so it wastes little.
        with self._accumulators(is_full := tokens - ragged > TILE_ROWS):
            for index in loop(depth, start=-_LEAD):
                with when(index + _LEAD < depth):
                    self._unpack(panel, index + _LEAD, (index + _LEAD) & slots, prefetcher)
                with when(index >= 0):
                    self._multiply(first_row + ragged, index, index & slots, half=0)
                    with when(is_full):
                        self._multiply(first_row + ragged, index, index & slots, half=1)

        next_token, end = var(ragged), var(tokens)

        def finish_until(stop: Value) -> None:
            for token in loop(stop, start=next_token.get()):
                finish(token, *(self._sums[token & (PASS_TOKENS - 1), i, :] for i in range(2)))
            next_token.set(stop)

        slabs = -(-depth // _SLAB_TILES)
        for first in loop(ragged, step=PASS_TOKENS):
            with self._accumulators():
                for slab in loop(slabs):
                    for tile in range(_SLAB_TILES):
                        index = slab * _SLAB_TILES + tile
                        with when(index < depth) if tile >= depth % _SLAB_TILES > 0 else nullcontext():
                            for half in range(2):
                                self._multiply(first_row + first, index, index, half)
                    prefetcher.fetch(2 * _SLAB_TILES * self._tile_groups)
                    finish_until(minimum(next_token + -(-PASS_TOKENS // slabs), end))
            next_token.set(first)
            end.set(first + PASS_TOKENS)
        finish_until(end.get())

    @contextmanager
    def _accumulators(self, is_full: Value | None = None) -> Iterator[None]:
        """Zeroes the four tiles of sums, and afterwards stores them: only the first two unless `is_full`."""
        for tile in range(4):
            self._unit.zero(tile)
        yield
        for half in range(2):
            with when(is_full) if half and is_full is not None else nullcontext():
                for panel in range(2):
                    place = self._sums.address(half * TILE_ROWS, panel)
                    self._unit.store(2 * half + panel, place, self._sums.strides[0])

    def _unpack(self, first_panel: Value, index: Value, slot: Value, prefetcher: "_Prefetcher") -> None:
        format, groups = self._operands.format, self._operands.groups
        for panel in loop(2):
            tile = self._weights.at(slot, panel)
            count: Index = self._tile_groups
            if groups % self._tile_groups:  # zeros fill the last tile
                count = minimum(groups - index * self._tile_groups, count)
                for step in loop(TILE_ROWS, start=count * format.steps):
                    tile[step, :] = 0
            for group in loop(count):
                vectors = self._operands.unpack(
                    first_panel + panel, index * self._tile_groups + group, prefetcher.take()
                )
                for offset, vector in enumerate(vectors):
                    tile[group * format.steps + offset, :] = vector.view(i32)

    def _multiply(self, row: Value, index: Value, slot: Value, half: int) -> None:
        """One tile of tokens by both panels' tiles, which the first half loads."""
        unit, slab, step = self._unit, index // _SLAB_TILES, index % _SLAB_TILES * TILE_ROWS
        unit.load(
            _INPUTS + half, self._operands.words.address(slab, row + half * TILE_ROWS, step), SLAB_BYTES
        )
        for panel in range(2):
            if not half:
                unit.load(_WEIGHTS + panel, self._weights.address(slot, panel), CACHE_LINE)
            unit.multiply(
                2 * half + panel, _INPUTS + half, _WEIGHTS + panel, self._operands.format.input_type
            )


class _Prefetcher:
    """Goes through the next two panels' groups in order, at a pace that ends with the last of `passes`."""

    def __init__(self, operands: Operands, panel: Value, passes: Value) -> None:
        self._operands, self._panel = operands, panel
        self._pace, self._position = (1 << PACE_BITS) // passes, var(0)

    def take(self) -> tuple[Value, Value]:
        """The panel and group to prefetch while one group is multiplied."""
        group = self._position >> PACE_BITS
        self._position.set(self._position + self._pace)
        return self._panel, group

    def fetch(self, groups: int) -> None:
        """Prefetches what is due while so many groups are multiplied."""
        start = self._position >> PACE_BITS
        self._position.set(self._position + groups * self._pace)
        for group in loop(self._position >> PACE_BITS, start=start):
            self._operands.prefetch(self._panel, group)
