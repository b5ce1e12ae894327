"""The checks in order: host, origin, key, body. Raw ASGI, so that streams and disconnects pass untouched."""

from collections.abc import Iterable

from corewise._web.access import Access
from corewise._web.asgi import App, Message, Receive, Refusal, Scope, Send, encode_headers, header, respond
from corewise._web.body import BodyLimits, WholeBodies, replaying


class Guard:
    """Only a GET or HEAD of exactly one of `open_paths` needs no key, so its body is never read.

    The path is the one that routers match on, never one rebuilt from a URL, which the Host header can bend.
    """

    def __init__(
        self, app: App, access: Access, *, open_paths: Iterable[str] = (), limits: BodyLimits | None = None
    ):
        self._app, self._access = app, access
        self._open_paths = frozenset(open_paths)
        self._with_body = WholeBodies(self._unless_crowded, limits or BodyLimits())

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
            key_index = None if is_open else self._access.key_index(header(scope, "authorization"))
        except Refusal as refusal:
            await refusal.answer(send)
            return
        scope = {**scope, "state": {**scope.get("state", {}), "key_index": key_index}}
        if is_open:
            await self._app(scope, replaying(b"", receive), send)
        else:
            await self._with_body(scope, receive, send)

    async def _unless_crowded(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`is_crowded` comes from `connections`. Under Ray the connections are its proxy's."""
        if (is_crowded := scope["state"].get("is_crowded")) and is_crowded():
            message = "The server is full: nearly all its connections are in use. Try again shortly."
            headers = {"retry-after": "1", "connection": "close"}
            await Refusal(429, "rate_limit_exceeded", message, headers).answer(send)
        else:
            await self._app(scope, receive, send)

    def _with_headers(self, send: Send, origin: str) -> Send:
        """Refusals get them too, or a listed page could not read why it was refused."""
        headers = {"x-content-type-options": "nosniff", "vary": "Origin"}
        if self._access.shares_with(origin):
            headers |= {"access-control-allow-origin": origin, "access-control-expose-headers": "*"}

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *encode_headers(headers)]}
            await send(message)

        return sending


def _preflight_headers(scope: Scope) -> dict[str, str]:
    """Any header may be sent: OpenAI's clients add a dozen of their own, and `*` omits Authorization."""
    return {
        "access-control-allow-methods": "GET, HEAD, POST",
        "access-control-allow-headers": header(scope, "access-control-request-headers"),
        "access-control-max-age": "600",
    }
