"""Who may call, checked in order: host, origin, key, body. Raw ASGI, so streams and hang-ups pass through."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable

from corewise._checks import invalid
from corewise._errors import CorewiseError
from corewise._runtime.processes import KEYS_VARIABLE
from corewise._server.http.asgi import (
    ApiError,
    App,
    Receive,
    Scope,
    Send,
    adding_headers,
    header,
    respond,
)
from corewise._server.http.body import BodyLimits, BodyReader, replaying

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::(?P<port>[0-9]{1,5}))?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# Nobody can register a name under these, so no web page can point one at this server.
_PRIVATE_SUFFIXES = (".local", ".internal", ".home.arpa")


class Access:
    """The rules of a server that listens on `address`.

    A web page can reach a private server by pointing its own domain at it (DNS rebinding), but then that
    domain is in the Host header. So only names that no stranger can own pass unlisted: on loopback, the
    loopback names; elsewhere also IP addresses, this machine's name, and names of private networks.
    `hosts` adds names, `*.example.com` or `*`. `origins` adds `https://app.example.com` or `*` to the
    server's own origin.
    """

    def __init__(
        self,
        address: str = "127.0.0.1",
        *,
        keys: Iterable[str] = (),
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
    ):
        self._address = address.lower().strip("[]")
        self._digests = [_digest(_checked_key(key)) for key in keys]
        self._hosts = {_checked_host(host) for host in hosts}
        self._origins = {_checked_origin(origin) for origin in origins}
        self._own_names = {self._address, socket.gethostname().lower()}

    def warning(self) -> str | None:
        """What to tell the operator if strangers can use the server."""
        if self._digests:
            return None
        if not _is_loopback(self._address):
            where = self._address or "every address"
            return f"Listening on {where} with no API key: anyone who can reach it can use it. Set --api-key."
        if "*" in self._hosts | self._origins:
            return "With * allowed and no API key, any web page can use this server. Set --api-key."
        return None

    def check_host(self, host: str) -> None:
        name = _host_name(host)
        if name is None or not (self._is_listed(name) or self._is_private(name)):
            message = f"The host {_shown(host)} is not allowed. The server's --allow-host adds one."
            raise ApiError(message, status=403, code="host_not_allowed")

    def check_origin(self, origin: str, host: str) -> None:
        """The scheme of our own origin is unknown, since a proxy may have ended TLS."""
        own = _canonical_origin(f"{origin.partition('://')[0]}://{host}")
        if origin and not self.shares_with(origin) and _canonical_origin(origin) != own:
            message = (
                f"Pages from {_shown(origin)} are not allowed. The server's --allow-origin adds one. "
                "If this is the server's own page, have its proxy pass on the Host header."
            )
            raise ApiError(message, status=403, code="origin_not_allowed")

    def shares_with(self, origin: str) -> bool:
        return bool(origin) and not self._origins.isdisjoint({"*", _canonical_origin(origin)})

    def key_id(self, authorization: str, x_api_key: str = "") -> str | None:
        """Every key is compared, and as a digest, so the time taken shows neither content nor length.

        Anthropic's clients may send both headers, one of them with a placeholder.
        """
        if not self._digests:
            return None
        scheme, _, bearer = authorization.partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", x_api_key):
            offered = _digest(key.strip())
            if sum(hmac.compare_digest(offered, digest) for digest in self._digests):
                return offered.hex()
        cause = "The API key is not valid" if authorization or x_api_key else "This server needs an API key"
        message = f"{cause}. Send one of its keys in the header 'Authorization: Bearer KEY'."
        raise ApiError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _is_listed(self, name: str) -> bool:
        return any(name.endswith(host[1:]) if host[0] == "*" else name == host for host in self._hosts)

    def _is_private(self, name: str) -> bool:
        if _is_loopback(name):
            return True
        if _is_loopback(self._address):
            return False
        return (
            bool(_ip(name)) or "." not in name or name in self._own_names or name.endswith(_PRIVATE_SUFFIXES)
        )


def environment_keys() -> list[str]:
    if (keys := os.environ.get(KEYS_VARIABLE)) is None:
        return []
    if not keys.strip():
        raise CorewiseError(f"{KEYS_VARIABLE} is set but empty. Put a key in it, or unset it.")
    return keys.split(",")


def _ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    ip = _ip(name)
    return ip.is_loopback if ip else name == "localhost" or name.endswith(".localhost")


def _host_name(authority: str) -> str | None:
    """Without the port, which tunnels and containers change. None if it is not `name[:port]`."""
    parts = _AUTHORITY.fullmatch(authority.lower())
    return (parts["v6"] or parts["name"].removesuffix(".") or None) if parts else None


def _canonical_origin(origin: str) -> str:
    scheme = origin.lower().partition("://")[0]
    return origin.lower().removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _shown(value: str) -> str:
    return repr(value[:200])


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _checked_key(key: str) -> str:
    """An empty key is usually an unset variable, and must not leave the server open."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise CorewiseError("An API key must be one or more ASCII letters, digits or signs, with no spaces.")
    return key


def _checked_host(host: str) -> str:
    if host == "*" or _ip(host):
        return host.lower()
    if name := _host_name(host.removeprefix("*.")):
        return f"*.{name}" if host.startswith("*.") else name
    raise invalid("An allowed host", host, "a name such as chat.example.com or *.example.com")


def _checked_origin(origin: str) -> str:
    canonical = _canonical_origin(origin.removesuffix("/"))
    scheme, _, authority = canonical.partition("://")
    if origin == "*" or (scheme and _host_name(authority)):
        return canonical
    raise invalid("An allowed origin", origin, "a scheme and a host, such as https://app.example.com")


class Guard:
    """Only a GET or HEAD of exactly one of `open_paths` needs no key, so its body is never read.

    The path is the one that routers match on, never one rebuilt from a URL, which the Host header can bend.
    """

    def __init__(
        self, app: App, access: Access, *, open_paths: Iterable[str] = (), limits: BodyLimits | None = None
    ):
        self._app, self._access = app, access
        self._open_paths = frozenset(open_paths)
        self._with_body = BodyReader(self._unless_crowded, limits or BodyLimits())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await self._handle(scope, receive, self._with_headers(send, header(scope, "origin")))
        else:
            await send({"type": "websocket.close"})

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        host, origin = header(scope, "host"), header(scope, "origin")
        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in self._open_paths
        try:
            self._access.check_host(host)
            # Modules are fetched with an Origin. Behind a proxy that hides Host, a page needs them to say so.
            if not (is_open and scope["path"].endswith(".js")):
                self._access.check_origin(origin, host)
            if origin and scope["method"] == "OPTIONS":  # browsers send no key with a preflight
                await respond(send, 200, _preflight_headers(scope))
                return
            key_id = (
                None
                if is_open
                else self._access.key_id(header(scope, "authorization"), header(scope, "x-api-key"))
            )
        except ApiError as refusal:
            await refusal.send(scope, send)
            return
        scope = {**scope, "state": {**scope.get("state", {}), "key_id": key_id}}
        if is_open:
            await self._app(scope, replaying(b"", receive), send)
        else:
            await self._with_body(scope, receive, send)

    async def _unless_crowded(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`is_crowded` comes from `listening`. Under Ray the connections are its proxy's."""
        if (is_crowded := scope["state"].get("is_crowded")) and is_crowded():
            message = "The server is full: nearly all its connections are in use. Try again shortly."
            headers = {"retry-after": "1", "connection": "close"}
            await ApiError(message, status=429, code="rate_limit_exceeded", headers=headers).send(scope, send)
        else:
            await self._app(scope, receive, send)

    def _with_headers(self, send: Send, origin: str) -> Send:
        """Errors get them too, or a listed page could not read why it was refused."""
        headers = {"x-content-type-options": "nosniff", "vary": "Origin"}
        if self._access.shares_with(origin):
            headers |= {"access-control-allow-origin": origin, "access-control-expose-headers": "*"}
        return adding_headers(send, headers)


def _preflight_headers(scope: Scope) -> dict[str, str]:
    """Any header may be sent: OpenAI's clients add a dozen of their own, and `*` omits Authorization."""
    return {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE",
        "access-control-allow-headers": header(scope, "access-control-request-headers"),
        "access-control-max-age": "600",
    }
