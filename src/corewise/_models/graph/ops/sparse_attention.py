"""Attention over the groups of tokens that an indexer chose: see `_kernels.sparse_attention`."""

from dataclasses import field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._kernels import PAGE_TOKENS, QueryBlocks
from corewise._kernels.sparse_attention import GatheredRows, sparse_attention
from corewise._models.graph.ops.attention import Attention, PagedAttention
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, OpCost, Tensor, op
from corewise._models.graph.ops.elementwise import Concat
from corewise._models.graph.ops.indexer import TopGroups
from corewise._runtime.memory import allocate, packed_size

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop


@op
class SparseAttention(Attention):
    """A query sees its `groups`, and its own group if that is not complete."""

    groups: TopGroups = field(kw_only=True)

    def infer_width(self) -> int:
        assert (self.window, self.slopes) == (None, None), "gathered keys do not keep their positions"
        assert self.qkv_parts == "qkv"
        return super().infer_width()

    def visible(self, *inputs: Floats) -> NDArray[np.bool]:
        (size, top_k), chosen = self.groups.sparsity, inputs[-1].astype(int)
        tokens = np.arange(len(chosen))
        is_seen = (tokens[:, None] + 1) // size == np.arange(max(top_k, len(tokens) // size + 1))
        np.put_along_axis(is_seen, chosen, True, axis=1)
        return np.asarray(super().visible(*inputs) & is_seen[:, tokens // size])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [*super().gradient(ctx, grad), np.zeros_like(ctx[self.groups])]

    def lower(self) -> list[FusedOp]:
        qkv = Concat((self.queries, self.keys, self.values))
        return [*qkv.lower(), PagedSparseAttention(self, qkv, self.heads, key_bias=None)]


@op
class PagedSparseAttention(PagedAttention):
    output: SparseAttention

    @property
    def inputs(self) -> list[Tensor]:
        return [self.qkv, self.output.groups]

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        node, heads, pages, format = self.output, self.heads, ctx.kv.layer(self.output), ctx.kv.format
        rope = ctx.rope_table(node.rope, node.rotary_dim or node.head_dim) if node.rope else None
        key_bytes = sum(array[0].nbytes for array in pages.values()) // PAGE_TOKENS
        operations, sparsity = 4 * heads.num_heads * heads.head_dim, node.groups.sparsity
        positions, *blocks = allocate(GatheredRows.layout(ctx.capacity.tokens)).values()
        ctx.call(
            KernelWork("sparse attention", 0, operations, key_bytes, window=sparsity.max_keys),
            sparse_attention,
            *(out, ctx[self.qkv], ctx[node.groups], ctx.count, pages, ctx.rows.metadata[ctx.kv.group(node)]),
            self.kernel_weights(ctx.weights, rope, format),
            ctx.rows.query_blocks(kernels.block_tokens(heads)),
            *(GatheredRows(positions, QueryBlocks(*blocks)), ctx.split_kv_workspace),
            heads=heads,
            format=format,
            params=self.params,
            sparsity=sparsity,
        )

    def private_bytes(self, tokens: int) -> int:
        return packed_size(GatheredRows.layout(tokens))

    def cost(self) -> OpCost:
        return OpCost(attention=(self.heads, self.output.groups.sparsity.max_keys))
