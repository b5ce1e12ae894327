"""Attention over the groups of tokens that the indexer chose.

A query's groups are gathered into scratch pages, a segment at a time and in rising order, and its unfinished
group comes last. They then form a short sequence that ends at the query, on which ordinary attention runs.
So a row's bits depend only on its groups. A query that sees all of its sequence reads the cache in place.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.attention import SEGMENT_PAGES, QueryBlocks, SplitKVWorkspace, attend, store_all
from corewise._kernels.attention_layer import (
    AttentionLayer,
    AttentionMetadata,
    AttentionParams,
    AttentionWeights,
    Heads,
)
from corewise._kernels.indexer import Sparsity
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._runtime.jit import (
    Array,
    Value,
    constant,
    dense,
    i64,
    lanes,
    loop,
    maximum,
    minimum,
    round_to_int,
    scratch,
    select,
    u8,
    u32,
    var,
    when,
)
from corewise._runtime.memory import ArraySpec
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")


class GatheredRows(NamedTuple, Generic[A]):
    """A step's rows as attention sees them after the gather. The kernel fills these, and all are `i64`."""

    positions: A
    """`[token]`: the query's position among the keys that it sees."""
    blocks: QueryBlocks[A]

    @staticmethod
    def layout(tokens: int) -> dict[str, ArraySpec]:
        shapes = {"positions": (tokens,), "spans": (tokens, 2), "size": (1,), "extremes": (2,)}
        return {name: ArraySpec(i64, shape) for name, shape in shapes.items()}


@kernel
def sparse_attention(
    team: ThreadContext,
    out: Array,
    qkv: Array,
    groups: Array,
    count: Array,
    cache: Page,
    metadata: AttentionMetadata[Array],
    weights: AttentionWeights[Array],
    blocks: QueryBlocks[Array],
    rows: GatheredRows[Array],
    workspace: SplitKVWorkspace[Array],
    *,
    heads: Heads,
    format: KVFormat,
    params: AttentionParams,
    sparsity: Sparsity,
) -> None:
    """`paged_attention`, where `groups` is the result of `top_groups`."""
    layer = AttentionLayer(heads, format, params, qkv, cache, metadata, weights)
    with when(team.index.equals(team.size - 1)):
        _plan_rows(rows, blocks, metadata.positions, sparsity)
    store_all(team, layer, count[0])
    team.barrier()
    gathered = _GatheredLayer(
        *(heads, format, params._replace(qkv_parts="q"), qkv, cache),
        *(metadata._replace(positions=rows.positions), weights),
        source=layer,
        groups=groups,
        sparsity=sparsity,
        segment={
            name: scratch(array.type, SEGMENT_PAGES, *array.item_shape[1:]) for name, array in cache.items()
        },
    )
    attend(team, out, gathered, count, rows.blocks, workspace)


def _plan_rows(
    rows: GatheredRows[Array], blocks: QueryBlocks[Array], positions: Array, sparsity: Sparsity
) -> None:
    """Queries that choose their own keys cannot share a block, so such a block is cut into single tokens."""
    size, longest, furthest = var(0), var(0), var(0)
    for block in loop(blocks.size[0]):
        first, tokens = blocks.spans[block, 0], blocks.spans[block, 1]
        length = select(positions[first + tokens - 1] < sparsity.max_keys, tokens, 1)
        for piece in loop(tokens // length):
            rows.blocks.spans[size, 0], rows.blocks.spans[size, 1] = first + piece, length
            size.set(size + 1)
        longest.set(maximum(longest, length))
        for token in loop(first + tokens, start=first):
            keys = sparsity.top_k * sparsity.group_size + (positions[token] + 1) % sparsity.group_size
            rows.positions[token] = minimum(positions[token], keys - 1)
            furthest.set(maximum(furthest, rows.positions[token]))
    rows.blocks.size[0], rows.blocks.extremes[0], rows.blocks.extremes[1] = size, longest, furthest


@dataclass(frozen=True, eq=False, kw_only=True)
class _GatheredLayer(AttentionLayer):
    """`source`, as if each token's sequence held only the keys that it sees."""

    source: AttentionLayer
    groups: Array
    sparsity: Sparsity
    segment: Page
    """The thread's scratch pages, each array `[SEGMENT_PAGES, ...]`."""

    def query(self, token: Value, head: Value) -> list[Value]:
        return self.source.query(token, head)

    def page(self, token: Value, index: Value, kv_head: Value) -> Page:
        cached, gathered = self.source.page(token, index, kv_head), self._scratch_page(index)
        return {
            name: replace(array, base=select(self._is_sparse(token), gathered[name].base, array.base))
            for name, array in cached.items()
        }

    def load_pages(self, token: Value, first: Value, count: Value, kv_head: Value) -> None:
        """The query's own group also fills the rest of the last page, as masked keys must be finite."""
        (size, top_k), per_page = self.sparsity, self.sparsity.page_groups
        with when(self._is_sparse(token)):
            for place in loop((first + count) * per_page, start=first * per_page):
                chosen = round_to_int(self.groups[token, minimum(place, top_k - 1)]).to(i64)
                group = select(place < top_k, chosen, self.source.metadata.positions[token] // size)
                source = _Slot(self.source.page(token, group // per_page, kv_head), group % per_page * size)
                target = _Slot(self._scratch_page(place // per_page), place % per_page * size)
                _copy_tokens(target, source, size, self.format)

    def _is_sparse(self, token: Value) -> Value:
        return self.source.metadata.positions[token] >= self.sparsity.max_keys

    def _scratch_page(self, index: Value) -> Page:
        return {name: array.at(index % SEGMENT_PAGES) for name, array in self.segment.items()}


class _Slot(NamedTuple):
    """Where a group lies in a page."""

    page: Page
    start: Value

    def tokens(self, name: str, count: int) -> Array:
        """`u8[row, byte]`: `count` tokens of the scales, which are one row, or of the keys, a row a step."""
        array = self.page[name]
        rows, row_bytes = (array.length, array.strides[0]) if array.item_shape else (1, PAGE_TOKENS * 4)
        size = row_bytes // PAGE_TOKENS
        base = dense(array.base, u8, row_bytes).address(self.start * size)
        return Array(base, u8, rows, (count * size,), (row_bytes, 1))


def _copy_tokens(target: _Slot, source: _Slot, count: int, format: KVFormat) -> None:
    """Copies keys and values as they are encoded. Both slots are multiples of `count`, a power of two."""
    for name in (name for name in source.page if name != "values"):
        new, old = target.tokens(name, count), source.tokens(name, count)
        for row in loop(old.length):
            new[row, :] = old[row, :]
    new, old = (slot.page["values"].after(slot.start // format.step) for slot in (target, source))
    if count >= format.step:
        for row in loop(count // format.step):
            for vector in range(old.item_shape[0]):
                new[row, vector, :] = old[row, vector, :]
        return
    # The tokens are only some bytes of each word.
    new_shift, old_shift = ((slot.start % format.step * 8).to(u32) for slot in (target, source))
    mask = constant(u32, (1 << 8 * count) - 1) << new_shift
    for column in loop(old.item_shape[0]):
        place = 0, column, lanes(0)
        moved = old.view(u32)[place] >> old_shift << new_shift
        new.view(u32)[place] = (new.view(u32)[place] & ~mask) | (moved & mask)
