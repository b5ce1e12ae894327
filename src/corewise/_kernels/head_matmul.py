"""A block-diagonal matmul: each head of a token is multiplied by that head's own matrix."""

from corewise._kernels.elementwise import NormSpec
from corewise._kernels.formats import PANEL, MatrixArrays, WeightFormat
from corewise._kernels.matmul import BLOCK_ROWS, Epilogue, MatmulTasks, OutputWriter, chunk_tokens
from corewise._kernels.matmul_input import MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import BLOCK_PANELS, max_streamed_tokens
from corewise._kernels.rows import store_first
from corewise._runtime.jit import Array, Index, Value, when
from corewise._runtime.thread_context import ThreadContext, kernel


@kernel
def head_matmul(
    team: ThreadContext,
    out: Array,
    source: MatmulInput[Array],
    x: PackedInput[Array],
    count: Array,
    weights: MatrixArrays,
    *,
    format: WeightFormat,
    heads: int,
    stride: int,
    shape: tuple[int, int],
) -> None:
    """`out[token, head] = weights[head] @ source.x[token, head, :inputs]`, for `count[0]` tokens.

    Each matrix has the `shape` `(outputs, inputs)`, and its own row of `channels` and `order`. A head takes
    `stride` channels of `source.x`, and `outputs` of `out`. `x` needs a row for each head of each token.
    """
    (outputs, inputs), tokens = shape, count[0]

    def source_of(row: Index) -> MatmulInput[Array]:
        head = row // tokens if isinstance(row, Value) else 0
        token = row - head * tokens
        channels, order = (each and each.at(head) for each in (source.channels, source.order))
        return MatmulInput(source.x.at(token).after(head * stride), channels=channels, order=order)

    first_row = pack_input(team, x, source_of, heads * tokens, format, inputs, NormSpec())
    blocks, chunks = -(-outputs // BLOCK_ROWS), (tokens + chunk_tokens() - 1) // chunk_tokens()
    panels = blocks * BLOCK_PANELS

    class HeadWriter(OutputWriter):
        def write(self, token: Value, base_panel: Index, panel: Value, products: list[Value]) -> None:
            head = base_panel // panels
            own = out.at(token - head * tokens).after(head * outputs)  # packed rows go head by head
            for i, each in enumerate(products):
                _store_panel(own, outputs, panel + i, each)

    tasks = MatmulTasks(format, weights, x, first_row, inputs, HeadWriter(out, None, None, Epilogue()))
    with tasks.session(tokens > max_streamed_tokens(format)):
        for task in team.parallel_for(heads * chunks * blocks):
            head, chunk, block = task // blocks // chunks, task // blocks % chunks, task % blocks
            first = chunk * tokens // chunks
            size = (chunk + 1) * tokens // chunks - first
            tasks.run(head * panels, block * BLOCK_PANELS, BLOCK_PANELS, head * tokens + first, size)


def _store_panel(out: Array, outputs: int, panel: Value, products: Value) -> None:
    """The matrix's padding is dropped, since the next head lies there."""
    whole, tail = divmod(outputs, PANEL)
    with when(panel < whole):
        store_first(out, panel * PANEL, PANEL, products)
    if tail:
        with when(panel.equals(whole)):
            store_first(out, panel * PANEL, tail, products)
