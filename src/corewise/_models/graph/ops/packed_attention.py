"""An encoder's attention: over whole sequences that lie end to end in one step, with no KV cache."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import Heads
from corewise._kernels.packed_attention import (
    BLOCK,
    PackedAttentionParams,
    PackedAttentionWeights,
    packed_attention,
)
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, Tensor, op
from corewise._models.graph.ops.elementwise import NormWeights
from corewise._models.graph.ops.hidden import EncoderOp
from corewise._models.graph.rope import rope_angles, rotated
from corewise._models.graph.views import Weight
from corewise._runtime.jit import LANES
from corewise._runtime.memory import round_up

if TYPE_CHECKING:
    from corewise._models.graph.encoder import LoweredEncoder
    from corewise._models.graph.reference import NumpyReference


class RelativeBias(NamedTuple):
    """A learned addend to each scaled score, by the key's position less the query's, as in T5 and MPNet."""

    table: Weight
    """`[bucket, head]`"""
    buckets: tuple[int, ...]
    """For the distances from `-n` to `n`. Those beyond take the first or the last."""

    def at(self, table: Floats, distances: NDArray[np.int64]) -> Floats:
        """`[head, *distances.shape]`"""
        return np.asarray(table.T[:, np.take(self.buckets, distances + len(self.buckets) // 2, mode="clip")])


@op
class RopeAngles(Tensor):
    """The cosines and then the sines of each row's position in its sequence."""

    rope: Rope
    dim: int

    def infer_width(self) -> int:
        assert not self.rope.thresholds, "frequencies that depend on the length need a table for each stage"
        return 2 * len(self.rope.frequencies(self.dim))

    def table(self, positions: int) -> Floats:
        return rope_angles(self.rope, self.dim, range(positions)).reshape(positions, -1).astype(np.float32)

    def reference(self, ctx: "NumpyReference") -> Floats:
        return self.table(int(ctx.positions.max()) + 1).take(ctx.positions, axis=0)

    def lower(self) -> list[FusedOp]:
        return [LookUpAngles(self)]


@op
class LookUpAngles(EncoderOp):
    output: RopeAngles

    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        table = np.pad(self.output.table(ctx.capacity.context), [(0, 0), (0, -self.output.width % LANES)])
        ctx.call(KernelWork("copy"), kernels.take, out, table, ctx.rows.positions, ctx.count)


@op
class PackedAttention(Tensor):
    """Grouped-query attention, which is bidirectional unless `before` or `after` say otherwise."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    head_dim: int
    scale: float
    angles: Tensor | None = None
    """RoPE: each row's cosines and then its sines, from `RopeAngles` or from the caller as `InputRows`."""
    rotary_dim: int | None = None
    """Angle `i` turns channels `i` and `i + rotary_dim / 2`. The default is the whole head."""
    before: int | None = None
    """How many earlier keys a query sees, if not all."""
    after: int | None = None
    """How many later keys. Zero makes it causal."""
    bias: RelativeBias | None = None
    query_norm: NormWeights | None = None
    """An RMSNorm of each head, before RoPE."""
    key_norm: NormWeights | None = None
    value_norm: NormWeights | None = None
    """It has no weight."""

    @property
    def heads(self) -> Heads:
        return Heads(self.queries.width // self.head_dim, self.keys.width // self.head_dim, self.head_dim)

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries, self.keys, self.values

    @property
    def norms(self) -> tuple[NormWeights | None, ...]:
        return self.query_norm, self.key_norm, self.value_norm

    def infer_width(self) -> int:
        assert self.keys.width == self.values.width
        assert self.queries.width % self.keys.width == self.keys.width % self.head_dim == 0
        assert not self.angles or self.angles.width <= (self.rotary_dim or self.head_dim) <= self.head_dim
        assert not self.bias or self.bias.table.shape[1] == self.heads.num_heads
        assert min(self.before or 0, self.after or 0) >= 0
        for norm in filter(None, self.norms):
            assert (norm.width, norm.shares_weight) == (self.head_dim, True)
            assert (norm.subtract_mean, norm.bias) == (False, None), "a plain RMSNorm"
        assert self.value_norm is None or self.value_norm.weight is None
        return self.queries.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        sequences = ctx.by_sequence(*(ctx[source] for source in self.inputs))
        return np.concatenate([self._attend(ctx, *sequence) for sequence in sequences])

    def lower(self) -> list[FusedOp]:
        return [FusedPackedAttention(self)]

    def _attend(self, ctx: "NumpyReference", *inputs: Floats) -> Floats:
        rows, shape = len(inputs[0]), (self.heads.num_kv_heads, -1, self.head_dim)
        parts = (x.reshape(rows, *shape).transpose(1, 2, 0, 3) for x in inputs[:3])  # [kv head, group, row]
        queries, keys, values = (
            norm.apply(ctx, x) if norm else x for x, norm in zip(parts, self.norms, strict=True)
        )
        if self.angles:
            cos, sin = np.split(inputs[3], 2, axis=1)
            queries, keys = (rotated(x, cos, sin, self.rotary_dim or self.head_dim) for x in (queries, keys))
        scores = queries @ keys.swapaxes(-1, -2) * np.float32(self.scale)
        distances = np.arange(rows) - np.arange(rows)[:, None]
        if self.bias:
            scores += self.bias.at(ctx.floats(self.bias.table), distances).reshape(scores.shape)
        before, after = (rows if each is None else each for each in (self.before, self.after))
        np.copyto(scores, -np.inf, where=(distances < -before) | (distances > after))
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result = weights @ values / weights.sum(axis=-1, keepdims=True)
        return np.asarray(result.transpose(2, 0, 1, 3).reshape(rows, -1))


@op
class FusedPackedAttention(EncoderOp):
    output: PackedAttention
    side_by_side: Tensor | None = None
    """The queries, keys and values, if one matmul writes them all."""

    @property
    def inputs(self) -> list[Tensor]:
        return [self.side_by_side, *self.output.inputs[3:]] if self.side_by_side else self.output.inputs

    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        node, heads = self.output, self.output.heads
        if self.side_by_side:
            qkv = np.split(ctx[self.side_by_side], [node.width, node.width + node.keys.width], axis=1)
        else:
            qkv = [ctx[each] for each in node.qkv]
        query_norm, key_norm = (ctx.vector(n.weight) if n and n.weight else None for n in node.norms[:2])
        angles = ctx[node.angles][:, : node.angles.width] if node.angles else None
        query_eps, key_eps, value_eps = (norm.eps if norm else 0.0 for norm in node.norms)
        params = PackedAttentionParams(
            node.scale,
            node.before,
            node.after,
            node.rotary_dim or node.head_dim,
            (query_eps, key_eps, value_eps),
            ctx.attends_in_bf16,
        )
        ctx.call(
            KernelWork("attention", operations=4 * node.width),
            packed_attention,
            *(out, tuple(qkv), ctx.blocks),
            PackedAttentionWeights(angles, query_norm, key_norm, self._bias_by_distance(ctx)),
            ctx.packed_kv(heads),
            heads=heads,
            params=params,
        )

    def _bias_by_distance(self, ctx: "LoweredEncoder") -> Floats | None:
        if not (bias := self.output.bias):
            return None
        reach = round_up(ctx.capacity.context, BLOCK) + BLOCK
        return np.ascontiguousarray(bias.at(ctx.vector(bias.table), np.arange(-reach, reach)))
