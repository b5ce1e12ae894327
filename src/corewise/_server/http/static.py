"""Serves a folder of the package, such as the chat page, under a strict content security policy."""

import hashlib
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

from corewise._server.http.asgi import App, Receive, Scope, Send, header, respond

# Not `mimetypes`, which on Windows reads a registry that often calls JavaScript plain text.
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""With no Trusted Types policy, no string can be parsed as HTML. `data:` is for attached images."""


class StaticSite:
    """Serves `folder`'s files at `/PATH`, and index.html also at `/`. Other requests go on to `app`.

    The files are read once, here, so no request's path ever reaches the file system.
    """

    def __init__(self, app: App, folder: Traversable):
        self._app = app
        self._files = {
            path: _response(file.read_bytes(), content_type)
            for path, file in _walk(folder)
            if (content_type := _CONTENT_TYPES.get(PurePosixPath(file.name).suffix))
        }
        self._files["/"] = self._files["/index.html"]
        self.paths = frozenset(self._files)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "HEAD") or scope["path"] not in self.paths:
            await self._app(scope, receive, send)
            return
        headers, content = self._files[scope["path"]]
        if headers["etag"] in header(scope, "if-none-match"):
            await respond(send, 304, headers | {"content-length": "0"})  # or httptools awaits a body
        else:
            await respond(send, 200, headers, content if scope["method"] == "GET" else b"")


def _walk(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        path = f"{prefix}/{entry.name}"
        yield from _walk(entry, path) if entry.is_dir() else [(path, entry)]


def _response(content: bytes, content_type: str) -> tuple[dict[str, str], bytes]:
    headers = {
        "content-type": content_type,
        "content-length": str(len(content)),
        "content-security-policy": _POLICY,
        "referrer-policy": "same-origin",
        "cache-control": "no-cache",  # ask each time, so that an upgrade never mixes old and new files
        "etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"',
    }
    return headers, content
