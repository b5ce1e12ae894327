"""Which instance gets a request: the one that has seen its prompt's start, unless that one is much busier.

The router only guesses what an instance has cached, and a wrong guess costs a prefill, never a wrong answer.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from corewise._instances.prefixes import Prefix

T = TypeVar("T")

BLOCKS_PER_REQUEST = 4
"""An instance may have one more request than another for each so many blocks that only it has seen."""
MAX_LEAD = 4
"""In requests. Past it a popular prefix spreads to another instance, and then both have it."""
_REMEMBERED_BLOCKS = 32_768


@dataclass
class _Record:
    requests: int = 0
    last_turn: int = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the least recently sent first

    def shared_blocks(self, prefix: Prefix) -> int:
        return sum(1 for _ in takewhile(self.blocks.__contains__, prefix))

    def remember(self, prefix: Prefix) -> None:
        for block in reversed(prefix):  # so that a prompt is forgotten from its end
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > _REMEMBERED_BLOCKS:
            self.blocks.popitem(last=False)


class Router(Generic[T]):
    """An instance that has been restarted is a new object, of which nothing is known."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[T, _Record] = WeakKeyDictionary()
        self._turns = count(1)

    @contextmanager
    def route(self, prefix: Prefix, among: Sequence[T]) -> Iterator[T]:
        """Chooses an instance, which counts as having one more request until the block ends."""
        records = [self._records.setdefault(instance, _Record()) for instance in among]
        shared = [record.shared_blocks(prefix) for record in records]

        def cost(place: int) -> tuple[float, int]:
            lead = min((shared[place] - min(shared)) / BLOCKS_PER_REQUEST, MAX_LEAD)
            return records[place].requests - lead, records[place].last_turn

        chosen = min(range(len(among)), key=cost)
        record = records[chosen]
        record.remember(prefix)
        record.last_turn = next(self._turns)
        record.requests += 1
        try:
            yield among[chosen]
        finally:
            record.requests -= 1
