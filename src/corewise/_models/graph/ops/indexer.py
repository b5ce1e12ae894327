"""The indexer of sparse attention: see `_kernels.indexer`."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import PAGE_TOKENS, AttentionParams, AttentionWeights, Heads
from corewise._kernels.indexer import MAX_GROUPS, Sparsity, index_layout, top_groups
from corewise._kernels.recurrent import conv_tile_channels
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    KVSpec,
    OpCost,
    StateSpec,
    Tensor,
    op,
)
from corewise._models.graph.ops.elementwise import NormWeights
from corewise._models.graph.ops.recurrent import Recurrence
from corewise._models.graph.rope import apply_rope
from corewise._runtime.jit import LANES
from corewise._runtime.memory import round_up

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.views import Weight


@op
class TopGroups(Tensor):
    """The indices of the `top_k` complete groups of tokens that score highest, in rising order.

    A group's key is the mean of its tokens' keys, normed, with RoPE at its first token. Its score is
    `relu(query · key)`, summed over the heads. A token with too few groups to choose gets `range(top_k)`.
    """

    queries: Tensor
    keys: Tensor
    """One head."""
    sparsity: Sparsity
    rope: Rope
    rotary_dim: int
    query_norm: NormWeights
    key_norm: NormWeights

    @property
    def heads(self) -> Heads:
        return Heads(self.queries.width // self.keys.width, 1, self.keys.width)

    def infer_width(self) -> int:
        assert self.queries.width % self.keys.width == PAGE_TOKENS % self.sparsity.group_size == 0
        assert self.rotary_dim <= self.keys.width == self.query_norm.width == self.key_norm.width
        assert self.query_norm[1:] == self.key_norm[1:] == (self.key_norm.eps, False, None, None)
        return self.sparsity.top_k

    def reference(self, ctx: "NumpyReference") -> Floats:
        sequences = ctx.by_sequence(ctx[self.queries], ctx[self.keys])
        scores = (self.scores(ctx, *sequence) for sequence in sequences)
        best = [np.argsort(-each, axis=1, kind="stable")[:, : self.width] for each in scores]
        return np.sort(np.concatenate(best), axis=1).astype(np.float32)

    def scores(self, ctx: "NumpyReference", queries: Floats, keys: Floats) -> Floats:
        """`[token, group]` for one sequence, and -1 where a group is not complete. At least `top_k` wide."""
        (size, top_k), (tokens, dim) = self.sparsity, keys.shape
        keys = np.pad(keys, [(0, -tokens % size), (0, 0)]).reshape(-1, size, dim).mean(axis=1)
        keys = self.key_norm.apply(ctx, keys).repeat(size, axis=0)[:tokens]
        queries = self.query_norm.apply(ctx, queries.reshape(tokens, -1, dim)).swapaxes(0, 1)
        queries, keys = (apply_rope(x, self.rope, self.rotary_dim) for x in (queries, keys))
        scores = np.maximum(queries @ keys[::size].T, 0).sum(axis=0)
        scores[np.arange(1, tokens + 1)[:, None] // size <= np.arange(scores.shape[1])] = -1
        return np.pad(scores, [(0, 0), (0, max(0, top_k - scores.shape[1]))], constant_values=-1)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [np.zeros_like(ctx[source]) for source in self.inputs]

    def lower(self) -> list[FusedOp]:
        means = MovingMean(replace(self.keys), self.keys, self.sparsity.group_size)
        return [means, PagedIndexer(self, means.output)]


@op
class MovingMean(Recurrence):
    """The mean of the latest rows of `x`. Its state carries an unfinished group from one step to the next."""

    x: Tensor
    size: int

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x]

    @property
    def vectors(self) -> list["Weight"]:
        return []

    @property
    def log_width(self) -> int:
        return round_up(self.x.width, LANES)

    @property
    def state(self) -> StateSpec:
        channels = conv_tile_channels(self.x.width)
        return StateSpec(self.log_width // channels, (self.size - 1) * channels)

    @property
    def operations(self) -> int:
        return 2 * self.size * self.x.width

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        taps = np.full((1, self.size, self.log_width), 1 / self.size, np.float32)
        arguments = out, ctx[self.x], ctx.batch.states.metadata, self.layer_state(ctx), taps, None
        ctx.call(self.work("convolution"), kernels.causal_conv, *arguments, dilation=1, unary_ops=())


@op
class PagedIndexer(FusedOp):
    output: TopGroups
    means: Tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [self.output.queries, self.means]

    @property
    def kv(self) -> KVSpec:
        dim, sparsity = self.output.heads.padded_dim, self.output.sparsity
        channels = -(-dim // sparsity.group_size)
        return KVSpec(None, 1, lambda format: index_layout(format, dim, sparsity), channels)

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        node, pages, workspace = self.output, ctx.kv.layer(self.output), ctx.split_kv_workspace.results
        assert ctx.capacity.context // node.sparsity.group_size <= MAX_GROUPS <= len(workspace) - LANES
        norms = (ctx.vector(*norm.vectors) for norm in (node.query_norm, node.key_norm))
        weights = AttentionWeights(ctx.rope_table(node.rope, node.rotary_dim).angles, *norms)
        key_bytes = sum(array[0].nbytes for array in pages.values()) // PAGE_TOKENS
        operations = 2 * node.queries.width // node.sparsity.group_size
        ctx.call(
            KernelWork("indexer", operations=operations, key_bytes=key_bytes),
            top_groups,
            *(out, ctx[node.queries], ctx[self.means], ctx.count, pages),
            *(ctx.rows.metadata[ctx.kv.group(node)], weights, workspace),
            heads=node.heads,
            format=ctx.kv.format,
            params=AttentionParams(1.0, norm_eps=node.key_norm.eps, rope_distance=node.rotary_dim // 2),
            sparsity=node.sparsity,
        )

    def cost(self) -> OpCost:
        """As attention over every token, with a head that is narrower by the compression and the values."""
        heads = self.output.heads
        narrow = max(1, heads.head_dim // (2 * self.output.sparsity.group_size))
        return OpCost(attention=(replace(heads, head_dim=narrow), None))
