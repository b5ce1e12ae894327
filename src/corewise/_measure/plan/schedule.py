"""Simulates a burst of requests on the engine's own scheduler, with no model behind it."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._engine.pages import CacheNamespace, PagePool, PagingSpec, pages_for
from corewise._engine.scheduler import BatchLimits, ScheduledSequence, Scheduler

Floats: TypeAlias = NDArray[np.float64]

_MAX_RUN_STEPS = 32
"""Consecutive decode steps of one batch are costed as their mean step, in runs of up to this many."""


class BurstWorkload(NamedTuple):
    """Requests that all arrive at once."""

    users: int
    prompt_tokens: int
    output_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class StepTrace:
    """Each float array has one entry per run of similar steps, which describes that run's mean step."""

    repeats: Floats
    tokens: Floats
    sequences: Floats
    decoding: Floats
    """The sequences that have finished prefill."""
    logit_rows: Floats
    keys: dict[int | None, Floats]
    """By attention window: the keys that one layer reads."""
    pairs: dict[int | None, Floats]
    """By attention window: the query-key pairs that one layer scores."""
    first: NDArray[np.intp]
    """For each request, the index of the run that ends with its first token."""
    last: NDArray[np.intp]
    peak_pages: int


@dataclass(eq=False)
class _Request(ScheduledSequence):
    first: int | None = None
    last: int | None = None


@lru_cache(maxsize=16)
def schedule(
    workload: BurstWorkload,
    limits: BatchLimits,
    paging: PagingSpec,
    spans: frozenset[int | None] = frozenset(),
) -> StepTrace:
    """The pool holds `limits.max_sequences` whole contexts, so no request is preempted.

    `spans` are more windows for which to count keys, such as the budget of sparse attention.
    """
    windows, runs, peak_pages = {*paging.windows, *spans}, [], 0
    pool = PagePool(limits.max_sequences * (pages_for(workload.context) + 1), PagingSpec())
    scheduler: Scheduler[_Request] = Scheduler(pool, limits)
    prompt = workload.prompt_tokens
    requests = [
        _Request([0] * prompt, CacheNamespace(False), first_logit=prompt - 1) for _ in range(workload.users)
    ]
    for request in requests:
        scheduler.add(request)
    while not scheduler.is_idle:
        step = scheduler.schedule()
        repeats = 1
        if all(request.first is not None for request, _ in step):  # nothing changes until one finishes
            repeats = min(_MAX_RUN_STEPS, *(workload.context - len(each.tokens) for each, _ in step))
        held = sum(paging.footprint(each.num_computed_tokens + count * repeats) for each, count in step)
        peak_pages = max(peak_pages, held)
        runs.append(_totals(step, repeats, windows))
        for request, count in step:
            _advance(scheduler, request, count, repeats, workload.context, len(runs) - 1)

    def column(name: object) -> Floats:
        return np.array([run[name] for run in runs], np.float64)

    return StepTrace(
        repeats=column("repeats"),
        tokens=column("tokens"),
        sequences=column("sequences"),
        decoding=column("decoding"),
        logit_rows=column("logit_rows"),
        keys={window: column(("keys", window)) for window in windows},
        pairs={window: column(("pairs", window)) for window in windows},
        first=np.array([request.first for request in requests], np.intp),
        last=np.array([request.last for request in requests], np.intp),
        peak_pages=peak_pages,
    )


def _totals(step: list[tuple[_Request, int]], repeats: int, windows: set[int | None]) -> Counter[object]:
    totals = Counter[object]({"repeats": repeats, "sequences": len(step)})
    for request, count in step:
        position = request.num_computed_tokens + repeats // 2
        totals["tokens"] += count
        totals["decoding"] += request.first is not None
        totals["logit_rows"] += count == request.pending
        for window in windows:
            most = window or position + count
            totals["keys", window] += min(position + 1, most) + count - 1
            totals["pairs", window] += count * min(position + (count + 1) // 2, most)
    return totals


def _advance(
    scheduler: Scheduler[_Request], request: _Request, count: int, repeats: int, context: int, run: int
) -> None:
    if count == request.pending:
        request.tokens += [0] * repeats
        request.first = run if request.first is None else request.first
    scheduler.advance(request, count * repeats)
    if len(request.tokens) == context:
        request.last, request.num_computed_tokens = (
            run,
            0,
        )  # so that the pool has no prefix to enter in its tree
        scheduler.remove(request)
