"""The matmul for every weight format, fused with the norm before it and the epilogue after it."""

from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from corewise._kernels.amx_product import AmxProduct
from corewise._kernels.elementwise import NormSpec, UnaryOps, apply_unary
from corewise._kernels.formats import PANEL, GroupedFormat, MatrixArrays, WeightFormat
from corewise._kernels.grouped_products import GroupedAmxProduct, GroupedDot8Product
from corewise._kernels.matmul_input import WIDTH_MULTIPLE, ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import (
    BLOCK_PANELS,
    BlockedProduct,
    Operands,
    blocked_product,
    max_streamed_tokens,
    streamed_product,
    uses_amx,
)
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    lanes,
    loop,
    maximum,
    minimum,
    prefetch,
    scratch,
    select,
    target,
    when,
)
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel

BLOCK_ROWS = BLOCK_PANELS * PANEL
"""Matrices are padded with zero rows to a multiple of this."""

_STREAMED_PANELS = 2
"""Panels in a streamed task, few enough to balance the threads. A narrow matrix gets the least it can."""

_SHORT_TOKENS = 28
"""With AVX2 alone, up to this many tokens do not repay a pass that only unpacks."""

_TASKS_PER_THREAD, _LEAST_CHUNK_TOKENS = 4, 64
"""A team with fewer tasks than this gets smaller ones, though shorter chunks unpack the weights again."""


class Epilogue(NamedTuple):
    """The elementwise work on a product, after its bias is added."""

    unary_ops: UnaryOps = ()
    gate: UnaryOps | None = None
    """For a gated MLP, whose panels alternate between gate and up: `gate(a) * unary_ops(b)`."""
    multiplies: bool = False
    """Whether the result is multiplied by the residual instead of added to it."""

    @property
    def panels(self) -> int:
        """How many panels of products make one of outputs."""
        return 1 if self.gate is None else 2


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
    has_few_tasks = weights["codes"].length < _STREAMED_PANELS * _TASKS_PER_THREAD * team.size
    panels = select(is_streamed, select(has_few_tasks, epilogue.panels, _STREAMED_PANELS), BLOCK_PANELS)
    blocks = weights["codes"].length // panels
    tiles, chunk_tiles = (tokens + tasks.height - 1) // tasks.height, tasks.max_tokens // tasks.height
    wanted_chunks = minimum(
        (_TASKS_PER_THREAD * team.size + blocks - 1) // blocks, tokens // _LEAST_CHUNK_TOKENS
    )
    chunks = maximum((tiles + chunk_tiles - 1) // chunk_tiles, wanted_chunks)

    with tasks.session(~is_streamed):
        for task in team.parallel_for(chunks * blocks):
            chunk, panel = task // blocks, task % blocks * panels
            first, stop = ((chunk + i) * tiles // chunks * tasks.height for i in range(2))
            tasks.run(0, panel, panels, first, minimum(stop, tokens) - first)


class OutputWriter(NamedTuple):
    """Applies the bias, epilogue and residual, and stores the result."""

    out: Array
    bias: Array | None
    residual: Array | None
    epilogue: Epilogue

    def write(self, token: Value, base_panel: Index, panel: Value, products: list[Value]) -> None:
        """`products` are a token's with the panels from `panel` on: two of them, if there is a gate."""
        unary_ops, gate, multiplies = self.epilogue
        if self.bias is not None:
            products = [
                x + self.bias[lanes((base_panel + panel + i) * PANEL)] for i, x in enumerate(products)
            ]
        if gate is None:
            results = [(panel + i, apply_unary(unary_ops, x)) for i, x in enumerate(products)]
        else:
            results = [(panel // 2, apply_unary(gate, products[0]) * apply_unary(unary_ops, products[1]))]
        for index, result in results:
            place = token, lanes(index * PANEL)
            if self.residual is not None:
                result = result * self.residual[place] if multiplies else result + self.residual[place]
            self.out[place] = result
            # Tasks go down the columns, which no hardware prefetcher follows. This is for the next task.
            for array in (self.out, self.residual):
                if array is not None:
                    prefetch(array.address(token, (index + BLOCK_PANELS) * PANEL), level=2)


def _blocked_product(operands: Operands, few_tokens: bool) -> AmxProduct | BlockedProduct:
    is_grouped = isinstance(operands.format, GroupedFormat)
    if uses_amx(operands.format):
        return AmxProduct(operands)
    if is_grouped and target().has_tiles:
        return GroupedAmxProduct(operands)
    if is_grouped and target().has_dot8:
        return GroupedDot8Product(operands)
    return blocked_product(operands, few_tokens=few_tokens)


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
        self.max_streamed = max_streamed_tokens(format) if streams else 0
        self._blocked = _blocked_product(self._operands, few_tokens)
        is_narrow = target().prefers_dot2 and target().tile[1] == 1 and format.is_rotated
        has_short = is_narrow and streams and not few_tokens
        self._short = blocked_product(self._operands, few_tokens=True) if has_short else None
        self.height = self._blocked.height
        """Tokens in a register tile."""
        fitting = target().l2_bytes * 9 // 16 // (width * format.input_type.size)
        self.max_tokens = min(chunk_tokens(), max(fitting, 96 if uses_amx(format) else 192))
        """In a task. Each reads all its inputs, so a wide input gets shorter chunks, which stay in L2."""
        held = self.max_streamed if uses_amx(format) else chunk_tokens()
        self._sums = scratch(format.sum_type, held, BLOCK_PANELS, LANES)

    def session(self, is_blocked: Value) -> AbstractContextManager[None]:
        """Surrounds a thread's calls of `run`. `is_blocked`: some may have too many tokens to stream."""
        return self._blocked.session(is_blocked)

    def run(self, base_panel: Index, panel: Value, panels: Index, first: Value, tokens: Value) -> None:
        """`panel` counts from `base_panel`, where an expert's matrix begins in its stack.

        With too many tokens to stream, `panels` must be `BLOCK_PANELS`.
        """
        operands, sums, row, blocked = self._operands, self._sums, self._first_row + first, self._blocked

        def finish(column: Value, token: Value, *totals: Value) -> None:
            own = base_panel + panel + column
            products = [operands.finish(each, row + token, own + i) for i, each in enumerate(totals)]
            self._writer.write(first + token, base_panel, panel + column, products)

        is_streamed = tokens <= self.max_streamed
        if self.max_streamed:
            with when(is_streamed):
                streamed_product(operands, sums, base_panel + panel, panels, row, tokens)
        with when(~is_streamed):
            if isinstance(blocked, AmxProduct):
                for pair in loop(BLOCK_PANELS, step=2):
                    blocked.run(base_panel + panel + pair, row, tokens, partial(finish, pair))
            elif self._short:
                for product, applies in (
                    (self._short, tokens <= _SHORT_TOKENS),
                    (blocked, tokens > _SHORT_TOKENS),
                ):
                    with when(applies):
                        product.run(sums, base_panel + panel, row, tokens)
            else:
                blocked.run(sums, base_panel + panel, row, tokens)
        step = self._writer.epilogue.panels
        for token in loop(select(is_streamed, tokens, 0) if isinstance(blocked, AmxProduct) else tokens):
            for column in loop(panels, step=step):
                finish(column, token, *(sums[token, column + i, :] for i in range(step)))
