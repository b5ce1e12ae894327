"""Causal attention over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, AttentionParams, AttentionWeights, Heads, KVFormat
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, KVSpec, OpCost, Tensor, op
from corewise._models.graph.ops.elementwise import Concat, CopyColumns, NormWeights
from corewise._models.graph.ops.linear import Linear
from corewise._models.graph.rope import RopeTable, apply_rope, rotated
from corewise._models.graph.views import Weight
from corewise._runtime.jit import LANES

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard
    from corewise._models.graph.weights import PackedWeights

_OUTSIZED_BIAS = 4.0
"""The root mean square of a key bias beyond which it would take most of an 8-bit key's range."""


@op
class Attention(Tensor):
    """Causal grouped-query attention."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    """May be the very tensor of the `keys`."""
    head_dim: int
    scale: float
    rope: Rope | None
    rotary_dim: int | None = None
    """RoPE pairs up only this many of a head's channels, channel `i` with `i + rotary_dim / 2`."""
    window: int | None = None
    """The sliding window: the most keys that a query sees, its own included."""
    slopes: tuple[float, ...] | None = None
    """ALiBi's slope for each head, which applies to scaled scores."""
    soft_cap: float | None = None
    """Applies to scaled scores."""
    sinks: Weight | None = None
    """For each head, the score of one more key, whose value is zero."""
    query_norm: NormWeights | None = None
    """An RMSNorm of each head, before RoPE. For any other norm, pass the result of a `Norm`."""
    key_norm: NormWeights | None = None
    value_norm: NormWeights | None = None
    """It has no weight."""
    kv_source: "Attention | None" = None
    """The earlier layer whose cache this one reads: see `sharing_kv`."""

    def sharing_kv(self, queries: Tensor, query_norm: NormWeights | None = None) -> "Attention":
        """A later layer that attends to this one's keys and values, and so caches nothing."""
        return replace(self, queries=queries, query_norm=query_norm, kv_source=self.kv_source or self)

    @property
    def inputs(self) -> list[Tensor]:
        return [source for source in super().inputs if source is not self.kv_source]

    @property
    def operands(self) -> list[Tensor]:
        return [*self.inputs[: len(self.qkv_parts)], *self.inputs[3:]]

    @property
    def qkv_parts(self) -> Literal["qkv", "qk", "q"]:
        return "q" if self.kv_source else "qk" if self.values is self.keys else "qkv"

    @property
    def heads(self) -> Heads:
        return Heads(self.queries.width // self.head_dim, self.keys.width // self.head_dim, self.head_dim)

    @property
    def norms(self) -> dict[str, NormWeights]:
        every = {"query": self.query_norm, "key": self.key_norm, "value": self.value_norm}
        return {kind: norm for kind, norm in every.items() if norm}

    def infer_width(self) -> int:
        assert self.keys.width == self.values.width
        assert self.queries.width % self.keys.width == self.keys.width % self.head_dim == 0
        assert len({norm.eps for norm in self.norms.values()}) <= 1
        for norm in self.norms.values():
            assert (norm.width, norm.shares_weight) == (self.head_dim, True)
            assert (norm.subtract_mean, norm.bias) == (False, None), "a plain RMSNorm"
        assert self.value_norm is None or self.value_norm.weight is None
        return self.queries.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        sequences = ctx.by_sequence(*(ctx[source] for source in self.inputs))
        return np.concatenate([self.attend(ctx, *sequence) for sequence in sequences])

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        sequences = ctx.by_sequence(grad, *(ctx[source] for source in self.inputs))
        grads = zip(*(self._attend_back(ctx, *sequence) for sequence in sequences), strict=True)
        return [np.concatenate(each) for each in grads]

    def lower(self) -> list[FusedOp]:
        key_bias = self.keys.bias if isinstance(self.keys, Linear) and not self.key_norm else None
        if self.kv_source:
            return [SharedKVAttention(self, self.queries, self.heads, key_bias)]
        qkv = Concat(tuple(self.inputs[: len(self.qkv_parts)]))
        return [*qkv.lower(), PagedAttention(self, qkv, self.heads, key_bias)]

    def attend(self, ctx: "NumpyReference", *inputs: Floats) -> Floats:
        """The reference, for one sequence."""
        queries, keys, values = self._by_head(*inputs[:3])
        queries, keys = self._encode(ctx, queries, self.query_norm), self._encode(ctx, keys, self.key_norm)
        values = self.value_norm.apply(ctx, values) if self.value_norm else values
        return _by_token(self._probabilities(ctx, self._scores(queries, keys), inputs) @ values)

    def visible(self, *inputs: Floats) -> NDArray[np.bool]:
        """The mask, `[query, key]`, for one sequence's inputs."""
        tokens = len(inputs[0])
        return np.triu(np.tri(tokens, dtype=bool), 1 - (self.window or tokens))

    def _attend_back(self, ctx: "NumpyReference", grad: Floats, *inputs: Floats) -> list[Floats]:
        grad, raw_queries, raw_keys, raw_values = self._by_head(grad, *inputs[:3])
        values = self.value_norm.apply(ctx, raw_values) if self.value_norm else raw_values
        queries = self._encode(ctx, raw_queries, self.query_norm)
        keys = self._encode(ctx, raw_keys, self.key_norm)
        scores = self._scores(queries, keys)
        probabilities = self._probabilities(ctx, scores, inputs)
        grad_scores = softmax_gradient(grad @ values.swapaxes(-1, -2), probabilities) * np.float32(self.scale)
        if self.soft_cap:
            grad_scores *= 1 - (scores / self.soft_cap) ** 2
        grad_keys = (grad_scores.swapaxes(-1, -2) @ queries).sum(axis=1, keepdims=True)
        grad_values = (probabilities.swapaxes(-1, -2) @ grad).sum(axis=1, keepdims=True)
        return [
            _by_token(self._encode_back(ctx, grad_scores @ keys, raw_queries, self.query_norm)),
            _by_token(self._encode_back(ctx, grad_keys, raw_keys, self.key_norm)),
            _by_token(
                self.value_norm.gradient(ctx, grad_values, raw_values) if self.value_norm else grad_values
            ),
        ]

    def _by_head(self, *arrays: Floats) -> list[Floats]:
        """Each as `[kv head, head of its group, token, dimension]`."""
        shape = self.heads.num_kv_heads, -1, self.head_dim
        return [x.reshape(len(x), *shape).transpose(1, 2, 0, 3) for x in arrays]

    def _encode(self, ctx: "NumpyReference", x: Floats, norm: NormWeights | None) -> Floats:
        return self._apply_rope(norm.apply(ctx, x) if norm else x)

    def _encode_back(
        self, ctx: "NumpyReference", grad: Floats, x: Floats, norm: NormWeights | None
    ) -> Floats:
        grad = self._apply_rope(grad, direction=-1)
        return norm.gradient(ctx, grad, x) if norm else grad

    def _apply_rope(self, x: Floats, direction: int = 1) -> Floats:
        """A direction of -1 gives its transpose."""
        return apply_rope(x, self.rope, self.rotary_dim or self.head_dim, direction) if self.rope else x

    def _scores(self, queries: Floats, keys: Floats) -> Floats:
        scores = queries @ keys.swapaxes(-1, -2) * np.float32(self.scale)
        return np.asarray(self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores)

    def _probabilities(self, ctx: "NumpyReference", scores: Floats, inputs: Sequence[Floats]) -> Floats:
        def per_head(numbers: Any) -> Floats:
            return np.asarray(numbers, np.float32).reshape(len(scores), -1, 1, 1)

        if self.slopes:
            distances = np.subtract.outer(*[np.arange(scores.shape[-1], dtype=np.float32)] * 2)
            scores = scores - per_head(self.slopes) * distances
        scores = np.where(self.visible(*inputs), scores, -np.inf)
        sinks = per_head(ctx.floats(self.sinks)) if self.sinks else np.float32(-np.inf)
        peaks = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(scores - peaks)
        return np.asarray(weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peaks)))


def _by_token(x: Floats) -> Floats:
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def softmax_gradient(grad: Floats, probabilities: Floats) -> Floats:
    return np.asarray(probabilities * (grad - (grad * probabilities).sum(axis=-1, keepdims=True)))


@op
class PagedAttention(FusedOp):
    """The Q and K norms, RoPE, the write to the KV cache and attention, in one kernel."""

    output: Attention
    qkv: Tensor
    """Each token's query heads, then its key heads and value heads if it has its own."""
    heads: Heads
    key_bias: Weight | None
    """The bias within the keys. An 8-bit cache stores them without it, if it is large."""
    first_head: int = 0
    """Where this rank's `heads` begin among the layer's."""
    first_kv_head: int = 0

    mixes_tokens = True

    @property
    def inputs(self) -> list[Tensor]:
        return [self.qkv]

    @property
    def vectors(self) -> list[Weight]:
        return [*self.output.weights, self.key_bias] if self.key_bias else self.output.weights

    @property
    def kv(self) -> KVSpec | None:
        node, dim = self.output, self.heads.padded_dim
        return KVSpec(
            node.window, self.heads.num_kv_heads, lambda format: format.layout(dim), 2 * node.keys.width
        )

    @property
    def params(self) -> AttentionParams:
        node = self.output
        return AttentionParams(
            node.scale,
            node.window,
            node.soft_cap,
            norm_eps=next((norm.eps for norm in node.norms.values()), 0.0),
            weightless_norms=tuple(kind for kind, norm in node.norms.items() if not norm.weight),
            rope_distance=(node.rotary_dim or node.head_dim) // 2,
            qkv_parts=node.qkv_parts,
        )

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        node, heads, format = self.output, self.heads, ctx.kv.format
        pages, group = ctx.kv.layer(node.kv_source or node), ctx.kv.group(node.kv_source or node)
        rope = ctx.rope_table(node.rope, node.rotary_dim or node.head_dim) if node.rope else None
        key_bytes = sum(array[0].nbytes for array in pages.values()) // PAGE_TOKENS
        operations, blocks = (
            4 * heads.num_heads * heads.head_dim,
            ctx.rows.query_blocks(kernels.block_tokens(heads)),
        )
        ctx.call(
            KernelWork("attention", operations=operations, key_bytes=key_bytes, window=node.window),
            kernels.paged_attention,
            *(out, ctx[self.qkv], ctx.count, pages, ctx.rows.metadata[group]),
            *(self.kernel_weights(ctx.weights, rope, format), blocks, ctx.split_kv_workspace),
            heads=heads,
            format=format,
            params=self.params,
        )

    def kernel_weights(
        self, weights: "PackedWeights", rope: RopeTable | None, format: KVFormat
    ) -> AttentionWeights[Buffer]:
        node, own = self.output, slice(self.first_head, self.first_head + self.heads.num_heads)
        norms = {kind: weights.vector(norm.weight) for kind, norm in node.norms.items() if norm.weight}
        result = AttentionWeights(
            angles=rope.angles if rope else None,
            query_norm=norms.get("query"),
            key_norm=norms.get("key"),
            slopes=np.array(node.slopes[own], np.float32) if node.slopes else None,
            sinks=weights.vector(node.sinks)[own] if node.sinks else None,
        )
        if self.key_bias and format in (KV_FORMATS["int8"], KV_FORMATS["bf16"]):  # 8 significant bits each
            biases = weights.vector(self.key_bias).reshape(-1, self.heads.head_dim)
            bias = biases[self.first_kv_head :][: self.heads.num_kv_heads]
            if np.square(biases, dtype=np.float64).mean(axis=1).max() > _OUTSIZED_BIAS**2:
                pages = _bias_pages(bias, self.heads, rope, node.rotary_dim or node.head_dim)
                return result._replace(key_bias=bias, bias_pages=pages)
        return result

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        """By heads. If every rank has computed all of `qkv`, each first picks its own heads out."""
        (queries, keys), dim = ctx.own_heads(self.heads), self.heads.head_dim
        wanted = self.wanted_split(ctx, self.qkv)
        ctx.splits[self.output] = wanted[:1]
        heads = Heads(len(queries), len(keys), dim)
        own = replace(self, heads=heads, first_head=queries.start, first_kv_head=keys.start)
        if self.qkv in ctx.splits:
            return [own]
        starts = 0, self.output.width, self.output.width + self.output.keys.width
        columns = (range(at + each.start, at + each.stop) for at, each in zip(starts, wanted, strict=False))
        picked = CopyColumns(replace(self.qkv), (self.qkv,) * len(wanted), tuple(columns))
        return [picked, replace(own, qkv=picked.output)]

    def wanted_split(self, ctx: "Shard", source: Tensor) -> tuple[range, ...]:
        (queries, keys), dim = ctx.own_heads(self.heads), self.heads.head_dim
        parts = (queries, keys, keys)[: len(self.output.qkv_parts)]
        return tuple(range(own.start * dim, own.stop * dim) for own in parts)

    def cost(self) -> OpCost:
        return OpCost(attention=(self.heads, self.output.window))


@op
class SharedKVAttention(PagedAttention):
    """Reads an earlier layer's cache, which already holds the whole step. So no row needs another."""

    mixes_tokens = False

    @property
    def kv(self) -> None:
        return None


def _bias_pages(bias: Buffer, heads: Heads, rope: RopeTable | None, rotary_dim: int) -> Floats:
    """A first page of keys that hold only the bias, after RoPE. RoPE's magnitude is left to the query.

    `[RoPE stage, kv head, dimension, vector of tokens, lane]`
    """
    stages = rope.angles.shape[1] if rope else 1
    keys = np.zeros((stages, heads.num_kv_heads, PAGE_TOKENS, heads.padded_dim), np.float32)
    keys[..., : heads.head_dim] = bias[:, None]
    if rope:
        rope.cover(1)
        cos, sin = rope.angles[:PAGE_TOKENS].transpose(2, 1, 0, 3)[:, :, None] / rope.angles[0, 0, 0, 0]
        in_context = keys[:, :, : cos.shape[2]]
        in_context[:] = rotated(in_context, cos, sin, rotary_dim)
    return np.ascontiguousarray(keys.swapaxes(2, 3)).reshape(*keys.shape[:2], heads.padded_dim, -1, LANES)
