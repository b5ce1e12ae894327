"""Multi-head latent attention (MLA), which caches one compressed vector for all heads.

Each head's keys and values are linear in that latent, so W_UK is *absorbed* into the query, and W_UV applies
after the weighted sum. Prefill could expand the latents instead, but would then not have decode's bits.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from corewise._checkpoints import Rope
from corewise._kernels import (
    BLOCK_ROWS,
    PAGE_TOKENS,
    AttentionParams,
    AttentionWeights,
    Heads,
    MatmulInput,
    block_tokens,
)
from corewise._kernels.head_matmul import head_matmul
from corewise._kernels.latent_attention import LatentDims, latent_attention
from corewise._models.graph.ops.attention import softmax_gradient
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    KVSpec,
    LinearWeights,
    Matrix,
    OpCost,
    Stack,
    Tensor,
    op,
)
from corewise._models.graph.ops.elementwise import NormWeights
from corewise._models.graph.rope import apply_rope
from corewise._models.graph.views import Weight
from corewise._runtime.memory import round_up

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard


class HeadWeights(NamedTuple):
    key_up: Weight
    """W_UK transposed, `[rank, nope]`."""
    value_up: Weight
    """W_UV, `[value channel, rank]`."""


@op
class LatentAttention(Tensor):
    """Causal attention, where a head's key is `(W_UK latent, RoPE key)` and its value is `W_UV latent`."""

    queries: Tensor
    """For each head, the channels without RoPE and then those with it."""
    compressed: Tensor
    """The latent before its `norm`, and then the RoPE key."""
    norm: NormWeights
    heads: tuple[HeadWeights, ...]
    scale: float
    rope: Rope

    @property
    def dims(self) -> LatentDims:
        rank, nope = self.heads[0].key_up.shape
        return LatentDims(rank, nope, self.compressed.width - rank)

    def infer_width(self) -> int:
        (rank, nope, rope), (value_dim, value_rank) = self.dims, self.heads[0].value_up.shape
        assert self.queries.width == len(self.heads) * (nope + rope)
        assert rank == value_rank == self.norm.width
        assert (self.norm.subtract_mean, self.norm.bias, rope % 2) == (False, None, 0)
        return len(self.heads) * value_dim

    def reference(self, ctx: "NumpyReference") -> Floats:
        keys, outputs = self._keys(ctx), []
        for query, head in zip(np.hsplit(ctx[self.queries], len(self.heads)), self.heads, strict=True):
            sequences = ctx.by_sequence(self._absorbed(ctx, query, head), keys)
            mixed = np.concatenate([self._probabilities(q, k) @ k[:, : self.dims.rank] for q, k in sequences])
            outputs.append(ctx.multiply(mixed, head.value_up))
        return np.hstack(outputs)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        (rank, nope, _), keys = self.dims, self._keys(ctx)
        grad_queries, grad_keys = [], np.zeros_like(keys)
        by_head = (np.hsplit(each, len(self.heads)) for each in (ctx[self.queries], grad))
        for query, grad_out, head in zip(*by_head, self.heads, strict=True):
            absorbed, grad_absorbed = self._absorbed(ctx, query, head), np.empty_like(keys)
            weights = [self._probabilities(q, k) for q, k in ctx.by_sequence(absorbed, keys)]
            sequences = list(zip(ctx.sequence_rows, weights, strict=True))
            mixed = np.concatenate([probabilities @ keys[rows, :rank] for rows, probabilities in sequences])
            grad_mixed = ctx.multiply_back(grad_out, mixed, head.value_up)
            for rows, probabilities in sequences:
                grad_scores = (
                    softmax_gradient(grad_mixed[rows] @ keys[rows, :rank].T, probabilities) * self.scale
                )
                grad_absorbed[rows] = grad_scores @ keys[rows]
                grad_keys[rows] += grad_scores.T @ absorbed[rows]
                grad_keys[rows, :rank] += probabilities.T @ grad_mixed[rows]
            grad_queries.append(ctx.multiply_back(grad_absorbed[:, :rank], query[:, :nope], head.key_up))
            grad_queries.append(self._apply_rope(ctx, grad_absorbed[:, rank:], direction=-1))
        grad_latent = self.norm.gradient(ctx, grad_keys[:, :rank], ctx[self.compressed][:, :rank])
        grad_rope_key = self._apply_rope(ctx, grad_keys[:, rank:], direction=-1)
        return [np.hstack(grad_queries), np.hstack([grad_latent, grad_rope_key])]

    def lower(self) -> list[FusedOp]:
        by_kind = zip(*self.heads, strict=True)
        key_ups, value_ups = (tuple(Matrix((LinearWeights(each),)) for each in kind) for kind in by_kind)
        return [PagedLatentAttention(self, key_ups, value_ups)]

    def _keys(self, ctx: "NumpyReference") -> Floats:
        """What the cache holds, `[token, rank + rope]`."""
        latent, rope_key = np.hsplit(ctx[self.compressed], [self.dims.rank])
        return np.hstack([self.norm.apply(ctx, latent), self._apply_rope(ctx, rope_key)])

    def _absorbed(self, ctx: "NumpyReference", query: Floats, head: HeadWeights) -> Floats:
        """One head's query, as it meets `_keys`."""
        nope, rope = np.hsplit(query, [self.dims.nope])
        return np.hstack([ctx.multiply(nope, head.key_up), self._apply_rope(ctx, rope)])

    def _apply_rope(self, ctx: "NumpyReference", x: Floats, direction: int = 1) -> Floats:
        return np.concatenate(
            [apply_rope(x[rows], self.rope, x.shape[1], direction) for rows in ctx.sequence_rows]
        )

    def _probabilities(self, queries: Floats, keys: Floats) -> Floats:
        """For one head and one sequence."""
        scores = np.where(np.tri(len(keys), dtype=bool), queries @ keys.T * np.float32(self.scale), -np.inf)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@op
class PagedLatentAttention(FusedOp):
    """Three kernels: the queries times W_UK, attention over the cached latents, and the product with W_UV."""

    output: LatentAttention
    key_ups: Stack
    value_ups: Stack
    skipped_channels: int = 0
    """Where this rank's heads begin in the buffer of the queries."""

    mixes_tokens = True

    @property
    def heads(self) -> Heads:
        return Heads(len(self.key_ups), 1, self.output.dims.rank)

    @property
    def vectors(self) -> list[Weight]:
        return self.output.norm.vectors

    @property
    def matmuls(self) -> list[Stack]:
        return [self.key_ups, self.value_ups]

    @property
    def kv(self) -> KVSpec:
        return KVSpec(None, 1, self.output.dims.layout, self.output.compressed.width)

    @property
    def scratch_width(self) -> int:
        return 2 * self._latents_width

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        node, dims, pages = self.output, self.output.dims, ctx.kv.layer(self.output)
        queries, angles = (
            ctx[node.queries][:, self.skipped_channels :],
            ctx.rope_table(node.rope, dims.rope).angles,
        )
        key_bytes = sum(array[0].nbytes for array in pages.values()) // PAGE_TOKENS
        operations = 2 * self.heads.num_heads * (2 * dims.rank + dims.rope)
        with (
            ctx.buffers.borrowed(len(out), self._latents_width) as absorbed,
            ctx.buffers.borrowed(len(out), self._latents_width) as mixed,
        ):
            _emit_head_matmul(ctx, self.key_ups, absorbed, queries, stride=dims.nope + dims.rope)
            ctx.call(
                KernelWork("attention", operations=operations, key_bytes=key_bytes),
                latent_attention,
                *(mixed, absorbed, queries, ctx[node.compressed], ctx.count),
                *(pages, ctx.rows.metadata[ctx.kv.group(node)]),
                AttentionWeights(angles, key_norm=ctx.vector(*node.norm.vectors)),
                *(ctx.rows.query_blocks(block_tokens(self.heads)), ctx.split_kv_workspace),
                num_heads=self.heads.num_heads,
                dims=dims,
                format=ctx.kv.format,
                params=AttentionParams(node.scale, norm_eps=node.norm.eps),
            )
            _emit_head_matmul(ctx, self.value_ups, out, mixed, stride=dims.rank)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        """By heads. Every rank computes and caches the whole latent."""
        node, own = self.output, ctx.own_heads(self.heads).queries
        value_dim, (channels,) = self.value_ups[0].rows, self._own_queries(ctx)
        ctx.splits[node] = (range(own.start * value_dim, own.stop * value_dim),)
        key_ups, value_ups = (tuple(ctx.rows(stack[head]) for head in own) for stack in self.matmuls)
        skipped = 0 if node.queries in ctx.splits else channels.start
        return [replace(self, key_ups=key_ups, value_ups=value_ups, skipped_channels=skipped)]

    def wanted_split(self, ctx: "Shard", source: Tensor) -> tuple[range, ...] | None:
        return self._own_queries(ctx) if source is self.output.queries else None

    def cost(self) -> OpCost:
        rank, _, rope = self.output.dims
        # Scores take `rank + rope` products and values `rank`, as many as in a plain head of this size.
        return OpCost(self.matmuls, attention=(replace(self.heads, head_dim=rank + rope // 2), None))

    @property
    def _latents_width(self) -> int:
        return round_up(self.heads.num_heads * self.heads.head_dim, BLOCK_ROWS)

    def _own_queries(self, ctx: "Shard") -> tuple[range, ...]:
        own, dim = ctx.own_heads(self.heads).queries, self.output.dims.nope + self.output.dims.rope
        return (range(own.start * dim, own.stop * dim),)


def _emit_head_matmul(ctx: "LoweredGraph", stack: Stack, out: Buffer, x: Buffer, stride: int) -> None:
    (piece,), heads, (rows, width) = ctx.weights.pieces(stack), len(stack), (stack[0].rows, stack[0].width)
    format, size = piece.format.on(ctx.isa), sum(array.nbytes for array in piece.arrays.values())
    ctx.call(
        KernelWork(f"heads {rows}×{width} {piece.format.name}", size, 2 * heads * rows * width),
        head_matmul,
        out,
        MatmulInput(x, channels=piece.channels, order=piece.order),
        *(ctx.buffers.packed_input(format, heads * len(out), width), ctx.count, piece.arrays),
        format=format,
        heads=heads,
        stride=stride,
        shape=(rows, width),
    )
