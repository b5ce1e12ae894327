"""One log line and one count for each request. Neither holds text of a body, an answer or a key."""

import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from corewise._server.http.asgi import App, Message, Receive, Scope, Send
from corewise._server.http.ignored import IgnoredFields, LoggedFields

POLLED = ("/health", "/metrics")


class ProcessMetrics:
    """Only `routes` are counted by name. Any other path would let a client make up labels without end."""

    def __init__(self, routes: Iterable[str] = ()) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._routes = {*routes, *POLLED}
        meaning = "HTTP requests. 499 is a client that hung up."
        self._requests = self.counter("requests", meaning, "route", "status", "model")

    def name_routes(self, routes: Iterable[str]) -> None:
        self._routes.update(routes)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "corewise", registry=self.registry)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str, unit: str = "seconds"
    ) -> Histogram:
        return Histogram(
            name, meaning, labels, "corewise", unit=unit, registry=self.registry, buckets=buckets
        )

    def count_request(self, path: str, status: int, model: str | None) -> None:
        self._requests.labels(path if path in self._routes else "other", status, model or "").inc()


HUNG_UP = 499
"""As in nginx's logs."""

Log = Callable[[str], None]


@dataclass
class AccessLogEntry:
    """What handlers find under `scope["state"]["entry"]`, and add to."""

    started: float = field(default_factory=time.perf_counter)
    status: int = HUNG_UP
    """How the request ended, which for a stream may not be what its header said."""
    details: dict[str, object] = field(default_factory=dict)
    """The rest of the line. They are written as they are, so none may be a client's text."""
    model: str | None = None
    error: str | None = None
    """The message of a refusal."""
    ignored: IgnoredFields = field(default_factory=IgnoredFields)
    is_passed_on: bool = False
    """Another process has the request, and accounts for it."""


class AccessLog:
    def __init__(self, app: App, metrics: ProcessMetrics, log: Log) -> None:
        self._app, self._metrics, self._log = app, metrics, log
        self._logged = LoggedFields()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        entry = AccessLogEntry()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), *entry.ignored.headers()]}
            await send(message)

        try:
            await self._app({**scope, "state": {**scope.get("state", {}), "entry": entry}}, receive, sending)
        finally:
            if not entry.is_passed_on:
                self._record(scope, entry)

    def _record(self, scope: Scope, entry: AccessLogEntry) -> None:
        self._metrics.count_request(scope["path"], entry.status, entry.model)
        if scope["path"] not in POLLED or entry.status != 200:
            entry.details["ignored"] = ",".join(self._logged.new(entry.ignored)) or None
            self._log(_line(scope, entry))


def _line(scope: Scope, entry: AccessLogEntry) -> str:
    fields = {
        "client": _printable((scope.get("client") or "-")[0]),
        "status": entry.status,
        "seconds": f"{time.perf_counter() - entry.started:.3f}",
        "model": entry.model and _printable(entry.model),
        **entry.details,
        "error": entry.error and _cause(entry.error),
    }
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    known = (f"{name}={value}" for name, value in fields.items() if value is not None)
    return " ".join([when, _printable(scope["method"]), _printable(scope["path"]), *known])


def _cause(message: str) -> str:
    """A message up to where it may begin to quote the request."""
    return json.dumps(re.split(r"""(?<!\w)['"`]|[{\n]|, not """, message[:300], maxsplit=1)[0].strip())


def _printable(text: str) -> str:
    return quote(text[:100], safe="/:", errors="replace")
