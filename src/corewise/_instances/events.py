"""Follows a stream on its way to the client, so that the front can begin it again or end it in its format."""

import json
from typing import Any

from corewise._server.encoding import DONE
from corewise._server.errors import failure_events
from corewise._server.response_items import numbered_event
from corewise._server.responses import failed_fields
from corewise._web.errors import ENGINE_STOPPED, ApiError

_END = b"\n\n"
_OPENING = (b"event: response.created\n", b"event: response.in_progress\n")
_FINISHED_ITEM = b"event: response.output_item.done\n"
_LAST = (
    DONE.encode().removesuffix(_END),
    *(b"event: response.%b\n" % status for status in (b"completed", b"incomplete", b"failed")),
)


class EngineStopped(Exception):
    """An instance's engine died before it had any of the answer."""


class Transcript:
    """Only whole events pass. Those that open a response wait for the first token, since they hold its id."""

    def __init__(self) -> None:
        self.has_begun = False
        """The client has some of the answer, so no other instance can give the rest."""
        self.has_ended = False
        self._partial = bytearray()
        self._opening: list[bytes] = []
        self._finished_items: list[bytes] = []
        self._count = 0

    def restart(self) -> None:
        """Another instance's stream follows."""
        assert not self.has_begun
        self._partial.clear()

    def feed(self, data: bytes) -> bytes:
        """Returns what may go to the client now."""
        self._partial += data
        if b"\n" not in data:  # one event may be megabytes of log-probabilities
            return b""
        *events, self._partial = self._partial.split(_END)
        return b"".join(self._passed(bytes(event)) for event in events)

    def failing(self, failure: ApiError) -> bytes:
        if not self._opening:
            return failure_events(failure).encode()
        output = [_data(event)["item"] for event in self._finished_items]
        fields = failed_fields(_data(self._opening[0])["response"] | {"output": output}, failure)
        held = b"" if self.has_begun else self._begin()
        return held + numbered_event("failed", self._count, fields).encode()

    def _passed(self, event: bytes) -> bytes:
        if event.startswith(b":"):  # a comment
            return event + _END
        if event.startswith(_OPENING):
            self._opening = [event] if event.startswith(_OPENING[0]) else [*self._opening, event]
            return b""
        if not self.has_begun and ENGINE_STOPPED.encode() in event and is_engine_stopped(_data(event)):
            raise EngineStopped
        held = b"" if self.has_begun else self._begin()
        if event.startswith(_FINISHED_ITEM):
            self._finished_items.append(event)
        self._count += 1
        self.has_ended = event.startswith(_LAST)
        return held + event + _END

    def _begin(self) -> bytes:
        self.has_begun, self._count = True, len(self._opening)
        return b"".join(event + _END for event in self._opening)


def is_engine_stopped(body: Any) -> bool:
    return bool(body.get("error", {}).get("code") == ENGINE_STOPPED)


def _data(event: bytes) -> Any:
    return json.loads(event.partition(b"data: ")[2])
