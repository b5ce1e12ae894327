"""JSON from clients: measured before it is parsed, and parsed without holding up the event loop."""

import json
from typing import Any, NamedTuple

import numpy as np

from corewise._web.offload import INLINE_BYTES

_CHUNK_BYTES = 2**18
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_ESCAPED_MARKS = (b"\\u002c", b"\\u005b", b"\\u007b")
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonShape(NamedTuple):
    depth: int = 0
    values: int = 0
    """In all arrays and objects together. An empty one counts as having one."""
    nodes: int = 0
    """Arrays, objects and strings, keys included."""
    quoted: int = 0
    """Commas and opening brackets inside strings. A tool call's arguments are a string that is parsed too."""

    @property
    def memory_bytes(self) -> int:
        """About the most that CPython's objects take, beyond the characters of strings."""
        return 40 * self.values + 100 * (self.nodes + self.quoted)


def json_shape(body: bytes) -> JsonShape:
    """What `json.loads` could build, found in linear time. All 0 for what opens no array or object.

    It goes by content, because Content-Type is only the client's claim.
    """
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if not body.lstrip().startswith((b"[", b"{")):
        return JsonShape()
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = deepest = quotes = commas = containers = quoted = 0
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        chunk = unescaped[start : start + _CHUNK_BYTES]
        marks = np.frombuffer(chunk.translate(None, _NOT_MARKS), np.uint8)
        is_quote, is_comma, steps = marks == ord('"'), marks == ord(","), _DEPTH_STEPS[marks]
        is_quoted = np.logical_xor.accumulate(is_quote) != quotes % 2
        quotes += int(is_quote.sum())
        quoted += int((is_comma | (steps > 0))[is_quoted].sum())
        quoted += sum(map(chunk.lower().count, _ESCAPED_MARKS))
        steps = steps[~is_quoted]
        commas += int(is_comma[~is_quoted].sum())
        containers += int((steps > 0).sum())
        deepest = max(deepest, depth + int(steps.cumsum(dtype=np.int32).max(initial=0)))
        depth += int(steps.sum())
    return JsonShape(deepest, commas + containers, containers + quotes // 2, quoted)


def loads_yielding(body: bytes) -> Any:
    """The C decoder holds the GIL to the end, unless it has Python functions to call on the way."""
    if len(body) <= INLINE_BYTES:
        return json.loads(body)
    return json.loads(
        body,
        parse_int=lambda text: int(text),
        parse_float=lambda text: float(text),
        object_hook=lambda fields: fields,
    )
