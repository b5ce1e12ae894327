"""Paged attention, with RoPE and the KV cache write fused in.

A task is a *query block* of one sequence and one KV head, with a row for each token and each query head of
the GQA group, so K and V are read once per group. A group too large for one block is cut into *slices*.

Keys are taken a *segment* at a time. Within a segment this is SlimAttention: all scores go to scratch and get
a plain softmax. Across segments it is an online softmax. When tasks are too few for the threads, a task's
segments are divided among them (split-KV).

Segments begin at fixed positions and are merged in order, and a masked key adds exactly zero. So a row's bits
depend neither on its block nor on the split.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from corewise._kernels.rows import spans, store_first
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
    while_loop,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

SEGMENT_PAGES = 4
"""KV pages in a segment."""

_BLOCK_ROWS = 24
"""Query rows that share one pass over the keys."""

_TASKS_PER_THREAD = 4
"""With fewer tasks per thread than this, split-KV makes up the number."""

_WORKSPACE_FLOATS = 1 << 22

_MAX, _SUM, _OUTPUT = 0, LANES, 2 * LANES
"""Offsets in a row's softmax state: a vector of its maximum score, a vector whose lanes add up to the
denominator, and its unnormalised output of `padded_dim` floats."""
_NEG_INF = float("-inf")
_FP32_KV = KV_FORMATS["fp32"]


def block_tokens(heads: Heads) -> int:
    """The most tokens in a query block."""
    return max(1, _BLOCK_ROWS // heads.group)


def _group_slices(heads: Heads) -> tuple[int, int]:
    """How many tasks share a GQA group, and the most query heads that one has."""
    slices = -(-heads.group // _BLOCK_ROWS)
    return slices, -(-heads.group // slices)


class QueryBlocks(NamedTuple, Generic[A]):
    """A step's query blocks. All are `i64`."""

    spans: A
    """`[block, (first token, token count)]`"""
    size: A
    """`[1]`: the number of blocks."""
    extremes: A
    """`[2]`: the step's longest query in tokens, and its greatest position."""


class SplitKVWorkspace(NamedTuple, Generic[A]):
    """Where the threads that split a task leave their partial results. It does not grow with the context."""

    results: A
    """`f32`, flattened from `[task, segment, row, softmax state]`."""
    arrivals: A
    """`i64[task, 0]`: how many splits have finished."""


def split_kv_layout(threads: int) -> dict[str, ArraySpec]:
    return {
        "results": ArraySpec(f32, (_WORKSPACE_FLOATS,)),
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
) -> None:
    """Writes the keys and values of `count[0]` tokens to the cache, and computes their causal attention.

    `qkv` is `f32[token, all heads * head_dim]` as `Heads` describes, and `out` has the query heads only.
    """
    layer = AttentionLayer(heads, format, params, qkv, cache, metadata, weights)
    attend(team, out, layer, count, blocks, workspace)


def attend(
    team: ThreadContext,
    out: Array,
    layer: AttentionLayer,
    count: Array,
    blocks: QueryBlocks[Array],
    workspace: SplitKVWorkspace[Array],
) -> None:
    """The body of `paged_attention`, for any kind of `layer`."""
    heads, params, (slices, slice_heads) = layer.heads, layer.params, _group_slices(layer.heads)
    max_query_len, segment_keys = blocks.extremes[0], SEGMENT_PAGES * PAGE_TOKENS
    # If only one task reads each new key, as in decode, that task writes it, with no barrier.
    writes, max_unshared_len = "k" in params.qkv_parts, block_tokens(heads) if slices == 1 else 0
    if writes:
        with when(max_query_len > max_unshared_len):
            store_all(team, layer, count[0])
            team.barrier()

    capacity = round_up(block_tokens(heads) * slice_heads, target().tile[0])
    segments = _SegmentAttention(layer, capacity)
    running = scratch(f32, capacity, segments.result.width)
    tasks = heads.num_kv_heads * slices * blocks.size[0]
    max_segments = blocks.extremes[1] // segment_keys + 1
    if params.window:
        queries = block_tokens(heads) + (0 if layer.metadata.last_keys is None else max_query_len)
        max_segments = minimum(max_segments, (params.window + queries) // segment_keys + 2)
    result_floats = minimum(max_query_len, block_tokens(heads)) * slice_heads * running.width
    wanted_splits = minimum((_TASKS_PER_THREAD * team.size + tasks - 1) // maximum(tasks, 1), max_segments)
    may_split = (team.size > 1) & (tasks * max_segments * result_floats <= workspace.results.length)
    splits = select(may_split, wanted_splits, 1)

    def query_block(job: Value) -> _QueryBlock:
        task, split = job // splits, job % splits
        first, tokens = (blocks.spans[task % blocks.size[0], i] for i in range(2))
        return _QueryBlock.of(layer, task // blocks.size[0], first, tokens, split, splits)

    for job in team.parallel_for(tasks * splits):
        block, next_block = query_block(job), query_block(minimum(job + 1, tasks * splits - 1))
        task, lowest = job // splits, block.first_page // SEGMENT_PAGES

        def workspace_slot(segment: Value, start: Value = task * max_segments - lowest) -> Array:
            return workspace.results.after((start + segment) * result_floats).as_rows(running.width)

        if writes and max_unshared_len:
            with when(max_query_len <= max_unshared_len):
                for token in loop(block.first_token + block.tokens, start=block.first_token):
                    segment = layer.metadata.positions[token] // segment_keys
                    with when((segment >= block.first_segment) & (segment < block.end_segment)):
                        layer.store(token, block.kv_head)
        segments.load_queries(block, out)
        _clear_state(running, block.rows)
        for segment in loop(block.end_segment, start=block.first_segment):
            result = segments.attend(block, segment, next_block)
            with when(splits.equals(1)):
                _merge_state(running, result, block.rows)
            with when(splits > 1):
                _copy_state(workspace_slot(segment), result, block.rows)

        # Under split-KV, the last thread to finish merges the segments, in order.
        is_last = var(splits.equals(1))
        with when(splits > 1):
            is_last.set(atomic_add(workspace.arrivals.address(task), 1).equals(splits - 1))
            with when(is_last.get()):
                workspace.arrivals[task, 0] = 0
                for segment in loop((block.pages + SEGMENT_PAGES - 1) // SEGMENT_PAGES, start=lowest):
                    _merge_state(running, workspace_slot(segment), block.rows)
        with when(is_last.get()):
            _write_output(out, running, block, layer)


def store_all(team: ThreadContext, layer: AttentionLayer, tokens: Value) -> None:
    """Writes the step's keys and values. Each task has one KV head and about `LANES` tokens.

    The tokens of one vector of a page share words and cache lines, so they stay in one task.
    """
    heads, positions, runs = layer.heads, layer.metadata.positions, (tokens + LANES - 1) // LANES

    def run_start(run: Value) -> Value:
        token = var(minimum(run * LANES, tokens))

        def follows_in_vector() -> Value:
            own, before = (positions[clamp(token - back, 0, tokens - 1)] for back in (0, 1))
            return own.equals(before + 1) & (own % LANES > 0)

        for _ in while_loop(follows_in_vector):
            token.set(token + 1)
        return token.get()

    for task in team.parallel_for(heads.num_kv_heads * runs):
        for token in loop(run_start(task % runs + 1), start=run_start(task % runs)):
            for part in range(len(layer.params.qkv_parts) - 1):
                layer.prefetch(token + 4, heads.num_heads + part * heads.num_kv_heads + task // runs)
            layer.store(token, task // runs)


def _clear_state(results: Array, rows: Value) -> None:
    for row in loop(rows):
        results[row, lanes(_MAX)] = _NEG_INF
        for start in loop(results.width, start=_SUM, step=LANES):
            results[row, lanes(start)] = 0.0


def _copy_state(out: Array, result: Array, rows: Value) -> None:
    for row in loop(rows):
        for start in loop(result.width, step=LANES):
            out[row, lanes(start)] = result[row, lanes(start)]


def _merge_state(running: Array, result: Array, rows: Value) -> None:
    """The online softmax's step: rescales both states to their joint maximum and adds them."""
    for row in loop(rows):
        old_max, new_max = running[row, lanes(_MAX)], result[row, lanes(_MAX)]
        running[row, lanes(_MAX)] = row_max = maximum(new_max, old_max)
        old_scale, new_scale = exp(old_max - row_max), exp(new_max - row_max)
        for start in loop(result.width, start=_SUM, step=LANES):
            running[row, lanes(start)] = fma(
                running[row, lanes(start)], old_scale, result[row, lanes(start)] * new_scale
            )


def _write_output(out: Array, running: Array, block: "_QueryBlock", layer: AttentionLayer) -> None:
    """Divides by the softmax's denominator, which includes the head's attention sink if it has one."""
    heads, sinks = layer.heads, layer.weights.sinks
    for row, token, head in block.each_row(heads):
        layer.finish_output(running.at(row).after(_OUTPUT))
        denominator = reduce_sum(running[row, lanes(_SUM)])
        reciprocal = 1.0 / (
            denominator if sinks is None else denominator + exp(sinks[head] - running[row, _MAX])
        )
        for start, count in spans(heads.head_dim):
            output = running[row, lanes(_OUTPUT + start)] * reciprocal
            store_first(out.at(token), head * heads.head_dim + start, count, output)


@dataclass(frozen=True, eq=False)
class _QueryBlock:
    """Consecutive tokens of a sequence, a slice of one GQA group, and this thread's range of segments."""

    kv_head: Value
    first_head: Value
    first_token: Value
    tokens: Value
    rows: Value
    position: Value
    """Of the first token."""
    first_page: Value
    """The first logical page in any token's window. The block table may have no entry before it."""
    pages: Value
    first_segment: Value
    end_segment: Value

    @classmethod
    def of(
        cls,
        layer: AttentionLayer,
        head_slice: Value,
        first: Value,
        tokens: Value,
        split: Value,
        splits: Value,
    ) -> "_QueryBlock":
        position = layer.metadata.positions[first]
        pages = layer.last_key(first + tokens - 1) // PAGE_TOKENS + 1
        window = layer.params.window
        first_page = maximum(position - window + 1, 0) // PAGE_TOKENS if window else constant(i64, 0)
        lowest = first_page // SEGMENT_PAGES
        segments = (pages + SEGMENT_PAGES - 1) // SEGMENT_PAGES - lowest
        own_segments = lowest + split * segments // splits, lowest + (split + 1) * segments // splits
        group, (slices, slice_heads) = layer.heads.group, _group_slices(layer.heads)
        kv_head, skipped = head_slice // slices, head_slice % slices * slice_heads
        rows = tokens * minimum(group - skipped, slice_heads)  # a block of a cut group has one token
        return cls(
            kv_head,
            kv_head * group + skipped,
            first,
            tokens,
            rows,
            position,
            first_page,
            pages,
            *own_segments,
        )

    def each_row(self, heads: Heads) -> Iterator[tuple[Value, Value, Value]]:
        """Yields `(row, token, query head)`."""
        for row in loop(self.rows):
            yield row, self.first_token + row // heads.group, self.first_head + row % heads.group


class EncodedRows:
    """Queries or probabilities in scratch, encoded as the broadcast operand of a product."""

    def __init__(self, format: KVFormat, capacity: int, length: int) -> None:
        self.format = format
        self.steps = length // format.step
        self.planes = [scratch(format.word, capacity, self.steps) for _ in range(format.planes())]
        self.scales = scratch(f32, capacity)
        self.starts = scratch(format.word, capacity)

    def store(self, index: Value, row: EncodedRow) -> None:
        for place, words in enumerate(row.words):
            for plane, part in zip(self.planes, self.format.split(words, row.is_signed), strict=True):
                plane[index, lanes(place * words.type.lanes, words.type.lanes)] = part
        self.scales[index], self.starts[index] = row.scale, row.start

    def broadcast(self, index: Index, step: Value) -> list[Value]:
        return [splat(plane[index, step]) for plane in self.planes]


class _SegmentAttention:
    """Attention of a query block over one segment, with scratch for up to `capacity` rows."""

    def __init__(self, layer: AttentionLayer, capacity: int) -> None:
        self._layer, self._format = layer, layer.format
        self._capacity = capacity
        self._queries = EncodedRows(layer.format, capacity, layer.heads.padded_dim)
        self._float_queries = EncodedRows(_FP32_KV, capacity, layer.float_dim) if layer.float_dim else None
        self._probabilities = EncodedRows(layer.format, capacity, PAGE_TOKENS)
        self.result = scratch(f32, capacity, _OUTPUT + layer.heads.padded_dim)
        self._scores = scratch(f32, SEGMENT_PAGES, capacity, PAGE_VECTORS, LANES)

    def load_queries(self, block: _QueryBlock, out: Array) -> None:
        """Also prefetches the block's part of `out`, and the next block's queries."""
        head_bytes = self._layer.heads.head_dim * f32.size
        for row, token, head in block.each_row(self._layer.heads):
            self._layer.prefetch(token + block.tokens, head)
            for offset in range(0, head_bytes, CACHE_LINE):
                prefetch(out.address(token), head * head_bytes + offset, level=2)
            encoded = self._format.encode_query(self._layer.query(token, head))
            self._queries.store(row, encoded._replace(scale=encoded.scale * self._layer.params.scale))
            if self._float_queries:
                self._float_queries.store(row, _FP32_KV.encode_query(self._layer.float_query(token, head)))

    def attend(self, block: _QueryBlock, segment: Value, next_block: _QueryBlock) -> Array:
        """Returns the segment's softmax state, `f32[row, state]`.

        Pages lie too far apart for the hardware prefetcher. So each product prefetches for the next one:
        the segment's keys, then its values, and then the next segment's keys, which may be `next_block`'s.
        """
        first = maximum(segment * SEGMENT_PAGES, block.first_page)
        count = minimum(block.pages, (segment + 1) * SEGMENT_PAGES) - first
        self._layer.load_pages(block.first_token, first, count, block.kv_head)
        _clear_state(self.result, block.rows)

        def arrays(index: Value, side: str) -> list[Array]:
            page = self._layer.page(block.first_token, first + select(index < count, index, 0), block.kv_head)
            return _page_arrays(page, side) or _page_arrays(page, "key")  # a latent is its own value

        for index in loop(count):
            ahead = _either(index + 1 < count, arrays(index + 1, "key"), arrays(index + 1, "value"))
            self._score(block, first + index, self._scores.at(index), ahead)
        for row in loop(block.rows):
            self.result[row, lanes(_MAX)] = reduce_max(self.result[row, lanes(_MAX)])

        has_next = segment + 1 < block.end_segment
        next_first = select(has_next, segment + 1, next_block.first_segment) * SEGMENT_PAGES
        token, head, lowest, pages = (
            select(has_next, getattr(block, name), getattr(next_block, name))
            for name in ("first_token", "kv_head", "first_page", "pages")
        )
        next_keys = _page_arrays(self._layer.page(token, clamp(next_first, lowest, pages - 1), head), "key")
        for index in loop(count):
            ahead = _either(index + 1 < count, arrays(index + 1, "value"), next_keys)
            self._accumulate_values(block, first + index, self._scores.at(index), ahead)
        return self.result

    def _score(self, block: _QueryBlock, index: Value, scores: Array, ahead: list[Array]) -> None:
        """Q·K for logical page `index`, into `scores[row, vector, lane]`. Updates each row's maximum."""
        layer, group = self._layer, self._layer.heads.group
        page = layer.page(block.first_token, index, block.kv_head)
        if self._float_queries:
            self._score_in_floats(block, index, self._float_queries, scores)

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            origin = index * PAGE_TOKENS + first * LANES
            query_position = last_key = (block.position + row // group - origin).to(i32)
            if layer.metadata.last_keys is not None:
                last_key = (layer.last_key(block.first_token + row // group) - origin).to(i32)
            row_max = self.result[row, lanes(_MAX)]
            for i, vector in enumerate(sums):
                scaled = self._format.scores(page, first + i, vector) * self._queries.scales[row]
                if self._float_queries:
                    scaled = fma(scores[row, first + i, :], layer.params.scale, scaled)
                head = block.first_head + row % group
                scores[row, first + i, :] = masked = _masked_scores(
                    layer, scaled, head, iota() + i * LANES, query_position, last_key
                )
                row_max = maximum(masked, row_max)
            self.result[row, lanes(_MAX)] = row_max

        self._multiply(self._queries, block.rows, page["keys"], finish, ahead)

    def _score_in_floats(self, block: _QueryBlock, index: Value, queries: EncodedRows, scores: Array) -> None:
        """Scores what eight bits cannot hold: latent attention's RoPE keys, or a large key bias.

        RoPE is relative, so a query rotated back by the page's first position can use the bias page, which is
        precomputed for positions 0 to 63.
        """
        layer = self._layer

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            for i, vector in enumerate(sums):
                scores[row, first + i, :] = vector

        if layer.weights.bias_pages is None:
            rope_keys = layer.page(block.first_token, index, block.kv_head)["rope_keys"]
            self._multiply(queries, block.rows, rope_keys, finish, [])
            return
        rotated = EncodedRows(_FP32_KV, self._capacity, layer.heads.padded_dim)
        for row in loop(block.rows):
            query = layer.apply_rope(
                queries.planes[0].at(row), block.first_token, index * PAGE_TOKENS, inverse=True
            )
            rotated.store(row, _FP32_KV.encode_query(query))
        bias_page = layer.weights.bias_pages.at(layer.rope_stage(block.first_token), block.kv_head)
        self._multiply(rotated, block.rows, bias_page, finish, [])

    def _accumulate_values(self, block: _QueryBlock, index: Value, scores: Array, ahead: list[Array]) -> None:
        """P·V for logical page `index`."""
        page = self._layer.values(self._layer.page(block.first_token, index, block.kv_head))
        for row in loop(block.rows):
            row_max = self.result[row, lanes(_MAX)]
            probabilities = [self._format.exp(scores[row, i, :] - row_max) for i in range(PAGE_VECTORS)]
            self.result[row, lanes(_SUM)] = sum(probabilities, self.result[row, lanes(_SUM)])
            self._probabilities.store(row, self._format.encode_probabilities(page, probabilities))

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            scale = self._probabilities.scales[row]
            for i, vector in enumerate(sums):
                place = row, lanes(_OUTPUT + (first + i) * LANES)
                self.result[place] = fma(vector.to(f32), scale, self.result[place])

        self._multiply(self._probabilities, block.rows, page["values"], finish, ahead)

    def _multiply(
        self,
        rows: EncodedRows,
        count: Value,
        matrix: Array,
        finish: Callable[[Value, Value, list[Value]], None],
        ahead: list[Array],
    ) -> None:
        """`rows @ matrix[step, vector]`, in register tiles. Rows past `count` are computed and ignored.

        `finish(row, first vector, sums)` receives each row of a tile. The arrays in `ahead` are prefetched.
        """
        max_height, max_vectors = target().tile
        vectors, vector_bytes = matrix.item_shape[0], matrix.strides[1]
        tile_vectors = max(size for size in range(1, max_vectors + 1) if vectors % size == 0)
        for array in ahead[:-1]:
            _prefetch(array, 0, array.width * array.type.size)
        for first in loop(count, step=max_height):
            for height in buckets(
                minimum(count - first, max_height), sorted({1, max_height // 2, max_height})
            ):
                for column in loop(vectors, step=tile_vectors):
                    tile = [
                        [var(splat(rows.starts[first + row])) for _ in range(tile_vectors)]
                        for row in range(height)
                    ]
                    for step in loop(matrix.length):
                        for bulk in ahead[-1:]:  # in rising order, which the hardware prefetcher then joins
                            done = column * matrix.length + step * tile_vectors
                            _prefetch(bulk, done * vector_bytes, tile_vectors * vector_bytes)
                        operands = [matrix[step, column + i, :] for i in range(tile_vectors)]
                        for row, line in enumerate(tile):
                            words = rows.broadcast(first + row, step)
                            for sums, operand in zip(line, operands, strict=True):
                                sums.set(rows.format.multiply(sums, operand, words))
                    for row, line in enumerate(tile):
                        finish(first + row, column, [sums.get() for sums in line])


def _masked_scores(
    layer: AttentionLayer, scores: Value, head: Value, keys: Value, query: Value, last_key: Value
) -> Value:
    """Applies the soft cap, ALiBi and the causal and window masks. The last three are positions."""
    window, cap = layer.params.window, layer.params.soft_cap
    if cap:
        scores = soft_cap(scores, cap)
    if layer.weights.slopes is not None:
        scores = fma((keys - query).to(f32), layer.weights.slopes[head], scores)
    is_visible = (keys <= last_key) & (keys > query - window) if window else keys <= last_key
    return select(is_visible, scores, _NEG_INF)


def _page_arrays(page: Page, side: str) -> list[Array]:
    """A page's arrays for `side`, which is "key" or "value": any scales, and then the data."""
    return [page[name] for name in (f"{side}_scales", f"{side}s") if name in page]


def _either(condition: Value, if_true: list[Array], if_false: list[Array]) -> list[Array]:
    """Of arrays with equal sizes in bytes."""
    return [
        replace(a, base=select(condition, a.base, b.base)) for a, b in zip(if_true, if_false, strict=True)
    ]


def _prefetch(array: Array, start: Index, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        prefetch(array.base, start + offset)
