"""Ops that keep activations within ranges that were measured in training, as Gemma 4's tower does."""

from typing import TYPE_CHECKING, Any

import numpy as np

from corewise._kernels.image_rows import clip, standardize
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, Tensor, op
from corewise._models.graph.views import Weight

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyReference


@op
class Clip(Tensor):
    """Unlike `Clamp`'s, its bounds are weights, of one number each."""

    x: Tensor
    low: Weight
    high: Weight

    def infer_width(self) -> int:
        assert self.low.shape == self.high.shape == (1,)
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return np.clip(ctx[self.x], ctx.floats(self.low), ctx.floats(self.high))

    def lower(self) -> list[FusedOp]:
        return [WithVectors(self, clip)]


@op
class Standardize(Tensor):
    """`(x - mean) * scale`"""

    x: Tensor
    mean: Weight
    scale: Weight

    def infer_width(self) -> int:
        assert self.mean.shape == self.scale.shape == (self.x.width,)
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return (ctx[self.x] - ctx.floats(self.mean)) * ctx.floats(self.scale)

    def lower(self) -> list[FusedOp]:
        return [WithVectors(self, standardize)]


@op
class WithVectors(FusedOp):
    """A kernel that takes one input and the op's weights."""

    kernel: Any

    mixes_tokens = False

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        (x,), vectors = self.inputs, map(ctx.vector, self.vectors)
        ctx.call(KernelWork("norm"), self.kernel, out, ctx[x], ctx.count, *vectors, width=x.width)
