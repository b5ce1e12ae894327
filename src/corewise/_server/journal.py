"""One line and one count for each request. No text of a prompt, an answer, a key or an error gets in."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corewise._engine import Piece
from corewise._server.metrics import Metrics

HUNG_UP = 499
"""As in nginx's logs."""

_POLLED = ("/health", "/metrics")


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    generated: int
    reasoning: int

    @classmethod
    def of(cls, ends: Sequence[Piece]) -> Self:
        """A prompt counts once, however many samples share it."""
        samples = [end.stats for end in ends if end.stats]
        prompts = [end.stats for end in ends if end.stats and not end.index]
        return cls(
            sum(stats.prompt_tokens for stats in prompts),
            sum(stats.cached_tokens for stats in prompts),
            sum(stats.generated_tokens for stats in samples),
            sum(stats.reasoning_tokens for stats in samples),
        )


@dataclass
class Entry:
    """What handlers find under `scope["state"]["entry"]`, and add to."""

    started: float = field(default_factory=time.perf_counter)
    status: int = HUNG_UP
    """How the request ended, which for a stream may not be what its header said."""
    id: str | None = None
    ends: list[Piece] = field(default_factory=list)
    """Each sample's last piece."""


class Journal:
    def __init__(self, app: ASGIApp, routes: set[str], metrics: Metrics, log: Callable[[str], None]) -> None:
        self._app, self._routes, self._metrics, self._log = app, routes, metrics, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        entry = Entry()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
            await send(message)

        try:
            await self._app({**scope, "state": {"entry": entry}}, receive, sending)
        finally:
            path = scope["path"]
            self._metrics.requests.labels(path if path in self._routes else "other", entry.status).inc()
            if path not in _POLLED or entry.status != 200:
                self._log(_line(scope, entry))


def _line(scope: Scope, entry: Entry) -> str:
    fields = {
        "client": _printable((scope.get("client") or "-")[0]),
        "status": entry.status,
        "seconds": f"{time.perf_counter() - entry.started:.3f}",
        "id": entry.id,
    }
    if entry.ends:
        usage = Usage.of(entry.ends)
        ttfts_s = [end.stats.ttft_s for end in entry.ends if end.stats and end.stats.ttft_s is not None]
        fields |= {
            "prompt_tokens": usage.prompt,
            "cached_tokens": usage.cached,
            "generated_tokens": usage.generated,
            "ttft_s": f"{min(ttfts_s):.3f}" if ttfts_s else None,
            "finish": ",".join(sorted({str(end.finish_reason) for end in entry.ends})),
        }
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    known = (f"{name}={value}" for name, value in fields.items() if value is not None)
    return " ".join([when, _printable(scope["method"]), _printable(scope["path"]), *known])


def _printable(text: str) -> str:
    return quote(text[:100], safe="/:", errors="replace")
