"""The KV cache's allocator: block tables, reference counts, prefix reuse and eviction. It sees only integers.

A *block* is `PAGE_TOKENS` consecutive tokens of a sequence, and has one *page* in each KV group. A group
with a sliding window releases its pages of the blocks that the window has passed. Full blocks are shared by
reference. The start of any other is reused by a copy: to the token, or in a guarded match to a boundary.

A `PageStore` may stand behind the pool. It is offered the full blocks of long sequences, and asked for those
that a new sequence does not find in memory.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple, Protocol, Self

from corewise._engine.images import ImageSpan, overlapping
from corewise._engine.prefix_tree import NO_PAGE, PrefixNode, PrefixTree, Tokens
from corewise._kernels import PAGE_TOKENS
from corewise._models.graph import CacheLayout, SequenceChunk
from corewise._models.graph.batch import CONTEXT_TOKENS

_RETENTION = 128
"""A sequence's n pages wait for their first hit until this many times n others have been taken. Then they are
recycled before fresh memory is touched: computing them again would cost under 1% of the work in between."""

LEAST_STORED_BLOCKS = 4
"""A shorter sequence is not offered to the store."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagingSpec(NamedTuple):
    """What decides how many pages a sequence holds."""

    windows: Sequence[int | None] = (None,)
    """Each KV group's sliding window. None is full attention."""
    step_tokens: int = sys.maxsize
    """The most tokens that a sequence computes in a step."""
    state_pages: int = 0
    """The pages of one sequence's recurrent state."""

    @classmethod
    def of(cls, layout: CacheLayout, step_tokens: int) -> Self:
        return cls(layout.windows, step_tokens, layout.state_pages)

    @property
    def window_blocks(self) -> list[int]:
        """For each group, how many blocks before a token's own it may read."""
        return [pages_for(window or sys.maxsize) for window in self.windows]

    @property
    def max_blocks(self) -> list[int]:
        """For each group, the most pages that a sequence of any length holds at once."""
        return [behind + 1 + pages_for(self.step_tokens) for behind in self.window_blocks]

    def footprint(self, tokens: int) -> int:
        """The most pages that a sequence holds on its way to this length."""
        return sum(min(pages_for(tokens), most) for most in self.max_blocks) + self.state_pages


@dataclass(frozen=True, eq=False)
class CacheNamespace:
    """The root of a prefix tree. Sequences share pages only within one namespace."""

    retains: bool = True
    """Whether pages stay, for later sequences, once nobody holds them."""
    guarded: bool = False
    """Whether several callers share it, so that part of a page matches only up to a boundary."""
    name: str = ""
    """Tells it from the others in a `PageStore`, and so is the same in every process."""


@dataclass(eq=False)
class SequenceBlocks:
    """The KV cache's state of one sequence."""

    tokens: list[int]
    namespace: CacheNamespace
    boundaries: Sequence[int] = ()
    """The lengths at which a message or the prompt ends, in rising order. Guards and snapshots use them."""
    num_computed_tokens: int = 0
    """How many tokens have had their keys and values stored. Lowering it rolls the sequence back, which may
    go as far as the last `publish`."""
    block_table: list[int] = field(default_factory=list)
    """Page ids, flattened from `[logical block, KV group]`. Those that a window has passed are `NO_PAGE`."""
    path: list[PrefixNode] = field(default_factory=list)
    """The prefix tree's nodes for its full blocks."""
    window_block: int = 0
    """The block from which windows reach back."""
    rope_stage: int = 0
    """Which of RoPE's sets of frequencies its keys have. Each stage has a prefix tree of its own."""
    offered_blocks: int = 0
    """How many of its blocks the store has been offered."""
    images: Sequence[ImageSpan] = ()

    @property
    def root(self) -> Hashable:
        return self.namespace, self.rope_stage

    def tip(self, path: list[PrefixNode]) -> Hashable:
        return path[-1] if path else self.root

    def block_tokens(self, block: int, limit: int) -> Tokens:
        """As caches know them. The tokens of all images have one id, so each has its image's key instead."""
        start = block * PAGE_TOKENS
        keys = self.tokens[start : min(start + PAGE_TOKENS, limit)]
        for image in overlapping(self.images, start, start + len(keys)):
            own = slice(max(0, image.start - start), image.stop - start)
            keys[own] = [image.key] * len(keys[own])
        return tuple(keys)

    def block_boundaries(self, block: int, length: int) -> set[int]:
        """Those among the first `length` tokens of a block, counted from its start. Their end is one too."""
        if not self.namespace.guarded:
            return set()
        start = block * PAGE_TOKENS
        first, last = (bisect_right(self.boundaries, position) for position in (start, start + length))
        return {length, *(boundary - start for boundary in self.boundaries[first:last])}


class Slot(NamedTuple):
    """What a store keeps as one: a KV group's page of a full block, or the snapshot at the block's end."""

    block: int
    group: int | None
    """None for the snapshot."""


class PageStore(Protocol):
    """Keeps the contents of pages beyond the pool, by a sequence's namespace, RoPE stage and tokens."""

    def has(self, sequence: SequenceBlocks, slot: Slot) -> bool: ...

    def load(
        self, sequence: SequenceBlocks, pages: Mapping[Slot, Sequence[int]], copies: Iterable[tuple[int, int]]
    ) -> bool:
        """Makes the pending `copies`, then fills the pages. If it fails, `has` denies the slots at fault."""

    def save(self, sequence: SequenceBlocks, pages: Mapping[Slot, Sequence[int]]) -> None:
        """Marks the slots as used. Keeps the pages of those that it lacks, unless they are reused first."""


class PagePool:
    """Pages of one size, any of which may serve any KV group."""

    def __init__(self, size: int, paging: PagingSpec, rope_thresholds: Sequence[int] = ()) -> None:
        self.size, self.groups, self._rope_thresholds = size, len(paging.windows), rope_thresholds
        self._step_tokens, self._window_blocks, self._max_blocks = (
            paging.step_tokens,
            paging.window_blocks,
            paging.max_blocks,
        )
        self._free = list(reversed(range(size)))  # a stack, so that memory is touched only as it is needed
        self._idle: dict[int, None] = {}  # in the tree but unheld, least recently used first
        self._ref_counts = [0] * size
        self._tree = PrefixTree()
        self._copies: list[tuple[int, int]] = []
        self.untouched = size
        """How many pages have never been used, and so take no memory yet."""
        self._taken = 0  # the clock of expiry
        self._expiring: list[tuple[int, int, list[PrefixNode]]] = []  # a heap by deadline
        self._state_pages = paging.state_pages
        self.store: PageStore | None = None
        self.generations = [0] * size
        """How often each page has been taken. A cached page keeps its contents until it is taken again."""

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def unheld(self) -> tuple[list[int], list[int]]:
        """The pages that only cache a prefix, and the free ones."""
        return list(self._idle), list(self._free)

    def rope_stage(self, length: int) -> int:
        return bisect_left(self._rope_thresholds, length)

    def room_in_stage(self, sequence: SequenceBlocks) -> int:
        """How many tokens a sequence can gain before its keys go stale. Negative once they have."""
        return (*self._rope_thresholds, sys.maxsize)[sequence.rope_stage] - len(sequence.tokens)

    def attach(self, sequence: SequenceBlocks, reusable: int, *, spare_pages: int = 0) -> bool:
        """Allocates a waiting sequence's first step. Up to `reusable` of its tokens may come from the cache.

        Does nothing unless there is room to compute all its tokens, and `spare_pages` besides.
        """
        assert not sequence.block_table
        sequence.rope_stage = self.rope_stage(len(sequence.tokens))
        self._restore(sequence, reusable, spare_pages)
        return self._attach(sequence, reusable, spare_pages)

    def grow(self, sequence: SequenceBlocks, tokens: int) -> bool:
        """Makes room for this many tokens, or for as many as the next step can reach, if it can."""
        if tokens * self.groups <= len(sequence.block_table) * PAGE_TOKENS:
            return True
        reach = min(tokens, sequence.num_computed_tokens + self._step_tokens)
        missing = pages_for(reach) * self.groups - len(sequence.block_table)
        if missing > self.available:
            return False
        sequence.block_table += self._take(missing)
        return True

    def chunk(self, sequence: SequenceBlocks, tokens: Sequence[int], logit_rows: int) -> SequenceChunk:
        """The sequence's part in the next step: the first of its pending tokens, and then any drafts."""
        position = sequence.num_computed_tokens
        context = sequence.tokens[max(0, position - CONTEXT_TOKENS) : position]
        return SequenceChunk(
            tokens, position, sequence.block_table, logit_rows, sequence.rope_stage, context=context
        )

    def publish(self, sequence: SequenceBlocks, *, partial: bool = False) -> None:
        """Caches the sequence's full blocks, with `partial` its last one too, and slides its windows."""
        computed = sequence.num_computed_tokens
        while len(sequence.path) < computed // PAGE_TOKENS:
            sequence.path.append(self._enter(sequence))
        self._offer(sequence)
        off_boundary = sequence.namespace.guarded and computed < len(sequence.tokens) - 1  # in mid-prefill
        if partial and computed % PAGE_TOKENS and not off_boundary:
            self._enter(sequence)
        # The last computed token's window stays, as another sample of the prompt computes that token again.
        while sequence.window_block < (computed - 1) // PAGE_TOKENS:
            self._slide(sequence)

    def release(self, sequence: SequenceBlocks) -> None:
        self.publish(sequence, partial=True)
        self._set_expiry(sequence)
        for page in reversed(sequence.block_table):  # children go idle first, and so are evicted first
            if page != NO_PAGE:
                self._drop(page, retain=sequence.namespace.retains)
        sequence.block_table, sequence.path = [], []
        sequence.num_computed_tokens = sequence.window_block = sequence.offered_blocks = 0

    def take_copies(self) -> list[tuple[int, int]]:
        """Pages to copy, as (source, destination), in this order and before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def _attach(self, sequence: SequenceBlocks, reusable: int, spare_pages: int = 0) -> bool:
        path = self._cached_path(sequence, reusable)
        shared = self._shared_pages(path)
        if self._needed(shared, len(sequence.tokens)) + spare_pages > self.available:
            return False
        sequence.block_table = [page if page == NO_PAGE else self._hold(page) for page in shared]
        sequence.path, sequence.window_block = path, len(path)
        for node in path:
            node.reused = True
        source, length = self._match_after(sequence, path)
        sequence.num_computed_tokens = min(len(path) * PAGE_TOKENS + length, reusable)
        if source and sequence.num_computed_tokens > len(path) * PAGE_TOKENS:
            sequence.block_table += self._copy_of(list(source.pages))
        self.grow(sequence, len(sequence.tokens))
        return True

    def _known_path(self, sequence: SequenceBlocks, blocks: int) -> list[PrefixNode]:
        """The tree's nodes for up to so many full blocks, whatever pages they have left."""
        path: list[PrefixNode] = []
        for block in range(blocks):
            if not (node := self._tree.child(sequence.tip(path), sequence.block_tokens(block, sys.maxsize))):
                break
            path.append(node)
        return path

    def _cached_path(self, sequence: SequenceBlocks, reusable: int) -> list[PrefixNode]:
        """The most full blocks after which every group still has the pages that it would read."""
        path = self._known_path(sequence, reusable // PAGE_TOKENS)
        ends = self._resume_points(len(path), lambda block, group: path[block].pages[group] != NO_PAGE)
        return path[: max(ends, default=0)]

    def _resume_points(self, blocks: int, has_page: Callable[[int, int], bool]) -> Iterator[int]:
        """Each count of blocks after which every group has the pages that it would read."""
        blocked = 0
        for block in range(blocks):
            for group, behind in enumerate(self._window_blocks):
                if not has_page(block, group):
                    blocked = max(blocked, block + behind)
            if blocked >= blocks:
                return
            if block >= blocked:
                yield block + 1

    def _offer(self, sequence: SequenceBlocks) -> None:
        blocks = len(sequence.path)
        if self.store and blocks > sequence.offered_blocks and blocks >= LEAST_STORED_BLOCKS:
            pages = {
                Slot(block, group): [] if page == NO_PAGE else [page]
                for block in range(sequence.offered_blocks, blocks)
                for group, page in enumerate(sequence.path[block].pages)
            }
            self.store.save(sequence, pages)
            sequence.offered_blocks = blocks

    def _restore(self, sequence: SequenceBlocks, reusable: int, spare_pages: int) -> int:
        """Caches the longest prefix that the store can complete. Returns how many tokens' KV the two have."""
        if not (store := self.store):
            return 0
        blocks = reusable // PAGE_TOKENS

        def has_page(block: int, group: int) -> bool:
            is_cached = block < len(path) and path[block].pages[group] != NO_PAGE
            return is_cached or store.has(sequence, Slot(block, group))

        while True:  # after a damaged file, a shorter prefix is tried
            path = self._known_path(sequence, blocks)
            ends = list(self._resume_points(blocks, has_page))
            end = self._blocks_to_restore(store, sequence, ends, reusable)
            if not end or self._load(store, sequence, end, spare_pages):
                return max(ends, default=0) * PAGE_TOKENS

    def _blocks_to_restore(
        self, store: PageStore, sequence: SequenceBlocks, ends: list[int], reusable: int
    ) -> int:
        """The best of these resume points, or 0 if what is in memory is as good."""
        return ends[-1] if ends and ends[-1] > len(self._cached_path(sequence, reusable)) else 0

    def _load(self, store: PageStore, sequence: SequenceBlocks, blocks: int, spare_pages: int) -> bool:
        """Caches what a sequence reads after so many blocks, if there is room. False if the store fails."""
        path = self._known_path(sequence, blocks)
        slots = [
            Slot(block, group)
            for block in range(blocks)
            for group, behind in enumerate(self._window_blocks)
            if blocks - block <= behind
        ]
        cached = {slot: path[slot.block].pages[slot.group or 0] for slot in slots if slot.block < len(path)}
        cached = {slot: page for slot, page in cached.items() if page != NO_PAGE}
        needed = len(slots) - sum(page not in self._idle for page in cached.values()) + self._state_pages
        if needed + spare_pages > self.available:
            return True
        pages = {slot: [self._hold(page)] for slot, page in cached.items()}
        missing = {slot: self._take(1) for slot in slots if slot not in cached}
        if self._state_pages:
            missing[Slot(blocks - 1, None)] = self._take(self._state_pages, is_kv=False)
        pages |= missing
        if is_intact := store.load(sequence, missing, self.take_copies()):
            self._adopt(sequence, blocks, pages)
        for slot in sorted(pages, key=attrgetter("block"), reverse=True):
            for page in pages[slot]:
                self._drop(page, retain=True)
        return is_intact

    def _adopt(self, sequence: SequenceBlocks, blocks: int, pages: Mapping[Slot, list[int]]) -> Hashable:
        """Puts loaded pages into the tree. Returns the last block's node."""
        tip = sequence.root
        for block in range(blocks):
            tokens = sequence.block_tokens(block, sys.maxsize)
            tip = node = self._tree.child(tip, tokens) or self._tree.add(tip, tokens, [NO_PAGE] * self.groups)
            self._tree.mark(node, sequence.block_boundaries(block, PAGE_TOKENS))
            for group in range(self.groups):
                for page in pages.get(Slot(block, group), ()):
                    self._tree.restore(node, group, page)
        return tip

    def _shared_pages(self, path: list[PrefixNode]) -> list[int]:
        """The block table of a sequence that goes on from the end of a path."""
        return [
            page if len(path) - block <= behind else NO_PAGE
            for block, node in enumerate(path)
            for page, behind in zip(node.pages, self._window_blocks, strict=True)
        ]

    def _needed(self, shared: list[int], tokens: int) -> int:
        """The most available pages that a sequence would take, on its way from these to so many tokens."""
        blocks = pages_for(tokens) - len(shared) // self.groups
        return sum(
            min(blocks + sum(page in self._idle for page in shared[group :: self.groups]), most)
            for group, most in enumerate(self._max_blocks)
        )

    def _copy_of(self, sources: list[int]) -> list[int]:
        """A source that is evicted to make room stays with its group, where no other copy overwrites it."""
        taken = self._take(len(sources))
        others = (page for page in taken if page not in sources)
        block = [source if source in taken else next(others) for source in sources]
        self._copies += (copy for copy in zip(sources, block, strict=True) if copy[0] != copy[1])
        return block

    def _match_after(self, sequence: SequenceBlocks, path: list[PrefixNode]) -> tuple[PrefixNode | None, int]:
        """Even tokens that cannot be reused count, since a repeated prompt's boundary follows its last."""
        tokens = sequence.block_tokens(len(path), len(sequence.tokens))
        return self._tree.best_match(sequence.tip(path), tokens, guarded=sequence.namespace.guarded)

    def _enter(self, sequence: SequenceBlocks) -> PrefixNode:
        """Puts the block after the sequence's path into the tree. Returns the node that has its tokens."""
        block, tip = len(sequence.path), sequence.tip(sequence.path)
        start, tokens = block * self.groups, sequence.block_tokens(block, sequence.num_computed_tokens)
        boundaries = sequence.block_boundaries(block, len(tokens))
        if earlier := self._tree.node_of(sequence.block_table[start]):  # it was entered with fewer tokens
            boundaries |= earlier.boundaries
            self._forget(sequence.block_table[start])
        near, length = self._tree.best_match(tip, tokens, guarded=sequence.namespace.guarded)
        if len(tokens) == PAGE_TOKENS and (twin := self._tree.child(tip, tokens)):
            self._merge(sequence, node := twin)
        elif near and length == len(tokens):
            node = near
        else:
            if near and length == len(near.tokens):  # this block holds all that it does, and more
                boundaries |= near.boundaries
                self._forget(near.pages[0])
            node = self._tree.add(tip, tokens, sequence.block_table[start : start + self.groups])
        self._tree.mark(node, boundaries)
        return node

    def _merge(self, sequence: SequenceBlocks, twin: PrefixNode) -> None:
        """Deduplicates a block that two sequences have computed: this one takes the tree's pages."""
        twin.reused = True
        for group, page in enumerate(twin.pages):
            entry = len(sequence.path) * self.groups + group
            if page == NO_PAGE:
                self._tree.restore(twin, group, sequence.block_table[entry])
            else:
                self._drop(sequence.block_table[entry], retain=False)
                sequence.block_table[entry] = self._hold(page)

    def _slide(self, sequence: SequenceBlocks) -> None:
        for group, behind in enumerate(self._window_blocks):
            if sequence.window_block >= behind:
                entry = (sequence.window_block - behind) * self.groups + group
                self._drop(sequence.block_table[entry], retain=sequence.namespace.retains)
                sequence.block_table[entry] = NO_PAGE
        sequence.window_block += 1

    def _set_expiry(self, sequence: SequenceBlocks) -> None:
        tail = map(self._tree.node_of, sequence.block_table[len(sequence.path) * self.groups :])
        unproven = [node for node in dict.fromkeys([*sequence.path, *tail]) if node and not node.reused]
        retention = _RETENTION * len(unproven) * self.groups
        if sequence.namespace.retains and 0 < retention < self.size:  # beyond that, eviction comes first
            heappush(self._expiring, (self._taken + retention, id(unproven), unproven))

    def _expire(self) -> None:
        while self._expiring and self._expiring[0][0] < self._taken:
            for node in reversed(heappop(self._expiring)[2]):
                for page in list(node.pages):
                    if not node.reused and self._tree.node_of(page) is node:
                        self._forget(page)

    def _take(self, count: int, *, is_kv: bool = True) -> list[int]:
        self._taken += count * is_kv
        self._expire()
        pages = []
        for _ in range(count):
            if not self._free:
                self._forget(next(iter(self._idle)))
            pages.append(self._hold(self._free.pop()))
            self.generations[pages[-1]] += 1
        self.untouched = min(self.untouched, len(self._free))
        return pages

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def _drop(self, page: int, *, retain: bool) -> None:
        self._ref_counts[page] -= 1
        if not self._ref_counts[page]:
            self._idle[page] = None
            if not (retain and self._is_cached(page)):
                self._forget(page)

    def _is_cached(self, page: int) -> bool:
        return page in self._tree

    def _forget(self, page: int) -> None:
        for each in [page, *self._tree.remove(page)] if page in self._tree else [page]:
            if each in self._idle:
                del self._idle[each]
                self._free.append(each)
