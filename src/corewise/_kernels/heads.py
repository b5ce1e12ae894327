"""A layer's attention heads: where they lie in the QKV product, their RoPE, and their way into the cache."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from corewise._jit import LANES, Array, Value, f32, scratch
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import load_padded, store_first, vector_spans
from corewise._runtime import round_up

A = TypeVar("A")


@dataclass(frozen=True)
class Heads:
    """A token's row of the QKV product holds every query head, then the keys, then the values."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        """Query heads that share a key and value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def padded_dim(self) -> int:
        return round_up(self.head_dim, LANES)


class Placement(NamedTuple, Generic[A]):
    """Where a step's tokens stand in their sequences. All are `i64`."""

    positions: A
    """`[token]`"""
    table_starts: A
    """`[token]`: where the pages of the token's sequence begin in `block_table`."""
    block_table: A


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's queries, keys and values, inside a kernel."""

    heads: Heads
    format: KVFormat
    qkv: Array
    cache: Page
    """The format's arrays, each `[page, head, ...]`."""
    placement: Placement[Array]
    angles: Array
    """`[position, cosines or sines, head_dim / 2]`"""

    def page(self, token: Value, index: Value, kv_head: Value) -> Page:
        """A head's part of the `index`-th page of a token's sequence."""
        page = self.placement.block_table[self.placement.table_starts[token] + index]
        return {name: array.at(page, kv_head) for name, array in self.cache.items()}

    def turned(self, token: Value, head: Value) -> list[Value]:
        """A query's or key's vectors, after RoPE."""
        source, half = self._head(token, head), self.heads.head_dim // 2
        angles, turned = self.angles.at(self.placement.positions[token]), scratch(f32, self.heads.padded_dim)
        for start, count in vector_spans(half):
            a, b = load_padded(source, start, count), load_padded(source, half + start, count)
            cos, sin = load_padded(angles.at(0), start, count), load_padded(angles.at(1), start, count)
            store_first(turned, start, count, a * cos - b * sin)
            store_first(turned, half + start, count, b * cos + a * sin)
        return self._vectors(turned)

    def store(self, token: Value, kv_head: Value) -> None:
        position, key_head = self.placement.positions[token], self.heads.num_heads + kv_head
        page, slot = self.page(token, position // PAGE_TOKENS, kv_head), position % PAGE_TOKENS
        self.format.store_key(page, slot, self.turned(token, key_head))
        self.format.store_value(
            page, slot, self._vectors(self._head(token, key_head + self.heads.num_kv_heads))
        )

    def _head(self, token: Value, head: Value) -> Array:
        return self.qkv.at(token).after(head * self.heads.head_dim)

    def _vectors(self, row: Array) -> list[Value]:
        return [load_padded(row, start, count) for start, count in vector_spans(self.heads.head_dim)]
