"""Kills an instance that has frozen, so that its requests go elsewhere and it is restarted."""

import threading
from typing import Self

from corewise._instances.process import InstanceProcess

HEARTBEAT_S = 1.0
UNRESPONSIVE_BEATS = 5
"""After so many missed in a row, an instance gets no new requests and does not count as healthy."""
FROZEN_BEATS = 20


class Watchdog(threading.Thread):
    """It counts missed heartbeats and not seconds, so time in which the front did not run either is free.

    An instance has no heartbeat while it loads, which may take hours. Then it only must not be stopped.
    """

    def __init__(self, process: InstanceProcess) -> None:
        super().__init__(name="corewise-watchdog", daemon=True)
        self._process, self._done = process, threading.Event()
        self._is_loading, self._missed = True, 0
        self.has_killed = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self.join()

    @property
    def is_responsive(self) -> bool:
        return self._missed < UNRESPONSIVE_BEATS

    def beat(self) -> None:
        self._is_loading, self._missed = False, 0

    def run(self) -> None:
        while not self._done.wait(HEARTBEAT_S):
            self._missed = 0 if self._is_loading and not self._process.is_stopped else self._missed + 1
            if self._missed >= FROZEN_BEATS:
                self.has_killed = True
                self._process.kill()
                return
