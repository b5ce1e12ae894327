"""Dynamic batching: one queue of samples, and a thread for each instance that takes them from it."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np

from corewise._cnn.engines import InferenceInstance, load_instances
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.settings import CnnSettings
from corewise._errors import EngineError


class BatchStats(NamedTuple):
    size: int
    waits_s: list[float]  # each sample's time in the queue
    seconds: float  # of inference


class _QueuedSample(NamedTuple):
    sample: Array
    future: Future[Array]
    arrival: float


class DynamicBatcher:
    """A batch starts when it is full, or when its oldest sample has waited for `window_s`.

    In the second case idle instances split the queue, since on a CPU two half batches take half as long.
    """

    def __init__(
        self,
        model: OnnxModel,
        settings: CnnSettings,
        *,
        window_s: float = 0.0,
        on_batch: Callable[[BatchStats], None] | None = None,
    ) -> None:
        self.model, self.settings = model, settings
        self._window_s, self._on_batch = window_s, on_batch
        self._jobs: deque[_QueuedSample] = deque()
        self._changed = threading.Condition()
        self._is_closed, self._idle, self._pid = False, 0, os.getpid()
        self._threads = [
            threading.Thread(target=self._work, args=(instance,), name="corewise-vision", daemon=True)
            for instance in load_instances(model, settings)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def submit(self, sample: Array) -> Future[Array]:
        """`sample` comes from `OnnxModel.prepare`. A future that is cancelled in time is never run."""
        assert (sample.shape, sample.dtype) == self.model.sample
        if os.getpid() != self._pid:
            raise EngineError("A Classifier's threads do not survive a fork. Create it in the child process.")
        job = _QueuedSample(sample, Future(), perf_counter())
        with self._changed:
            if self._is_closed:
                raise EngineError(f"{self.model.name} was closed.")
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """Running batches finish. Samples that still wait are cancelled."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._is_closed, left, self._jobs = True, self._jobs, deque()
            self._changed.notify_all()
        for job in left:
            job.future.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self, instance: InferenceInstance) -> None:
        with instance.placed():
            while jobs := self._take():
                if jobs := [job for job in jobs if job.future.set_running_or_notify_cancel()]:
                    self._run(instance, jobs)

    def _take(self) -> list[_QueuedSample]:
        """Blocks until a batch is due, and returns it. Empty once the batcher is closed."""
        with self._changed:
            self._idle += 1
            while not self._is_closed:
                left_s = self._jobs[0].arrival + self._window_s - perf_counter() if self._jobs else math.inf
                if left_s <= 0 or len(self._jobs) >= self.settings.batch:
                    share = math.ceil(len(self._jobs) / self._idle) if left_s <= 0 else len(self._jobs)
                    jobs = [self._jobs.popleft() for _ in range(min(share, self.settings.batch))]
                    self._idle -= 1
                    if self._jobs:
                        self._changed.notify()  # another instance must time the remaining samples' window
                    return jobs
                self._changed.wait(left_s if self._jobs else None)
        return []

    def _run(self, instance: InferenceInstance, jobs: list[_QueuedSample]) -> None:
        outcomes = self._attempt(instance, jobs)
        if len(jobs) > 1 and isinstance(error := outcomes[0], Exception):  # retry singly, to find the bad one
            outcomes = [self._attempt(instance, [job])[0] for job in jobs]
            if not any(isinstance(outcome, Exception) for outcome in outcomes):
                message = f"{self.model.name} fails on batches, so use a batch of 1. {error}"
                outcomes = [EngineError(message)] * len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    def _attempt(self, instance: InferenceInstance, jobs: list[_QueuedSample]) -> list[Array | Exception]:
        start = perf_counter()
        try:
            outputs = instance.run(np.stack([job.sample for job in jobs]))
            if self._on_batch:
                waits_s = [start - job.arrival for job in jobs]
                self._on_batch(BatchStats(len(jobs), waits_s, perf_counter() - start))
        except Exception as error:
            return [error] * len(jobs)
        return list(outputs)
