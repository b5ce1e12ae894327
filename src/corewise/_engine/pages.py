"""Who holds which KV page. Plain integers throughout.

A sequence's block table has a row for every `PAGE_TOKENS` tokens, and in it a page for each group of layers.
A group with a window lets go of its pages in the rows that the window has passed. Full rows are shared by
reference. The start of any other is reused by copying: to the token, or in a guarded match to a boundary.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from corewise._engine.prefix_tree import NO_PAGE, PrefixNode, PrefixTree, Tokens
from corewise._kernels import PAGE_TOKENS

_RETENTION = 128
"""A sequence's n pages wait for their first hit until this many times n others have been taken. Then they are
recycled before fresh memory is touched: computing them again would cost under 1% of the work in between."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagingSpec(NamedTuple):
    """What decides how many pages a sequence holds."""

    windows: Sequence[int | None] = (None,)
    """Of each group of layers. None is full attention."""
    step_tokens: int = sys.maxsize
    """The most that a sequence computes in a step."""

    @property
    def rows_behind(self) -> list[int]:
        """For each group, how many rows before a token's own it may read."""
        return [pages_for(window or sys.maxsize) for window in self.windows]

    @property
    def most_rows(self) -> list[int]:
        """For each group, the most pages that a sequence of any length holds at once."""
        return [behind + 1 + pages_for(self.step_tokens) for behind in self.rows_behind]

    def footprint(self, tokens: int) -> int:
        """The most pages that a sequence holds on its way to this length."""
        return sum(min(pages_for(tokens), most) for most in self.most_rows)


@dataclass(frozen=True, eq=False)
class CacheNamespace:
    """The root of a tree. Sequences share pages only within one scope."""

    retains: bool = True
    """Whether pages stay, for later sequences, once nobody holds them."""
    guarded: bool = False
    """Whether several callers share it, so that part of a page matches only up to a boundary."""


@dataclass(eq=False)
class SequenceBlocks:
    """A sequence's hold on pages."""

    tokens: list[int]
    namespace: CacheNamespace
    boundaries: Sequence[int] = ()
    """In a guarded scope: the lengths at which a message or the prompt ends, in rising order."""
    num_computed_tokens: int = 0
    """How many tokens have had their keys and values stored. Lowering it rolls the sequence back, which may
    go as far as the last `publish`."""
    block_table: list[int] = field(default_factory=list)
    """The block table, row after row. What a window has passed is `NO_PAGE`."""
    path: list[PrefixNode] = field(default_factory=list)
    """The nodes of the rows that are full and in the tree."""
    window_row: int = 0
    """The row from which windows reach back."""
    rope_stage: int = 0
    """That of the keys in its pages. Each stage has a tree of its own."""

    @property
    def root(self) -> Hashable:
        return self.namespace, self.rope_stage

    @property
    def tip(self) -> Hashable:
        return self.path[-1] if self.path else self.root

    def row_tokens(self, row: int, limit: int) -> Tokens:
        return tuple(self.tokens[row * PAGE_TOKENS : min((row + 1) * PAGE_TOKENS, limit)])

    def row_boundaries(self, row: int, length: int) -> set[int]:
        """Those among the first `length` tokens of a row, counted from its start. Their end is one too."""
        if not self.namespace.guarded:
            return set()
        start = row * PAGE_TOKENS
        first, last = (bisect_right(self.boundaries, position) for position in (start, start + length))
        return {length, *(boundary - start for boundary in self.boundaries[first:last])}


class PagePool:
    """Equal pages, of which any may serve any group."""

    def __init__(self, size: int, paging: PagingSpec, rope_thresholds: Sequence[int] = ()) -> None:
        self.size, self.groups, self._rope_thresholds = size, len(paging.windows), rope_thresholds
        self._step_tokens, self._behind, self._most = paging.step_tokens, paging.rows_behind, paging.most_rows
        self._free = list(reversed(range(size)))  # a stack, so that memory is touched only as it is needed
        self._idle: dict[int, None] = {}  # in the tree but unheld, least recently used first
        self._holders = [0] * size
        self._tree = PrefixTree()
        self._copies: list[tuple[int, int]] = []
        self.untouched = size
        """How many pages have never been used, and so take no memory yet."""
        self._taken = 0  # the clock of expiry
        self._expiring: list[tuple[int, int, list[PrefixNode]]] = []  # a heap by deadline

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def unheld(self) -> tuple[list[int], list[int]]:
        """The pages that only cache a prefix, and the free ones."""
        return list(self._idle), list(self._free)

    def rope_stage(self, length: int) -> int:
        return bisect_left(self._rope_thresholds, length)

    def room_in_stage(self, blocks: SequenceBlocks) -> int:
        """How many tokens a track can gain before its keys go stale. Negative once they have."""
        return (*self._rope_thresholds, sys.maxsize)[blocks.rope_stage] - len(blocks.tokens)

    def attach(self, blocks: SequenceBlocks, reusable: int, *, spare_rows: int = 0) -> bool:
        """Gives an empty track pages for its first step. Up to `reusable` of its tokens may come computed.

        Does nothing unless there is room to compute all its tokens, and `spare_rows` besides.
        """
        assert not blocks.block_table
        blocks.rope_stage = self.rope_stage(len(blocks.tokens))
        path = self._cached_path(blocks, reusable)
        shared = [
            page if len(path) - row <= behind else NO_PAGE
            for row, node in enumerate(path)
            for page, behind in zip(node.pages, self._behind, strict=True)
        ]
        if self._needed(shared, len(blocks.tokens)) + spare_rows * self.groups > self.available:
            return False
        blocks.block_table = [page if page == NO_PAGE else self._hold(page) for page in shared]
        blocks.path, blocks.window_row = path, len(path)
        for node in path:
            node.reused = True
        # The tokens past `reusable` are matched too, since a repeated prompt's boundary lies after its last.
        source, length = self._best_match(blocks, blocks.row_tokens(len(path), len(blocks.tokens)))
        blocks.num_computed_tokens = min(len(path) * PAGE_TOKENS + length, reusable)
        if source and blocks.num_computed_tokens > len(path) * PAGE_TOKENS:
            blocks.block_table += self._copy_of(list(source.pages))
        self.grow(blocks, len(blocks.tokens))
        return True

    def grow(self, blocks: SequenceBlocks, tokens: int) -> bool:
        """Makes room for this many tokens, or for as many as the next step can reach, if it can."""
        if tokens * self.groups <= len(blocks.block_table) * PAGE_TOKENS:
            return True
        missing = pages_for(min(tokens, blocks.num_computed_tokens + self._step_tokens)) * self.groups - len(
            blocks.block_table
        )
        if missing > self.available:
            return False
        blocks.block_table += self._take(missing)
        return True

    def publish(self, blocks: SequenceBlocks, *, partial: bool = False) -> None:
        """Offers the track's full rows to others, with `partial` its last one too, and moves its windows."""
        while len(blocks.path) < blocks.num_computed_tokens // PAGE_TOKENS:
            blocks.path.append(self._enter(blocks))
        mid_prefill = blocks.num_computed_tokens < len(blocks.tokens) - 1  # which is no boundary
        if (
            partial
            and blocks.num_computed_tokens % PAGE_TOKENS
            and not (blocks.namespace.guarded and mid_prefill)
        ):
            self._enter(blocks)
        # The last computed token's window stays, as another sample of the prompt computes that token again.
        while blocks.window_row < (blocks.num_computed_tokens - 1) // PAGE_TOKENS:
            self._slide(blocks)

    def release(self, blocks: SequenceBlocks) -> None:
        self.publish(blocks, partial=True)
        self._set_expiry(blocks)
        for page in reversed(
            blocks.block_table
        ):  # children go idle before their parents, and so are evicted first
            if page != NO_PAGE:
                self._drop(page, retain=blocks.namespace.retains)
        blocks.block_table, blocks.path, blocks.num_computed_tokens, blocks.window_row = [], [], 0, 0

    def take_copies(self) -> list[tuple[int, int]]:
        """Pages to copy, as (source, destination), in this order and before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def _cached_path(self, blocks: SequenceBlocks, reusable: int) -> list[PrefixNode]:
        """The most full rows after which every group still has the pages that it would read."""
        path: list[PrefixNode] = []
        usable = blocked = 0
        for row in range(reusable // PAGE_TOKENS):
            node = self._tree.child(path[-1] if path else blocks.root, blocks.row_tokens(row, reusable))
            if not node:
                break
            path.append(node)
            for page, behind in zip(node.pages, self._behind, strict=True):
                if page == NO_PAGE:
                    blocked = max(blocked, row + behind)
            if len(path) > blocked:
                usable = len(path)
        return path[:usable]

    def _needed(self, shared: list[int], tokens: int) -> int:
        """The most available pages that a track would take, on its way from these to so many tokens."""
        rows = pages_for(tokens) - len(shared) // self.groups
        return sum(
            min(rows + sum(page in self._idle for page in shared[group :: self.groups]), most)
            for group, most in enumerate(self._most)
        )

    def _copy_of(self, sources: list[int]) -> list[int]:
        """A source that is evicted to make room stays with its group, where no other copy overwrites it."""
        taken = self._take(len(sources))
        others = (page for page in taken if page not in sources)
        row = [source if source in taken else next(others) for source in sources]
        self._copies += (copy for copy in zip(sources, row, strict=True) if copy[0] != copy[1])
        return row

    def _best_match(self, blocks: SequenceBlocks, tokens: Tokens) -> tuple[PrefixNode | None, int]:
        return self._tree.best_match(blocks.tip, tokens, guarded=blocks.namespace.guarded)

    def _enter(self, blocks: SequenceBlocks) -> PrefixNode:
        """Puts the row after the track's path into the tree. Returns the node that has its tokens."""
        start, tokens = (
            len(blocks.path) * self.groups,
            blocks.row_tokens(len(blocks.path), blocks.num_computed_tokens),
        )
        boundaries = blocks.row_boundaries(len(blocks.path), len(tokens))
        if earlier := self._tree.node_of(blocks.block_table[start]):  # it was entered with fewer tokens
            boundaries |= earlier.boundaries
            self._forget(blocks.block_table[start])
        near, length = self._best_match(blocks, tokens)
        if len(tokens) == PAGE_TOKENS and (twin := self._tree.child(blocks.tip, tokens)):
            self._merge(blocks, node := twin)
        elif near and length == len(tokens):
            node = near
        else:
            if near and length == len(near.tokens):  # this row holds all that it does, and more
                boundaries |= near.boundaries
                self._forget(near.pages[0])
            node = self._tree.add(blocks.tip, tokens, blocks.block_table[start : start + self.groups])
        self._tree.mark(node, boundaries)
        return node

    def _merge(self, blocks: SequenceBlocks, twin: PrefixNode) -> None:
        """The row was computed twice. Keeping one page of each pair keeps the tree a tree."""
        twin.reused = True
        for group, page in enumerate(twin.pages):
            place = len(blocks.path) * self.groups + group
            if page == NO_PAGE:
                self._tree.restore(twin, group, blocks.block_table[place])
            else:
                self._drop(blocks.block_table[place], retain=False)
                blocks.block_table[place] = self._hold(page)

    def _slide(self, blocks: SequenceBlocks) -> None:
        for group, behind in enumerate(self._behind):
            if blocks.window_row >= behind:
                place = (blocks.window_row - behind) * self.groups + group
                self._drop(blocks.block_table[place], retain=blocks.namespace.retains)
                blocks.block_table[place] = NO_PAGE
        blocks.window_row += 1

    def _set_expiry(self, blocks: SequenceBlocks) -> None:
        nodes = dict.fromkeys(
            [*blocks.path, *map(self._tree.node_of, blocks.block_table[len(blocks.path) * self.groups :])]
        )
        unproven = [node for node in nodes if node and not node.reused]
        retention = _RETENTION * len(unproven) * self.groups
        if (
            blocks.namespace.retains and 0 < retention < self.size
        ):  # or the pool would evict them sooner anyway
            heappush(self._expiring, (self._taken + retention, id(unproven), unproven))

    def _expire(self) -> None:
        while self._expiring and self._expiring[0][0] < self._taken:
            for node in reversed(heappop(self._expiring)[2]):
                for page in list(node.pages):
                    if not node.reused and self._tree.node_of(page) is node:
                        self._forget(page)

    def _take(self, count: int) -> list[int]:
        self._taken += count
        self._expire()
        pages = []
        for _ in range(count):
            if not self._free:
                self._forget(next(iter(self._idle)))
            pages.append(self._hold(self._free.pop()))
        self.untouched = min(self.untouched, len(self._free))
        return pages

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def _drop(self, page: int, *, retain: bool) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._idle[page] = None
            if not (retain and page in self._tree):
                self._forget(page)

    def _forget(self, page: int) -> None:
        for each in [page, *self._tree.remove(page)] if page in self._tree else [page]:
            if each in self._idle:
                del self._idle[each]
                self._free.append(each)
