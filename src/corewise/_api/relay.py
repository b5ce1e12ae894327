"""Carries news from the engine's thread to an event loop, a step's worth at a time."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

_GATHER_S = 0.001
"""Time for the engine to deliver the rest of a step and begin the next, for which it needs no GIL."""


class Relay:
    """Waking a loop costs a system call and a change of threads, so a step does it once, not per stream."""

    _relays: ClassVar["weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Relay]"] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._mail: deque[tuple[Callable[[Any], None], tuple[Any, ...]]] = deque()
        self._is_due = False

    @classmethod
    def to(cls, loop: asyncio.AbstractEventLoop) -> "Relay":
        return cls._relays.setdefault(loop, cls(loop))

    def post(self, put: Callable[[Any], None], *news: Any) -> None:
        """From any thread: has the loop call `put(news)` soon, in the order of posting."""
        loop = self._loop()
        if loop is None or loop.is_closed():  # nobody is listening
            self._mail.clear()
            return
        self._mail.append((put, news))
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # it has closed just now
                loop.call_soon_threadsafe(loop.call_later, _GATHER_S, self._hand_out)

    def _hand_out(self) -> None:
        self._is_due = False  # first, so that whatever is posted from here on is seen or wakes the loop again
        while self._mail:
            put, news = self._mail.popleft()
            put(news)
