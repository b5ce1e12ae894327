"""Carries pieces from the engine's thread to an event loop, in batches.

The kernels' threads wait for each other, so all of them stand still while the loop runs on a core of theirs.
With a small model, a write to each socket after each step would be a real share of the time.
"""

import asyncio
import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from corewise._engine.outputs import Piece

_GATHER_S = 0.001
"""Time for the engine to deliver the rest of a step and begin the next, for which it needs no GIL."""
_REST_PER_STREAM_S = 0.003
_MAX_REST_S = 0.05
"""The loop pauses after a batch, so many fast streams get a few tokens at a time. Slow ones never wait."""

_Update: TypeAlias = tuple[int, Piece | Exception]
_Put: TypeAlias = Callable[[_Update], None]

_relays: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, "_Relay"] = weakref.WeakKeyDictionary()


def relayed(put: _Put) -> Callable[[int, Piece | Exception], None]:
    """A function for any thread, which has the running loop call `put`. First and last pieces never wait."""
    loop = asyncio.get_running_loop()
    relay = _relays.setdefault(loop, _Relay(loop))
    begun: set[int] = set()

    def deliver(index: int, update: Piece | Exception) -> None:
        is_middle = index in begun and isinstance(update, Piece) and not update.finish_reason
        begun.add(index)
        relay.post(put, (index, update), may_wait=is_middle)

    return deliver


class _Relay:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._pending: deque[tuple[_Put, _Update]] = deque()
        self._due, self._rested = math.inf, 0.0  # on the loop's clock

    def post(self, put: _Put, update: _Update, *, may_wait: bool) -> None:
        loop = self._loop()
        if loop is None or loop.is_closed():  # nobody is listening
            self._pending.clear()
            return
        self._pending.append((put, update))
        due = max(loop.time() + _GATHER_S, self._rested if may_wait else 0)
        if due < self._due:
            self._due = due
            with suppress(RuntimeError):  # it has closed just now
                loop.call_soon_threadsafe(loop.call_at, due, self._hand_out)

    def _hand_out(self) -> None:
        self._due = math.inf  # first, so that whatever is posted from here on is seen or wakes the loop again
        streams = set()
        while self._pending:
            put, update = self._pending.popleft()
            put(update)
            streams.add(put)
        if streams:
            rest_s = min(len(streams) * _REST_PER_STREAM_S, _MAX_REST_S)
            self._rested = asyncio.get_running_loop().time() + rest_s
