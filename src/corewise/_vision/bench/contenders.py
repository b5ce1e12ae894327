"""The three ways to keep a model busy: its engine alone, and a `DynamicBatcher` with one image or a full queue."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from time import perf_counter

from corewise._vision.bench.track import TimedInterval, TimedLoop
from corewise._vision.engines import InferenceInstance, load_instances
from corewise._vision.model import Array, OnnxModel
from corewise._vision.pool import BatchStats, DynamicBatcher
from corewise._vision.settings import CnnSettings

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


def merge_intervals(turns: list[TimedInterval]) -> TimedInterval:
    """Of instances that ran side by side."""
    latencies_s = [latency for turn in turns for latency in turn.latencies_s]
    return TimedInterval(latencies_s, sum(turn.images_per_s for turn in turns))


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
    tally, (sample,) = BatchRates(settings.instances), model.noise(1)
    with DynamicBatcher(
        model, settings, on_batch=lambda batch: tally.add(threading.get_ident(), perf_counter(), batch)
    ) as pool:
        yield partial(_flood, pool, tally, sample)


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

    def turn(self) -> TimedInterval | None:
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


def _flood(pool: DynamicBatcher, tally: BatchRates, sample: Array, seconds: float) -> TimedInterval:
    ended: SimpleQueue[Future[Array]] = SimpleQueue()
    pending: set[Future[Array]] = set()
    depth, deadline = _BATCHES_AHEAD * pool.settings.instances * pool.settings.batch, perf_counter() + seconds
    tally.clear()
    while perf_counter() < deadline or not (turn := tally.turn()):
        while len(pending) < depth:
            pending.add(future := pool.submit(sample))
            future.add_done_callback(ended.put)
        pending.remove(future := ended.get())
        future.result()
    for future in [each for each in pending if not each.cancel()]:
        future.result()
    return turn
