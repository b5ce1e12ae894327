"""The one matmul, with all that is fused into it: the norm before, and the bias, gate or residual after."""

from collections.abc import Iterator
from typing import NamedTuple

from corewise._jit import LANES, Array, Value, exp, lanes, loop, scratch, select, target, when
from corewise._kernels.blocked import BLOCK_PANELS, blocked_product
from corewise._kernels.inputs import WIDTH_MULTIPLE, Prepared, Source, prepare
from corewise._kernels.operands import Operands
from corewise._kernels.streamed import few_tokens, streamed_product
from corewise._quant import PANEL, Stored, WeightFormat
from corewise._runtime import Member, kernel, round_up

BLOCK_ROWS = BLOCK_PANELS * PANEL
"""Matrices are padded with zero rows to a multiple of this."""

_FEW_PANELS = 2
"""Panels in a task when tokens are few: a gate and its value, and small enough to share out evenly."""


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


ACTIVATIONS = {"silu": silu}


def _chunk_tokens() -> int:
    """Tokens that pass over weights once they are unpacked: enough to repay that, few enough to stay in L2.

    A multiple of every tile's height.
    """
    return round_up(min(max(target().l2_bytes // 4096, 192), 512), 96)


@kernel
def matmul(
    team: Member,
    out: Array,
    source: Source[Array],
    x: Prepared[Array],
    count: Array,
    weights: Stored,
    bias: Array | None,
    residual: Array | None,
    *,
    format: WeightFormat,
    width: int,
    eps: float = 0.0,
    gate: str | None = None,
) -> None:
    """`out[token] = weights @ source[token] + bias + residual[token]`, for the first `count[0]` tokens.

    `x` is room to prepare the source in. With a `gate`, panels alternate between gates and values, and
    `out` is `activation(gate) * value`.
    """
    tokens = count[0]
    first_row = prepare(team, x, source, tokens, width, eps)
    operands = Operands(format, weights, x, groups=round_up(width, WIDTH_MULTIPLE) // format.group)
    blocked, few = blocked_product(operands), tokens <= few_tokens(format)
    epilogue = _Epilogue(out, bias, residual, gate)
    sums = scratch(format.sum_type, _chunk_tokens(), BLOCK_PANELS, LANES)
    panels = select(few, _FEW_PANELS, BLOCK_PANELS)
    blocks = weights["codes"].length // panels
    chunks = (tokens + _chunk_tokens() - 1) // _chunk_tokens()

    with blocked.session(~few):
        for task in team.split(chunks * blocks):
            chunk, first_panel = task // blocks, task % blocks * panels
            first = chunk * tokens // chunks
            size = (chunk + 1) * tokens // chunks - first
            if few_tokens(format):
                with when(few):
                    streamed_product(operands, sums, first_panel, _FEW_PANELS, first_row, size)
            with when(~few):
                blocked.run(sums, first_panel, first_row + first, size)
            for token, pair in _pairs(size, panels):
                places = [(sums[token, pair + i, :], first_panel + pair + i) for i in range(2)]
                a, b = (operands.finish(each, first_row + first + token, panel) for each, panel in places)
                epilogue.write(first + token, first_panel + pair, a, b)


def _pairs(tokens: Value, panels: Value) -> Iterator[tuple[Value, Value]]:
    for token in loop(tokens):
        for pair in loop(panels, step=2):
            yield token, pair


class _Epilogue(NamedTuple):
    out: Array
    bias: Array | None
    residual: Array | None
    gate: str | None

    def write(self, token: Value, panel: Value, a: Value, b: Value) -> None:
        """`a` and `b` are a token's products with a panel and the one after it."""
        if self.bias is not None:
            a, b = a + self.bias[lanes(panel * PANEL)], b + self.bias[lanes((panel + 1) * PANEL)]
        results = [(panel // 2, ACTIVATIONS[self.gate](a) * b)] if self.gate else [(panel, a), (panel + 1, b)]
        for index, result in results:
            place = token, lanes(index * PANEL)
            self.out[place] = result if self.residual is None else result + self.residual[place]
