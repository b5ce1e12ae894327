"""A bound on the memory of all bodies together, from their first byte until they have been answered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from corewise._web.asgi import Refusal


@dataclass(eq=False)
class Claim:
    evict: Callable[[], None] | None = None
    """Ends its upload. None once the body is whole."""
    size_bytes: int = 0
    is_evicted: bool = False
    started: float = field(default_factory=perf_counter)


class MemoryBudget:
    """A body may take half of what the others leave, so large ones always leave room for small ones.

    Where that is too little, unfinished uploads give way: first the one with the greatest product of size and
    age. So slow uploads keep nobody out. Only the event loop calls this.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._held_bytes = limit_bytes, 0
        self._claims: set[Claim] = set()

    @contextmanager
    def claiming(self) -> Iterator[Claim]:
        self._claims.add(claim := Claim())
        try:
            yield claim
        finally:
            self._release(claim)

    def resize(self, claim: Claim, size_bytes: int) -> None:
        if claim.is_evicted:
            raise server_full()
        lacking_bytes = self._held_bytes - claim.size_bytes + 2 * size_bytes - self._limit_bytes
        if lacking_bytes > 0 and size_bytes > claim.size_bytes:
            for victim in self._victims(claim, lacking_bytes):
                assert victim.evict
                victim.is_evicted = True
                victim.evict()
                self._release(victim)
        self._held_bytes += size_bytes - claim.size_bytes
        claim.size_bytes = size_bytes

    def _victims(self, claim: Claim, lacking_bytes: int) -> list[Claim]:
        """Raises if the claim's own upload would have to go, or if all uploads together free too little."""
        now, victims = perf_counter(), []
        uploads = [each for each in self._claims if each.evict]
        for upload in sorted(uploads, key=lambda each: each.size_bytes * (now - each.started), reverse=True):
            if upload is claim:
                break
            victims.append(upload)
            if (lacking_bytes := lacking_bytes - upload.size_bytes) <= 0:
                return victims
        raise server_full()

    def _release(self, claim: Claim) -> None:
        self._claims.discard(claim)
        self._held_bytes -= claim.size_bytes
        claim.size_bytes = 0


def server_full() -> Refusal:
    message = "The server is full: it has no memory left for a body of this size. Try again shortly."
    return Refusal(429, "rate_limit_exceeded", message, {"retry-after": "1"})
