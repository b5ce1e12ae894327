"""Attention whose softmax sharpens with the query's position: the temperature tuning of Llama 4."""

from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.query_scale import scale_queries
from corewise._models.graph.ops.attention import Attention, PagedAttention
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, op

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyReference


class QueryScale(NamedTuple):
    """`1 + beta * log(1 + position // period)`"""

    beta: float
    period: int

    def at(self, positions: NDArray[np.integer[Any]]) -> Floats:
        return (1 + self.beta * np.log1p(positions // self.period)).astype(np.float32)


@op
class TemperedAttention(Attention):
    query_scale: QueryScale = field(kw_only=True)

    def infer_width(self) -> int:
        assert not self.query_norm, "the scale is applied first, so a norm would undo it"
        assert not self.kv_source, "it scales a buffer of its own"
        return super().infer_width()

    def attend(self, ctx: "NumpyReference", *inputs: Floats) -> Floats:
        return super().attend(ctx, self._scaled(inputs[0]), *inputs[1:])

    def _attend_back(self, ctx: "NumpyReference", grad: Floats, *inputs: Floats) -> list[Floats]:
        grad_queries, *others = super()._attend_back(ctx, grad, self._scaled(inputs[0]), *inputs[1:])
        return [self._scaled(grad_queries), *others]

    def lower(self) -> list[FusedOp]:
        *qkv, attention = super().lower()
        return [*qkv, TemperedPagedAttention(**vars(attention))]

    def _scaled(self, x: Floats) -> Floats:
        """For the rows of one sequence."""
        return x * self.query_scale.at(np.arange(len(x)))[:, None]


@op
class TemperedPagedAttention(PagedAttention):
    """Scales the queries in place, since nothing else reads `qkv`. So Q, K and V stay one matrix."""

    output: TemperedAttention

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        scale = self.output.query_scale
        scales = scale.at(np.arange(0, ctx.capacity.context, scale.period))
        ctx.call(
            KernelWork("multiply"),
            scale_queries,
            *(ctx[self.qkv], ctx.count, ctx.rows.positions, scales),
            width=self.heads.num_heads * self.heads.head_dim,
            period=scale.period,
        )
        super().emit(ctx, out)
