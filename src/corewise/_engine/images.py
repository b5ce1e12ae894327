"""The images in the engine's sequences: which tokens they are, and when the tower encodes them.

An image is encoded only once a step needs its rows, so one whose KV is in a cache never is. The tower runs on
the engine's thread, a slice at a time between steps, so running streams go on and a request can be cancelled.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Hashable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from corewise._models.graph.batch import ImageRows, TokenGrid
from corewise._models.graph.ops.base import Floats

CACHE_BYTES = 128_000_000
"""The rows that are kept for when their KV is not: after a preemption, or under another system message."""

Encoding: TypeAlias = Generator[None, None, Floats]
"""A run of the tower, which pauses between kernels. Starting one spoils any that is unfinished."""


class ImageSpan(NamedTuple):
    """The tokens of an image, or of one tile of it."""

    start: int
    grid: TokenGrid
    key: int
    """What caches see in place of each token's id: a negative hash of all that decides the rows."""
    is_bidirectional: bool
    """Whether its tokens see each other, so that one step must compute them all."""
    picture: Any
    """What it is a view of."""
    encode: Callable[[], Encoding]

    @property
    def stop(self) -> int:
        return self.start + self.grid.tokens


def overlapping(images: Sequence[ImageSpan], start: int, stop: int) -> Sequence[ImageSpan]:
    """Those with a token among these positions."""
    first = bisect_right(images, start, key=attrgetter("stop"))
    return images[first : bisect_left(images, stop, key=attrgetter("start"))] if start < stop else ()


class ImageEncoder:
    """A hit shows in a request's timing, so rows are shared only within a namespace, as pages are."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, Floats] = {}  # least recently used first
        self._running: tuple[Hashable, Encoding] | None = None
        self.encoded = 0
        """How many spans the tower has encoded."""

    def has(self, namespace: Hashable, image: ImageSpan) -> bool:
        """From any thread."""
        return (namespace, image.key) in self._rows

    def rows(
        self, namespace: Hashable, images: Sequence[ImageSpan], deadline: float
    ) -> list[ImageRows] | None:
        """Encodes those that it lacks. At the deadline it gives None, and goes on when asked again."""
        keys = [(namespace, image.key) for image in images]
        for key, image in zip(keys, images, strict=True):
            rows = self._rows.pop(key) if key in self._rows else self._encode(key, image, deadline)
            if rows is None:
                return None
            self._rows[key] = rows
        self._trim(spared=len(set(keys)))
        return [ImageRows(image.start, image.grid, self._rows[namespace, image.key]) for image in images]

    def _encode(self, key: Hashable, image: ImageSpan, deadline: float) -> Floats | None:
        running, self._running = self._running, None
        encoding = running[1] if running and running[0] == key else image.encode()
        try:
            next(encoding)
            while perf_counter() < deadline:
                next(encoding)
        except StopIteration as finished:
            self.encoded += 1
            rows: Floats = finished.value
            return rows
        self._running = key, encoding
        return None

    def _trim(self, spared: int) -> None:
        """The latest are spared, since the rest of a long image is wanted by the next step."""
        size = sum(rows.nbytes for rows in self._rows.values())
        while size > CACHE_BYTES and len(self._rows) > spared:
            size -= self._rows.pop(next(iter(self._rows))).nbytes
