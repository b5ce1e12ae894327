"""A mixture of experts."""

from collections.abc import Iterator
from dataclasses import field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._kernels import Epilogue, MatmulInput, NormSpec, UnaryOp
from corewise._kernels.moe import RouterSpec, RouterWeights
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
from corewise._models.graph.ops.linear import piece_calls
from corewise._models.graph.views import Weight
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


Expert: TypeAlias = tuple[LinearWeights, ...]
"""`MLPWeights`, or only up and down for an ungated expert, `down(activation(up(x)))`."""


@op
class MoE(Tensor):
    """Each token goes through the `top_k` experts that `router` chooses from its logits, `scores`."""

    x: Tensor
    scores: Tensor
    experts: tuple[Expert, ...]
    top_k: int
    function: str
    router: RouterSpec = RouterSpec()
    router_weights: RouterWeights[Weight] = field(default_factory=RouterWeights)
    shared: Tensor | None = None
    """The output of the shared expert, which every token goes through."""
    limit: float | None = None
    """Before the activation, `gate` is clamped to at most this, and `up` to ± this."""
    up_addend: float = 0.0
    """Added to `up` after that."""

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, self.scores, self.shared] if self.shared else [self.x, self.scores]

    def infer_width(self) -> int:
        count, router, (bias, scales, gate) = len(self.experts), self.router, self.router_weights
        width = self.experts[0][-1].weight.shape[0]
        assert count == self.scores.width
        assert self.experts[0][0].weight.shape[1] == self.x.width
        assert count % router.groups == 0
        assert 0 < self.top_k <= count // router.groups * min(router.top_groups, router.groups)
        assert all(each.shape == (count,) for each in (bias, scales) if each)
        assert not bias or router.scoring == "sigmoid"
        assert not gate or (self.shared and gate.shape == (self.x.width,))
        assert not self.shared or self.shared.width == width
        return width

    def reference(self, ctx: "NumpyReference") -> Floats:
        x, (is_chosen, weights) = ctx[self.x], self._route(ctx)
        out, weights = np.zeros((len(x), self.width), x.dtype), weights * self._scales(ctx)
        for index, (*ups, down), rows in self._used_experts(is_chosen):
            hidden = self._hidden([ctx.linear(x[rows], *up) for up in ups])
            out[rows] += weights[rows, index, None] * ctx.linear(hidden, *down)
        return out + self._shared_weights(ctx) * ctx[self.shared] if self.shared else out

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        """Holds each token's choice of experts fixed."""
        x, (is_chosen, weights), scales = ctx[self.x], self._route(ctx), self._scales(ctx)
        grad_x, grad_weights = np.zeros_like(x), np.zeros_like(weights)
        for index, (*ups, down), rows in self._used_experts(is_chosen):
            products = [ctx.linear(x[rows], *up) for up in ups]
            hidden, grad_out = self._hidden(products), grad[rows] * scales[index]
            grad_weights[rows, index] = (grad_out * ctx.linear(hidden, *down)).sum(axis=1)
            grad_hidden = ctx.multiply_back(grad_out * weights[rows, index, None], hidden, down.weight)
            for part, up in enumerate(ups):
                slope = derivative(partial(self._hidden_with, products, part), products[part])
                grad_x[rows] += ctx.multiply_back(grad_hidden * slope, x[rows], up.weight)
        is_normalized = self.router.scoring == "softmax" or self.router.renormalize
        grad_scores = softmax_gradient(grad_weights, weights) if is_normalized else grad_weights * weights
        if self.router.scoring == "sigmoid":
            grad_scores *= _sigmoid(-ctx[self.scores])  # the derivative of the score's logarithm
        if not self.shared:
            return [grad_x, grad_scores]
        share = self._shared_weights(ctx)
        if gate := self.router_weights.shared_gate:
            grad_share = (grad * ctx[self.shared]).sum(axis=1, keepdims=True)
            grad_x += grad_share * share * (1 - share) * ctx.floats(gate)
        return [grad_x, grad_scores, grad * share]

    def lower(self) -> list[FusedOp]:
        return [self.fused(self.x, None)]

    def fused(self, x: Tensor, norm: NormWeights | None) -> "FusedMoE":
        """With its input given as `norm(x)`."""
        gated, activation = len(self.experts[0]) == 3, activation_op(self.function)
        clamp = clamp_ops(self.limit) if self.limit else ()
        addend = (UnaryOp("plus", self.up_addend),) if self.up_addend else ()
        epilogue = Epilogue(clamp + addend, (*clamp[:1], activation)) if gated else Epilogue((activation,))
        ups = tuple(Matrix(expert[:-1], gated=gated) for expert in self.experts)
        downs = tuple(Matrix(expert[-1:]) for expert in self.experts)
        return FusedMoE(self, x, norm, self, ups, epilogue, downs)

    def _route(self, ctx: "NumpyReference") -> tuple[NDArray[np.bool_], Floats]:
        """`[token, expert]`: whether the token chooses the expert, and its weight before `_scales`."""
        logits, router, bias = ctx[self.scores], self.router, self.router_weights.choice_bias
        is_softmax = router.scoring == "softmax"
        scores = np.exp(logits - logits.max(axis=1, keepdims=True)) if is_softmax else _sigmoid(logits)
        keys = logits if is_softmax else scores + (ctx.floats(bias) if bias else 0)
        if router.top_groups < router.groups:
            groups = keys.reshape(len(keys), router.groups, -1)
            is_kept = _is_top(np.sort(groups)[..., -router.group_rankers :].sum(axis=2), router.top_groups)
            keys = np.where(is_kept[..., None], groups, -np.inf).reshape(keys.shape)
        is_chosen = _is_top(keys, self.top_k)
        if router.renormalize:
            scores = scores * is_chosen
        if is_softmax or router.renormalize:
            scores = scores / (scores.sum(axis=1, keepdims=True) + (0 if is_softmax else router.epsilon))
        return is_chosen, scores

    def _scales(self, ctx: "NumpyReference") -> Floats:
        """`[expert]`"""
        own = self.router_weights.expert_scales
        return (ctx.floats(own) if own else np.ones(len(self.experts), np.float32)) * self.router.scale

    def _shared_weights(self, ctx: "NumpyReference") -> Floats:
        """`[token, 1]`. It is summed without BLAS, whose bits depend on the number of rows."""
        x, gate = ctx[self.x], self.router_weights.shared_gate
        return _sigmoid((x * ctx.floats(gate)).sum(axis=1, keepdims=True)) if gate else np.ones_like(x[:, :1])

    def _used_experts(self, is_chosen: NDArray[np.bool_]) -> Iterator[tuple[int, Expert, NDArray[np.intp]]]:
        for index, expert in enumerate(self.experts):
            if len(rows := np.flatnonzero(is_chosen[:, index])):
                yield index, expert, rows

    def _hidden(self, products: list[Floats]) -> Floats:
        """From the products with gate and up, or with up alone."""
        activation, limit = ACTIVATIONS[self.function], self.limit or np.inf
        if len(products) == 1:
            return activation(products[0])
        gate, up = products
        return activation(np.minimum(gate, limit)) * (np.clip(up, -limit, limit) + self.up_addend)

    def _hidden_with(self, products: list[Floats], part: int, product: Floats) -> Floats:
        return self._hidden([*products[:part], product, *products[part + 1 :]])


def _is_top(keys: Floats, count: int) -> NDArray[np.bool_]:
    """Whether each key is among the `count` greatest of its row. Ties go to the first."""
    return np.argsort(np.argsort(-keys, axis=1, kind="stable"), axis=1) < count


def _sigmoid(x: Floats) -> Floats:
    """Keeps the relative precision of small scores, which renormalisation magnifies."""
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


@op
class FusedMoE(ResidualBranch):
    """Four kernels: routing, the experts' gate and up matrices, their down matrices, and the weighted sum."""

    moe: MoE
    ups: Stack
    epilogue: Epilogue
    downs: Stack
    adds_shared: bool = True
    """Only one rank adds the shared expert, so that the sum over the ranks has it once."""

    @property
    def inputs(self) -> list[Tensor]:
        return [*super().inputs, *self.moe.inputs[1:]]

    @property
    def vectors(self) -> list[Weight]:
        return [*super().vectors, *filter(None, self.moe.router_weights)]

    @property
    def matmuls(self) -> list[Stack]:
        return [self.ups, self.downs]

    @property
    def scratch_width(self) -> int:
        return self.moe.top_k * (self.ups[0].buffer_width + self.downs[0].buffer_width)

    def private_bytes(self, tokens: int) -> int:
        return packed_size(kernels.routing_layout(tokens, self.moe.top_k))

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        moe, tokens, (source, norm_spec) = self.moe, ctx.capacity.tokens, self.normed_input(ctx)
        routing = ctx.routings[self] = kernels.Routing(**allocate(kernels.routing_layout(tokens, moe.top_k)))
        weights = RouterWeights._make(each and ctx.vector(each) for each in moe.router_weights)
        constants = {
            "experts": len(self.ups),
            "spec": moe.router,
            "width": moe.x.width,
            "norm_spec": norm_spec,
        }
        arguments = routing, ctx[moe.scores], ctx.count, weights, source
        ctx.call(KernelWork("routing"), kernels.moe_route, *arguments, **constants)
        with (
            ctx.buffers.borrowed(tokens * moe.top_k, self.ups[0].buffer_width) as hidden,
            ctx.buffers.borrowed(tokens * moe.top_k, self.downs[0].buffer_width) as results,
        ):
            self._emit_experts(ctx, self.ups, hidden, source, norm_spec, self.epilogue)
            self._emit_experts(ctx, self.downs, results, MatmulInput(hidden), NormSpec(), Epilogue())
            addends = ctx[moe.shared] if moe.shared and self.adds_shared else None, self.residual_buffer(ctx)
            ctx.call(KernelWork("blending"), kernels.moe_combine, out, results, routing, ctx.count, *addends)

    def _emit_experts(
        self,
        ctx: "LoweredGraph",
        stack: Stack,
        out: Buffer,
        source: MatmulInput[Buffer],
        norm_spec: NormSpec,
        epilogue: Epilogue,
    ) -> None:
        """One call for each format among the experts' parts."""
        width, top_k = stack[0].width, self.moe.top_k
        calls = piece_calls(ctx.weights.pieces(stack), out, epilogue, None)
        for piece, target, its_epilogue, operand in calls:
            format, rows = piece.format.on(ctx.isa), piece.stack[0].rows
            size = sum(array.nbytes for array in piece.arrays.values()) * top_k // len(stack)
            ctx.call(
                KernelWork(f"experts {rows}×{width} {piece.format.name}", size, 2 * top_k * rows * width),
                kernels.moe_matmul,
                target,
                source._replace(channels=piece.channels, order=piece.order),
                ctx.buffers.packed_input(format, len(out), width),
                *(ctx.routings[self], piece.arrays, piece.bias, operand),
                format=format,
                width=width,
                experts=len(stack),
                from_tokens=stack is self.ups,
                norm_spec=norm_spec,
                epilogue=its_epilogue,
                column_slice=stack[0].column_slice,
            )

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        """Every rank routes, and holds the same range of every expert's hidden channels."""
        ctx.require_whole(self)
        own = ctx.own_channels(self.ups[0].outputs)
        ups = tuple(ctx.rows(up, (own,) * len(up.parts)) for up in self.ups)
        downs = ctx.columns(self.downs, own)
        return ctx.all_reduce(replace(self, ups=ups, downs=downs, adds_shared=own.start == 0))

    def cost(self) -> OpCost:
        return OpCost(self.matmuls, self.moe.top_k / len(self.ups))
