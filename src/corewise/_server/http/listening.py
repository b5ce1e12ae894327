"""The listening socket, and uvicorn on it with a limit on connections and a timeout for idle ones.

uvicorn starts no timer until it has sent a response, and asyncio's accept loop has no limit and logs a
traceback for every connection that finds no file descriptor. So connections are accepted here.
"""

import asyncio
import gc
import logging
import math
import signal
import socket
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, NoReturn

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from corewise._errors import CorewiseError, EngineError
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

BACKLOG = 2048
_UPLOAD_GRACE_S = 2
"""How long a server that is stopping waits for bodies that are still arriving."""
_STALLED_S = 120
"""A client that accepts no data for this long has hung up without a word."""
_SWITCH_S = 0.0005
"""The longest that the engine waits for the GIL while another thread prepares a request. Python's is 5 ms."""

_Hook = Callable[[], None]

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
        self._update_waiting(HEADERS_TIMEOUT_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.open.discard(self)
        self.closed.set()
        self._update_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        try:
            super().data_received(data)
        except h11.LocalProtocolError:  # uvicorn answers a malformed body with 400 even after a refusal
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_write_blocked = True
        self._update_waiting()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_write_blocked = False
        self._update_waiting()

    async def run(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        async def receiving() -> Message:
            message = await receive()
            if self.is_uploading and message["type"] == "http.request":
                self.is_uploading = message.get("more_body", False)
                self._update_waiting()
            return message

        self._requests += 1
        self.is_uploading = any(header(scope, name) for name in ("content-length", "transfer-encoding"))
        self._update_waiting()
        try:
            await app({**scope, "state": {"is_crowded": self._owner.is_crowded}}, receiving, send)
        finally:
            self._requests -= 1
            self.is_uploading &= self._requests > 0
            self._update_waiting()

    def _update_waiting(self, timeout_s: float = KEEP_ALIVE_S) -> None:
        """Records whether the server now waits for the client. A body has its own timeout, for a 408."""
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


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, where connections are refused until `listen`."""
    with _listen_errors(host, port):
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            system.configure_listener(listener, _STALLED_S)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the server's URL."""
    host, port = listener.getsockname()[:2]
    with _listen_errors(host, port):
        listener.listen(BACKLOG)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """It stops, as it would on SIGTERM, once `check` raises. `on_stop` is told when it begins to."""

    def __init__(
        self,
        app: App,
        check: _Hook = lambda: None,
        on_stop: _Hook = lambda: None,
        max_connections: int | None = None,
    ) -> None:
        config = uvicorn.Config(
            partial(run_on_connection, app),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        super().__init__(config)
        self.check, self._on_stop = check, on_stop
        self.failure: EngineError | None = None
        self._connections = Connections(max_connections or connection_limit())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn is given no socket, so that it accepts nothing itself."""
        assert sockets
        (self._listener,) = sockets
        await super().startup([])
        accepting = self._connections.accept(
            self._listener, config=self.config, server_state=self.server_state
        )
        self._accepting = asyncio.create_task(accepting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        # Otherwise asyncio may log an error for a connection that comes just now.
        with suppress(NotImplementedError):
            loop.remove_reader(self._listener)
        self._accepting.cancel()
        with suppress(asyncio.CancelledError):
            await self._accepting
        loop.call_later(_UPLOAD_GRACE_S, self._connections.abort_uploads)
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Left to `run`. uvicorn would raise a signal again at the end, where it would count as a second."""
        yield

    async def on_tick(self, counter: int) -> bool:
        try:
            self.check()
        except EngineError as error:
            self.failure, self.should_exit = error, True
        if self._accepting.done():  # `shutdown` raises what ended it
            self.should_exit = True
        if stops := await super().on_tick(counter):
            self._on_stop()
        return stops


def run(server: HttpServer, listener: socket.socket, on_ready: _Hook) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until running requests finish or Ctrl-C comes again.

    A server whose check has failed raises that error, so that whatever started it can start another.
    """
    server.config.load()
    limit_gil_holds()
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.force_exit)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    on_ready()
    server.run([listener])
    if server.force_exit:
        raise KeyboardInterrupt
    if server.failure:
        raise server.failure
    server.check()  # there are no ticks while it drains


def limit_gil_holds() -> None:
    """Keeps other threads from stalling the engine's. It changes the whole process, which must only serve."""
    sys.setswitchinterval(_SWITCH_S)
    sys.set_int_max_str_digits(sys.int_info.str_digits_check_threshold)  # conversions take quadratic time
    gc.freeze()  # or each full collection would walk every module


@contextmanager
def _listen_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CorewiseError(
            f"Cannot listen on {host!r:.100}, port {port}: {cause}. Choose another --host or --port."
        ) from None
