"""An encoder's ops that leave fewer rows than they are given."""

from typing import TYPE_CHECKING

import numpy as np

from corewise._kernels.pooling import PoolingMode, merge_rows, pool
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, Tensor, op
from corewise._models.graph.ops.hidden import EncoderOp, InputRows

if TYPE_CHECKING:
    from corewise._models.graph.encoder import LoweredEncoder
    from corewise._models.graph.reference import NumpyReference


@op
class PoolingShares(InputRows):
    """One column: zero for a prompt's tokens, and else one or, if `rising`, the token's number from one."""

    rising: bool = False


@op
class Pool(Tensor):
    """One row for each sequence."""

    x: Tensor
    mode: PoolingMode
    shares: Tensor | None = None
    """One column, which says how much each row counts in a mean. A maximum skips the rows that have zero."""

    def infer_width(self) -> int:
        assert self.shares is None or (self.shares.width == 1 and self.mode not in ("first", "last"))
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        weights = ctx[self.shares] if self.shares else np.ones_like(ctx[self.x][:, :1])
        return np.stack([self._pooled(*sequence) for sequence in ctx.by_sequence(ctx[self.x], weights)])

    def lower(self) -> list[FusedOp]:
        return [PoolRows(self)]

    def _pooled(self, x: Floats, weights: Floats) -> Floats:
        if self.mode in ("first", "last"):
            return np.asarray(x[0 if self.mode == "first" else -1])
        if self.mode == "max":
            return np.asarray(np.where(weights > 0, x, -np.inf).max(axis=0))
        total = weights.sum()
        return np.asarray((x * weights).sum(axis=0) / (total if self.mode == "mean" else np.sqrt(total)))


@op
class PoolRows(EncoderOp):
    output: Pool

    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        node, ctx.count = self.output, ctx.sequence_count
        arguments = out, ctx[node.x], ctx[node.shares] if node.shares else None, ctx.spans, ctx.count
        ctx.call(KernelWork("pooling"), pool, *arguments, width=node.width, mode=node.mode)


@op
class MergeRows(Tensor):
    """Each `factor` consecutive rows as one: side by side, or with `averages` their mean.

    Every sequence's length must be a multiple of the factor. No attention may follow.
    """

    x: Tensor
    factor: int
    averages: bool = False

    def infer_width(self) -> int:
        return self.x.width * (1 if self.averages else self.factor)

    def reference(self, ctx: "NumpyReference") -> Floats:
        groups = ctx[self.x].reshape(-1, self.factor, self.x.width)
        return np.asarray(groups.mean(axis=1)) if self.averages else groups.reshape(len(groups), -1)

    def lower(self) -> list[FusedOp]:
        return [FusedMergeRows(self)]


@op
class FusedMergeRows(EncoderOp):
    output: MergeRows

    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        node, rows, merged = self.output, ctx.count, np.zeros(1, np.int64)
        ctx.on_fill.append(lambda: merged.fill(rows[0] // node.factor))
        ctx.count = merged
        ctx.call(
            KernelWork("pooling"),
            merge_rows,
            *(out, ctx[node.x], merged),
            width=node.x.width,
            factor=node.factor,
            averages=node.averages,
        )
