"""Sends requests as a workload says that they arrive."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from itertools import count
from time import perf_counter
from typing import TypeAlias

from corewise._bench.cases import MAX_IN_FLIGHT, RunLength, Workload
from corewise._bench.results import RequestTiming, Timing
from corewise._errors import CorewiseError

_RETRY_S = 0.1
"""A client's pause after a failure. Without it, a server that refuses at once would be flooded."""

SendRequest: TypeAlias = Callable[[float], Awaitable[RequestTiming]]
"""Makes one request, given when it was meant to be sent. It raises `CorewiseError` if that fails."""


async def generate_load(ask: SendRequest, workload: Workload, effort: RunLength) -> Timing:
    """Throughput is over the time from the start to the last answer, whether that was a failure or not."""
    start, in_flight = perf_counter(), 0
    samples: list[RequestTiming] = []
    failures: list[str] = []

    async def attempt(sent: float) -> bool:
        nonlocal in_flight
        in_flight += 1
        try:
            if in_flight > MAX_IN_FLIGHT:
                raise CorewiseError(f"Not sent, since {MAX_IN_FLIGHT:,} requests were waiting already.")
            samples.append(await ask(sent))
        except CorewiseError as error:
            failures.append(str(error))
            return False
        finally:
            in_flight -= 1
        return True

    async def client() -> None:
        for done in count(1):
            was_answered = await attempt(perf_counter())
            if not effort.allows(done, perf_counter() - start):
                return
            if not was_answered:
                await asyncio.sleep(_RETRY_S)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(workload.concurrency or 0):
            tasks.create_task(client())
        if workload.rate:
            # The same draws every time, so that two runs differ only in what is being compared.
            gaps, due, done = random.Random(0), start, 0
            while effort.allows(done, due - start):
                await asyncio.sleep(due - perf_counter())
                tasks.create_task(attempt(min(due, perf_counter())))  # a coarse timer may wake early
                due, done = due + gaps.expovariate(workload.rate), done + 1
    return Timing.of(samples, failures, perf_counter() - start)
