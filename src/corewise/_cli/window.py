"""A sliding window of concurrent work over a stream of any length."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from itertools import islice
from typing import Any, TypeVar

WINDOW = 8
"""The items that are held in memory, finished or not, as a multiple of those in flight."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


async def in_order(
    items: Iterator[_Item], work: Callable[[_Item], Coroutine[Any, Any, _Result]], in_flight: int
) -> AsyncGenerator[tuple[_Item, _Result], None]:
    """Works on `in_flight` items at a time. A slow one holds back later results, but not their work."""
    window: deque[tuple[_Item, asyncio.Task[_Result]]] = deque()
    running: set[asyncio.Task[_Result]] = set()
    try:
        while True:
            for item in islice(items, min(in_flight - len(running), WINDOW * in_flight - len(window))):
                running.add(task := asyncio.create_task(work(item)))
                window.append((item, task))
            if not window:
                return
            _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            while window and window[0][1] not in running:
                item, task = window.popleft()
                yield item, task.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
