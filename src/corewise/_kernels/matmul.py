"""The one matmul: a weight format supplies the unpacking, an instruction set the dot product and tile.

With few tokens the time goes to reading weights, so each group is unpacked in registers and used at once.
With many it goes to arithmetic, so a block of weights is unpacked into L1 and every token passes over it.
Both paths give the same bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from corewise._jit import (
    LANES,
    LINE,
    Array,
    Index,
    Value,
    Var,
    buckets,
    exp,
    f32,
    i32,
    lanes,
    loop,
    minimum,
    prefetch,
    scratch,
    select,
    splat,
    target,
    var,
    when,
    zeros,
)
from corewise._kernels.inputs import SLAB_BYTES, WIDTH_MULTIPLE, Prepared
from corewise._quant import PANEL, Stored, WeightFormat
from corewise._runtime import Member, kernel, round_up

BLOCK_PANELS = 4
BLOCK_ROWS = BLOCK_PANELS * PANEL
"""Matrices are padded with zero rows to a multiple of this."""

_FEW_PANELS = 2
"""Panels in a task when tokens are few: a gate and its value, and small enough to share out evenly."""

_CHUNK_TOKENS = 264
"""Tokens that pass over a block once it is unpacked: enough to repay that, few enough to stay in L2."""

_PREFETCH_BYTES = 2048


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


ACTIVATIONS = {"silu": silu}


@kernel
def matmul(
    team: Member,
    out: Array,
    x: Prepared[Array],
    count: Array,
    weights: Stored,
    bias: Array | None,
    residual: Array | None,
    *,
    format: WeightFormat,
    width: int,
    gate: str | None = None,
) -> None:
    """`out[token] = weights @ x[token] + bias + residual[token]`, for the first `count[0]` tokens.

    With a `gate`, panels alternate between gates and values, and `out` is `activation(gate) * value`.
    """
    product = _Product(format, weights, x, round_up(width, WIDTH_MULTIPLE) // format.group)
    sums = scratch(format.sum_type, _CHUNK_TOKENS, BLOCK_PANELS, LANES)
    tokens, heights = count[0], _few_token_heights()
    few = tokens <= heights[-1]
    panels = select(few, _FEW_PANELS, BLOCK_PANELS)
    blocks = weights["codes"].length // panels
    chunks = (tokens + _CHUNK_TOKENS - 1) // _CHUNK_TOKENS

    for task in team.split(chunks * blocks):
        chunk, first_panel = task // blocks, task % blocks * panels
        first = chunk * tokens // chunks
        size = (chunk + 1) * tokens // chunks - first
        for height in buckets(tokens, heights):
            product.few_tokens(sums, first_panel, height)
        with when(~few):
            product.many_tokens(sums, first_panel, first, size)

        for token in loop(first + size, start=first):
            for pair in loop(panels, step=2):
                panel = first_panel + pair
                a, b = (product.finish(sums[token - first, pair + i, :], token, panel + i) for i in range(2))
                if bias is not None:
                    a, b = a + bias[lanes(panel * PANEL)], b + bias[lanes((panel + 1) * PANEL)]
                results = [(panel // 2, ACTIVATIONS[gate](a) * b)] if gate else [(panel, a), (panel + 1, b)]
                for index, result in results:
                    place = token, lanes(index * PANEL)
                    out[place] = result if residual is None else result + residual[place]


def _few_token_heights() -> Sequence[int]:
    """The token counts that have a loop of their own, up to half the registers."""
    return [height for height in (1, 2, 3, 4, 6, 8, 12, 16) if height <= target().vectors // 2]


@dataclass
class _Product:
    format: WeightFormat
    weights: Stored
    x: Prepared[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return SLAB_BYTES // (4 * self.format.steps)

    def few_tokens(self, sums: Array, first_panel: Value, height: int) -> None:
        across = _FEW_PANELS if _FEW_PANELS * height <= target().vectors // 2 else 1
        for column in loop(_FEW_PANELS, step=across):
            tile = [[var(zeros(self.format.sum_type)) for _ in range(across)] for _ in range(height)]
            panels = [first_panel + column + i for i in range(across)]
            for group in loop(self.groups):
                self._prefetch(first_panel + column, group * across, across, _PREFETCH_BYTES)
                vectors = [self.format.unpack(self.weights, panel, group) for panel in panels]
                self._multiply(tile, vectors, 0, group // self.slab_groups, group % self.slab_groups)
            _store(sums, 0, column, tile)

    def many_tokens(self, sums: Array, first_panel: Value, first: Value, size: Value) -> None:
        height, across = target().tile
        for token in loop(size + height - 1 - (size + height - 1) % height):
            for panel in range(BLOCK_PANELS):
                sums[token, panel, :] = 0
        for slab in loop(-(-self.groups // self.slab_groups)):
            start = slab * self.slab_groups
            groups = minimum(self.groups - start, self.slab_groups)
            block = self._unpack_block(first_panel, start, groups)
            for token in loop(size, step=height):
                self._prefetch_next_block(first_panel, start, token // height)
                for column in loop(BLOCK_PANELS, step=across):
                    tile = [
                        [var(sums[token + t, column + i, :]) for i in range(across)] for t in range(height)
                    ]
                    for group in loop(groups):
                        vectors = [_vectors(block.at(group, column + i)) for i in range(across)]
                        self._multiply(tile, vectors, first + token, slab, group)
                    _store(sums, token, column, tile)

    def finish(self, sums: Value, token: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[token])
        return result * self.x.scales[token] if self.format.is_quantized else result

    def _multiply(
        self, tile: list[list[Var]], vectors: list[Iterator[Value]], first: Index, slab: Value, group: Value
    ) -> None:
        words = self.x.values.view(i32 if self.format.is_quantized else f32)
        self.format.multiply(
            tile,
            vectors,
            lambda token, step: splat(words[slab, first + token, group * self.format.steps + step]),
            lambda token, _: splat(self.x.group_totals[slab, first + token, group]),
        )

    def _unpack_block(self, first_panel: Value, start: Value, groups: Value) -> Array:
        """`[group, panel, vector]` of a block's slab, in scratch."""
        for column in loop(BLOCK_PANELS):
            for group in loop(groups):
                vectors = list(self.format.unpack(self.weights, first_panel + column, start + group))
                type = vectors[0].type
                block = scratch(type.scalar, self.slab_groups, BLOCK_PANELS, len(vectors), type.lanes)
                for index, vector in enumerate(vectors):
                    block[group, column, index, :] = vector
        return block

    def _group_bytes(self, array: Array) -> int:
        return array.strides[0] // self.groups

    def _prefetch(self, panel: Value, group: Value, groups: int, ahead: int) -> None:
        codes = self.weights["codes"]
        per_group = self._group_bytes(codes)
        for offset in range(0, groups * per_group, LINE):
            prefetch(
                codes.address(panel),
                group * per_group + offset + (groups * codes.strides[0] if groups > 1 else ahead),
            )

    def _prefetch_next_block(self, first_panel: Value, start: Value, turn: Value) -> None:
        pass


def _vectors(array: Array) -> Iterator[Value]:
    assert isinstance(array.length, int)
    return (array[index, :] for index in range(array.length))


def _store(sums: Array, token: Index, column: Index, tile: list[list[Var]]) -> None:
    for t, row in enumerate(tile):
        for i, running in enumerate(row):
            sums[token + t, column + i, :] = running
