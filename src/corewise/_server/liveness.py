"""Tells an engine that is stuck from one that is busy. A step may take minutes, but it uses the CPU."""

import sys
import threading
import time

from corewise._engine import Engine


class EngineWatch:
    """Not for ranks, whose engine sleeps while other processes compute. Only Linux has the thread's clock."""

    def __init__(self, engine: Engine, batch_window_s: float) -> None:
        self._engine, self._window_s = engine, batch_window_s
        self._cpu_ns, self._active_at = 0, time.monotonic()
        if sys.platform == "linux":
            self._clock = engine.between_steps(lambda: time.pthread_getcpuclockid(threading.get_ident()))

    def is_stuck(self) -> bool:
        """Whether it has requests and has not run since the last call, nor is waiting for a batch to fill."""
        if sys.platform != "linux":
            return False
        try:
            cpu_ns = time.clock_gettime_ns(self._clock)
        except OSError:  # the thread has ended
            return True
        load, now = self._engine.load(), time.monotonic()
        if cpu_ns != self._cpu_ns or not (load.running or load.waiting):
            self._cpu_ns, self._active_at = cpu_ns, now
        return now - self._active_at > self._window_s
