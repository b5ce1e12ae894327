"""Reads a request's body within limits on its size, its nesting and the time that it takes to arrive."""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from corewise._web.asgi import Message, Receive, Refusal, Scope, header

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


@dataclass(frozen=True)
class BodyLimits:
    max_bytes: int = 16 * 2**20
    max_depth: int | None = 64  # of JSON arrays and objects, as parsers recurse; None where none is parsed
    timeout_s: float = 60  # for the whole body, since a limit on pauses lets a trickle go on for ever
    max_held_bytes: float = math.inf  # of all bodies that are arriving or being answered


class HeldBytes:
    """Counted as they come and not as they are declared, so a claim alone keeps nobody out."""

    def __init__(self, limit: float) -> None:
        self._limit, self._held = limit, 0

    @contextmanager
    def counting(self, receive: Receive) -> Iterator[Receive]:
        own = 0

        async def receiving() -> Message:
            nonlocal own
            message = await receive()
            count = len(message.get("body", b""))
            if self._held + count > self._limit:
                advice = f"The server is full: it holds {self._held:,} bytes of requests. Try again shortly."
                raise Refusal(429, "rate_limit_exceeded", advice, {"retry-after": "1"})
            own, self._held = own + count, self._held + count
            return message

        try:
            yield receiving
        finally:
            self._held -= own


async def read_body(scope: Scope, receive: Receive, limits: BodyLimits) -> bytes | None:
    """None if the client hung up first."""
    declared = header(scope, "content-length").lstrip("0")
    if declared.isdecimal():
        _check_size(int(declared[:20]), limits)
    try:
        async with asyncio.timeout(limits.timeout_s):
            body = await _collect(receive, limits)
    except TimeoutError:
        message = f"The request's body did not arrive within {limits.timeout_s:g} s."
        raise Refusal(408, "request_timeout", message, {"connection": "close"}) from None
    if body and limits.max_depth is not None and (depth := json_depth(body)) > limits.max_depth:
        message = f"The request's JSON is nested {depth:,} deep, and the limit is {limits.max_depth}."
        raise Refusal(400, "json_too_deep", message)
    return body


def json_depth(body: bytes) -> int:
    """How deep `json.loads` could recurse, found in linear time. 0 for what opens no array or object.

    It goes by content, because Content-Type is only the client's claim.
    """
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if not body.lstrip().startswith((b"[", b"{")):
        return 0
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(_DEPTH_STEPS[marks[~in_string]].cumsum(dtype=np.int32).max())


async def _collect(receive: Receive, limits: BodyLimits) -> bytes | None:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        _check_size(len(body), limits)
        if not message.get("more_body"):
            return bytes(body)
    return None


def _check_size(count: int, limits: BodyLimits) -> None:
    if count > limits.max_bytes:
        message = f"The request's body is over the limit of {limits.max_bytes:,} bytes."
        raise Refusal(413, "request_too_large", message)
