"""Attention over the paged cache, with RoPE and the cache's writes fused in.

A task is a block of one sequence's tokens and one KV head, with a row for each query head that shares it,
so keys and values are read once per group. Keys are taken a *segment* at a time. Within one this is
SlimAttention: all the scores go into scratch and get a plain softmax. Segments are then folded together, as
in an online softmax. With a single segment for the whole context it is SlimAttention as published.

Segments begin at fixed positions and are folded in order, and a masked key adds exactly zero. So a row's
bits depend neither on its block nor on whether its segments were shared among threads.
"""

from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.attention_layer import (
    AttentionLayer,
    AttentionMetadata,
    AttentionParams,
    AttentionWeights,
    Heads,
)
from corewise._kernels.attention_segment import PEAK, TOTALS, QueryBlock, Segments, clear_rows
from corewise._kernels.kv_formats import PAGE_TOKENS, KVFormat, Page
from corewise._kernels.rows import store_first, vector_spans
from corewise._runtime.jit import (
    LANES,
    Array,
    Value,
    atomic_add,
    exp,
    f32,
    fma,
    i64,
    lanes,
    loop,
    maximum,
    minimum,
    reduce_sum,
    scratch,
    select,
    target,
    var,
    when,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

SEGMENT_PAGES = 4

_BLOCK_ROWS = 24
"""Query rows that share one pass over the keys."""

_TASKS_PER_THREAD = 4
"""With fewer tasks than this, each is cut into parts along its keys."""

_SHARED_FLOATS = 1 << 22


def block_tokens(heads: Heads) -> int:
    """The most tokens that a block may hold."""
    return max(1, _BLOCK_ROWS // heads.group)


class QueryBlocks(NamedTuple, Generic[A]):
    """A step's blocks. All are `i64`."""

    spans: A
    """`[block, (first token, token count)]`"""
    size: A
    """How many blocks there are."""
    extremes: A
    """The most tokens that any sequence has in the step, and the greatest position."""


class SplitKVWorkspace(NamedTuple, Generic[A]):
    """Where the threads that share a task leave its segments. Its size is fixed, whatever the context."""

    results: A
    arrivals: A


def split_kv_layout(threads: int) -> dict[str, ArraySpec]:
    return {
        "results": ArraySpec(f32, (_SHARED_FLOATS,)),
        "arrivals": ArraySpec(i64, (_TASKS_PER_THREAD * threads, 8)),
    }


@kernel
def paged_attention(
    team: ThreadContext,
    out: Array,
    qkv: Array,
    count: Array,
    cache: Page,
    metadata: AttentionMetadata[Array],
    weights: AttentionWeights[Array],
    blocks: QueryBlocks[Array],
    workspace: SplitKVWorkspace[Array],
    *,
    heads: Heads,
    format: KVFormat,
    params: AttentionParams,
    segment_pages: int = SEGMENT_PAGES,
) -> None:
    """Stores the keys and values of `count[0]` tokens, and gives each token its causal attention."""
    layer = AttentionLayer(heads, format, params, qkv, cache, metadata, weights)
    # Where each sequence is one block, only a token's own task reads what it stores, and needs no barrier.
    longest_span, segment_keys = blocks.extremes[0], segment_pages * PAGE_TOKENS
    with when(longest_span > block_tokens(heads)):
        # Neighbouring tokens share words, so heads are the tasks.
        for kv_head in team.parallel_for(heads.num_kv_heads):
            for token in loop(count[0]):
                layer.store(token, kv_head)
        team.barrier()

    capacity = round_up(block_tokens(heads) * heads.group, target().tile[0])
    segments = Segments(layer, capacity, segment_pages)
    running = scratch(f32, capacity, segments.result.width)
    tasks, most_segments = heads.num_kv_heads * blocks.size[0], blocks.extremes[1] // segment_keys + 1
    if params.window:
        most_segments = minimum(most_segments, (params.window + block_tokens(heads)) // segment_keys + 2)
    result_floats = minimum(longest_span, block_tokens(heads)) * heads.group * running.width
    wanted_parts = minimum((_TASKS_PER_THREAD * team.size + tasks - 1) // tasks, most_segments)
    may_share = (team.size > 1) & (tasks * most_segments * result_floats <= workspace.results.length)
    parts = select(may_share, wanted_parts, 1)

    def block_of(job: Value) -> QueryBlock:
        task, part = job // parts, job % parts
        first, tokens = (blocks.spans[task % blocks.size[0], i] for i in range(2))
        return QueryBlock.of(layer, task // blocks.size[0], first, tokens, part, parts, segment_pages)

    for job in team.parallel_for(tasks * parts):
        block, following = block_of(job), block_of(minimum(job + 1, tasks * parts - 1))
        task, lowest = job // parts, block.first_page // segment_pages

        def shared(segment: Value, start: Value = task * most_segments - lowest) -> Array:
            return workspace.results.after((start + segment) * result_floats).as_rows(running.width)

        with when(longest_span <= block_tokens(heads)):
            for token in loop(block.first_token + block.tokens, start=block.first_token):
                segment = metadata.positions[token] // segment_keys
                with when((segment >= block.first_segment) & (segment < block.end_segment)):
                    layer.store(token, block.kv_head)
        segments.load_queries(block)
        clear_rows(running, block.rows)
        for segment in loop(block.end_segment, start=block.first_segment):
            result = segments.attend(block, segment, following)
            with when(parts.equals(1)):
                _fold(running, result, block.rows)
            with when(parts > 1):
                _copy(shared(segment), result, block.rows)

        is_last = var(parts.equals(1))
        with when(parts > 1):
            is_last.set(atomic_add(workspace.arrivals.address(task), 1).equals(parts - 1))
            with when(is_last.get()):
                workspace.arrivals[task, 0] = 0
                for segment in loop((block.pages + segment_pages - 1) // segment_pages, start=lowest):
                    _fold(running, shared(segment), block.rows)
        with when(is_last.get()):
            _write(out, running, block, heads, weights.sinks)


def _copy(out: Array, result: Array, rows: Value) -> None:
    for row in loop(rows):
        for start in range(0, result.width, LANES):
            out[row, lanes(start)] = result[row, lanes(start)]


def _fold(running: Array, result: Array, rows: Value) -> None:
    for row in loop(rows):
        old_peak, new_peak = running[row, lanes(PEAK)], result[row, lanes(PEAK)]
        running[row, lanes(PEAK)] = peak = maximum(new_peak, old_peak)
        old_share, new_share = exp(old_peak - peak), exp(new_peak - peak)
        for start in range(TOTALS, result.width, LANES):
            running[row, lanes(start)] = fma(
                running[row, lanes(start)], old_share, result[row, lanes(start)] * new_share
            )


def _write(out: Array, running: Array, block: QueryBlock, heads: Heads, sinks: Array | None) -> None:
    for row, token, head in block.each_row(heads):
        weight = reduce_sum(running[row, lanes(TOTALS)])
        inverse = 1.0 / (weight if sinks is None else weight + exp(sinks[head] - running[row, PEAK]))
        for start, count in vector_spans(heads.head_dim):
            mixed = running[row, lanes(TOTALS + LANES + start)] * inverse
            store_first(out.at(token), head * heads.head_dim + start, count, mixed)
