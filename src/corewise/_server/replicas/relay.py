"""Passes an instance's stream to the client in whole events, so that a failure can end it in its format."""

import json
import re
from typing import Any

from corewise._server.dialect import NDJSON, Dialect
from corewise._server.http.asgi import ENGINE_STOPPED, ApiError
from corewise._server.openai.output_items import failed_fields, numbered_event

STREAM_TYPES = ("text/event-stream", NDJSON.content_type)

_KEEP_ALIVE = (b":", b"event: ping\n")
_RESPONSE_CREATED = b"event: response.created\n"
_FIRST = (_RESPONSE_CREATED, b"event: message_start\n")
_OPENING = (*_FIRST, b"event: response.in_progress\n")
_FINISHED_ITEM = b"event: response.output_item.done\n"
_LAST = re.compile(
    rb"data: \[DONE\]|event: (?:response\.(?:completed|incomplete|failed)|message_stop|error)\n"
    rb'| *\{(?:"error":|.*[^\\]"done":true)'
)


class EngineStopped(Exception):
    """An instance's engine died before it had any of the answer."""


class StreamRelay:
    """Of server-sent events or NDJSON. Opening events hold an answer's id, so they wait for a token."""

    def __init__(self, dialect: Dialect) -> None:
        self.has_begun = False
        """The client has some of the answer, so no other instance can give the rest."""
        self.has_ended = False
        self._dialect = dialect
        self._partial = bytearray()
        self._opening: list[bytes] = []
        self._finished_items: list[bytes] = []
        self._count = 0

    def restart(self) -> None:
        """Another instance's stream follows."""
        assert not self.has_begun
        self._partial.clear()

    def feed(self, data: bytes, content_type: str) -> bytes:
        """Returns what may go to the client now."""
        is_lines = content_type.startswith(NDJSON.content_type)
        if is_lines and not self._partial and data.isspace():
            return data
        self._partial += data
        if b"\n" not in data:  # one event may be megabytes of log-probabilities
            return b""
        *events, self._partial = self._partial.split(end := b"\n" if is_lines else b"\n\n")
        return b"".join(self._passed(bytes(event + end)) for event in events)

    def failing(self, failure: ApiError) -> bytes:
        if not self._opening or not self._opening[0].startswith(_RESPONSE_CREATED):
            return self._dialect.error_events(failure).encode()
        output = [_data(event)["item"] for event in self._finished_items]
        fields = failed_fields(_data(self._opening[0])["response"] | {"output": output}, failure)
        held = b"" if self.has_begun else self._begin()
        return held + numbered_event("failed", self._count, fields).encode()

    def _passed(self, event: bytes) -> bytes:
        if event.startswith(_KEEP_ALIVE):
            return event
        if event.startswith(_OPENING):
            self._opening = [event] if event.startswith(_FIRST) else [*self._opening, event]
            return b""
        if not self.has_begun and ENGINE_STOPPED.encode() in event and is_engine_stopped(_data(event)):
            raise EngineStopped
        held = b"" if self.has_begun else self._begin()
        if event.startswith(_FINISHED_ITEM):
            self._finished_items.append(event)
        self._count += 1
        self.has_ended = bool(_LAST.match(event))
        return held + event

    def _begin(self) -> bytes:
        self.has_begun, self._count = True, len(self._opening)
        return b"".join(self._opening)


def is_engine_stopped(body: Any) -> bool:
    """Ollama's `error` is only a message, so its code stands beside it."""
    error = body.get("error")
    return bool((error if isinstance(error, dict) else body).get("code") == ENGINE_STOPPED)


def _data(event: bytes) -> Any:
    return json.loads(event if event.lstrip().startswith(b"{") else event.partition(b"data: ")[2])
