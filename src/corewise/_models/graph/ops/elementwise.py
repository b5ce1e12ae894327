"""Ops that treat each token on its own and have no matrix: activations, norms, sums, products, slices."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from corewise import _kernels as kernels
from corewise._errors import CorewiseError
from corewise._kernels import MatmulInput, NormSpec, UnaryOp, UnaryOps
from corewise._kernels.elementwise import ERFC_POLYNOMIAL, ERFC_RATE, copy_columns, repeat_columns
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, OpCost, Tensor, op
from corewise._models.graph.views import Weight

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard

_DIFFERENCE_STEP = np.float32(2**-8)


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def _gelu(x: Floats) -> Floats:
    z = np.abs(x) * 0.5**0.5
    t = 1 / (1 + ERFC_RATE * z)
    tail = 0.5 * t * np.polyval(np.array(ERFC_POLYNOMIAL, np.float32), t) * np.exp(-z * z)
    return np.asarray(x * np.where(x < 0, tail, 1 - tail), np.float32)


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) * x,
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
}
"""The meaning of each of the kernels' activations."""


def activation_op(function: str) -> UnaryOp:
    if function not in kernels.ACTIVATIONS:
        raise CorewiseError(
            f"The activation {function!r:.80} is not supported. Choose a model with one of: "
            f"{', '.join(kernels.ACTIVATIONS)}."
        )
    return UnaryOp(function)


def clamp_ops(limit: float) -> UnaryOps:
    return UnaryOp("at_most", limit), UnaryOp("at_least", -limit)


def derivative(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Of an elementwise function, by a central difference, which is exact enough for sensitivities."""
    return (function(x + _DIFFERENCE_STEP) - function(x - _DIFFERENCE_STEP)) / (2 * _DIFFERENCE_STEP)


@op
class Unary(Tensor):
    """A function of each number. Fusion moves it into the kernel that computes `x`."""

    x: Tensor

    @abstractmethod
    def apply(self, x: Floats) -> Floats: ...

    @property
    @abstractmethod
    def unary_ops(self) -> UnaryOps:
        """`apply`, as kernels take it."""

    def infer_width(self) -> int:
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return self.apply(ctx[self.x])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [grad * derivative(self.apply, ctx[self.x])]

    def lower(self) -> list[FusedOp]:
        return [Elementwise(self, self.x, None, self.unary_ops)]


@op
class Activation(Unary):
    function: str
    """One of `ACTIVATIONS`."""

    def apply(self, x: Floats) -> Floats:
        return ACTIVATIONS[self.function](x)

    @property
    def unary_ops(self) -> UnaryOps:
        return (activation_op(self.function),)


@op
class SoftCap(Unary):
    cap: float

    def apply(self, x: Floats) -> Floats:
        return np.asarray(self.cap * np.tanh(x / self.cap))

    @property
    def unary_ops(self) -> UnaryOps:
        return (UnaryOp("soft_cap", self.cap),)


@op
class Clamp(Unary):
    limit: float

    def apply(self, x: Floats) -> Floats:
        return np.clip(x, -self.limit, self.limit)

    @property
    def unary_ops(self) -> UnaryOps:
        return clamp_ops(self.limit)


@op
class Scale(Unary):
    factor: float

    def apply(self, x: Floats) -> Floats:
        return x * np.float32(self.factor)

    @property
    def unary_ops(self) -> UnaryOps:
        return (UnaryOp("times", self.factor),)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [self.apply(grad)]


@op
class Binary(Tensor):
    a: Tensor
    b: Tensor

    def infer_width(self) -> int:
        assert self.a.width == self.b.width
        return self.a.width


@op
class Add(Binary):
    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.a] + ctx[self.b]

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [grad, grad]

    def lower(self) -> list[FusedOp]:
        residual, branch = self.residual_and_branch
        return [Elementwise(self, branch, None, (), residual=residual)]

    @property
    def residual_and_branch(self) -> list[Tensor]:
        """The residual stream is the operand that was recorded first."""
        return sorted((self.a, self.b), key=lambda node: node.serial)


@op
class Multiply(Binary):
    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.a] * ctx[self.b]

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [grad * ctx[self.b], grad * ctx[self.a]]

    def lower(self) -> list[FusedOp]:
        return [Elementwise(self, self.a, None, (), residual=self.b, multiplies=True)]


Tensor.operators.update(
    {"+": Add, "*": lambda a, b: Multiply(a, b) if isinstance(b, Tensor) else Scale(a, b)}
)


class NormWeights(NamedTuple):
    """RMSNorm, or with `subtract_mean` LayerNorm."""

    weight: Weight | None
    eps: float
    subtract_mean: bool = False
    bias: Weight | None = None
    group: int | None = None
    """How many channels are normed together, if there is no weight or it spans several such groups."""

    @property
    def width(self) -> int:
        """The channels that are normed together."""
        assert self.group or self.weight
        return self.group or self._weight_width

    @property
    def vectors(self) -> list[Weight]:
        return [each for each in (self.weight, self.bias) if each]

    @property
    def shares_weight(self) -> bool:
        return self._weight_width <= self.width

    @property
    def _weight_width(self) -> int:
        return self.weight.shape[0] if self.weight else 0

    def apply(self, ctx: "NumpyReference", x: Floats) -> Floats:
        """Over the last axis."""
        if self.subtract_mean:
            x = x - x.mean(axis=-1, keepdims=True)
        x = self._weighted(ctx, x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.eps))
        return np.asarray(x + ctx.floats(self.bias) if self.bias else x)

    def _weighted(self, ctx: "NumpyReference", x: Floats) -> Floats:
        if not self.weight:
            return x
        return (x.reshape(-1, self._weight_width) * ctx.floats(self.weight)).reshape(x.shape)

    def gradient(self, ctx: "NumpyReference", grad: Floats, x: Floats) -> Floats:
        grad = self._weighted(ctx, grad)
        if self.subtract_mean:
            x, grad = (each - each.mean(axis=-1, keepdims=True) for each in (x, grad))
        variance = np.mean(x * x, axis=-1, keepdims=True) + self.eps
        along_x = np.mean(grad * x, axis=-1, keepdims=True) / variance
        return np.asarray((grad - x * along_x) / np.sqrt(variance))


@op
class Norm(Tensor):
    """Of the whole row, or of each head if the norm is narrower than the row."""

    x: Tensor
    by: NormWeights

    def infer_width(self) -> int:
        assert self.x.width % self.by.width == 0
        assert self.by.shares_weight or [each.shape for each in self.by.vectors] == [(self.x.width,)]
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return self.by.apply(ctx, self._by_head(ctx[self.x])).reshape(-1, self.width)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [self.by.gradient(ctx, self._by_head(grad), self._by_head(ctx[self.x])).reshape(grad.shape)]

    def lower(self) -> list[FusedOp]:
        return [Elementwise(self, self.x, self.by, ())]

    def _by_head(self, x: Floats) -> Floats:
        return x.reshape(-1, self.by.width)


@op
class ScaleChannels(Tensor):
    """`x * weight`"""

    x: Tensor
    weight: Weight

    def infer_width(self) -> int:
        assert self.weight.shape == (self.x.width,)
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.x] * ctx.floats(self.weight)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [grad * ctx.floats(self.weight)]

    def lower(self) -> list[FusedOp]:
        return [Elementwise(self, self.x, NormWeights(self.weight, eps=0.0), ())]


@op
class Repeat(Tensor):
    """Each channel so many `times` over, which spreads a gate across its head."""

    x: Tensor
    times: int

    def infer_width(self) -> int:
        return self.x.width * self.times

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.x].repeat(self.times, axis=1)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [grad.reshape(len(grad), -1, self.times).sum(axis=2)]

    def lower(self) -> list[FusedOp]:
        return [RepeatColumns(self)]


@op
class Slice(Tensor):
    """`x[:, start:stop]`"""

    x: Tensor
    start: int
    stop: int

    def infer_width(self) -> int:
        assert 0 <= self.start < self.stop <= self.x.width
        return self.stop - self.start

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.x][:, self.start : self.stop]

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [np.pad(grad, [(0, 0), (self.start, self.x.width - self.stop)])]

    def lower(self) -> list[FusedOp]:
        return [CopyColumns(self, (self.x,), (range(self.start, self.stop),))]


@op
class Concat(Tensor):
    """The parts side by side."""

    parts: tuple[Tensor, ...]

    def infer_width(self) -> int:
        return sum(part.width for part in self.parts)

    def reference(self, ctx: "NumpyReference") -> Floats:
        return np.concatenate([ctx[part] for part in self.parts], axis=1)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return np.split(grad, list(accumulate(part.width for part in self.parts[:-1])), axis=1)

    def lower(self) -> list[FusedOp]:
        return [CopyColumns(self, self.parts, tuple(range(part.width) for part in self.parts))]


@op
class ResidualBranch(FusedOp):
    """`output = f(norm(x)) + residual`, the form of a transformer block's kernels."""

    x: Tensor
    norm: NormWeights | None
    residual: Tensor | None = field(default=None, kw_only=True)

    mixes_tokens = False

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, self.residual] if self.residual else [self.x]

    @property
    def vectors(self) -> list[Weight]:
        return self.norm.vectors if self.norm else []

    def normed_input(self, ctx: "LoweredGraph") -> tuple[MatmulInput[Buffer], NormSpec]:
        if self.norm is None:
            return MatmulInput(ctx[self.x]), NormSpec()
        weight, bias = (ctx.vector(each) if each else None for each in (self.norm.weight, self.norm.bias))
        return MatmulInput(ctx[self.x], weight, bias), NormSpec(self.norm.eps, self.norm.subtract_mean)

    def residual_buffer(self, ctx: "LoweredGraph") -> Buffer | None:
        return ctx[self.residual] if self.residual else None


@op
class Elementwise(ResidualBranch):
    """`output = unary_ops(norm(x)) + residual`, as a kernel of its own."""

    unary_ops: UnaryOps
    multiplies: bool = False
    """Whether it multiplies by `residual` instead of adding it."""
    split_width: int | None = None
    """The channels that this rank has, if the inputs are split between ranks."""

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        (source, norm_spec), width = self.normed_input(ctx), self.split_width or self.output.width
        ctx.call(
            KernelWork("norm" if self.norm else "multiply" if self.multiplies else "add"),
            kernels.elementwise,
            *(out, source.x, ctx.count, source.norm_weight, source.norm_bias, self.residual_buffer(ctx)),
            width=width,
            norm_spec=norm_spec,
            unary_ops=self.unary_ops,
            multiplies=self.multiplies,
            norm_width=self.norm.width if self.norm else None,
            shares_weight=not self.norm or self.norm.shares_weight,
        )

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        match list({ctx.splits.get(source) for source in self.inputs}):
            case [(range() as own,)] if not self.norm:
                ctx.splits[self.output] = (own,)
                return [replace(self, split_width=len(own))]
        return ctx.replicate(self)

    def wanted_split(self, ctx: "Shard", source: Tensor) -> tuple[range, ...] | None:
        """That of the other operand, so attention's output gate is split by heads too."""
        return next((ctx.splits[each] for each in self.inputs if each in ctx.splits), None)

    def cost(self) -> OpCost:
        return OpCost()


@op
class RepeatColumns(FusedOp):
    output: Repeat

    mixes_tokens = False

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        x, times = self.output.x, self.output.times
        ctx.call(KernelWork("copy"), repeat_columns, out, ctx[x], ctx.count, width=x.width, times=times)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        return ctx.replicate(self)

    def cost(self) -> OpCost:
        return OpCost()


@op
class CopyColumns(FusedOp):
    """Some `columns` of each source, side by side."""

    sources: tuple[Tensor, ...]
    columns: tuple[range, ...]

    mixes_tokens = False

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.sources)

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        """The sources are views, so that slices of one width share a kernel."""
        views = tuple(
            ctx[x][:, own.start : own.stop] for x, own in zip(self.sources, self.columns, strict=True)
        )
        columns = tuple(range(len(own)) for own in self.columns)
        ctx.call(KernelWork("copy"), copy_columns, out, views, ctx.count, columns=columns)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        return ctx.replicate(self)

    def cost(self) -> OpCost:
        return OpCost()
