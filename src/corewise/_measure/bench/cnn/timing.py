"""Races in short alternating turns, since a shared machine's speed changes from one minute to the next."""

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
"""A turn cannot be shorter than its batches, so a race of slow ones has fewer rounds."""
_POLL_S = 0.02  # longer than a tick of any system's CPU clock
_MAX_POLLS = 25


class TimedInterval(NamedTuple):
    latencies_s: list[float]
    images_per_s: float


TimedLoop: TypeAlias = Callable[[float], TimedInterval]
"""Warms up, and then works for about so many seconds: at least once."""


class InterleavedTimer:
    """Holds in memory only the contenders of its latest race."""

    def __init__(self, enter: Callable[[CnnSettings], AbstractContextManager[TimedLoop]]) -> None:
        self._open_loop = enter
        self._held: dict[CnnSettings, tuple[TimedLoop, ExitStack]] = {}
        self.failures: dict[CnnSettings, str] = {}

    def race(
        self, title: str, candidates: Sequence[CnnSettings], seconds: float
    ) -> dict[CnnSettings, list[TimedInterval]]:
        """`seconds` for each. One that cannot start is left out, with its reason in `failures`."""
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
    """Every other round runs backwards, so that a steady drift favours nobody."""
    for index in range(rounds):
        intervals = {}
        for key in list(loops)[:: -1 if index % 2 else 1]:
            await_quiet()
            intervals[key] = loops[key](interval_s)
        yield intervals


def await_quiet() -> None:
    """An engine's threads spin for a while after their last run, on the cores that the next one needs."""
    for _ in range(_MAX_POLLS):
        before = time.process_time()
        time.sleep(_POLL_S)
        if time.process_time() - before < _POLL_S / 4:
            return


def speedups(goal: str, intervals: Sequence[TimedInterval], others: Sequence[TimedInterval]) -> list[float]:
    """How many times as fast as `others`, round by round."""
    pairs = zip(intervals, others, strict=True)
    if goal == "latency":
        return [median(other.latencies_s) / median(own.latencies_s) for own, other in pairs]
    return [own.images_per_s / other.images_per_s for own, other in pairs]


_BATCHES_AHEAD = 3
"""For each instance: one that runs, and two that wait, so that a late refill leaves no batch short."""


def time_calls(call: Callable[[], object], images: int, seconds: float) -> TimedInterval:
    """The first call is not timed: it brings back the caches and wakes the threads."""
    call()
    ends = [perf_counter()]
    while len(ends) < 2 or ends[-1] - ends[0] < seconds:
        call()
        ends.append(perf_counter())
    latencies_s = [end - start for start, end in pairwise(ends)]
    return TimedInterval(latencies_s, images * len(latencies_s) / (ends[-1] - ends[0]))


def merge_intervals(intervals: list[TimedInterval]) -> TimedInterval:
    """Of instances that ran side by side."""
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
    (sample,) = model.noise(1)
    with DynamicBatcher(model, settings) as pool:
        yield partial(time_calls, lambda: pool.submit(sample).result(), 1)


@contextmanager
def full_queue(model: OnnxModel, settings: CnnSettings) -> Iterator[TimedLoop]:
    rates, (sample,) = BatchRates(settings.instances), model.noise(1)
    with DynamicBatcher(
        model, settings, on_batch=lambda batch: rates.add(threading.get_ident(), perf_counter(), batch)
    ) as pool:
        yield partial(_saturate, pool, rates, sample)


class BatchRates:
    """Each instance's rate from the end of its first batch to the end of its last.

    A turn is only a few batches long, so to count the queue's filling and draining would punish large ones.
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


def _saturate(pool: DynamicBatcher, rates: BatchRates, sample: Array, seconds: float) -> TimedInterval:
    ended: SimpleQueue[Future[Array]] = SimpleQueue()
    pending: set[Future[Array]] = set()
    depth, deadline = _BATCHES_AHEAD * pool.settings.instances * pool.settings.batch, perf_counter() + seconds
    rates.clear()
    while perf_counter() < deadline or not (interval := rates.interval()):
        while len(pending) < depth:
            pending.add(future := pool.submit(sample))
            future.add_done_callback(ended.put)
        pending.remove(future := ended.get())
        future.result()
    for future in [each for each in pending if not each.cancel()]:
        future.result()
    return interval
