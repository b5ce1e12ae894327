"""The engine's thread: takes requests from any other, and keeps stepping until they finish."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

from corewise._engine.request import Request
from corewise._engine.stepper import EngineCore
from corewise._errors import EngineError

T = TypeVar("T")

_log = logging.getLogger("corewise")


class EngineLoad(NamedTuple):
    running: int
    waiting: int
    kv_share: float
    """Of the pages, those that running sequences hold. Cached prefixes give way, so they do not count."""
    preemptions: int


class Engine:
    """Only its own thread touches the scheduler and the kernels, so Ctrl-C in a caller harms neither."""

    def __init__(self, core: EngineCore, window_s: float) -> None:
        self.core, self.runner, self.scheduler = core, core.runner, core.scheduler
        self._window_s = window_s
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()  # a crash may leave one in no list
        self._pending_calls: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._refusal: str | None = None
        self.failure: str | None = None
        """What `fail` was told."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="corewise-engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises what a request would, if the engine has failed or is closed."""
        if os.getpid() != self._pid:
            raise EngineError("An LLM's threads do not survive a fork. Create it in the child process.")
        if self._refusal:
            raise EngineError(self._refusal)

    def load(self) -> EngineLoad:
        """Read without waiting for the step, so the figures may be from different moments of it."""
        scheduler, pool = self.scheduler, self.runner.pool
        waiting = len(scheduler.waiting) + len(self._arrived)
        return EngineLoad(
            len(scheduler.running), waiting, 1 - pool.available / pool.size, scheduler.preemptions
        )

    def submit(self, requests: Collection[Request]) -> None:
        with self._open():
            self._arrived += requests
            self._requests.update(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Those that have not finished by the end of the present step end as `cancelled`."""
        if os.getpid() == self._pid:
            with self._changed:
                self._cancelled += (request for request in requests if not request.closed)
                self._changed.notify()

    def between_steps(self, function: Callable[[], T]) -> T:
        """Calls a function on the engine's thread, once the present step is over."""
        result: Future[T] = Future()
        with self._open():
            self._pending_calls.append((function, result))
        return result.result()

    def fail(self, error: EngineError) -> None:
        """From any thread that learns that no further step can succeed."""
        with self._changed:
            if not self._refusal:
                self._refusal = self.failure = str(error)
                self._changed.notify()

    def close(self) -> None:
        """Cancels what is unfinished and ends the threads."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._refusal = self._refusal or "This LLM is closed. Create another."
            self._changed.notify()
        # The collector may finalize an LLM on any thread, even on one of ours that closing waits for.
        if not threading.current_thread().name.startswith("corewise-"):
            self._thread.join()

    @contextmanager
    def _open(self) -> Iterator[None]:
        self.check()  # after a fork, the lock may be held for ever
        with self._changed:
            self.check()
            yield
            self._changed.notify()

    def _run(self) -> None:
        self.runner.lead()
        failure = None
        try:
            while self._drain_inbox():
                if not self.scheduler.is_idle:
                    self._time_the_queue()
                    self.core.step()
        except EngineError as error:
            self.fail(error)
        except BaseException as error:
            _log.exception("The engine has failed.")
            failure = f"The engine has failed ({type(error).__name__}: {error}). Create another LLM."
        with self._changed:
            failure = failure or self.failure
            self._refusal = failure or self._refusal
            unfinished = [request for request in self._requests if not request.closed]
        for _, result in self._pending_calls:
            result.set_exception(EngineError(self._refusal))
        for request in unfinished:
            if failure:
                request.fail(EngineError(failure))
            else:
                request.finish_reason = "cancelled"
                request.report()
        self.runner.close()

    def _drain_inbox(self) -> bool:
        """Waits until there is something to do. False once the engine is closed."""
        with self._changed:
            if self.scheduler.is_idle:
                self._changed.wait_for(lambda: self._arrived or self._pending_calls or self._refusal)
                deadline = monotonic() + self._window_s * bool(self._arrived)
                while not self._batch_is_full() and not self._refusal and monotonic() < deadline:
                    self._changed.wait(deadline - monotonic())
            if self._refusal:
                return False
            arrived, cancelled = self._arrived, self._cancelled
            self._arrived, self._cancelled = [], []
        for request in arrived:
            self.scheduler.add(request)
        for request in cancelled:
            self.core.cancel(request)
        while self._pending_calls:
            function, result = self._pending_calls[0]
            result.set_result(function())
            del self._pending_calls[0]
        return True

    def _time_the_queue(self) -> None:
        """Marks all that this step could admit. A request's last mark is from the step that did."""
        now = perf_counter()
        for request in islice(self.scheduler.waiting, self.scheduler.limits.max_sequences):
            if request.cached_tokens is None:
                request.admitted_at = now

    def _batch_is_full(self) -> bool:
        return len(self._arrived) >= self.scheduler.limits.max_sequences
