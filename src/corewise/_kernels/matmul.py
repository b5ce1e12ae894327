"""The one matmul, with all that is fused into it: the norm before, and the bias, gate or residual after."""

from collections.abc import Iterator
from typing import NamedTuple

from corewise._kernels.elementwise import NormSpec, UnaryOps, apply_unary
from corewise._kernels.formats import PANEL, MatrixArrays, WeightFormat
from corewise._kernels.matmul_input import WIDTH_MULTIPLE, ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import (
    BLOCK_PANELS,
    Operands,
    blocked_product,
    few_tokens,
    streamed_product,
)
from corewise._runtime.jit import LANES, Array, Index, Value, lanes, loop, scratch, select, target, when
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel

BLOCK_ROWS = BLOCK_PANELS * PANEL
"""Matrices are padded with zero rows to a multiple of this."""

_FEW_PANELS = 2
"""Panels in a task when tokens are few: a gate and its value, and small enough to share out evenly."""


class Epilogue(NamedTuple):
    """What becomes of a product once its bias is added."""

    unary_ops: UnaryOps = ()
    gate: UnaryOps | None = None
    """With this, panels alternate between gates and values: the result is `gate(a) * effects(b)`."""
    multiplies: bool = False
    """Whether the result is multiplied by the residual, where otherwise that is added."""


def chunk_tokens() -> int:
    """Tokens that pass over weights once they are unpacked: enough to repay that, few enough to stay in L2.

    A multiple of every tile's height.
    """
    return round_up(min(max(target().l2_bytes // 4096, 192), 512), 96)


@kernel
def matmul(
    team: ThreadContext,
    out: Array,
    source: MatmulInput[Array],
    x: PackedInput[Array],
    count: Array,
    weights: MatrixArrays,
    bias: Array | None,
    residual: Array | None,
    *,
    format: WeightFormat,
    width: int,
    norm_spec: NormSpec = NormSpec(),
    epilogue: Epilogue = Epilogue(),
    column_slice: ColumnSlice | None = None,
) -> None:
    """`out[token] = ending(weights @ source[token] + bias) + residual[token]`, for `count[0]` tokens.

    `x` is room to prepare the source in.
    """
    tokens = count[0]
    first_row = pack_input(
        team,
        x,
        lambda row: source._replace(x=source.x.at(row)),
        tokens,
        format,
        width,
        norm_spec,
        column_slice,
    )
    product = MatmulTasks(format, weights, x, first_row, width, OutputWriter(out, bias, residual, epilogue))
    few = tokens <= few_tokens(format)
    panels = select(few, _FEW_PANELS, BLOCK_PANELS)
    blocks = weights["codes"].length // panels
    chunks = (tokens + chunk_tokens() - 1) // chunk_tokens()

    with product.blocked.session(~few):
        for task in team.parallel_for(chunks * blocks):
            chunk, panel = task // blocks, task % blocks * panels
            first = chunk * tokens // chunks
            product.run(0, panel, panels, first, (chunk + 1) * tokens // chunks - first)


class OutputWriter(NamedTuple):
    out: Array
    bias: Array | None
    residual: Array | None
    epilogue: Epilogue

    def write(self, token: Value, origin: Index, panel: Value, a: Value, b: Value) -> None:
        """`a` and `b` are a token's products with a panel and the one after it."""
        unary_ops, gate, multiplies = self.epilogue
        if self.bias is not None:
            a, b = (x + self.bias[lanes((origin + panel + i) * PANEL)] for i, x in enumerate((a, b)))
        if gate is None:
            results = [(panel, apply_unary(unary_ops, a)), (panel + 1, apply_unary(unary_ops, b))]
        else:
            results = [(panel // 2, apply_unary(gate, a) * apply_unary(unary_ops, b))]
        for index, result in results:
            place = token, lanes(index * PANEL)
            if self.residual is not None:
                result = result * self.residual[place] if multiplies else result + self.residual[place]
            self.out[place] = result


class MatmulTasks:
    """A thread's tasks, each a few panels against a chunk of the prepared rows."""

    def __init__(
        self,
        format: WeightFormat,
        weights: MatrixArrays,
        x: PackedInput[Array],
        first_row: Value,
        width: int,
        writer: OutputWriter,
    ) -> None:
        self._operands = Operands(format, weights, x, groups=round_up(width, WIDTH_MULTIPLE) // format.group)
        self._first_row, self._writer = first_row, writer
        self._sums = scratch(format.sum_type, chunk_tokens(), BLOCK_PANELS, LANES)
        self.blocked = blocked_product(self._operands)

    def run(self, origin: Index, panel: Value, panels: Index, first: Value, tokens: Value) -> None:
        """Panels count from `origin`, where a matrix begins in its stack. Many tokens take a whole block."""
        operands, sums, row = self._operands, self._sums, self._first_row + first
        few = tokens <= few_tokens(operands.format)
        if few_tokens(operands.format):
            with when(few):
                streamed_product(operands, sums, origin + panel, panels, row, tokens)
        with when(~few):
            self.blocked.run(sums, origin + panel, row, tokens)
        for token, pair in _pairs(tokens, panels):
            a, b = (
                operands.finish(sums[token, pair + i, :], row + token, origin + panel + pair + i)
                for i in range(2)
            )
            self._writer.write(first + token, origin, panel + pair, a, b)


def _pairs(tokens: Value, panels: Index) -> Iterator[tuple[Value, Value]]:
    for token in loop(tokens):
        for pair in loop(panels, step=2):
            yield token, pair
