"""Multi-head latent attention (MLA) in its absorbed form, on the kernel of `attention`.

A token's cache entry is one *latent*, which is both the key and the value of every head, and one RoPE key.
The latent is stored once, in the cache's format and as keys are; each page is transposed in scratch to serve
as values. The RoPE key has a far wider range and is not normed, so it is never held in eight bits.
"""

from dataclasses import dataclass
from typing import NamedTuple

from corewise._kernels.attention import QueryBlocks, SplitKVWorkspace, attend
from corewise._kernels.attention_layer import (
    AttentionLayer,
    AttentionMetadata,
    AttentionParams,
    AttentionWeights,
    Heads,
    rotated,
)
from corewise._kernels.kv_formats import KV_FORMATS, PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import load_padded, vector_spans
from corewise._runtime.jit import LANES, Array, Value
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel


class LatentDims(NamedTuple):
    """A query head is `nope` channels and then `rope`. A compressed key is `rank` and then `rope`."""

    rank: int
    nope: int
    rope: int

    def layout(self, format: KVFormat) -> dict[str, ArraySpec]:
        """A layer's part of a page."""
        latent = format.layout(round_up(self.rank, LANES))
        rope_keys = _rope_format(format).layout(round_up(self.rope, LANES))["keys"]
        return {"rope_keys": rope_keys} | {name: spec for name, spec in latent.items() if "key" in name}


def _rope_format(format: KVFormat) -> KVFormat:
    return format if format is KV_FORMATS["fp32"] else KV_FORMATS["fp16"]


@kernel
def latent_attention(
    team: ThreadContext,
    out: Array,
    absorbed: Array,
    queries: Array,
    compressed: Array,
    count: Array,
    cache: Page,
    metadata: AttentionMetadata[Array],
    weights: AttentionWeights[Array],
    blocks: QueryBlocks[Array],
    workspace: SplitKVWorkspace[Array],
    *,
    num_heads: int,
    dims: LatentDims,
    format: KVFormat,
    params: AttentionParams,
) -> None:
    """Caches `count[0]` rows of `compressed`, and gives each head's weighted sum of latents.

    `out` and `absorbed`, the queries times W_UK, are `f32[token, head * rank]`. Of the `queries`, only the
    RoPE channels are read. `weights.key_norm` is the latent's norm.
    """
    heads = Heads(num_heads, 1, dims.rank)
    layer = _LatentLayer(heads, format, params, absorbed, cache, metadata, weights, dims, queries, compressed)
    attend(team, out, layer, count, blocks, workspace)


@dataclass(frozen=True, eq=False)
class _LatentLayer(AttentionLayer):
    dims: LatentDims
    queries: Array
    compressed: Array

    @property
    def float_dim(self) -> int:
        return round_up(self.dims.rope, LANES)

    def query(self, token: Value, head: Value) -> list[Value]:
        return self._vectors(self._head(token, head))

    def float_query(self, token: Value, head: Value) -> list[Value]:
        _, nope, rope = self.dims
        return self._rope_part(self.queries.at(token).after(head * (nope + rope) + nope), token)

    def store(self, token: Value, kv_head: Value) -> None:
        position, row = self.metadata.positions[token], self.compressed.at(token)
        page, slot = self.page(token, position // PAGE_TOKENS, kv_head), position % PAGE_TOKENS
        self.format.store_key(page, slot, self._vectors(self._normalized("key", row, self.weights.key_norm)))
        rope_key = self._rope_part(row.after(self.dims.rank), token)
        _rope_format(self.format).store_key({"keys": page["rope_keys"]}, slot, rope_key)

    def values(self, page: Page) -> Page:
        return self.format.keys_as_values(page)

    def finish_output(self, output: Array) -> None:
        self.format.restore_key(output)

    def _rope_part(self, source: Array, token: Value) -> list[Value]:
        assert self.weights.angles
        angles = self.weights.angles.at(self.metadata.positions[token], self.rope_stage(token))
        result = rotated(source, self.dims.rope, angles, self.dims.rope // 2)
        return [load_padded(result, start, count) for start, count in vector_spans(self.dims.rope)]
