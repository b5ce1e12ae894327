"""A bound on the work that a server has accepted and not finished."""

from collections.abc import Iterator
from contextlib import contextmanager

from corewise._web.errors import ApiError


class Admission:
    """An idle server takes a request of any size, which could otherwise never get in."""

    def __init__(self, capacity: int, unit: str) -> None:
        self._capacity, self._unit = capacity, unit
        self.held = 0

    def check(self, count: int) -> None:
        if self.held and self.held + count > self._capacity:
            message = f"The server is full: it has {self.held:,} {self._unit} to finish. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"})

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Only the event loop calls this."""
        self.check(count)
        self.held += count
        try:
            yield
        finally:
            self.held -= count
