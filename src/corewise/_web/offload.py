"""Where the work on a body runs, by the body's size."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_BYTES = 16 * 2**10
"""A body up to this size is parsed in about a millisecond, whatever its shape."""
_LARGE_BYTES = 128 * 2**10

_large_bodies = ThreadPoolExecutor(1, "large-bodies")


async def in_thread(work: Callable[[], T], body_bytes: int) -> T:
    """Large bodies take turns on one thread, where they hold up no small one.

    Parsing and tokenizing take many times a body's size, and malloc keeps that for the thread that used it.
    """
    executor = _large_bodies if body_bytes > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)


async def scan(function: Callable[[bytes], T], body: bytes) -> T:
    """For work that is linear in the body, which for a small one costs less than waking a thread."""
    return function(body) if len(body) <= INLINE_BYTES else await in_thread(lambda: function(body), len(body))
