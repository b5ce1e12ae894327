"""The three ways to keep a model busy: its engine alone, and a `Pool` with one image or a full queue."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from time import perf_counter

from corewise._vision.bench.track import Contender, Turn
from corewise._vision.engines import Instance, load
from corewise._vision.model import Array, Model
from corewise._vision.pool import Batch, Pool
from corewise._vision.settings import Settings

_BATCHES_AHEAD = 3
"""For each instance: one that runs, and two that wait, so that a late refill leaves no batch short."""


def repeated(call: Callable[[], object], images: int, seconds: float) -> Turn:
    """The first call is not timed: it brings back the caches and wakes the threads."""
    call()
    ends = [perf_counter()]
    while len(ends) < 2 or ends[-1] - ends[0] < seconds:
        call()
        ends.append(perf_counter())
    latencies_s = [end - start for start, end in pairwise(ends)]
    return Turn(latencies_s, images * len(latencies_s) / (ends[-1] - ends[0]))


def together(turns: list[Turn]) -> Turn:
    """Of instances that ran side by side."""
    latencies_s = [latency for turn in turns for latency in turn.latencies_s]
    return Turn(latencies_s, sum(turn.images_per_s for turn in turns))


@contextmanager
def whole_batches(model: Model, settings: Settings) -> Iterator[Contender]:
    """Every instance runs one full batch after another, with no queue before it."""
    instances, samples = load(model, settings), model.noise(settings.batch)

    def work(seconds: float, instance: Instance) -> Turn:
        with instance.placed():
            return repeated(lambda: instance.run(samples), len(samples), seconds)

    with ThreadPoolExecutor(len(instances)) as threads:
        yield lambda seconds: together(list(threads.map(partial(work, seconds), instances)))


@contextmanager
def one_at_a_time(model: Model, settings: Settings) -> Iterator[Contender]:
    (sample,) = model.noise(1)
    with Pool(model, settings) as pool:
        yield partial(repeated, lambda: pool.submit(sample).result(), 1)


@contextmanager
def full_queue(model: Model, settings: Settings) -> Iterator[Contender]:
    tally, (sample,) = Tally(settings.instances), model.noise(1)
    with Pool(
        model, settings, on_batch=lambda batch: tally.add(threading.get_ident(), perf_counter(), batch)
    ) as pool:
        yield partial(_flood, pool, tally, sample)


class Tally:
    """Each instance's rate from the end of its first batch to the end of its last.

    A turn is only a few batches long, so to count the queue's filling and draining would punish large ones.
    """

    def __init__(self, instances: int) -> None:
        self._instances, self._lock = instances, threading.Lock()
        self._ends: defaultdict[int, list[tuple[float, Batch]]] = defaultdict(list)

    def add(self, instance: int, end: float, batch: Batch) -> None:
        with self._lock:
            self._ends[instance].append((end, batch))

    def turn(self) -> Turn | None:
        """None until every instance has ended two batches."""
        with self._lock:
            runs = list(self._ends.values())
            if sum(len(run) > 1 for run in runs) < self._instances:
                return None
            return together([self._steady(run) for run in runs])

    def clear(self) -> None:
        with self._lock:
            self._ends.clear()

    @staticmethod
    def _steady(run: list[tuple[float, Batch]]) -> Turn:
        batches, seconds = [batch for _, batch in run[1:]], run[-1][0] - run[0][0]
        return Turn([batch.seconds for batch in batches], sum(batch.size for batch in batches) / seconds)


def _flood(pool: Pool, tally: Tally, sample: Array, seconds: float) -> Turn:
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
