"""Accepts connections within the limit on open files, and closes those that keep the server waiting.

uvicorn starts no timer until it has sent a response, and asyncio's accept loop has no limit and logs a
traceback for every connection that finds no file descriptor.
"""

import asyncio
import logging
import math
import socket
from functools import partial
from time import monotonic
from typing import Any, NoReturn

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from corewise._runtime import system
from corewise._server.http.asgi import App, Message, Receive, Scope, Send, header

HEADERS_TIMEOUT_S = 20.0
"""For the headers of a connection's first request, however they trickle in."""
KEEP_ALIVE_S = 75
"""For those of the next. Clients and proxies give up sooner, so none is closed just as it is being reused."""
MAX_CONNECTIONS = 16_384

_SPARE_FILES = 64
"""For all that is not a connection: the model, pipes, and modules that are imported late."""
_MIN_CONNECTIONS = 8
_MIN_WAIT_S = 0.25
"""Before an eviction. It lets a burst of clients connect first and send their requests afterwards."""
_RETRY_S = 0.02
_WARNING_INTERVAL_S = 60

_log = logging.getLogger("corewise")


def connection_limit(files_per_connection: int = 1, reserved_files: int = 0) -> int:
    """First raises the soft limit on open files, often 1,024, as far as is useful and allowed."""
    spare = _SPARE_FILES + reserved_files
    open_files = system.raise_open_file_limit(MAX_CONNECTIONS * files_per_connection + spare)
    return max((open_files - spare) // files_per_connection, _MIN_CONNECTIONS)


class Connections:
    """At the limit, a new connection evicts the one whose client has kept the server waiting longest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, float] = {}
        """Those on which it is the client's turn to send or to read, and since when. The oldest is first."""
        self._warned_at = -math.inf

    def is_crowded(self) -> bool:
        """Whether so many are being answered that the rest must be kept for `/health` and for refusals."""
        return len(self.open) - len(self.waiting) > self._limit * 7 // 8

    async def accept(self, listener: socket.socket, **protocol_arguments: Any) -> NoReturn:
        loop, protocol = asyncio.get_running_loop(), partial(Connection, self, **protocol_arguments)
        listener.setblocking(False)
        while True:
            if len(self.open) >= self._limit:
                await self._make_room(f"The server is at its limit of {self._limit:,} connections")
                continue
            try:
                accepted, _ = await loop.sock_accept(listener)
                connecting = asyncio.create_task(loop.connect_accepted_socket(protocol, accepted))
                try:
                    await asyncio.shield(connecting)
                finally:  # if it were cancelled, uvloop would never report the connection lost
                    await connecting
            except ConnectionError:  # the client has gone already
                pass
            except OSError as error:
                await self._make_room(f"The system refuses the server a connection ({error.strerror})")

    def abort_uploads(self) -> None:
        for connection in [each for each in self.open if each.is_uploading]:
            connection.transport.abort()

    async def _make_room(self, cause: str) -> None:
        now = monotonic()
        if now - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = now
            _log.warning(f"{cause}, so it closes idle ones. The limit follows `ulimit -n`.")
        oldest = next(iter(self.waiting), None)
        if oldest and now - self.waiting[oldest] >= _MIN_WAIT_S:
            oldest.transport.abort()
            await oldest.closed.wait()
        else:
            await asyncio.sleep(_RETRY_S)


class Connection(H11Protocol):
    """Always h11, which bounds the size of headers. What uvicorn prefers, if it is installed, may not."""

    def __init__(self, owner: Connections, **arguments: Any) -> None:
        super().__init__(app_state={"connection": self}, **arguments)
        self._owner = owner
        self._requests = 0  # a pipelined one may begin before the last has returned
        self._is_write_blocked = False
        self._timeout: asyncio.TimerHandle | None = None
        self.is_uploading = False
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._owner.open.add(self)
        self._progress(HEADERS_TIMEOUT_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.open.discard(self)
        self.closed.set()
        self._progress()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        try:
            super().data_received(data)
        except h11.LocalProtocolError:  # uvicorn answers a malformed body with 400 even after a refusal
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_write_blocked = True
        self._progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_write_blocked = False
        self._progress()

    async def run(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        async def receiving() -> Message:
            message = await receive()
            if self.is_uploading and message["type"] == "http.request":
                self.is_uploading = message.get("more_body", False)
                self._progress()
            return message

        self._requests += 1
        self.is_uploading = any(header(scope, name) for name in ("content-length", "transfer-encoding"))
        self._progress()
        try:
            await app({**scope, "state": {"is_crowded": self._owner.is_crowded}}, receiving, send)
        finally:
            self._requests -= 1
            self.is_uploading &= self._requests > 0
            self._progress()

    def _progress(self, timeout_s: float = KEEP_ALIVE_S) -> None:
        """Notes whose turn it is now. A body has a timeout of its own, which ends in a 408."""
        self._owner.waiting.pop(self, None)
        if self._timeout:
            self._timeout.cancel()
        if self.closed.is_set():
            return
        if not self._requests or self.is_uploading or self._is_write_blocked:
            self._owner.waiting[self] = monotonic()
        if not self._requests:
            self._timeout = self.loop.call_later(timeout_s, self.transport.close)


async def run_on_connection(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    await scope["state"]["connection"].run(app, scope, receive, send)
