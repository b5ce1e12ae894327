"""A step's only argument, and the arrays through which kernels see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from corewise._kernels import PAGE_TOKENS, Blocks, Placement


class Span(NamedTuple):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its latest token and any drafts."""

    tokens: Sequence[int]
    position: int
    """That of the first token. Keys and values before it are already in the pages."""
    pages: Sequence[int]
    logit_rows: int
    """How many of the last tokens need logits."""


Batch: TypeAlias = Sequence[Span]


class Capacity(NamedTuple):
    tokens: int
    sequences: int
    context: int

    @property
    def context_pages(self) -> int:
        return -(-self.context // PAGE_TOKENS)


class BatchArrays:
    def __init__(
        self,
        capacity: Capacity,
        *,
        vocab_size: int,
        pages: int,
        block_tokens: int,
        windows: Sequence[int | None] = (None,),
    ) -> None:
        self._capacity, self._vocab_size, self._pages, self._block_tokens = (
            capacity,
            vocab_size,
            pages,
            block_tokens,
        )
        self.tokens, self.logit_rows, positions, table_starts = np.zeros((4, capacity.tokens), np.int64)
        block_table = np.zeros(capacity.sequences * capacity.context_pages, np.int64)
        self.placement = Placement(positions, table_starts, block_table)
        self.placements = [self.placement for _ in windows]
        self._counts = np.zeros(5, np.int64)
        self.token_count, self.logit_count, block_count, extremes = np.split(self._counts, [1, 2, 3])
        self.blocks = Blocks(np.zeros((capacity.tokens, 2), np.int64), block_count, extremes)

    def fill(self, batch: Batch) -> None:
        """Kernels trust every number here, so each is checked, even under `python -O`."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        table: list[int] = []
        logit_rows: list[int] = []
        blocks: list[tuple[int, int]] = []
        for span in batch:
            first, count = len(tokens), len(span.tokens)
            end = span.position + count
            pages = -(-end // PAGE_TOKENS)
            if not (0 <= span.position < end <= self._capacity.context and pages <= len(span.pages)):
                raise AssertionError(
                    f"positions {span.position} to {end} are outside the context or the pages"
                )
            tokens += span.tokens
            positions += range(span.position, end)
            table_starts += [len(table)] * count
            table += span.pages[:pages]
            logit_rows += range(first, len(tokens))[count - span.logit_rows :]
            step = self._block_tokens
            blocks += ((start, min(step, len(tokens) - start)) for start in range(first, len(tokens), step))
        if min(tokens) < 0 or max(tokens) >= self._vocab_size or min(table) < 0 or max(table) >= self._pages:
            raise AssertionError("a token or page is out of range")

        lists: list[list[Any]] = [tokens, positions, table_starts, table, logit_rows, blocks]
        for array, values in zip(
            (self.tokens, *self.placement, self.logit_rows, self.blocks.spans), lists, strict=True
        ):
            array[: len(values)] = values  # NumPy refuses more than the array holds
        longest = max(len(span.tokens) for span in batch)
        self._counts[:] = len(tokens), len(logit_rows), len(blocks), longest, max(positions)
