"""Interleaved timing of CNN settings.

A shared machine's speed drifts from one minute to the next, so candidates are timed in short alternating
intervals. A *race* is one such comparison, and a *round* is one interval of each candidate.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from statistics import median
from time import perf_counter
from typing import NamedTuple, Self, TypeAlias, TypeVar

from corewise._cnn.batcher import BatchStats, DynamicBatcher
from corewise._cnn.engines import InferenceInstance, load_instances
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.settings import CnnSettings
from corewise._errors import CorewiseError
from corewise._progress import progress

K = TypeVar("K")

_LONGEST_INTERVAL_S = 0.4
_MIN_ROUNDS = 3
_OVERRUN = 1.5
"""A race stops after this multiple of its time budget, since an interval lasts at least two batches."""
_POLL_S = 0.02  # longer than a tick of any system's CPU clock
_MAX_POLLS = 25

_BATCHES_AHEAD = 3
"""Queue depth for each instance: one batch running and two waiting, so a late refill leaves none short."""


class TimedInterval(NamedTuple):
    latencies_s: list[float]
    images_per_s: float


TimedLoop: TypeAlias = Callable[[float], TimedInterval]
"""Warms up, and then runs batches for about so many seconds, at least one."""


class InterleavedTimer:
    """Runs races, and keeps loaded only the candidates of the latest one."""

    def __init__(self, open_loop: Callable[[CnnSettings], AbstractContextManager[TimedLoop]]) -> None:
        self._open_loop = open_loop
        self._held: dict[CnnSettings, tuple[TimedLoop, ExitStack]] = {}
        self.failures: dict[CnnSettings, str] = {}

    def race(
        self, title: str, candidates: Sequence[CnnSettings], seconds: float
    ) -> dict[CnnSettings, list[TimedInterval]]:
        """Times each for `seconds`. One that cannot start is left out, with its reason in `failures`."""
        self._keep_only(candidates)
        rounds = max(_MIN_ROUNDS, math.ceil(seconds / _LONGEST_INTERVAL_S))
        with progress(title, rounds + 1) as advance:
            for settings in candidates:
                if settings not in self._held:
                    self._load(settings)
                advance(1 / len(candidates))
            loops = {each: self._held[each][0] for each in candidates if each in self._held}
            deadline, done = time.perf_counter() + _OVERRUN * seconds * len(loops), []
            for intervals in alternate(loops, rounds, seconds / rounds):
                done.append(intervals)
                advance(1)
                if len(done) >= _MIN_ROUNDS and time.perf_counter() > deadline:
                    break
        return {settings: [intervals[settings] for intervals in done] for settings in loops}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._keep_only(())

    def _load(self, settings: CnnSettings) -> None:
        try:
            with ExitStack() as stack:
                loop = stack.enter_context(self._open_loop(settings))
                loop(0)
                self._held[settings] = loop, stack.pop_all()
        except CorewiseError as error:
            self.failures[settings] = str(error)

    def _keep_only(self, wanted: Sequence[CnnSettings]) -> None:
        for settings in [each for each in self._held if each not in wanted]:
            self._held.pop(settings)[1].close()


def alternate(
    loops: Mapping[K, TimedLoop], rounds: int, interval_s: float
) -> Iterator[dict[K, TimedInterval]]:
    """Yields each round's intervals. Every other round runs backwards, which cancels a linear drift."""
    for index in range(rounds):
        intervals = {}
        for key in list(loops)[:: -1 if index % 2 else 1]:
            await_quiet()
            intervals[key] = loops[key](interval_s)
        yield intervals


def await_quiet() -> None:
    """Waits until the previous engine's threads have stopped spinning on the cores."""
    for _ in range(_MAX_POLLS):
        before = time.process_time()
        time.sleep(_POLL_S)
        if time.process_time() - before < _POLL_S / 4:
            return


def speedups(goal: str, intervals: Sequence[TimedInterval], others: Sequence[TimedInterval]) -> list[float]:
    """The speedup over `others` in each round."""
    pairs = zip(intervals, others, strict=True)
    if goal == "latency":
        return [median(other.latencies_s) / median(own.latencies_s) for own, other in pairs]
    return [own.images_per_s / other.images_per_s for own, other in pairs]


def time_calls(call: Callable[[], object], images: int, seconds: float) -> TimedInterval:
    """The first call is an untimed warm-up of the caches and the threads."""
    call()
    ends = [perf_counter()]
    while len(ends) < 2 or ends[-1] - ends[0] < seconds:
        call()
        ends.append(perf_counter())
    latencies_s = [end - start for start, end in pairwise(ends)]
    return TimedInterval(latencies_s, images * len(latencies_s) / (ends[-1] - ends[0]))


def merge_intervals(intervals: list[TimedInterval]) -> TimedInterval:
    """Combines the intervals of instances that ran concurrently."""
    latencies_s = [latency for interval in intervals for latency in interval.latencies_s]
    return TimedInterval(latencies_s, sum(interval.images_per_s for interval in intervals))


@contextmanager
def whole_batches(model: OnnxModel, settings: CnnSettings) -> Iterator[TimedLoop]:
    """Every instance runs one full batch after another, with no queue before it."""
    instances, samples = load_instances(model, settings), model.noise(settings.batch)

    def work(seconds: float, instance: InferenceInstance) -> TimedInterval:
        with instance.placed():
            return time_calls(lambda: instance.run(samples), len(samples), seconds)

    with ThreadPoolExecutor(len(instances)) as threads:
        yield lambda seconds: merge_intervals(list(threads.map(partial(work, seconds), instances)))


@contextmanager
def one_at_a_time(model: OnnxModel, settings: CnnSettings) -> Iterator[TimedLoop]:
    """The latency goal: one image at a time through the batcher."""
    (sample,) = model.noise(1)
    with DynamicBatcher(model, settings) as batcher:
        yield partial(time_calls, lambda: batcher.submit(sample).result(), 1)


@contextmanager
def full_queue(model: OnnxModel, settings: CnnSettings) -> Iterator[TimedLoop]:
    """The throughput goal: the batcher's queue is kept full."""
    rates, (sample,) = BatchRates(settings.instances), model.noise(1)
    with DynamicBatcher(
        model, settings, on_batch=lambda batch: rates.add(threading.get_ident(), perf_counter(), batch)
    ) as batcher:
        yield partial(_saturate, batcher, rates, sample)


class BatchRates:
    """Steady-state throughput: each instance's rate from the end of its first batch to that of its last.

    An interval is only a few batches long, so counting ramp-up and drain would penalise large batches.
    """

    def __init__(self, instances: int) -> None:
        self._instances, self._lock = instances, threading.Lock()
        self._ends: defaultdict[int, list[tuple[float, BatchStats]]] = defaultdict(list)

    def add(self, instance: int, end: float, batch: BatchStats) -> None:
        with self._lock:
            self._ends[instance].append((end, batch))

    def interval(self) -> TimedInterval | None:
        """None until every instance has ended two batches."""
        with self._lock:
            runs = list(self._ends.values())
            if sum(len(run) > 1 for run in runs) < self._instances:
                return None
            return merge_intervals([self._steady(run) for run in runs])

    def clear(self) -> None:
        with self._lock:
            self._ends.clear()

    @staticmethod
    def _steady(run: list[tuple[float, BatchStats]]) -> TimedInterval:
        batches, seconds = [batch for _, batch in run[1:]], run[-1][0] - run[0][0]
        return TimedInterval(
            [batch.seconds for batch in batches], sum(batch.size for batch in batches) / seconds
        )


def _saturate(batcher: DynamicBatcher, rates: BatchRates, sample: Array, seconds: float) -> TimedInterval:
    ended: SimpleQueue[Future[Array]] = SimpleQueue()
    pending: set[Future[Array]] = set()
    depth, deadline = (
        _BATCHES_AHEAD * batcher.settings.instances * batcher.settings.batch,
        perf_counter() + seconds,
    )
    rates.clear()
    while perf_counter() < deadline or not (interval := rates.interval()):
        while len(pending) < depth:
            pending.add(future := batcher.submit(sample))
            future.add_done_callback(ended.put)
        pending.remove(future := ended.get())
        future.result()
    for future in [each for each in pending if not each.cancel()]:
        future.result()
    return interval
