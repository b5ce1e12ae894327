"""One attention layer inside a kernel: its heads in the QKV product, QK-norm, RoPE and the KV cache write."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec, normalized
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import load_padded, spans, store_first, vector_spans
from corewise._runtime.jit import CACHE_LINE, LANES, Array, Value, f32, lanes, prefetch, scratch
from corewise._runtime.memory import round_up

A = TypeVar("A")


@dataclass(frozen=True)
class Heads:
    """A token's row of the QKV product holds every query head, then the keys, then the values."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        """The GQA group size: query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def padded_dim(self) -> int:
        return round_up(self.head_dim, LANES)


class AttentionMetadata(NamedTuple, Generic[A]):
    """The positions and block tables of a step's tokens. All are `i64`."""

    positions: A
    """`[token]`"""
    rope_stages: A
    """`[token]`: which of RoPE's sets of frequencies the token's sequence uses."""
    table_starts: A
    """`[token]`: the offset of the token's sequence in `block_table`."""
    block_table: A
    """`[table_start + logical page]`: page ids."""
    rope_rows: A | None = None
    """`[token]`: the token's row of RoPE's table, if that may differ from its position, as with M-RoPE."""
    last_keys: A | None = None
    """`[token]`: the last key that the token sees, if an image's tokens attend to each other both ways. It
    never falls from one token of a chunk to the next, and never lies past the chunk."""


class AttentionParams(NamedTuple):
    """A layer's compile-time constants."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    norm_eps: float = 0.0
    weightless_norms: tuple[str, ...] = ()
    """Which of "query", "key" and "value" get an RMSNorm that has no weight."""
    rope_distance: int | None = None
    """How far apart the channels of a RoPE pair lie. By default, as far as there are pairs that rotate."""
    qkv_parts: Literal["qkv", "qk", "q"] = "qkv"
    """With no V, values are the keys before their norm and RoPE. With no K, an earlier layer has filled the
    cache."""


class AttentionWeights(NamedTuple, Generic[A]):
    """A layer's optional weights and tables. All are `f32`."""

    angles: A | None = None
    """RoPE's table, `[position, stage, (cos, sin), rotating pair]`."""
    query_norm: A | None = None
    """`[head_dim]`: the weight of QK-norm, as is the next."""
    key_norm: A | None = None
    slopes: A | None = None
    """`[head]`: ALiBi's slopes."""
    sinks: A | None = None
    """`[head]`: the logits of attention sinks."""
    key_bias: A | None = None
    """`[kv head, head_dim]`: a bias too large for an `int8` cache. Keys are stored without it."""
    bias_pages: A | None = None
    """`[stage, kv head, ...]`: `key_bias` after RoPE at positions 0 to 63, as the keys of an `fp32` page."""


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """One layer's queries, keys and values, inside a kernel."""

    heads: Heads
    format: KVFormat
    params: AttentionParams
    qkv: Array
    cache: Page
    """The format's arrays, each `[page, head, ...]`."""
    metadata: AttentionMetadata[Array]
    weights: AttentionWeights[Array]

    def page(self, token: Value, index: Value, kv_head: Value) -> Page:
        """One KV head of logical page `index` of a token's sequence."""
        page = self.metadata.block_table[self.metadata.table_starts[token] + index]
        return {name: array.at(page, kv_head) for name, array in self.cache.items()}

    def last_key(self, token: Value) -> Value:
        """The position of the last key that a token's queries see."""
        last_keys = self.metadata.last_keys
        return (self.metadata.positions if last_keys is None else last_keys)[token]

    def load_pages(self, token: Value, first: Value, count: Value, kv_head: Value) -> None:
        """Precedes the reading of a segment's pages. Only a layer that gathers its keys has work to do."""

    def query(self, token: Value, head: Value) -> list[Value]:
        """A query head after QK-norm and RoPE, as vectors."""
        query = self._normalized("query", self._head(token, head), self.weights.query_norm)
        return self.apply_rope(query, token, self._rope_row(token))

    @property
    def float_dim(self) -> int:
        """The padded length of `float_query`, or zero if no part of a score is computed in floats."""
        return 0 if self.weights.key_bias is None else self.heads.padded_dim

    def float_query(self, token: Value, head: Value) -> list[Value]:
        """What meets the key bias, or else a page's `rope_keys`."""
        return self.query(token, head)

    def values(self, page: Page) -> Page:
        return page

    def finish_output(self, output: Array) -> None:
        """May change a row's weighted sum of `values`, in place."""

    def store(self, token: Value, kv_head: Value) -> None:
        """Writes a token's key, after QK-norm and RoPE, and its value to the cache."""
        position, key_head = self.metadata.positions[token], self.heads.num_heads + kv_head
        key = self._normalized("key", self._head(token, key_head), self.weights.key_norm)
        if self.weights.key_bias is not None:
            biased, key = key, scratch(f32, self.heads.padded_dim)
            for start, count in vector_spans(self.heads.head_dim):
                bias = load_padded(self.weights.key_bias.at(kv_head), start, count)
                key[lanes(start)] = load_padded(biased, start, count) - bias
        page, slot = self.page(token, position // PAGE_TOKENS, kv_head), position % PAGE_TOKENS
        self.format.store_key(page, slot, self.apply_rope(key, token, self._rope_row(token)))
        value = self._head(token, key_head + self.heads.num_kv_heads * ("v" in self.params.qkv_parts))
        self.format.store_value(page, slot, self._vectors(self._normalized("value", value, None)))

    def prefetch(self, token: Value, head: Value) -> None:
        """Fetches one head of a token's row of `qkv`. Tasks go down its columns, which no CPU foresees."""
        for offset in range(0, self.heads.head_dim * f32.size, CACHE_LINE):
            prefetch(self._head(token, head).base, offset, level=2)

    def rope_stage(self, token: Value) -> Value | int:
        angles = self.weights.angles
        return 0 if angles is None or angles.item_shape[0] == 1 else self.metadata.rope_stages[token]

    def apply_rope(
        self, source: Array, token: Value, position: Value, *, inverse: bool = False
    ) -> list[Value]:
        """Rotate-half RoPE at `position`, with the frequencies of the token's sequence."""
        if self.weights.angles is None:
            return self._vectors(source)
        angles = self.weights.angles.at(position, self.rope_stage(token))
        distance = self.params.rope_distance or angles.width
        return self._vectors(rotated(source, self.heads.head_dim, angles, distance, inverse=inverse))

    def _rope_row(self, token: Value) -> Value:
        rows = self.metadata.rope_rows
        return (self.metadata.positions if rows is None else rows)[token]

    def _normalized(self, kind: str, head: Array, weight: Array | None) -> Array:
        if weight is None and kind not in self.params.weightless_norms:
            return head
        result = scratch(f32, self.heads.padded_dim)
        for start, value in normalized(
            head, self.heads.head_dim, weight, None, NormSpec(self.params.norm_eps)
        ):
            result[lanes(start)] = value
        return result

    def _head(self, token: Value, head: Value) -> Array:
        return self.qkv.at(token).after(head * self.heads.head_dim)

    def _vectors(self, row: Array) -> list[Value]:
        return [load_padded(row, start, count) for start, count in vector_spans(self.heads.head_dim)]


def rotated(source: Array, width: int, angles: Array, distance: int, *, inverse: bool = False) -> Array:
    """A copy of `source[:width]` in which `angles[(cos, sin), i]` turns channels `i` and `i + distance`."""
    result = scratch(f32, width)
    for start, count in spans(angles.width):
        a, b = load_padded(source, start, count), load_padded(source, distance + start, count)
        cos, sin = load_padded(angles.at(0), start, count), load_padded(angles.at(1), start, count)
        sin = -sin if inverse else sin
        store_first(result, start, count, a * cos - b * sin)
        store_first(result, distance + start, count, b * cos + a * sin)
    for first, stop in ((angles.width, distance), (distance + angles.width, width)):
        for start, count in spans(stop - first):
            result[lanes(first + start, count)] = source[lanes(first + start, count)]
    return result
