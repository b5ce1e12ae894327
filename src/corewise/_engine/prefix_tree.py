"""The prefix cache's index: a radix tree from token ids to the pages that hold their KV.

A node is a page's worth of tokens, or fewer at a leaf, and hangs under the node of the tokens before it.
Since a token's keys and values depend only on the tokens before it, equal paths mean equal bits.

A hit shows in a request's counts and timing. If any common prefix were a hit, one caller could read another's
prompt by guessing a token at a time. So a page also keeps its *boundaries*, where a message or a request ends
in it, and a guarded match stops only at one of those or at the page's end.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

Tokens = tuple[int, ...]

NO_PAGE = -1

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class PrefixNode:
    parent: Hashable
    """A node, or anything else as a root."""
    tokens: Tokens
    pages: list[int]
    """One for each KV group, or `NO_PAGE` once that is evicted."""
    boundaries: set[int] = field(default_factory=set)
    """The lengths of `tokens` at which a message or a request ends."""
    reused: bool = False
    """Whether a second sequence has held its pages."""

    @property
    def is_whole(self) -> bool:
        return NO_PAGE not in self.pages


class PrefixTree:
    """Every leaf has all its pages. Other nodes may lack some, as a window needs none from far behind it."""

    def __init__(self) -> None:
        self._children: dict[Hashable, list[PrefixNode]] = {}  # sorted, so the best match is a neighbour
        self._nodes: dict[int, PrefixNode] = {}
        self._boundaries = Counter[tuple[Hashable, Tokens]]()  # how many children of a parent have each

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def node_of(self, page: int) -> PrefixNode | None:
        return self._nodes.get(page)

    def child(self, parent: Hashable, tokens: Tokens) -> PrefixNode | None:
        children, place = self._place(parent, tokens)
        return children[place] if place < len(children) and children[place].tokens == tokens else None

    def best_match(self, parent: Hashable, tokens: Tokens, *, guarded: bool) -> tuple[PrefixNode | None, int]:
        """A whole child that starts with the most of these tokens, and how many that is."""
        children, place = self._place(parent, tokens)
        best, most = None, 0
        for side in (range(place - 1, -1, -1), range(place, len(children))):
            nearest = next((children[index] for index in side if children[index].is_whole), None)
            if nearest and (length := common_length(nearest.tokens, tokens)) > most:
                best, most = nearest, length
        while guarded and most and (parent, tokens[:most]) not in self._boundaries:
            most -= 1
        return best if most else None, most

    def add(self, parent: Hashable, tokens: Tokens, pages: list[int]) -> PrefixNode:
        node = PrefixNode(parent, tokens, pages)
        insort(self._children.setdefault(parent, []), node, key=_BY_TOKENS)
        self._nodes |= {page: node for page in pages if page != NO_PAGE}
        return node

    def mark(self, node: PrefixNode, boundaries: Set[int]) -> None:
        self._boundaries.update(
            (node.parent, node.tokens[:length]) for length in boundaries - node.boundaries
        )
        node.boundaries |= boundaries

    def restore(self, node: PrefixNode, group: int, page: int) -> None:
        node.pages[group], self._nodes[page] = page, node

    def remove(self, page: int) -> list[int]:
        """Takes a page out. Returns the others that go with it, because no match could use them any more."""
        node: Hashable = self._nodes.pop(page)
        assert isinstance(node, PrefixNode)
        node.pages[node.pages.index(page)] = NO_PAGE
        useless: list[int] = []
        while isinstance(node, PrefixNode) and not node.is_whole and node not in self._children:
            siblings, place = self._place(node.parent, node.tokens)
            del siblings[place]
            if not siblings:
                del self._children[node.parent]
            self._unmark(node)
            useless += (other for other in node.pages if self._nodes.pop(other, None))
            node = node.parent
        return useless

    def _unmark(self, node: PrefixNode) -> None:
        for length in node.boundaries:
            self._boundaries[key := (node.parent, node.tokens[:length])] -= 1
            if not self._boundaries[key]:
                del self._boundaries[key]

    def _place(self, parent: Hashable, tokens: Tokens) -> tuple[list[PrefixNode], int]:
        children = self._children.get(parent, [])
        return children, bisect_left(children, tokens, key=_BY_TOKENS)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return len(a) if a == b else sum(takewhile(bool, map(int.__eq__, a, b)))
