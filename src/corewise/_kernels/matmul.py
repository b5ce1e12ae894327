"""The matmul for every weight format, fused with the norm before it and the epilogue after it."""

from collections.abc import Iterator
from typing import NamedTuple

from corewise._kernels.elementwise import NormSpec, UnaryOps, apply_unary
from corewise._kernels.formats import PANEL, MatrixArrays, WeightFormat
from corewise._kernels.matmul_input import WIDTH_MULTIPLE, ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import (
    BLOCK_PANELS,
    Operands,
    blocked_product,
    max_streamed_tokens,
    streamed_product,
)
from corewise._runtime.jit import LANES, Array, Index, Value, lanes, loop, scratch, select, target, when
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel

BLOCK_ROWS = BLOCK_PANELS * PANEL
"""Matrices are padded with zero rows to a multiple of this."""

_STREAMED_PANELS = 2
"""Panels in a streamed task: a gate and its up panel, and small enough to balance the threads."""


class Epilogue(NamedTuple):
    """The elementwise work on a product, after its bias is added."""

    unary_ops: UnaryOps = ()
    gate: UnaryOps | None = None
    """For a gated MLP, whose panels alternate between gate and up: `gate(a) * unary_ops(b)`."""
    multiplies: bool = False
    """Whether the result is multiplied by the residual instead of added to it."""


def chunk_tokens() -> int:
    """Tokens in a task of the blocked path: enough to repay unpacking the weights, few enough to fit L2.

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
    streams: bool = True,
) -> None:
    """`out[token] = epilogue(weights @ norm(source.x[token]) + bias) + residual[token]`

    For `count[0]` tokens of `width` inputs. `out` and `residual` are `f32[token, padded outputs]`, and `x` is
    a workspace for the packed input. Without `streams`, few tokens are slow, but it compiles much sooner.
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
    writer = OutputWriter(out, bias, residual, epilogue)
    tasks = MatmulTasks(format, weights, x, first_row, width, writer, streams=streams)
    is_streamed = tokens <= tasks.max_streamed
    panels = select(is_streamed, _STREAMED_PANELS, BLOCK_PANELS)
    blocks = weights["codes"].length // panels
    chunks = (tokens + chunk_tokens() - 1) // chunk_tokens()

    with tasks.blocked.session(~is_streamed):
        for task in team.parallel_for(chunks * blocks):
            chunk, panel = task // blocks, task % blocks * panels
            first = chunk * tokens // chunks
            tasks.run(0, panel, panels, first, (chunk + 1) * tokens // chunks - first)


class OutputWriter(NamedTuple):
    """Applies the bias, epilogue and residual, and stores the result."""

    out: Array
    bias: Array | None
    residual: Array | None
    epilogue: Epilogue

    def write(self, token: Value, base_panel: Index, panel: Value, a: Value, b: Value) -> None:
        """`a` and `b` are a token's products with `panel` and the next."""
        unary_ops, gate, multiplies = self.epilogue
        if self.bias is not None:
            a, b = (x + self.bias[lanes((base_panel + panel + i) * PANEL)] for i, x in enumerate((a, b)))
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
    """A thread's matmul tasks, each a few panels times a chunk of the packed input's rows."""

    def __init__(
        self,
        format: WeightFormat,
        weights: MatrixArrays,
        x: PackedInput[Array],
        first_row: Value,
        width: int,
        writer: OutputWriter,
        *,
        few_tokens: bool = False,
        streams: bool = True,
    ) -> None:
        self._operands = Operands(format, weights, x, groups=round_up(width, WIDTH_MULTIPLE) // format.group)
        self._first_row, self._writer = first_row, writer
        self._sums = scratch(format.sum_type, chunk_tokens(), BLOCK_PANELS, LANES)
        self.max_streamed = max_streamed_tokens(format) if streams else 0
        self.blocked = blocked_product(self._operands, few_tokens=few_tokens)

    def run(self, base_panel: Index, panel: Value, panels: Index, first: Value, tokens: Value) -> None:
        """`panel` counts from `base_panel`, where an expert's matrix begins in its stack.

        With too many tokens to stream, `panels` must be `BLOCK_PANELS`.
        """
        operands, sums, row = self._operands, self._sums, self._first_row + first
        is_streamed = tokens <= self.max_streamed
        if self.max_streamed:
            with when(is_streamed):
                streamed_product(operands, sums, base_panel + panel, panels, row, tokens)
        with when(~is_streamed):
            self.blocked.run(sums, base_panel + panel, row, tokens)
        for token, pair in _pairs(tokens, panels):
            a, b = (
                operands.finish(sums[token, pair + i, :], row + token, base_panel + panel + pair + i)
                for i in range(2)
            )
            self._writer.write(first + token, base_panel, panel + pair, a, b)


def _pairs(tokens: Value, panels: Index) -> Iterator[tuple[Value, Value]]:
    for token in loop(tokens):
        for pair in loop(panels, step=2):
            yield token, pair
