"""The socket, and uvicorn on it."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from corewise._errors import CorewiseError, EngineError
from corewise._runtime import system
from corewise._server.http.asgi import App
from corewise._server.http.connections import KEEP_ALIVE_S, Connections, connection_limit, run_on_connection

BACKLOG = 2048
_UPLOAD_GRACE_S = 2
"""How long a server that is stopping waits for bodies that are still arriving."""
_STALLED_S = 120
"""A client that accepts no data for this long has hung up without a word."""
_SWITCH_S = 0.0005
"""The longest that the engine waits for the GIL while another thread prepares a request. Python's is 5 ms."""

_Hook = Callable[[], None]


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, where connections are refused until `listen`."""
    with _explaining(host, port):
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
    with _explaining(host, port):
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
        with suppress(
            NotImplementedError
        ):  # or asyncio may log an error for a connection that comes just now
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
    favour_the_engine()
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


def favour_the_engine() -> None:
    """Keeps the other threads of a process that only serves from holding the GIL for long."""
    sys.setswitchinterval(_SWITCH_S)
    sys.set_int_max_str_digits(sys.int_info.str_digits_check_threshold)  # conversions take quadratic time
    gc.freeze()  # or each full collection would walk every module


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CorewiseError(
            f"Cannot listen on {host!r:.100}, port {port}: {cause}. Choose another --host or --port."
        ) from None
