"""What sets one attention layer apart from another, as the kernel takes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels import KV_FORMATS, PAGE_TOKENS, AttentionParams, AttentionWeights, Heads, KVFormat
from corewise._models.graph.ops import PagedAttention
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.weights import PackedWeights
from corewise._runtime.jit import LANES

_OUTSIZED_BIAS = 4.0
"""The root mean square of a key bias beyond which it takes most of a byte's range from the key."""


def attention_params(step: PagedAttention) -> AttentionParams:
    node = step.output
    (eps,) = {norm.eps for norm in (node.query_norm, node.key_norm) if norm} or {0.0}
    return AttentionParams(node.scale, node.window, node.soft_cap, eps)


def attention_weights(
    step: PagedAttention, weights: PackedWeights, rope: RopeTable | None, kv: KVFormat
) -> AttentionWeights[NDArray[Any]]:
    node, own = step.output, slice(step.first_head, step.first_head + step.heads.num_heads)
    traits = AttentionWeights(
        angles=rope.angles if rope else None,
        query_norm=weights.vector(node.query_norm.weight) if node.query_norm else None,
        key_norm=weights.vector(node.key_norm.weight) if node.key_norm else None,
        slopes=np.array(node.slopes[own], np.float32) if node.slopes else None,
        sinks=weights.vector(node.sinks)[own] if node.sinks else None,
    )
    if step.key_bias and kv in (KV_FORMATS["int8"], KV_FORMATS["bf16"]):  # both have eight bits for a key
        biases = weights.vector(step.key_bias).reshape(-1, step.heads.head_dim)
        bias = biases[step.first_kv_head :][: step.heads.num_kv_heads]
        if np.square(biases, dtype=np.float64).mean(axis=1).max() > _OUTSIZED_BIAS**2:
            return traits._replace(key_bias=bias, bias_pages=bias_pages(bias, step.heads, rope))
    return traits


def bias_pages(bias: NDArray[Any], heads: Heads, rope: RopeTable | None) -> NDArray[np.float32]:
    """`[RoPE stage, kv head, dimension, vector of tokens, lane]`. RoPE's magnitude is left to the query."""
    stages = rope.angles.shape[1] if rope else 1
    keys = np.zeros((stages, heads.num_kv_heads, heads.padded_dim, PAGE_TOKENS), np.float32)
    keys[:, :, : heads.head_dim] = bias[..., None]
    if rope:
        rope.cover(1)
        cos, sin = rope.angles[:PAGE_TOKENS].transpose(2, 1, 3, 0)[:, :, None] / rope.angles[0, 0, 0, 0]
        half, tokens = cos.shape[2:]
        a, b = bias[:, :half, None], bias[:, half : 2 * half, None]
        keys[:, :, : 2 * half, :tokens] = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
    return keys.reshape(*keys.shape[:3], -1, LANES)
