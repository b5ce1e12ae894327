"""A layer's attention heads: where they lie in the QKV product, their RoPE, and their way into the cache."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from corewise._jit import LANES, Array, Index, Value, f32, loop, scratch, when
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import load_padded, spans, store_first, vector_spans
from corewise._runtime import Member, kernel, round_up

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

    def vectors(self, qkv: Array, token: Value, head: Index, angles: Array | None) -> list[Value]:
        """A head's vectors, turned by RoPE if there are `angles`: `[cosines or sines, head_dim / 2]`."""
        source, half = qkv.at(token).after(head * self.head_dim), self.head_dim // 2
        if angles is not None:
            turned = scratch(f32, self.padded_dim)
            for start, count in spans(half):
                a, b = load_padded(source, start, count), load_padded(source, half + start, count)
                cos, sin = load_padded(angles.at(0), start, count), load_padded(angles.at(1), start, count)
                store_first(turned, start, count, a * cos - b * sin)
                store_first(turned, half + start, count, b * cos + a * sin)
            source = turned
        return [load_padded(source, start, count) for start, count in vector_spans(self.head_dim)]


class Placement(NamedTuple, Generic[A]):
    """Where a step's tokens stand in their sequences. All are `i64`."""

    positions: A
    """`[token]`"""
    table_starts: A
    """`[token]`: where the pages of the token's sequence begin in `block_table`."""
    block_table: A


def page_of(cache: Page, placement: Placement[Array], token: Value, index: Value, head: Value) -> Page:
    """A head's part of the `index`-th page of a token's sequence. `cache` is `[page, head, ...]`."""
    page = placement.block_table[placement.table_starts[token] + index]
    return {name: array.at(page, head) for name, array in cache.items()}


@kernel
def store_kv(
    team: Member,
    cache: Page,
    qkv: Array,
    count: Array,
    placement: Placement[Array],
    angles: Array,
    *,
    heads: Heads,
    format: KVFormat,
) -> None:
    """Writes each token's keys, turned by `angles[position]`, and its values into its page."""
    # Neighbouring tokens share words of a page, so one thread writes all of a head's keys, or values.
    for task in team.split(2 * heads.num_kv_heads):
        head = task // 2
        for token in loop(count[0]):
            position = placement.positions[token]
            page, slot = (
                page_of(cache, placement, token, position // PAGE_TOKENS, head),
                position % PAGE_TOKENS,
            )
            with when((task % 2).equals(0)):
                format.store_key(
                    page, slot, heads.vectors(qkv, token, heads.num_heads + head, angles.at(position))
                )
            with when((task % 2).equals(1)):
                value_head = heads.num_heads + heads.num_kv_heads + head
                format.store_value(page, slot, heads.vectors(qkv, token, value_head, None))
