"""A step's batch, and the arrays through which kernels see it.

Kernels are bound to these arrays once, and each step refills them. Kernels trust every number in them, so
each is checked, even under `python -O`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._kernels import LOG_ROWS, LOG_SLOTS, PAGE_TOKENS, AttentionMetadata, QueryBlocks, StateMetadata
from corewise._kernels.state import SCRATCH

CONTEXT_TOKENS = 7
"""How far back an n-gram may reach."""


class SavedState(NamedTuple):
    """The state of all recurrent layers after a sequence's first `length` tokens."""

    length: int
    pages: Sequence[int]
    """Empty for the zeros with which a sequence starts."""


class StatePlan(NamedTuple):
    """Where a chunk finds its sequence's recurrent state, and where it leaves it."""

    source: SavedState
    """The tokens between this and the chunk are accepted drafts, which are replayed from the log."""
    saves: Sequence[SavedState]
    """In rising order. The tokens after the last are drafts, which are logged."""
    log_slot: int | None = None


class TokenGrid(NamedTuple):
    """The tokens of an image, which follow one another row by row."""

    height: int
    width: int

    @property
    def tokens(self) -> int:
        return self.height * self.width

    @property
    def rope_savings(self) -> int:
        """M-RoPE moves on by only an image's longer side. This is how many positions that saves."""
        return self.tokens - max(self)


class ImageRows(NamedTuple):
    """What a vision tower made of an image, or of one tile of it."""

    position: int
    grid: TokenGrid
    rows: NDArray[np.float32]
    """`[token, target, hidden]`: see `ImageInputs`."""


class SequenceChunk(NamedTuple):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its latest token and any drafts."""

    tokens: Sequence[int]
    position: int
    """The first token's position. All earlier tokens are already in the KV cache."""
    block_table: Sequence[int]
    """Block table, flattened from `[logical block, KV group]` to page ids. The entries of blocks that lie
    wholly before the first token's sliding window are not read."""
    logit_rows: int
    """How many of the last tokens need logits."""
    rope_stage: int = 0
    """How many of the model's RoPE thresholds the sequence's length has passed."""
    state: StatePlan | None = None
    """Required if the model has recurrent layers."""
    context: Sequence[int] = ()
    """The `CONTEXT_TOKENS` tokens before the first, or as many as there are. N-gram embeddings hash them."""
    images: Sequence[ImageRows] = ()
    """Those of which it has any tokens, in order."""
    rope_savings: int = 0
    """The sum over the images that end before it."""

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    def for_logits(self) -> "SequenceChunk":
        """Only the tokens that need logits."""
        skipped = len(self.tokens) - self.logit_rows
        return self._replace(tokens=self.tokens[skipped:], position=self.position + skipped)

    def split(self, count: int) -> tuple["SequenceChunk", "SequenceChunk"]:
        """Its first `count` tokens, and the rest. It must have neither images nor a state."""
        assert not self.images
        assert self.state is None
        first, rest = self.tokens[:count], self.tokens[count:]
        later_rows, context = min(self.logit_rows, len(rest)), [*self.context, *first][-CONTEXT_TOKENS:]
        return (
            self._replace(tokens=first, logit_rows=self.logit_rows - later_rows),
            self._replace(
                tokens=rest, position=self.position + count, logit_rows=later_rows, context=context
            ),
        )


Batch: TypeAlias = Sequence[SequenceChunk]


class BatchCapacity(NamedTuple):
    """The most tokens and sequences in one step, and the longest sequence."""

    tokens: int
    sequences: int
    context: int

    @property
    def context_pages(self) -> int:
        return -(-self.context // PAGE_TOKENS)


class BatchArrays:
    def __init__(
        self,
        capacity: BatchCapacity,
        *,
        vocab_size: int,
        pages: int,
        windows: Sequence[int | None] = (None,),
        rope_stages: int = 1,
        state_pages: int = 0,
    ) -> None:
        self._capacity, self._vocab_size, self._pages = capacity, vocab_size, pages
        self._windows, self._rope_stages, self._state_pages = windows, rope_stages, state_pages
        self.rows = RowArrays(capacity, windows, pages)
        self.logit_indices, self.logit_count = np.zeros(capacity.tokens, np.int64), np.zeros(1, np.int64)
        """Which of `rows` need logits."""

    @cached_property
    def logit_rows(self) -> "RowArrays":
        """The rows that need logits, as a batch of their own, which is filled once an op has asked for it."""
        return RowArrays(self._capacity, self._windows, self._pages)

    @cached_property
    def states(self) -> "StateArrays":
        return StateArrays(self._capacity, self._state_pages, self._pages)

    def fill(self, batch: Batch) -> None:
        indices: list[int] = []
        row = 0
        for chunk in batch:
            room = len(chunk.block_table) // len(self._windows) * PAGE_TOKENS
            if not 0 <= chunk.position < chunk.end <= min(self._capacity.context, room):
                raise AssertionError(
                    f"positions {chunk.position} to {chunk.end} are outside the context or the pages"
                )
            if not 0 <= chunk.rope_stage < self._rope_stages:
                raise AssertionError(f"there is no RoPE stage {chunk.rope_stage}")
            if min(chunk.tokens) < 0 or max(chunk.tokens) >= self._vocab_size:
                raise AssertionError("a token is out of range")
            if not 0 <= chunk.logit_rows <= len(chunk.tokens):
                raise AssertionError("a chunk has more rows of logits than tokens")
            row += len(chunk.tokens)
            indices += range(row - chunk.logit_rows, row)
        self.rows.fill(batch)
        self.logit_indices[: len(indices)], self.logit_count[0] = indices, len(indices)
        if "logit_rows" in vars(self):
            self.logit_rows.fill([chunk.for_logits() for chunk in batch if chunk.logit_rows])
        if self._state_pages:
            self.states.fill(batch)


class RowArrays:
    """The token, position and block table of each row. All are `i64`."""

    def __init__(self, capacity: BatchCapacity, windows: Sequence[int | None], pages: int) -> None:
        self._windows, self._pages = windows, pages
        self.count = np.zeros(1, np.int64)
        self.tokens, self.positions, self._stages = np.zeros((3, capacity.tokens), np.int64)
        self._block_table = np.zeros(len(windows) * capacity.sequences * capacity.context_pages, np.int64)
        self.metadata = [
            AttentionMetadata(self.positions, self._stages, table_starts, self._block_table)
            for table_starts in np.zeros((len(windows), capacity.tokens), np.int64)
        ]
        """One for each KV group."""
        self.chunks: Batch = ()
        """Those of the last `fill`."""
        self.table_length = 0
        """How much of the block table they use."""
        self._blocks: dict[int, QueryBlocks[NDArray[np.int64]]] = {}

    def query_blocks(self, block_tokens: int) -> QueryBlocks[NDArray[np.int64]]:
        """Each chunk, cut into blocks of at most so many tokens, from the next `fill` on."""
        if block_tokens not in self._blocks:
            shapes = (len(self.tokens), 2), 1, 2
            self._blocks[block_tokens] = QueryBlocks(*(np.zeros(shape, np.int64) for shape in shapes))
        return self._blocks[block_tokens]

    def fill(self, batch: Batch) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        stages: list[int] = []
        spans: list[tuple[int, int]] = []
        for chunk in batch:
            spans.append((len(tokens), len(tokens) + len(chunk.tokens)))
            tokens += chunk.tokens
            positions += range(chunk.position, chunk.end)
            stages += [chunk.rope_stage] * len(chunk.tokens)
        self.count[0] = count = len(tokens)
        # NumPy refuses more than an array holds.
        self.tokens[:count], self.positions[:count], self._stages[:count] = tokens, positions, stages
        extremes = max((stop - start for start, stop in spans), default=0), max(positions, default=0)
        for step, arrays in self._blocks.items():
            blocks = [(at, min(step, stop - at)) for start, stop in spans for at in range(start, stop, step)]
            arrays.spans[: len(blocks)] = np.reshape(blocks, (-1, 2))
            arrays.size[0], arrays.extremes[:] = len(blocks), extremes
        self._fill_tables(batch)
        self.chunks = batch

    def _fill_tables(self, batch: Batch) -> None:
        """Blocks before a chunk's window are left out, so a `table_starts` entry may be negative."""
        table: list[int] = []
        groups = len(self._windows)
        for group, window in enumerate(self._windows):
            starts: list[int] = []
            for tokens, position, block_table, *_ in batch:
                first = max(0, position - window + 1) // PAGE_TOKENS if window else 0
                last = (position + len(tokens) - 1) // PAGE_TOKENS
                starts += [len(table) - first] * len(tokens)
                table += block_table[first * groups + group : (last + 1) * groups : groups]
            self.metadata[group].table_starts[: len(starts)] = starts
        if table and (min(table) < 0 or max(table) >= self._pages):
            raise AssertionError("a page is out of range")
        self._block_table[: len(table)], self.table_length = table, len(table)


class StateArrays:
    """The chunks' `StatePlan`s, as one update for each token: see `_kernels.state`."""

    def __init__(self, capacity: BatchCapacity, state_pages: int, pages: int) -> None:
        self._pages, log_rows = pages, LOG_SLOTS * LOG_ROWS
        # Each sequence has a source and a last state, and its snapshots are more than a page of tokens apart.
        states = 3 * capacity.sequences + capacity.tokens // PAGE_TOKENS
        shapes = (
            (capacity.sequences, 2),
            (capacity.tokens + log_rows, 3),
            (states, state_pages),
            (log_rows, 2),
            2,
        )
        self.metadata = StateMetadata(*(np.zeros(shape, np.int64) for shape in shapes))

    def fill(self, batch: Batch) -> None:
        spans: list[tuple[int, int]] = []
        updates: list[tuple[int, int, int]] = []
        states: list[Sequence[int]] = []
        logged: list[tuple[int, int]] = []

        def number(state: SavedState) -> int:
            states.append(state.pages)
            return len(states) - 1

        first_row = 0
        for chunk in batch:
            source, saves, log_start = _checked_plan(chunk)
            rows = range(first_row, first_row + len(chunk.tokens))
            inputs = [~(log_start + index) for index in range(chunk.position - source.length)] + list(rows)
            targets: list[int] = []
            for saved in saves:
                targets += [number(saved)] * (saved.length - source.length - len(targets))
            drafts = enumerate(inputs[len(targets) :], log_start)
            logged += ((row, log_row) for log_row, row in drafts if row >= 0)
            targets += [SCRATCH] * (len(inputs) - len(targets))
            spans.append((len(updates), len(inputs)))
            updates += zip(
                inputs, [number(source) if source.length else SCRATCH, *targets], targets, strict=False
            )
            first_row = rows.stop

        *arrays, sizes = self.metadata
        lists: list[list[Any]] = [spans, updates, states, logged]
        for array, values in zip(arrays, lists, strict=True):
            array[: len(values)] = np.reshape(values, (len(values), array.shape[1]))
        pages = self.metadata.pages[: len(states)]
        if pages.min() < 0 or pages.max() >= self._pages:
            raise AssertionError("a state's page is out of range")
        sizes[:] = len(spans), len(logged)


def _checked_plan(chunk: SequenceChunk) -> tuple[SavedState, Sequence[SavedState], int]:
    """The chunk's source and saves, and its first row of the log."""
    if chunk.state is None:
        raise AssertionError("a recurrent model's chunk has no state")
    source, saves, log_slot = chunk.state
    # A save among the replayed rows would leave the later ones in the wrong rows of the log.
    lengths = [source.length, chunk.position, *(saved.length for saved in saves), chunk.end]
    if source.length < 0 or lengths != sorted(lengths):
        raise AssertionError("a state lies outside its chunk")
    log_rows = max(chunk.position - source.length, chunk.end - (saves or [source])[-1].length)
    if log_rows and (log_rows > LOG_ROWS or log_slot not in range(LOG_SLOTS)):
        raise AssertionError("the drafts do not fit in the log")
    return source, saves, (log_slot or 0) * LOG_ROWS
