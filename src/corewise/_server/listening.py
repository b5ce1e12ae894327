"""The socket, and uvicorn on it."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from corewise._errors import CorewiseError
from corewise._web import App

_IDLE_S = 75
"""Longer than clients and proxies keep a connection, so that none is closed just as it is being reused."""
_STALLED_S = 120
"""A client that accepts no data for this long has hung up without a word."""
_SWITCH_S = 0.0005
"""The longest that the engine waits for the GIL while another thread renders a template. Python's is 5 ms."""


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, where connections are refused until `listen`."""
    with _explaining(host, port):
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            if sys.platform != "win32":  # there it would allow two servers on one port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sys.platform == "linux":
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_S * 1000)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the server's URL."""
    host, port = listener.getsockname()[:2]
    with _explaining(host, port):
        listener.listen()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: App) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_IDLE_S,
    )
    return uvicorn.Server(config)


def run(app: App, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until running requests finish or Ctrl-C comes again."""
    server = http_server(app)
    server.config.load()
    sys.setswitchinterval(_SWITCH_S)
    gc.freeze()  # or each full collection would hold the GIL while it walks every module
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.force_exit)
    # Once it has stopped, uvicorn raises the signal again. This handler takes it, so that the status is 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    on_ready()
    server.run([listener])
    if server.force_exit:
        raise KeyboardInterrupt


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CorewiseError(
            f"Cannot listen on {host!r:.100}, port {port}: {cause}. Choose another --host or --port."
        ) from None
