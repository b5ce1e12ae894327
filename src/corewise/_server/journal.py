"""One line and one count for each request. No text of a prompt, an answer, a key or an error gets in."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corewise._engine import Piece
from corewise._server.metrics import Metrics

HUNG_UP = 499
"""As in nginx's logs."""

_POLLED = ("/health", "/metrics")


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
    if stats := [end.stats for end in entry.ends if end.stats]:
        prompts = [end.stats for end in entry.ends if end.stats and not end.index]
        ttft_s = min((each.ttft_s for each in stats if each.ttft_s is not None), default=None)
        fields |= {
            "prompt_tokens": sum(each.prompt_tokens for each in prompts),
            "cached_tokens": sum(each.cached_tokens for each in prompts),
            "generated_tokens": sum(each.generated_tokens for each in stats),
            "ttft_s": ttft_s and f"{ttft_s:.3f}",
            "finish": ",".join(sorted({str(end.finish_reason) for end in entry.ends})),
        }
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    known = (f"{name}={value}" for name, value in fields.items() if value is not None)
    return " ".join([when, _printable(scope["method"]), _printable(scope["path"]), *known])


def _printable(text: str) -> str:
    return quote(text[:100], safe="/:", errors="replace")
