"""The allocator for models with recurrent layers, whose states take pages from the same pool as their KV.

A recurrence cannot be entered midway, so a cached prefix is usable only up to a *snapshot* of the state. As a
prompt is computed, one is left near each place where a later prompt is likely to differ: the boundaries of
its messages, its last token, and the point at which it left the cached prefixes itself. The state in which a
sequence ends is kept too.

A store keeps only whole blocks. So where there is one, a prompt's snapshots are left at the ends of blocks.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from corewise._engine.pages import LEAST_STORED_BLOCKS, PagePool, PageStore, PagingSpec, SequenceBlocks, Slot
from corewise._engine.prefix_tree import PrefixNode, Tokens
from corewise._kernels import LOG_ROWS, LOG_SLOTS, PAGE_TOKENS
from corewise._models.graph import SavedState, SequenceChunk, StatePlan

SNAPSHOT_GAP = PAGE_TOKENS
"""A snapshot is taken only if it saves recomputing more than so many tokens."""

_STRIDE = 2048
"""A long message has a snapshot after every so many tokens."""
_SNAPSHOT_SHARE = 0.5
"""The most of the pool that snapshots take, which keeps a few short chats from touching all of its memory."""

_ZEROS = SavedState(0, ())


@dataclass(eq=False)
class _Snapshot:
    parent: Hashable
    """The prefix tree's node for the full blocks before it, or a root."""
    tail: Tokens
    """The tokens after those."""
    state: SavedState


@dataclass(eq=False)
class _Recurrence:
    """The recurrent state of one running sequence."""

    pages: list[int]
    """Its own, which each step updates in place."""
    latest: SavedState
    """Until its first step, the snapshot from which it resumes. Logged drafts may follow it."""
    stops: list[int]
    """The lengths at which it is yet to leave snapshots, in rising order."""
    snapshot_length: int
    """That of the last snapshot that it has used or left."""
    held: list[int] = field(default_factory=list)
    """The pages of the snapshots that its next or present step reads or writes."""
    written: list[SavedState] = field(default_factory=list)
    """The snapshots that its present step writes."""
    left: list[_Snapshot] = field(default_factory=list)
    log_slot: int | None = None


class StatePool(PagePool):
    def __init__(self, size: int, paging: PagingSpec, rope_thresholds: Sequence[int] = ()) -> None:
        super().__init__(size, paging, rope_thresholds)
        self._most_snapshots = int(size * _SNAPSHOT_SHARE) // paging.state_pages
        self._running: dict[SequenceBlocks, _Recurrence] = {}
        self._snapshots: dict[Hashable, dict[Tokens, _Snapshot]] = {}  # by parent and tail
        self._by_age: dict[_Snapshot, None] = {}  # least recently used first
        self._by_page: dict[int, _Snapshot] = {}
        self._log_slots = list(reversed(range(LOG_SLOTS)))

    def attach(self, sequence: SequenceBlocks, reusable: int, *, spare_pages: int = 0) -> bool:
        sequence.rope_stage = self.rope_stage(len(sequence.tokens))
        stored = self._restore(sequence, reusable, spare_pages)
        snapshot, matched = self._best_snapshot(sequence, reusable)
        matched = max(matched, stored)
        if snapshot and self._resume(sequence, snapshot.state, matched, reusable, spare_pages):
            self._by_age[snapshot] = self._by_age.pop(snapshot)
            return True
        # Alone in a small pool, a sequence may have room for its own state but not for a snapshot as well.
        return not (snapshot and self._running) and self._resume(
            sequence, _ZEROS, matched, reusable, spare_pages
        )

    def grow(self, sequence: SequenceBlocks, tokens: int) -> bool:
        """Room past the sequence's own tokens is for drafts, which also need a slot in the log."""
        if tokens > len(sequence.tokens) and (recurrence := self._running[sequence]).log_slot is None:
            if not self._log_slots:
                return False
            recurrence.log_slot = self._log_slots.pop()
        return super().grow(sequence, tokens)

    def chunk(self, sequence: SequenceBlocks, tokens: Sequence[int], logit_rows: int) -> SequenceChunk:
        chunk, recurrence = super().chunk(sequence, tokens, logit_rows), self._running[sequence]
        source, certain = recurrence.latest, min(chunk.end, len(sequence.tokens))
        reached = bisect_right(recurrence.stops, certain)
        stops, recurrence.stops = recurrence.stops[:reached], recurrence.stops[reached:]
        saves = [snapshot for stop in stops if (snapshot := self._new_snapshot(recurrence, stop))]
        if certain > (saves or [source])[-1].length:
            saves.append(SavedState(certain, recurrence.pages))
        recurrence.latest = (saves or [source])[-1]
        return chunk._replace(state=StatePlan(source, saves, recurrence.log_slot))

    def publish(self, sequence: SequenceBlocks, *, partial: bool = False) -> None:
        recurrence = self._running[sequence]
        super().publish(sequence, partial=partial)
        for state in recurrence.written:
            if state.length <= sequence.num_computed_tokens:  # else its step was never taken
                self._enter_snapshot(sequence, state)
        # A chunk that ends at a snapshot has no other state, so the next one resumes from that.
        kept = [] if recurrence.latest.pages is recurrence.pages else list(recurrence.latest.pages)
        held, recurrence.held, recurrence.written = recurrence.held, list(map(self._hold, kept)), []
        self._drop_all(held)
        if recurrence.log_slot is not None and recurrence.latest.length >= sequence.num_computed_tokens:
            self._log_slots.append(recurrence.log_slot)
            recurrence.log_slot = None

    def release(self, sequence: SequenceBlocks) -> None:
        if not (recurrence := self._running.get(sequence)):
            return
        self.publish(sequence, partial=True)
        length, retains = recurrence.latest.length, sequence.namespace.retains
        is_far = min(len(sequence.tokens), length + LOG_ROWS) > recurrence.snapshot_length + SNAPSHOT_GAP
        if retains and is_far and length <= sequence.num_computed_tokens:
            self._enter_snapshot(sequence, recurrence.latest)  # its own pages, with no copy
        super().release(sequence)
        self._drop_all(recurrence.held + recurrence.pages)
        for snapshot in () if retains else recurrence.left:
            self._discard(snapshot)
        if recurrence.log_slot is not None:
            self._log_slots.append(recurrence.log_slot)
        del self._running[sequence]

    def _best_snapshot(self, sequence: SequenceBlocks, reusable: int) -> tuple[_Snapshot | None, int]:
        """The longest that can be resumed from, and how many tokens have their KV in the cache."""
        path = self._cached_path(sequence, reusable)
        matched = min(len(path) * PAGE_TOKENS + self._match_after(sequence, path)[1], reusable)
        usable = (
            each for each in self._snapshots_on(sequence, path, matched) if self._has_kv(sequence, each)
        )
        return next(usable, None), matched

    def _blocks_to_restore(
        self, store: PageStore, sequence: SequenceBlocks, ends: list[int], reusable: int
    ) -> int:
        snapshot, _ = self._best_snapshot(sequence, reusable)
        cached = snapshot.state.length if snapshot else 0
        better = takewhile(lambda end: self._most_snapshots and end * PAGE_TOKENS > cached, reversed(ends))
        return next((end for end in better if store.has(sequence, Slot(end - 1, None))), 0)

    def _adopt(self, sequence: SequenceBlocks, blocks: int, pages: Mapping[Slot, list[int]]) -> Hashable:
        tip = super()._adopt(sequence, blocks, pages)
        self._add_snapshot(tip, (), SavedState(blocks * PAGE_TOKENS, pages[Slot(blocks - 1, None)]))
        return tip

    def _resume(
        self, sequence: SequenceBlocks, source: SavedState, matched: int, reusable: int, spare_pages: int
    ) -> bool:
        """`matched` of the sequence's tokens have their KV in the cache, and `reusable` could have."""
        idle = sum(page in self._idle for page in source.pages)
        shared = self._shared_pages(self._cached_path(sequence, source.length))
        if (
            self._needed(shared, len(sequence.tokens)) + idle + self._state_pages + spare_pages
            > self.available
        ):
            return False
        held = list(map(self._hold, source.pages))
        stops = _snapshot_lengths(sequence, source.length, matched, reusable, aligned=bool(self.store))
        recurrence = self._running[sequence] = _Recurrence([], source, stops, source.length, held)
        self._attach(sequence, source.length)
        assert sequence.num_computed_tokens == source.length
        recurrence.pages = self._take(self._state_pages, is_kv=False)
        return True

    def _snapshots_on(
        self, sequence: SequenceBlocks, path: list[PrefixNode], most: int
    ) -> Iterator[_Snapshot]:
        """Those within the sequence's first `most` tokens, longest first."""
        for block in reversed(range(len(path) + 1)):
            tokens = sequence.block_tokens(block, most)
            here = self._snapshots.get(path[block - 1] if block else sequence.root, {})
            lengths = range(min(len(tokens), PAGE_TOKENS - 1), -1, -1) if here else ()
            yield from filter(None, (here.get(tokens[:length]) for length in lengths))

    def _has_kv(self, sequence: SequenceBlocks, snapshot: _Snapshot) -> bool:
        """Whether the cache still has the keys that the token after a snapshot reads."""
        path = self._cached_path(sequence, snapshot.state.length)
        _, length = self._match_after(sequence, path)
        return len(path) == snapshot.state.length // PAGE_TOKENS and length >= len(snapshot.tail)

    def _new_snapshot(self, recurrence: _Recurrence, length: int) -> SavedState | None:
        """Takes pages for one, unless a running sequence may need them to finish its prompt."""
        promised = sum(self._needed_to_finish(each) for each in self._running)
        if self._state_pages + promised > self.available or not self._most_snapshots:
            return None
        self._limit_snapshots(self._most_snapshots - 1)
        state = SavedState(length, self._take(self._state_pages, is_kv=False))
        recurrence.held += state.pages
        recurrence.written.append(state)
        recurrence.snapshot_length = length
        return state

    def _needed_to_finish(self, sequence: SequenceBlocks) -> int:
        blocks = len(sequence.tokens) // PAGE_TOKENS + 1 - len(sequence.block_table) // self.groups
        return sum(min(max(0, blocks), most) for most in self._max_blocks)

    def _enter_snapshot(self, sequence: SequenceBlocks, state: SavedState) -> None:
        block = state.length // PAGE_TOKENS
        parent, tail = sequence.tip(sequence.path[:block]), sequence.block_tokens(block, state.length)
        if snapshot := self._add_snapshot(parent, tail, state):
            self._running[sequence].left.append(snapshot)
        if self.store and not tail and block >= LEAST_STORED_BLOCKS:
            self.store.save(sequence, {Slot(block - 1, None): state.pages})

    def _add_snapshot(self, parent: Hashable, tail: Tokens, state: SavedState) -> _Snapshot | None:
        """None if there is one for these tokens already."""
        if tail in (siblings := self._snapshots.setdefault(parent, {})):
            return None
        snapshot = siblings[tail] = _Snapshot(parent, tail, state)
        self._by_age[snapshot] = None
        self._by_page |= dict.fromkeys(state.pages, snapshot)
        self._limit_snapshots(self._most_snapshots)
        return snapshot

    def _limit_snapshots(self, most: int) -> None:
        while len(self._by_age) > most:
            self._discard(next(iter(self._by_age)))

    def _discard(self, snapshot: _Snapshot) -> None:
        """Pages that a running sequence holds are freed when it drops them."""
        if snapshot not in self._by_age:
            return
        del self._by_age[snapshot], self._snapshots[snapshot.parent][snapshot.tail]
        if not self._snapshots[snapshot.parent]:
            del self._snapshots[snapshot.parent]
        for page in snapshot.state.pages:
            del self._by_page[page]
            super()._forget(page)

    def _drop_all(self, pages: list[int]) -> None:
        for page in pages:
            self._drop(page, retain=True)

    def _is_cached(self, page: int) -> bool:
        return page in self._by_page or super()._is_cached(page)

    def _forget(self, page: int) -> None:
        if snapshot := self._by_page.get(page):
            self._discard(snapshot)
        else:
            super()._forget(page)


def _snapshot_lengths(
    sequence: SequenceBlocks, start: int, matched: int, reusable: int, *, aligned: bool
) -> list[int]:
    """So that each likely place to resume has a snapshot at most `SNAPSHOT_GAP` tokens before it."""
    places = {reusable}  # where the other samples of a prompt resume, even if nothing is retained
    if sequence.namespace.retains:
        places |= {matched, *sequence.boundaries, *range(_STRIDE, reusable, _STRIDE)}
    if aligned:
        ends = {place - place % PAGE_TOKENS for place in places if place <= reusable}
        return sorted(end for end in ends if end > start)
    lengths = [start]
    for place in takewhile(lambda place: place <= reusable, sorted(places)):
        if place > lengths[-1] + SNAPSHOT_GAP:
            lengths.append(place)
    return lengths[1:]
