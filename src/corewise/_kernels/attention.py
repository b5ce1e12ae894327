"""SlimAttention over the paged cache.

Only the query axis is split. A task is a block of one sequence's tokens and one KV head, with a row for
each query head that shares it, so keys and values are read once per group. The rows' scores against all
their keys go into the thread's scratch, and each row gets a plain softmax: no running maximum, no rescaling.

Pages begin at fixed positions and are summed in order, and a masked key adds exactly zero, so a row's
result does not depend on the block that it is computed in.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from corewise._jit import (
    LANES,
    LINE,
    Array,
    Index,
    Value,
    Var,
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
    total,
    var,
)
from corewise._kernels.heads import Heads, Placement, page_of
from corewise._kernels.kv_formats import PAGE_TOKENS, PAGE_VECTORS, KVFormat, Page, Row
from corewise._kernels.rows import store_first, vector_spans
from corewise._runtime import Member, kernel, round_up

_BLOCK_ROWS = 24
"""Query rows that share one pass over the keys. Their scores for 4,096 keys take 400 kB, within L2."""


def block_tokens(heads: Heads) -> int:
    """The most tokens that a block may hold."""
    return max(1, _BLOCK_ROWS // heads.group)


@kernel
def attend(
    team: Member,
    out: Array,
    qkv: Array,
    cache: Page,
    placement: Placement[Array],
    blocks: Array,
    block_count: Array,
    angles: Array,
    *,
    heads: Heads,
    format: KVFormat,
    scale: float,
    max_pages: int,
) -> None:
    """Causal attention for each of `blocks`, `[first token, token count]`, whose keys are in the cache."""
    for task in team.split(heads.num_kv_heads * block_count[0]):
        kv_head, index = task // block_count[0], task % block_count[0]
        block = _Block(
            heads, format, cache, placement, kv_head, blocks[index, 0], blocks[index, 1], max_pages
        )
        block.load_queries(qkv, angles, scale)
        for page in loop(block.pages):
            block.score(page)
        block.find_peaks()
        for page in loop(block.pages):
            block.gather(page)
        block.write(out)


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


@dataclass
class _Block:
    heads: Heads
    format: KVFormat
    cache: Page
    placement: Placement[Array]
    kv_head: Value
    first_token: Value
    tokens: Value
    max_pages: int

    def __post_init__(self) -> None:
        dim = self.heads.padded_dim
        capacity = round_up(block_tokens(self.heads) * self.heads.group, target().tile[0])
        self.rows = self.tokens * self.heads.group
        self.first_position = self.placement.positions[self.first_token]
        self.pages = (self.first_position + self.tokens - 1) // PAGE_TOKENS + 1
        self.queries, self.weights = (
            _Rows(self.format, capacity, dim),
            _Rows(self.format, capacity, PAGE_TOKENS),
        )
        self.peaks, self.totals = scratch(f32, capacity, LANES), scratch(f32, capacity, LANES)
        self.outputs = scratch(f32, capacity, dim // LANES, LANES)
        self.scores = scratch(f32, self.max_pages, capacity, PAGE_VECTORS, LANES)

    def load_queries(self, qkv: Array, angles: Array, scale: float) -> None:
        for row, token, head in self._each_row():
            query = self.heads.vectors(qkv, token, head, angles.at(self.placement.positions[token]))
            encoded = self.format.encode_query(query)
            self.queries.store(row, encoded._replace(scale=encoded.scale * scale))
            self.peaks[row, :], self.totals[row, :] = float("-inf"), 0.0
            for vector in range(len(query)):
                self.outputs[row, vector, :] = 0.0

    def score(self, index: Value) -> None:
        page = self._page(index)
        self._prefetch(index + 1, "key")

        def finish(row: Value, vector: Index, sums: Value) -> None:
            last = (self.first_position + row // self.heads.group - index * PAGE_TOKENS - vector * LANES).to(
                i32
            )
            scores = self.format.scores(page, vector, sums) * self.queries.scales[row]
            self.scores[index, row, vector, :] = scores = select(iota() <= last, scores, float("-inf"))
            self.peaks[row, :] = maximum(scores, self.peaks[row, :])

        self._multiply(self.queries, page["keys"], finish)

    def find_peaks(self) -> None:
        self._prefetch(0, "value")
        for row in loop(self.rows):
            self.peaks[row, :] = largest(self.peaks[row, :])

    def gather(self, index: Value) -> None:
        page = self._page(index)
        self._prefetch(index + 1, "value")
        for row in loop(self.rows):
            peak = self.peaks[row, :]
            weights = [exp(self.scores[index, row, vector, :] - peak) for vector in range(PAGE_VECTORS)]
            self.totals[row, :] = sum(weights, self.totals[row, :])
            self.weights.store(row, self.format.encode_weights(page, weights))

        def finish(row: Value, vector: Index, sums: Value) -> None:
            self.outputs[row, vector, :] = fma(
                sums.to(f32), self.weights.scales[row], self.outputs[row, vector, :]
            )

        self._multiply(self.weights, page["values"], finish)

    def write(self, out: Array) -> None:
        for row, token, head in self._each_row():
            inverse = 1.0 / total(self.totals[row, :])
            for start, count in vector_spans(self.heads.head_dim):
                result = self.outputs[row, start // LANES, :] * inverse
                store_first(out.at(token), head * self.heads.head_dim + start, count, result)

    def _each_row(self) -> Iterator[tuple[Value, Value, Value]]:
        group = self.heads.group
        for row in loop(self.rows):
            yield row, self.first_token + row // group, self.kv_head * group + row % group

    def _page(self, index: Value) -> Page:
        return page_of(self.cache, self.placement, self.first_token, index, self.kv_head)

    def _prefetch(self, index: Index, side: str) -> None:
        """Pages lie far apart, so the hardware cannot guess the next one."""
        for name, array in self._page(minimum(index, self.pages - 1)).items():
            if name.startswith(side):
                for offset in loop(array.length * array.strides[0], step=4 * LINE):
                    for line in range(4):
                        prefetch(array.base, offset + line * LINE)

    def _multiply(self, rows: _Rows, matrix: Array, finish: Callable[[Value, Index, Value], None]) -> None:
        """Every row times `matrix[step, vector]`, in tiles. Rows past the last are computed and ignored."""
        tallest, widest = target().tile
        vectors = matrix.item_shape[0]
        across = max(count for count in range(1, widest + 1) if vectors % count == 0)
        for first in loop(self.rows, step=tallest):
            for height in buckets(minimum(self.rows - first, tallest), sorted({1, tallest // 2, tallest})):
                for column in loop(vectors, step=across):
                    tile = self._tile(rows, matrix, first, height, column, across)
                    for row, line in enumerate(tile):
                        for vector, sums in enumerate(line):
                            finish(first + row, column + vector, sums.get())

    def _tile(
        self, rows: _Rows, matrix: Array, first: Value, height: int, column: Value, across: int
    ) -> list[list[Var]]:
        tile = [[var(splat(rows.starts[first + row])) for _ in range(across)] for row in range(height)]
        for step in loop(matrix.length):
            vectors = [matrix[step, column + i, :] for i in range(across)]
            for row, line in enumerate(tile):
                word = splat(rows.words[first + row, step])
                for sums, vector in zip(line, vectors, strict=True):
                    sums.set(self.format.multiply(sums, vector, word))
        return tile
