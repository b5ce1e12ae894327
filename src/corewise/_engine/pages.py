"""Who holds which KV page, and which tokens each page is known to hold. Plain integers throughout.

Pages form a tree by content: a page hangs under the one that holds the tokens before it. A full page is
shared by reference. The start of any other is reused by copying, so prefixes match to the token. Since a
token's keys and values depend only on the tokens before it, equal tokens mean equal bits.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from corewise._kernels import PAGE_TOKENS

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Scope:
    """The root of a tree. Sequences share pages only within one scope."""

    retains: bool = True
    """Whether pages stay, for later sequences, once nobody holds them."""


@dataclass(eq=False)
class Track:
    """A sequence's hold on pages."""

    tokens: list[int]
    scope: Scope
    computed: int = 0
    """How many tokens have their keys and values in `pages`. Lowering it rolls the sequence back."""
    pages: list[int] = field(default_factory=list)
    published: int = 0
    """How many of `pages` are full and in the tree."""

    def parent_of(self, index: int) -> Hashable:
        return self.pages[index - 1] if index else self.scope

    def page_tokens(self, index: int, limit: int) -> Tokens:
        return tuple(self.tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, limit)])


class _Entry(NamedTuple):
    tokens: Tokens
    page: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # a stack, so that memory is touched only as it is needed
        self._idle: dict[int, None] = {}  # in the tree but unheld, least recently used first
        self._holders = [0] * size
        self._children: dict[Hashable, list[_Entry]] = {}  # sorted, so the best match is a neighbour
        self._entries: dict[int, tuple[Hashable, _Entry]] = {}
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def attach(self, track: Track, reusable: int, *, spare: int = 0) -> bool:
        """Gives an empty track pages for all its tokens, of which up to `reusable` may come computed.

        Does nothing unless `spare` pages would still be available.
        """
        assert not track.pages
        shared: list[int] = []
        while True:
            parent = shared[-1] if shared else track.scope
            source, length = self._best_match(parent, track.page_tokens(len(shared), reusable))
            if length < PAGE_TOKENS:
                break
            shared.append(source)
        needed = pages_for(len(track.tokens)) - len(shared) + sum(page in self._idle for page in shared)
        if needed + spare > self.available:
            return False
        track.pages = [self._hold(page) for page in shared]
        track.published, track.computed = len(shared), len(shared) * PAGE_TOKENS + length
        self.grow(track, len(track.tokens))
        if length:
            self._copies.append((source, track.pages[len(shared)]))
        return True

    def grow(self, track: Track, tokens: int) -> bool:
        """Makes room for this many tokens, if it can."""
        missing = pages_for(tokens) - len(track.pages)
        if missing > self.available:
            return False
        track.pages += [self._hold(self._vacant_page()) for _ in range(missing)]
        return True

    def publish(self, track: Track, *, partial: bool = False) -> None:
        """Offers the track's full pages to others, and with `partial` its last one too."""
        while track.published < track.computed // PAGE_TOKENS:
            self._enter(track, track.published)
            track.published += 1
        if partial and track.computed % PAGE_TOKENS:
            self._enter(track, track.published)

    def release(self, track: Track) -> None:
        self.publish(track, partial=True)
        for page in reversed(track.pages):  # children go idle before their parents, and so are evicted first
            self._drop(page, retain=track.scope.retains)
        track.pages, track.computed, track.published = [], 0, 0

    def take_copies(self) -> list[tuple[int, int]]:
        """Pages to copy, as (source, destination), in this order and before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def _best_match(self, parent: Hashable, tokens: Tokens) -> tuple[int, int]:
        """The child that starts with the most of these tokens, and how many that is."""
        children = self._children.get(parent, [])
        place = bisect_left(children, (tokens,))
        neighbours = children[max(place - 1, 0) : place + 1]
        matches = [(entry.page, _common_length(entry.tokens, tokens)) for entry in neighbours]
        return max(matches, key=lambda match: match[1], default=(-1, 0))

    def _enter(self, track: Track, index: int) -> None:
        page, parent, tokens = (
            track.pages[index],
            track.parent_of(index),
            track.page_tokens(index, track.computed),
        )
        self._forget(page)
        twin, length = self._best_match(parent, tokens)
        if length == PAGE_TOKENS:  # computed twice at once; keeping one keeps the tree a tree
            track.pages[index] = self._hold(twin)
            self._drop(page, retain=False)
        elif length < len(tokens):
            if length and length == len(self._entries[twin][1].tokens):
                self._forget(twin)  # this page holds all that it does, and more
            self._entries[page] = parent, _Entry(tokens, page)
            insort(self._children.setdefault(parent, []), self._entries[page][1])

    def _forget(self, page: int) -> None:
        if page in self._entries:
            assert page not in self._children, "only leaves leave the tree"
            parent, entry = self._entries.pop(page)
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, entry)]
            if not siblings:
                del self._children[parent]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def _vacant_page(self) -> int:
        if not self._free:
            self._forget(next(iter(self._idle)))
        return self._free.pop()

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def _drop(self, page: int, *, retain: bool) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._idle[page] = None
            if not (retain and page in self._entries):
                self._forget(page)


def _common_length(a: Tokens, b: Tokens) -> int:
    return len(a) if a == b else sum(takewhile(bool, map(int.__eq__, a, b)))
