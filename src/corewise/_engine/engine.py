"""The engine's thread: takes requests from any other, and keeps stepping until they finish."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

from corewise._engine.request import Request
from corewise._engine.stepper import Stepper
from corewise._errors import CorewiseError

T = TypeVar("T")

_log = logging.getLogger("corewise")


class Engine:
    """Only its own thread touches the scheduler and the kernels, so Ctrl-C in a caller harms neither."""

    def __init__(self, stepper: Stepper, window_s: float) -> None:
        self.stepper, self.runner, self.scheduler = stepper, stepper.runner, stepper.scheduler
        self._window_s = window_s
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._errands: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._refusal: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="corewise-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request]) -> None:
        with self._open():
            self._arrived += requests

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
            self._errands.append((function, result))
        return result.result()

    def close(self) -> None:
        """Cancels what is unfinished and ends the threads."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._refusal = self._refusal or "This LLM is closed. Create another."
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # the collector may finalize an LLM on any thread
            self._thread.join()

    @contextmanager
    def _open(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise CorewiseError("An LLM's threads do not survive a fork. Create it in the child process.")
        with self._changed:
            if self._refusal:
                raise CorewiseError(self._refusal)
            yield
            self._changed.notify()

    def _run(self) -> None:
        self.runner.team.pin_leader()
        failure = None
        try:
            while self._take_mail():
                if not self.scheduler.is_idle:
                    self.stepper.step()
        except BaseException as error:
            _log.exception("The engine has failed.")
            failure = f"The engine has failed ({type(error).__name__}: {error}). Create another LLM."
        with self._changed:
            self._refusal = failure or self._refusal
            unfinished = [*self.scheduler.running, *self.scheduler.waiting, *self._arrived]
        for _, result in self._errands:
            result.set_exception(CorewiseError(self._refusal))
        for request in unfinished:
            if failure:
                request.fail(CorewiseError(failure))
            else:
                request.finish_reason = "cancelled"
                request.report()
        self.runner.team.close()

    def _take_mail(self) -> bool:
        """Waits until there is something to do. False once the engine is closed."""
        with self._changed:
            if self.scheduler.is_idle:
                self._changed.wait_for(lambda: self._arrived or self._errands or self._refusal)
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
            self.stepper.cancel(request)
        while self._errands:
            function, result = self._errands[0]
            result.set_result(function())
            del self._errands[0]
        return True

    def _batch_is_full(self) -> bool:
        return len(self._arrived) >= self.scheduler.limits.max_sequences
