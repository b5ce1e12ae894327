"""A step's batch, and the arrays through which kernels see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from corewise._kernels import PAGE_TOKENS, AttentionMetadata, QueryBlocks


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
    """The kernels' view of a batch. Kernels are bound to these arrays once, and each step refills them."""

    def __init__(
        self,
        capacity: BatchCapacity,
        *,
        vocab_size: int,
        pages: int,
        block_tokens: int,
        windows: Sequence[int | None] = (None,),
        rope_stages: int = 1,
    ) -> None:
        self._capacity, self._vocab_size, self._pages = capacity, vocab_size, pages
        self._block_tokens, self._windows, self._rope_stages = block_tokens, windows, rope_stages
        self.tokens, self.logit_rows, self._positions, self._stages = np.zeros((4, capacity.tokens), np.int64)
        self._block_table = np.zeros(len(windows) * capacity.sequences * capacity.context_pages, np.int64)
        self.metadata = [
            AttentionMetadata(self._positions, self._stages, table_starts, self._block_table)
            for table_starts in np.zeros((len(windows), capacity.tokens), np.int64)
        ]
        """One for each KV group."""
        self._counts = np.zeros(5, np.int64)
        self.token_count, self.logit_count, block_count, extremes = np.split(self._counts, [1, 2, 3])
        self.blocks = QueryBlocks(np.zeros((capacity.tokens, 2), np.int64), block_count, extremes)

    def fill(self, batch: Batch) -> None:
        """Kernels trust every number here, so each is checked, even under `python -O`."""
        tokens: list[int] = []
        positions: list[int] = []
        stages: list[int] = []
        logit_rows: list[int] = []
        blocks: list[tuple[int, int]] = []
        for chunk in batch:
            first, count = len(tokens), len(chunk.tokens)
            end = chunk.position + count
            room = len(chunk.block_table) // len(self._windows) * PAGE_TOKENS
            if not (0 <= chunk.position < end <= self._capacity.context and end <= room):
                raise AssertionError(
                    f"positions {chunk.position} to {end} are outside the context or the pages"
                )
            if not 0 <= chunk.rope_stage < self._rope_stages:
                raise AssertionError(f"there is no RoPE stage {chunk.rope_stage}")
            stages += [chunk.rope_stage] * count
            tokens += chunk.tokens
            positions += range(chunk.position, end)
            logit_rows += range(first, len(tokens))[count - chunk.logit_rows :]
            step = self._block_tokens
            blocks += ((start, min(step, len(tokens) - start)) for start in range(first, len(tokens), step))
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise AssertionError("a token is out of range")

        lists: list[list[Any]] = [tokens, positions, stages, logit_rows, blocks]
        arrays = self.tokens, self._positions, self._stages, self.logit_rows, self.blocks.spans
        for array, values in zip(arrays, lists, strict=True):
            array[: len(values)] = values  # NumPy refuses more than the array holds
        self._fill_tables(batch)
        longest = max(len(chunk.tokens) for chunk in batch)
        self._counts[:] = len(tokens), len(logit_rows), len(blocks), longest, max(positions)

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
        if min(table) < 0 or max(table) >= self._pages:
            raise AssertionError("a page is out of range")
        self._block_table[: len(table)] = table
