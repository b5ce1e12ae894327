"""The indexer of sparse attention, which picks the groups of tokens that each query sees.

A *group* is a fixed run of consecutive tokens. Its last token writes the group's one compressed key to the
indexer's own pages, and a query scores only the groups that are complete at its position. So a key that a
rejected draft left behind is overwritten before any query sees it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from corewise._kernels.attention import EncodedRows
from corewise._kernels.attention_layer import (
    AttentionLayer,
    AttentionMetadata,
    AttentionParams,
    AttentionWeights,
    Heads,
)
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import store_first
from corewise._runtime.jit import (
    LANES,
    Array,
    Value,
    constant,
    count_trailing_zeros,
    f32,
    i32,
    i64,
    lanes,
    loop,
    maximum,
    minimum,
    movemask,
    prefetch,
    reduce_sum,
    select,
    splat,
    target,
    var,
    when,
    while_loop,
    zeros,
)
from corewise._runtime.memory import ArraySpec
from corewise._runtime.thread_context import ThreadContext, kernel

MAX_GROUPS = 1 << 21
"""In one sequence. A query's scores must fit in the workspace, and `round_to_int` must read an index."""

_TASK_VECTORS = 32
"""Vectors of keys that one task scores."""


class Sparsity(NamedTuple):
    """A query sees its `top_k` best complete groups, and its own group if that is not complete."""

    group_size: int
    """A divisor of `PAGE_TOKENS`."""
    top_k: int

    @property
    def max_keys(self) -> int:
        """The most keys that a query sees. A query at a lower position than this sees all before it."""
        return (self.top_k + 1) * self.group_size - 1

    @property
    def page_groups(self) -> int:
        return PAGE_TOKENS // self.group_size


def index_layout(format: KVFormat, dim: int, sparsity: Sparsity) -> dict[str, ArraySpec]:
    """The keys of a KV page, cut down to one for each group."""
    vectors, whole = -(-sparsity.page_groups // LANES), format.layout(dim)
    steps, _, line = whole["keys"].shape
    scales = {"key_scales": ArraySpec(f32, (vectors * LANES,))} if "key_scales" in whole else {}
    return scales | {"keys": ArraySpec(whole["keys"].type, (steps, vectors, line))}


@kernel
def top_groups(
    team: ThreadContext,
    out: Array,
    queries: Array,
    means: Array,
    count: Array,
    cache: Page,
    metadata: AttentionMetadata[Array],
    weights: AttentionWeights[Array],
    workspace: Array,
    *,
    heads: Heads,
    format: KVFormat,
    params: AttentionParams,
    sparsity: Sparsity,
) -> None:
    """Fills `out[token, :top_k]` with the indices of the token's best groups, as floats in rising order.

    A group's score is `relu(query · key)`, summed over the heads, and the earlier group wins a tie. A token
    that sees every group gets `range(top_k)`. `means[token]` is the mean of the latest `group_size` raw keys.
    `workspace` is a flat `f32` array, which holds the scores of as many tokens at a time as fit.
    """
    indexer = _Indexer(heads, format, params, queries, cache, metadata, weights, sparsity=sparsity)
    for token in team.parallel_for(count[0]):
        with when(((metadata.positions[token] + 1) % sparsity.group_size).equals(0)):
            indexer.store_group(token, means.at(token))
        for group in loop(sparsity.top_k):
            out[token, group] = group.to(f32)

    most_groups = var(0)
    for token in loop(count[0]):
        most_groups.set(maximum(most_groups, indexer.candidates(token)))
    with when(most_groups > 0):
        stride, task_groups = most_groups + LANES, _TASK_VECTORS * indexer.vector_groups
        capacity = workspace.length // stride
        for round in loop((count[0] + capacity - 1) // capacity):
            first, tokens = round * capacity, minimum(capacity, count[0] - round * capacity)
            team.barrier()
            # Neighbouring tasks score the same keys for neighbouring tokens, so the keys stay in the cache.
            for task in team.parallel_for((most_groups + task_groups - 1) // task_groups * tokens):
                row = task % tokens
                indexer.score(first + row, task // tokens * _TASK_VECTORS, workspace.after(row * stride))
            team.barrier()
            for row in team.parallel_for(tokens):
                with when((groups := indexer.candidates(first + row)) > 0):
                    scores = workspace.after(row * stride).first(groups)
                    _write_top_k(out.at(first + row), scores, sparsity.top_k)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Indexer(AttentionLayer):
    """An attention layer with one key head and no values, whose keys stand for groups."""

    sparsity: Sparsity

    @property
    def vector_groups(self) -> int:
        """The lanes in use in a vector of keys."""
        return min(LANES, self.sparsity.page_groups)

    def candidates(self, token: Value) -> Value:
        """How many groups the token must choose from, or zero if it sees them all."""
        groups = (self.metadata.positions[token] + 1) // self.sparsity.group_size
        return select(groups > self.sparsity.top_k, groups, 0)

    def store_group(self, token: Value, mean: Array) -> None:
        """Writes the key of the group that ends at this token. RoPE places it at the group's first token."""
        position = self.metadata.positions[token] + 1 - self.sparsity.group_size
        key = self.apply_rope(self._normalized("key", mean, self.weights.key_norm), token, position)
        page = self.page(token, position // PAGE_TOKENS, constant(i64, 0))
        self.format.store_key(page, position % PAGE_TOKENS // self.sparsity.group_size, key)

    def score(self, token: Value, first: Value, scores: Array) -> None:
        """Writes `scores[group]` for `_TASK_VECTORS` vectors of keys, from vector `first` of the sequence."""
        vectors = (self.candidates(token) + self.vector_groups - 1) // self.vector_groups
        (height, width), num_heads = target().tile, self.heads.num_heads
        with when(first < vectors):
            queries = EncodedRows(self.format, num_heads, self.heads.padded_dim)
            for head in loop(num_heads):
                queries.store(head, self.format.encode_query(self.query(token, head)))
            for start in loop(minimum(vectors, first + _TASK_VECTORS), start=first, step=width):
                indices = [minimum(start + i, vectors - 1) for i in range(2 * width)]
                keys = [self._keys(token, index) for index in indices]
                totals = [zeros(f32)] * width
                for low in range(0, num_heads, height):
                    heads = range(low, min(low + height, num_heads))
                    for products in self._products(queries, heads, keys[:width], keys[width:]):
                        totals = [a + maximum(b, 0.0) for a, b in zip(totals, products, strict=True)]
                for index, total in zip(indices, totals, strict=False):
                    store_first(scores, index * self.vector_groups, self.vector_groups, total)

    def _keys(self, token: Value, index: Value) -> tuple[Page, Value]:
        """The page that holds a vector of the sequence's keys, and its index there."""
        per_page = self.sparsity.page_groups // self.vector_groups
        return self.page(token, index // per_page, constant(i64, 0)), index % per_page

    def _products(
        self,
        queries: EncodedRows,
        heads: range,
        keys: list[tuple[Page, Value]],
        ahead: list[tuple[Page, Value]],
    ) -> list[list[Value]]:
        """One register tile of `query · key`, `[head, vector of keys]`. Prefetches the keys `ahead`."""
        tile = [[var(splat(queries.starts[head])) for _ in keys] for head in heads]
        for step in loop(queries.steps):
            for page, vector in ahead:
                prefetch(page["keys"].address(step, vector))
            operands = [page["keys"][step, vector, :] for page, vector in keys]
            for head, line in zip(heads, tile, strict=True):
                for sums, operand in zip(line, operands, strict=True):
                    sums.set(self.format.multiply(sums, operand, queries.broadcast(head, step)))
        return [
            [
                self.format.scores(page, vector, sums.get()) * queries.scales[head]
                for sums, (page, vector) in zip(line, keys, strict=True)
            ]
            for head, line in zip(heads, tile, strict=True)
        ]


def _write_top_k(out: Array, scores: Array, top_k: int) -> None:
    """The indices of the highest of more than `top_k` scores, which have a vector of room after them.

    Scores are neither negative nor NaN, so they order as their bits do, and bisection finds the cut.
    """
    scores[lanes(scores.length)] = -1.0

    def bits(start: Value) -> Value:
        return scores[lanes(start)].view(i32)

    def count_above(bound: Value) -> Value:
        counts = var(zeros(i32))
        for start in loop(scores.length, step=LANES):
            counts.set(select(bits(start) > bound, counts + 1, counts))
        return reduce_sum(counts)

    cut = var(constant(i32, 0))
    for place in loop(31):
        higher = cut | (constant(i32, 1 << 30) >> place.to(i32))
        cut.set(select(count_above(higher - 1) >= top_k, higher, cut))
    ties, written = var(top_k - count_above(cut)), var(0)
    for start in loop(scores.length, step=LANES):
        pending = var(movemask(bits(start) >= cut))
        for _ in while_loop(lambda: pending > 0):  # noqa: B023 (the loop is traced once)
            group = start + count_trailing_zeros(pending).to(i64)
            is_tie = scores[group].view(i32).equals(cut)
            with when(~is_tie | (ties > 0)):
                out[written] = group.to(f32)
                written.set(written + 1)
            ties.set(select(is_tie, ties - 1, ties))
            pending.set(pending & (pending - 1))
