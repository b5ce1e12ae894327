"""SlimAttention of a block of query rows over one segment of keys.

A row's result is a vector of its greatest score, a vector whose lanes add up to its total weight, and then
its weighted sum of values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from corewise._jit import (
    LANES,
    LINE,
    Array,
    Index,
    Value,
    buckets,
    exp,
    f32,
    fma,
    i32,
    iota,
    lanes,
    largest,
    loop,
    maximum,
    minimum,
    prefetch,
    scratch,
    select,
    splat,
    target,
    var,
)
from corewise._kernels.heads import Heads, Layer
from corewise._kernels.kv_formats import PAGE_TOKENS, PAGE_VECTORS, KVFormat, Page, Row

PEAK, TOTALS, _MIXED = 0, LANES, 2 * LANES
_NEVER = float("-inf")


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive tokens of a sequence, one KV head, and the segments that this thread is to do."""

    kv_head: Value
    first_token: Value
    tokens: Value
    rows: Value
    position: Value
    pages: Value
    first_segment: Value
    end_segment: Value

    @classmethod
    def of(
        cls,
        layer: Layer,
        kv_head: Value,
        first: Value,
        tokens: Value,
        part: Value,
        parts: Value,
        segment_pages: int,
    ) -> "Block":
        position = layer.placement.positions[first]
        pages = (position + tokens - 1) // PAGE_TOKENS + 1
        segments = (pages + segment_pages - 1) // segment_pages
        share = part * segments // parts, (part + 1) * segments // parts
        return cls(kv_head, first, tokens, tokens * layer.heads.group, position, pages, *share)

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
        self.words = scratch(format.word, capacity, length // format.step)
        self.scales = scratch(f32, capacity)
        self.starts = scratch(format.word, capacity)

    def store(self, index: Value, row: Row) -> None:
        for place, words in enumerate(row.words):
            self.words[index, lanes(place * words.type.lanes, words.type.lanes)] = words
        self.scales[index], self.starts[index] = row.scale, row.start


class Segments:
    """A thread's scratch for blocks of up to `capacity` rows."""

    def __init__(self, layer: Layer, capacity: int, segment_pages: int) -> None:
        self._layer, self._format, self._segment_pages = layer, layer.format, segment_pages
        self._queries = _Rows(layer.format, capacity, layer.heads.padded_dim)
        self._weights = _Rows(layer.format, capacity, PAGE_TOKENS)
        self.result = scratch(f32, capacity, _MIXED + layer.heads.padded_dim)
        self._scores = scratch(f32, segment_pages, capacity, PAGE_VECTORS, LANES)

    def load_queries(self, block: Block, scale: float) -> None:
        for row, token, head in block.each_row(self._layer.heads):
            encoded = self._format.encode_query(self._layer.turned(token, head))
            self._queries.store(row, encoded._replace(scale=encoded.scale * scale))

    def attend(self, block: Block, segment: Value, following: Block) -> Array:
        """Pages lie far apart, so each product fetches a later one's operand: a page's values while its keys
        are scored, and the next segment's keys, be they the `following` block's, while values are mixed.
        """
        first = segment * self._segment_pages
        count = minimum(block.pages - first, self._segment_pages)
        clear_rows(self.result, block.rows)
        for index in loop(count):
            self._score(block, first + index, self._scores.at(index))
        for row in loop(block.rows):
            self.result[row, lanes(PEAK)] = largest(self.result[row, lanes(PEAK)])

        goes_on = segment + 1 < block.end_segment
        next_first = select(goes_on, segment + 1, following.first_segment) * self._segment_pages
        token, head, pages = (
            select(goes_on, getattr(block, name), getattr(following, name))
            for name in ("first_token", "kv_head", "pages")
        )
        for index in loop(count):
            ahead = self._layer.page(token, minimum(next_first + index, pages - 1), head)
            self._mix(block, first + index, self._scores.at(index), ahead)
        return self.result

    def _score(self, block: Block, index: Value, scores: Array) -> None:
        page = self._layer.page(block.first_token, index, block.kv_head)

        def finish(row: Value, first: Value, sums: list[Value]) -> None:
            last_key = (
                block.position + row // self._layer.heads.group - index * PAGE_TOKENS - first * LANES
            ).to(i32)
            peak = self.result[row, lanes(PEAK)]
            for i, vector in enumerate(sums):
                scaled = self._format.scores(page, first + i, vector) * self._queries.scales[row]
                scores[row, first + i, :] = masked = select(iota() + i * LANES <= last_key, scaled, _NEVER)
                peak = maximum(masked, peak)
            self.result[row, lanes(PEAK)] = peak

        self._multiply(self._queries, block.rows, page["keys"], finish, _side(page, "value"))

    def _mix(self, block: Block, index: Value, scores: Array, ahead: Page) -> None:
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
        vectors = matrix.item_shape[0]
        across = max(size for size in range(1, widest + 1) if vectors % size == 0)
        *scales, bulk = ahead
        for array in scales:
            _fetch(array, 0, array.width * array.type.size)
        for first in loop(count, step=tallest):
            for height in buckets(minimum(count - first, tallest), sorted({1, tallest // 2, tallest})):
                for column in loop(vectors, step=across):
                    tile = [
                        [var(splat(rows.starts[first + row])) for _ in range(across)] for row in range(height)
                    ]
                    for step in loop(matrix.length):
                        _fetch(
                            bulk,
                            step * matrix.strides[0] + column * matrix.strides[1],
                            across * matrix.strides[1],
                        )
                        operands = [matrix[step, column + i, :] for i in range(across)]
                        for row, line in enumerate(tile):
                            word = splat(rows.words[first + row, step])
                            for sums, operand in zip(line, operands, strict=True):
                                sums.set(self._format.multiply(sums, operand, word))
                    for row, line in enumerate(tile):
                        finish(first + row, column, [sums.get() for sums in line])


def _side(page: Page, side: str) -> list[Array]:
    """The arrays of a page's keys, or of its values: any scales, and then the bulk."""
    return [page[name] for name in (f"{side}_scales", f"{side}s") if name in page]


def _fetch(array: Array, start: Index, size: int) -> None:
    for offset in range(0, size, LINE):
        prefetch(array.base, start + offset)
