"""A mixture of experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._kernels import Epilogue, MatmulInput, NormSpec, UnaryOp
from corewise._models.graph.ops.attention import softmax_gradient
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    LinearWeights,
    Matrix,
    OpCost,
    Stack,
    Tensor,
    op,
)
from corewise._models.graph.ops.elementwise import (
    ACTIVATIONS,
    NormWeights,
    ResidualBranch,
    activation_op,
    clamp_ops,
    derivative,
)
from corewise._models.graph.ops.linear import emit_matmul
from corewise._runtime.memory import allocate, packed_size

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard


class MLPWeights(NamedTuple):
    """Of a gated MLP: `down(activation(gate(x)) * up(x))`."""

    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights


@op
class MoE(Tensor):
    """Each token goes through the `top_k` experts with its greatest `scores`, the router's logits.

    Their outputs are weighted by a softmax of the scores: over the top k with `renormalize`, else over all.
    """

    x: Tensor
    scores: Tensor
    experts: tuple[MLPWeights, ...]
    top_k: int
    renormalize: bool
    function: str
    limit: float | None = None
    """Before the activation, `gate` is clamped to at most this, and `up` to ± this."""
    up_addend: float = 0.0
    """Added to `up` after that."""

    def infer_width(self) -> int:
        assert 0 < self.top_k <= len(self.experts) == self.scores.width
        assert self.experts[0].gate.weight.shape[1] == self.x.width
        return self.experts[0].down.weight.shape[0]

    def reference(self, ctx: "NumpyReference") -> Floats:
        x, (is_chosen, weights) = ctx[self.x], self._route(ctx[self.scores])
        out = np.zeros((len(x), self.width), x.dtype)
        for index, expert, rows in self._used_experts(is_chosen):
            hidden = self._hidden(ctx.linear(x[rows], *expert.gate), ctx.linear(x[rows], *expert.up))
            out[rows] += weights[rows, index, None] * ctx.linear(hidden, *expert.down)
        return out

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        """Holds each token's choice of experts fixed."""
        x, (is_chosen, weights) = ctx[self.x], self._route(ctx[self.scores])
        grad_x, grad_weights = np.zeros_like(x), np.zeros_like(weights)
        for index, expert, rows in self._used_experts(is_chosen):
            gate, up = ctx.linear(x[rows], *expert.gate), ctx.linear(x[rows], *expert.up)
            hidden = self._hidden(gate, up)
            grad_weights[rows, index] = (grad[rows] * ctx.linear(hidden, *expert.down)).sum(axis=1)
            grad_out = grad[rows] * weights[rows, index, None]
            grad_hidden = ctx.multiply_back(grad_out, hidden, expert.down.weight)
            grad_gate = grad_hidden * derivative(partial(self._hidden, up=up), gate)
            grad_up = grad_hidden * derivative(partial(self._hidden, gate), up)
            grad_x[rows] += ctx.multiply_back(grad_gate, x[rows], expert.gate.weight)
            grad_x[rows] += ctx.multiply_back(grad_up, x[rows], expert.up.weight)
        return [grad_x, softmax_gradient(grad_weights, weights)]

    def lower(self) -> list[FusedOp]:
        return [self.fused(self.x, None)]

    def fused(self, x: Tensor, norm: NormWeights | None) -> "FusedMoE":
        """With its input given as `norm(x)`."""
        clamp = clamp_ops(self.limit) if self.limit else ()
        addend = (UnaryOp("plus", self.up_addend),) if self.up_addend else ()
        epilogue = Epilogue(clamp + addend, gate=(*clamp[:1], activation_op(self.function)))
        ups = tuple(Matrix((expert.gate, expert.up), gated=True) for expert in self.experts)
        downs = tuple(Matrix((expert.down,)) for expert in self.experts)
        return FusedMoE(self, x, norm, self, ups, epilogue, downs)

    def _route(self, scores: Floats) -> tuple[NDArray[np.bool_], Floats]:
        """`[token, expert]`: whether the token chooses the expert, and the routing weight."""
        is_chosen = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1) < self.top_k
        weights = np.exp(scores - scores.max(axis=1, keepdims=True)) * (is_chosen if self.renormalize else 1)
        return is_chosen, weights / weights.sum(axis=1, keepdims=True)

    def _used_experts(
        self, is_chosen: NDArray[np.bool_]
    ) -> Iterator[tuple[int, MLPWeights, NDArray[np.intp]]]:
        for index, expert in enumerate(self.experts):
            if len(rows := np.flatnonzero(is_chosen[:, index])):
                yield index, expert, rows

    def _hidden(self, gate: Floats, up: Floats) -> Floats:
        limit = self.limit or np.inf
        up = np.clip(up, -limit, limit) + self.up_addend
        return ACTIVATIONS[self.function](np.minimum(gate, limit)) * up


@op
class FusedMoE(ResidualBranch):
    """Four kernels: routing, the experts' gate and up matrices, their down matrices, and the weighted sum."""

    moe: MoE
    ups: Stack
    epilogue: Epilogue
    downs: Stack

    @property
    def inputs(self) -> list[Tensor]:
        return [*super().inputs, self.moe.scores]

    @property
    def matmuls(self) -> list[Stack]:
        return [self.ups, self.downs]

    @property
    def scratch_width(self) -> int:
        return self.moe.top_k * (self.ups[0].buffer_width + self.downs[0].buffer_width)

    def private_bytes(self, tokens: int) -> int:
        return packed_size(kernels.routing_layout(tokens, self.moe.top_k))

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        moe, tokens = self.moe, ctx.capacity.tokens
        routing = ctx.routings[self] = kernels.Routing(**allocate(kernels.routing_layout(tokens, moe.top_k)))
        constants = {"experts": len(self.ups), "renormalize": moe.renormalize}
        ctx.call(KernelWork("routing"), kernels.moe_route, routing, ctx[moe.scores], ctx.count, **constants)
        with (
            ctx.buffers.borrowed(tokens * moe.top_k, self.ups[0].buffer_width) as hidden,
            ctx.buffers.borrowed(tokens * moe.top_k, self.downs[0].buffer_width) as results,
        ):
            emit_matmul(ctx, self.ups, hidden, *self.normed_input(ctx), self.epilogue, routing=routing)
            emit_matmul(
                ctx, self.downs, results, MatmulInput(hidden), NormSpec(), Epilogue(), routing=routing
            )
            arguments = out, results, routing, ctx.count, self.residual_buffer(ctx)
            ctx.call(KernelWork("blending"), kernels.moe_combine, *arguments)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        """Every rank routes, and holds the same range of every expert's hidden channels."""
        ctx.require_whole(self)
        own = ctx.own_channels(self.ups[0].outputs)
        ups = tuple(ctx.rows(up, (own, own)) for up in self.ups)
        return ctx.all_reduce(replace(self, ups=ups, downs=ctx.columns(self.downs, own)))

    def cost(self) -> OpCost:
        return OpCost(self.matmuls, self.moe.top_k / len(self.ups))
