"""Ops on gated residual streams (hyper-connections). A token's row holds its streams side by side."""

from typing import TYPE_CHECKING

import numpy as np

from corewise._kernels.streams import LEAST_SIMILARITY, add_to_streams, gate_by_similarity, mix_streams
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, OpCost, Tensor, op
from corewise._models.graph.ops.elementwise import ACTIVATIONS
from corewise._models.graph.views import Weight
from corewise._runtime.thread_context import Kernel

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard

_sigmoid = ACTIVATIONS["sigmoid"]


def _by_stream(x: Floats, width: int) -> Floats:
    """`[token, stream, channel]`"""
    return x.reshape(len(x), -1, width)


def _flat(x: Floats) -> Floats:
    return x.reshape(len(x), -1)


@op
class MixStreams(Tensor):
    """The mean over the streams of `gates * x`."""

    x: Tensor
    gates: Tensor
    streams: int

    def infer_width(self) -> int:
        assert self.x.width == self.gates.width
        assert self.x.width % self.streams == 0
        return self.x.width // self.streams

    def reference(self, ctx: "NumpyReference") -> Floats:
        return np.asarray(_by_stream(ctx[self.x] * ctx[self.gates], self.width).mean(axis=1))

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        spread = np.tile(grad / np.float32(self.streams), self.streams)
        return [spread * ctx[self.gates], spread * ctx[self.x]]

    def lower(self) -> list[FusedOp]:
        return [StreamKernel(self, mix_streams, self.streams, self.width)]


@op
class AddToStreams(Tensor):
    """Adds `branch` to each stream of `residual`, gated by `2 * sigmoid(weight[stream] · x / streams)`."""

    residual: Tensor
    branch: Tensor
    x: Tensor
    weight: Weight
    """`[stream, channel of x]`. It stays in floats, since a packed matrix would be mostly padding."""

    @property
    def streams(self) -> int:
        return self.weight.shape[0]

    def infer_width(self) -> int:
        assert self.residual.width == self.x.width == self.weight.shape[1] == self.streams * self.branch.width
        return self.residual.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.residual] + _flat(self._gates(ctx)[..., None] * ctx[self.branch][:, None])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        gates, by_stream = self._gates(ctx), _by_stream(grad, self.branch.width)
        grad_logits = np.vecdot(by_stream, ctx[self.branch][:, None]) * gates * (1 - gates / 2) / self.streams
        return [grad, np.einsum("tsc,ts->tc", by_stream, gates), grad_logits @ ctx.floats(self.weight)]

    def lower(self) -> list[FusedOp]:
        return [StreamKernel(self, add_to_streams, self.streams, self.branch.width)]

    def _gates(self, ctx: "NumpyReference") -> Floats:
        """`[token, stream]`"""
        return 2 * _sigmoid(np.einsum("tc,sc->ts", ctx[self.x], ctx.floats(self.weight)) / self.streams)


@op
class GateBySimilarity(Tensor):
    """`values` in each stream, gated by the sigmoid of the signed square root of its scaled `query · key`."""

    queries: Tensor
    keys: Tensor
    values: Tensor

    def infer_width(self) -> int:
        assert self.queries.width == self.keys.width
        assert self.keys.width % self.values.width == 0
        return self.keys.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return _flat(self._gates(ctx)[0] * ctx[self.values][:, None])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        width, (gates, roots) = self.values.width, self._gates(ctx)
        grad = _by_stream(grad, width)
        grad_gates = np.vecdot(grad, ctx[self.values][:, None])[..., None]
        slopes = (grad_gates * gates * (1 - gates) / (2 * roots * width**0.5)).repeat(width, axis=2)
        return [_flat(slopes) * ctx[self.keys], _flat(slopes) * ctx[self.queries], (grad * gates).sum(axis=1)]

    def lower(self) -> list[FusedOp]:
        return [StreamKernel(self, gate_by_similarity, self.width // self.values.width, self.values.width)]

    def _gates(self, ctx: "NumpyReference") -> tuple[Floats, Floats]:
        """The gates and the unsigned roots, each `[token, stream, 1]`."""
        products = _by_stream(ctx[self.queries] * ctx[self.keys], self.values.width)
        similarities = products.sum(axis=2, keepdims=True) * np.float32(self.values.width**-0.5)
        roots = np.sqrt(np.maximum(abs(similarities), LEAST_SIMILARITY))
        return _sigmoid(np.sign(similarities) * roots), roots


@op
class StreamKernel(FusedOp):
    """One of `_kernels.streams`, which takes the op's inputs and weights in the order of its fields."""

    kernel: Kernel
    streams: int
    stream_width: int

    mixes_tokens = False

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        arrays = *(ctx[source] for source in self.inputs), *map(ctx.vector, self.vectors)
        work = KernelWork("residual streams", sum(ctx.vector(weight).nbytes for weight in self.vectors))
        ctx.call(work, self.kernel, out, *arrays, ctx.count, streams=self.streams, width=self.stream_width)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        return ctx.replicate(self)

    def cost(self) -> OpCost:
        return OpCost()
