"""Paged attention, with RoPE and the KV cache write fused in.

A task is a block of one sequence's tokens and one KV head, with a row for each query head that shares it,
so keys and values are read once per group. Keys are taken a *segment* at a time. Within one this is
SlimAttention: all the scores go into scratch and get a plain softmax. Segments are then folded together, as
in an online softmax. With a single segment for the whole context it is SlimAttention as published.

Segments begin at fixed positions and are folded in order, and a masked key adds exactly zero. So a row's
bits depend neither on its block nor on whether its segments were shared among threads.

A row's result is a vector of its greatest score, a vector whose lanes add up to its total weight, and then
its weighted sum of values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.attention_layer import (
    AttentionLayer,
    AttentionMetadata,
    AttentionParams,
    AttentionWeights,
    Heads,
)
from corewise._kernels.elementwise import soft_cap
from corewise._kernels.kv_formats import KV_FORMATS, PAGE_TOKENS, PAGE_VECTORS, EncodedRow, KVFormat, Page
from corewise._kernels.rows import store_first, vector_spans
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    Array,
    Index,
    Value,
    atomic_add,
    buckets,
    clamp,
    constant,
    exp,
    f32,
    fma,
    i32,
    i64,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    scratch,
    select,
    splat,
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


PEAK, TOTALS, _MIXED = 0, LANES, 2 * LANES
_NEVER = float("-inf")
_FLOATS = KV_FORMATS["fp32"]


@dataclass(frozen=True, eq=False)
class QueryBlock:
    """Consecutive tokens of a sequence, one KV head, and the segments that this thread is to do."""

    kv_head: Value
    first_token: Value
    tokens: Value
    rows: Value
    position: Value
    first_page: Value
    """The first that any of the tokens sees. The block table may have no entry before it."""
    pages: Value
    first_segment: Value
    end_segment: Value

    @classmethod
    def of(
        cls,
        layer: AttentionLayer,
        kv_head: Value,
        first: Value,
        tokens: Value,
        part: Value,
        parts: Value,
        segment_pages: int,
    ) -> "QueryBlock":
        position = layer.metadata.positions[first]
        pages = (position + tokens - 1) // PAGE_TOKENS + 1
        window = layer.params.window
        first_page = maximum(position - window + 1, 0) // PAGE_TOKENS if window else constant(i64, 0)
        lowest = first_page // segment_pages
        segments = (pages + segment_pages - 1) // segment_pages - lowest
        share = lowest + part * segments // parts, lowest + (part + 1) * segments // parts
        return cls(kv_head, first, tokens, tokens * layer.heads.group, position, first_page, pages, *share)

    def each_row(self, heads: Heads) -> Iterator[tuple[Value, Value, Value]]:
        """Each row, with its token and its query head."""
        for row in loop(self.rows):
            yield row, self.first_token + row // heads.group, self.kv_head * heads.group + row % heads.group


def clear_rows(results: Array, rows: Value) -> None:
    for row in loop(rows):
        results[row, lanes(PEAK)] = _NEVER
        for start in range(TOTALS, results.width, LANES):
            results[row, lanes(start)] = 0.0


class _Rows:
    """Encoded rows in scratch, as the broadcast side of a product."""

    def __init__(self, format: KVFormat, capacity: int, length: int) -> None:
        self.format = format
        self.words = scratch(format.word, capacity, length // format.step)
        self.scales = scratch(f32, capacity)
        self.starts = scratch(format.word, capacity)

    def store(self, index: Value, row: EncodedRow) -> None:
        for place, words in enumerate(row.words):
            self.words[index, lanes(place * words.type.lanes, words.type.lanes)] = words
        self.scales[index], self.starts[index] = row.scale, row.start


class Segments:
    """A thread's scratch for blocks of up to `capacity` rows."""

    def __init__(self, layer: AttentionLayer, capacity: int, segment_pages: int) -> None:
        self._layer, self._format, self._segment_pages = layer, layer.format, segment_pages
        self._capacity = capacity
        self._queries = _Rows(layer.format, capacity, layer.heads.padded_dim)
        has_bias = layer.weights.key_bias is not None
        self._float_queries = _Rows(_FLOATS, capacity, layer.heads.padded_dim) if has_bias else None
        self._weights = _Rows(layer.format, capacity, PAGE_TOKENS)
        self.result = scratch(f32, capacity, _MIXED + layer.heads.padded_dim)
        self._scores = scratch(f32, segment_pages, capacity, PAGE_VECTORS, LANES)

    def load_queries(self, block: QueryBlock) -> None:
        for row, token, head in block.each_row(self._layer.heads):
            query = self._layer.query(token, head)
            encoded = self._format.encode_query(query)
            self._queries.store(row, encoded._replace(scale=encoded.scale * self._layer.params.scale))
            if self._float_queries:
                self._float_queries.store(row, _FLOATS.encode_query(query))

    def attend(self, block: QueryBlock, segment: Value, following: QueryBlock) -> Array:
        """Pages lie far apart, so each product fetches a later one's operand: a page's values while its keys
        are scored, and the next segment's keys, be they the `following` block's, while values are mixed.
        """
        first = maximum(segment * self._segment_pages, block.first_page)
        count = minimum(block.pages, (segment + 1) * self._segment_pages) - first
        clear_rows(self.result, block.rows)
        for index in loop(count):
            self._score(block, first + index, self._scores.at(index))
        for row in loop(block.rows):
            self.result[row, lanes(PEAK)] = reduce_max(self.result[row, lanes(PEAK)])

        goes_on = segment + 1 < block.end_segment
        next_first = select(goes_on, segment + 1, following.first_segment) * self._segment_pages
        token, head, lowest, pages = (
            select(goes_on, getattr(block, name), getattr(following, name))
            for name in ("first_token", "kv_head", "first_page", "pages")
        )
        for index in loop(count):
            ahead = self._layer.page(token, clamp(next_first + index, lowest, pages - 1), head)
            self._mix(block, first + index, self._scores.at(index), ahead)
        return self.result

    def _score(self, block: QueryBlock, index: Value, scores: Array) -> None:
        layer, group = self._layer, self._layer.heads.group
        page = layer.page(block.first_token, index, block.kv_head)
        self._score_bias(block, index, scores)

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            own_key = (block.position + row // group - index * PAGE_TOKENS - first * LANES).to(i32)
            peak = self.result[row, lanes(PEAK)]
            for i, vector in enumerate(sums):
                scaled = self._format.scores(page, first + i, vector) * self._queries.scales[row]
                if self._float_queries:
                    scaled = fma(scores[row, first + i, :], layer.params.scale, scaled)
                head = block.kv_head * group + row % group
                scores[row, first + i, :] = masked = _shaped(layer, scaled, head, iota() + i * LANES, own_key)
                peak = maximum(masked, peak)
            self.result[row, lanes(PEAK)] = peak

        self._multiply(self._queries, block.rows, page["keys"], finish, _side(page, "value"))

    def _score_bias(self, block: QueryBlock, index: Value, scores: Array) -> None:
        """Turning a query back by where a page begins makes that page the first, whose bias is at hand."""
        layer, queries = self._layer, self._float_queries
        if queries is None or layer.weights.bias_pages is None:
            return
        turned = _Rows(_FLOATS, self._capacity, layer.heads.padded_dim)
        for row in loop(block.rows):
            query = layer.apply_rope(
                queries.words.at(row), block.first_token, index * PAGE_TOKENS, backwards=True
            )
            turned.store(row, _FLOATS.encode_query(query))

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            for i, vector in enumerate(sums):
                scores[row, first + i, :] = vector

        bias_page = layer.weights.bias_pages.at(layer.rope_stage(block.first_token), block.kv_head)
        self._multiply(turned, block.rows, bias_page, finish, [])

    def _mix(self, block: QueryBlock, index: Value, scores: Array, ahead: Page) -> None:
        page = self._layer.page(block.first_token, index, block.kv_head)
        for row in loop(block.rows):
            peak = self.result[row, lanes(PEAK)]
            weights = [exp(scores[row, vector, :] - peak) for vector in range(PAGE_VECTORS)]
            self.result[row, lanes(TOTALS)] = sum(weights, self.result[row, lanes(TOTALS)])
            self._weights.store(row, self._format.encode_weights(page, weights))

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            scale = self._weights.scales[row]
            for i, vector in enumerate(sums):
                place = row, lanes(_MIXED + (first + i) * LANES)
                self.result[place] = fma(vector.to(f32), scale, self.result[place])

        self._multiply(self._weights, block.rows, page["values"], finish, _side(ahead, "key"))

    def _multiply(
        self,
        rows: _Rows,
        count: Value,
        matrix: Array,
        finish: Callable[[Value, Value, list[Value]], None],
        ahead: list[Array],
    ) -> None:
        """Every row times `matrix[step, vector]`, in tiles. Rows past the last are computed and ignored."""
        tallest, widest = target().tile
        vectors, (step_bytes, vector_bytes, _) = matrix.item_shape[0], matrix.strides
        across = max(size for size in range(1, widest + 1) if vectors % size == 0)
        for array in ahead[:-1]:
            _fetch(array, 0, array.width * array.type.size)
        for first in loop(count, step=tallest):
            for height in buckets(minimum(count - first, tallest), sorted({1, tallest // 2, tallest})):
                for column in loop(vectors, step=across):
                    tile = [
                        [var(splat(rows.starts[first + row])) for _ in range(across)] for row in range(height)
                    ]
                    for step in loop(matrix.length):
                        for bulk in ahead[-1:]:
                            _fetch(bulk, step * step_bytes + column * vector_bytes, across * vector_bytes)
                        operands = [matrix[step, column + i, :] for i in range(across)]
                        for row, line in enumerate(tile):
                            word = splat(rows.words[first + row, step])
                            for sums, operand in zip(line, operands, strict=True):
                                sums.set(rows.format.multiply(sums, operand, word))
                    for row, line in enumerate(tile):
                        finish(first + row, column, [sums.get() for sums in line])


def _shaped(layer: AttentionLayer, scores: Value, head: Value, keys: Value, own_key: Value) -> Value:
    """Scaled scores after the cap, ALiBi and the mask. `own_key` is the query's place among the `keys`."""
    _, window, cap, _ = layer.params
    if cap:
        scores = soft_cap(scores, cap)
    if layer.weights.slopes is not None:
        scores = fma((keys - own_key).to(f32), layer.weights.slopes[head], scores)
    is_seen = (keys <= own_key) & (keys > own_key - window) if window else keys <= own_key
    return select(is_seen, scores, _NEVER)


def _side(page: Page, side: str) -> list[Array]:
    """The arrays of a page's keys, or of its values: any scales, and then the bulk."""
    return [page[name] for name in (f"{side}_scales", f"{side}s") if name in page]


def _fetch(array: Array, start: Index, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        prefetch(array.base, start + offset)
