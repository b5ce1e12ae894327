"""Reads a request's body within limits on its size, its nesting and the time that it takes to arrive."""

import asyncio
import json
from dataclasses import dataclass

import numpy as np

from corewise._web.asgi import Receive, Refusal, Scope, header

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


@dataclass(frozen=True)
class BodyLimits:
    max_bytes: int = 16 * 2**20
    max_depth: int = 64  # of JSON arrays and objects: parsers and validators recurse
    timeout_s: float = 60  # for the whole body, since a limit on pauses lets a trickle go on for ever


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
    if body and (depth := json_depth(body)) > limits.max_depth:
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
