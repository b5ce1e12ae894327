"""Who may call: under which host names, from which web pages, and with which keys."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable

from corewise._checks import invalid
from corewise._errors import CorewiseError
from corewise._web.asgi import Refusal

KEYS_VARIABLE = "COREWISE_API_KEY"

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
            raise Refusal(403, "host_not_allowed", message)

    def check_origin(self, origin: str, host: str) -> None:
        """The scheme of our own origin is unknown, since a proxy may have ended TLS."""
        own = _canonical_origin(f"{origin.partition('://')[0]}://{host}")
        if origin and not self.shares_with(origin) and _canonical_origin(origin) != own:
            message = (
                f"Pages from {_shown(origin)} are not allowed. The server's --allow-origin adds one. "
                "If this is the server's own page, have its proxy pass on the Host header."
            )
            raise Refusal(403, "origin_not_allowed", message)

    def shares_with(self, origin: str) -> bool:
        return bool(origin) and not self._origins.isdisjoint({"*", _canonical_origin(origin)})

    def key_index(self, authorization: str) -> int | None:
        """Every key is compared, and as a digest, so the time taken shows neither content nor length."""
        if not self._digests:
            return None
        scheme, _, key = authorization.partition(" ")
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        if scheme.lower() == "bearer" and any(matches):
            return matches.index(True)
        cause = "The API key is not valid" if authorization else "This server needs an API key"
        message = f"{cause}. Send one of its keys in the header 'Authorization: Bearer KEY'."
        raise Refusal(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})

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
