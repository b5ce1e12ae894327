"""Reads and parses request bodies within limits on their size, their shape, their time and their sum."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from corewise._server.http.asgi import ApiError, App, Message, Receive, Scope, Send, header

T = TypeVar("T")

INLINE_BYTES = 16 * 2**10
"""A body up to this size is parsed in about a millisecond, whatever its shape."""
_LARGE_BYTES = 128 * 2**10

_large_bodies = ThreadPoolExecutor(1, "large-bodies")


async def in_thread(work: Callable[[], T], body_bytes: int) -> T:
    """Large bodies take turns on one thread, where they hold up no small one.

    Parsing and tokenizing take many times a body's size, and malloc keeps that for the thread that used it.
    """
    executor = _large_bodies if body_bytes > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)


async def scan(function: Callable[[bytes], T], body: bytes) -> T:
    """Runs a linear pass over a body: inline for a small one, where it costs less than waking a thread."""
    return function(body) if len(body) <= INLINE_BYTES else await in_thread(lambda: function(body), len(body))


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


@dataclass(eq=False)
class BodyReservation:
    evict: Callable[[], None] | None = None
    """Aborts the upload. None once the whole body has arrived."""
    size_bytes: int = 0
    is_evicted: bool = False
    started: float = field(default_factory=perf_counter)


class BodyMemoryBudget:
    """A body may take half of what the others leave, so large ones always leave room for small ones.

    Where that is too little, unfinished uploads are evicted, the greatest product of size and age first, so
    slow uploads cannot starve others. Only the event loop calls this.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._held_bytes = limit_bytes, 0
        self._reservations: set[BodyReservation] = set()

    @contextmanager
    def reserving(self) -> Iterator[BodyReservation]:
        self._reservations.add(reservation := BodyReservation())
        try:
            yield reservation
        finally:
            self._release(reservation)

    def resize(self, reservation: BodyReservation, size_bytes: int) -> None:
        if reservation.is_evicted:
            raise server_full()
        lacking_bytes = self._held_bytes - reservation.size_bytes + 2 * size_bytes - self._limit_bytes
        if lacking_bytes > 0 and size_bytes > reservation.size_bytes:
            for victim in self._victims(reservation, lacking_bytes):
                assert victim.evict
                victim.is_evicted = True
                victim.evict()
                self._release(victim)
        self._held_bytes += size_bytes - reservation.size_bytes
        reservation.size_bytes = size_bytes

    def _victims(self, reservation: BodyReservation, lacking_bytes: int) -> list[BodyReservation]:
        """Raises if its own upload would have to go, or if all uploads together free too little."""
        now, victims = perf_counter(), []
        uploads = [each for each in self._reservations if each.evict]
        for upload in sorted(uploads, key=lambda each: each.size_bytes * (now - each.started), reverse=True):
            if upload is reservation:
                break
            victims.append(upload)
            if (lacking_bytes := lacking_bytes - upload.size_bytes) <= 0:
                return victims
        raise server_full()

    def _release(self, reservation: BodyReservation) -> None:
        self._reservations.discard(reservation)
        self._held_bytes -= reservation.size_bytes
        reservation.size_bytes = 0


def server_full() -> ApiError:
    message = "The server is full: it has no memory left for a body of this size. Try again shortly."
    return ApiError(message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"})


MAX_JSON = JsonShape(depth=64, values=2_000_000, nodes=400_000, quoted=1_000_000)


@dataclass(frozen=True)
class BodyLimits:
    max_bytes: int = 32 * 2**20  # a chat resends all of its images, in base64
    is_json: bool = True
    """Whether the application parses bodies as JSON, so that their shape has to be limited."""
    timeout_s: float = 60  # for the whole body, since a limit on pauses lets a trickle go on for ever
    memory_bytes: int = 384 * 2**20  # of all bodies that are arriving or being answered

    @property
    def memory_per_byte(self) -> int:
        """Beside its bytes a JSON body has its strings, where one emoji makes each character take four."""
        return 5 if self.is_json else 1


class BodyReader:
    """Gives the application each body as one message, after which `receive` waits for a hang-up.

    The scope's state gains `body_bytes` and `json_values`.
    """

    def __init__(self, app: App, limits: BodyLimits) -> None:
        self._app, self._limits = app, limits
        self._budget = BodyMemoryBudget(limits.memory_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._budget.reserving() as reservation:
            try:
                if (body := await self._read(scope, receive, reservation)) is None:
                    return
                shape = await self._measure(body, reservation)
            except ApiError as refusal:
                await refusal.send(scope, send)
                return
            state = {**scope["state"], "body_bytes": len(body), "json_values": shape.values}
            await self._app({**scope, "state": state}, replaying(body, receive), send)

    async def _read(self, scope: Scope, receive: Receive, reservation: BodyReservation) -> bytes | None:
        """None if the client hung up first."""
        declared = header(scope, "content-length").lstrip("0")
        if declared.isdecimal():
            self._check_size(int(declared[:20]))
        try:
            async with asyncio.timeout(self._limits.timeout_s) as timeout:
                reservation.evict = partial(_expire, timeout)
                return await self._collect(receive, reservation)
        except TimeoutError:
            if reservation.is_evicted:
                raise server_full() from None
            message = f"The request's body did not arrive within {self._limits.timeout_s:g} s."
            raise ApiError(
                message, status=408, code="request_timeout", headers={"connection": "close"}
            ) from None
        finally:
            reservation.evict = None

    async def _measure(self, body: bytes, reservation: BodyReservation) -> JsonShape:
        shape = await scan(json_shape, body) if self._limits.is_json else JsonShape()
        _check_shape(shape)
        self._budget.resize(reservation, reservation.size_bytes + shape.memory_bytes)
        return shape

    async def _collect(self, receive: Receive, reservation: BodyReservation) -> bytes | None:
        """Bytes are counted as they come and not as they are declared, so a header alone reserves nothing."""
        body = bytearray()
        try:
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                self._check_size(len(body))
                self._budget.resize(reservation, len(body) * self._limits.memory_per_byte)
                if not message.get("more_body"):
                    return bytes(body)
            return None
        finally:
            body.clear()  # a traceback would keep it until the next garbage collection

    def _check_size(self, count: int) -> None:
        if count > self._limits.max_bytes:
            message = f"The request's body is over the limit of {self._limits.max_bytes:,} bytes."
            raise ApiError(message, status=413, code="request_too_large")


def replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receiving() -> Message:
        return unread.pop() if unread else await receive()

    return receiving


def _expire(timeout: asyncio.Timeout) -> None:
    if not timeout.expired():
        timeout.reschedule(0)


def _check_shape(shape: JsonShape) -> None:
    if shape.depth > MAX_JSON.depth:
        message = f"The request's JSON is nested {shape.depth:,} deep, and the limit is {MAX_JSON.depth}."
        raise ApiError(message, status=400, code="json_too_deep")
    for count, limit, what in (
        (shape.nodes, MAX_JSON.nodes, "strings, arrays and objects"),
        (shape.values, MAX_JSON.values, "values"),
        (shape.quoted, MAX_JSON.quoted, "commas and opening brackets inside strings"),
    ):
        if count > limit:
            message = f"The request's JSON has {count:,} {what}, and the limit is {limit:,}."
            raise ApiError(message, status=413, code="request_too_large")
