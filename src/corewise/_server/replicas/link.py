"""Both ends of the private HTTP connection from the front to an instance.

An instance listens on a Unix socket in a folder that only its user can enter or, where there can be none, on
loopback. Either way it answers only to a token that came through its stdin.
"""

import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

import httpx2

from corewise._runtime import system
from corewise._server.app import create_api
from corewise._server.http import Access, App
from corewise._server.http.access_log import AccessLog, Log
from corewise._server.http.asgi import ApiError, Receive, Scope, Send, header
from corewise._server.http.body import BodyLimits, BodyReader
from corewise._server.http.listening import BACKLOG, bind
from corewise._server.pool import ModelPool

_LOOPBACK = "127.0.0.1"
_TENANT, _CLIENT = "corewise-tenant", "corewise-client"
_PROBE_TIMEOUT_S = 5


@dataclass(eq=False)
class InstanceHandle:
    """The front's handle on one process. A restart makes a new one."""

    index: int
    address: str | int
    """A socket's path, or a port."""
    token: str
    was_killed: bool = False
    """It has ended, by a signal from outside and not by a fault of its own."""
    models: frozenset[str] = frozenset()
    """Those in its memory or on their way there at its last heartbeat, and those asked of it since."""

    async def send(self, scope: Scope, body: bytes) -> httpx2.Response:
        """Passes on a request that the guards have let in. The caller reads and closes the response."""
        tenant = scope["state"]["key_id"]
        headers = {
            "content-type": quote(header(scope, "content-type").strip(), safe='/;=+" '),
            _TENANT: tenant or "",
            _CLIENT: quote((scope.get("client") or "-")[0]),
        }
        return await self._request(scope["method"], scope["path"], headers, body, query=scope["query_string"])

    async def probe(self, path: str) -> str | None:
        """The body of a GET. None unless that is a 200 that comes in time."""
        with suppress(httpx2.TransportError):
            response = await self._request("GET", path, {}, b"", _PROBE_TIMEOUT_S)
            await response.aread()
            return response.text if response.status_code == 200 else None
        return None

    async def _request(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes,
        timeout_s: float | None = None,
        query: bytes = b"",
    ) -> httpx2.Response:
        target = quote(path) + (f"?{quote(query, safe='&=%+')}" if query else "")
        request = httpx2.Request(
            method,
            httpx2.URL(scheme="http", host=_LOOPBACK, port=None if self._socket_path else self.address),
            headers=headers | {"authorization": f"Bearer {self.token}"},
            content=body,
            # As a target, the path stays the one that the guards saw. In a URL it would be normalised.
            extensions={"target": target.encode(), "timeout": httpx2.Timeout(timeout_s).as_dict()},
        )
        return await self._transport.handle_async_request(request)

    @property
    def _socket_path(self) -> str | None:
        return self.address if isinstance(self.address, str) else None

    @cached_property
    def _transport(self) -> httpx2.AsyncHTTPTransport:
        """No connection is reused, so one that breaks is never just a stale one. There is no TLS."""
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx2.AsyncHTTPTransport(verify=False, trust_env=False, limits=limits, uds=self._socket_path)


def listen_privately(folder: Path) -> tuple[socket.socket, str | int]:
    """Returns a listening socket and its address."""
    if system.HAS_UNIX_SOCKETS:
        listener, path = socket.socket(socket.AF_UNIX), str(folder / "http")
        try:
            listener.bind(path)
            listener.listen(BACKLOG)
            return listener, path
        except OSError:  # the path is too long, or the file system has no sockets
            listener.close()
    listener = bind(_LOOPBACK, 0)
    listener.listen(BACKLOG)
    return listener, listener.getsockname()[1]


def instance_app(models: ModelPool, token: str, log: Log) -> App:
    """The routes without the guards, for callers whom the front vouches for.

    Their refusals have OpenAI's shape on every path, so that the front can read them.
    Bodies have a budget here too: after a hang-up the front forgets one that is still being tokenized.
    """
    api, access = create_api(models), Access(keys=[token])

    async def as_tenant(scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["key_id"] = header(scope, _TENANT) or None
        await api(scope, receive, send)

    logged = AccessLog(BodyReader(as_tenant, BodyLimits()), models.metrics, log)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.key_id(header(scope, "authorization"))
        except ApiError as refusal:
            await refusal.send(scope, send)
            return
        client = unquote(header(scope, _CLIENT))
        is_probe = not client  # the front accounts for what caused it
        await (api if is_probe else logged)({**scope, "client": (client, 0)}, receive, send)

    return app
