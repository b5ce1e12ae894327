"""Reads a request's body within limits on its size, its shape, its time to arrive and all bodies' memory."""

import asyncio
from dataclasses import dataclass
from functools import partial

from corewise._web.asgi import App, Message, Receive, Refusal, Scope, Send, header
from corewise._web.budget import Claim, MemoryBudget, server_full
from corewise._web.json_body import JsonShape, json_shape
from corewise._web.offload import scan

MAX_JSON = JsonShape(depth=64, values=2_000_000, nodes=400_000, quoted=1_000_000)


@dataclass(frozen=True)
class BodyLimits:
    max_bytes: int = 8 * 2**20
    is_json: bool = True
    """Whether the application parses bodies as JSON, so that their shape has to be limited."""
    timeout_s: float = 60  # for the whole body, since a limit on pauses lets a trickle go on for ever
    memory_bytes: int = 384 * 2**20  # of all bodies that are arriving or being answered

    @property
    def memory_per_byte(self) -> int:
        """Beside its bytes a JSON body has its strings, where one emoji makes each character take four."""
        return 5 if self.is_json else 1


class WholeBodies:
    """Gives the application each body as one message, after which `receive` waits for a hang-up.

    The scope's state gains `body_bytes` and `json_values`.
    """

    def __init__(self, app: App, limits: BodyLimits) -> None:
        self._app, self._limits = app, limits
        self._budget = MemoryBudget(limits.memory_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._budget.claiming() as claim:
            try:
                if (body := await self._read(scope, receive, claim)) is None:
                    return
                shape = await self._measure(body, claim)
            except Refusal as refusal:
                await refusal.answer(send)
                return
            state = {**scope["state"], "body_bytes": len(body), "json_values": shape.values}
            await self._app({**scope, "state": state}, replaying(body, receive), send)

    async def _read(self, scope: Scope, receive: Receive, claim: Claim) -> bytes | None:
        """None if the client hung up first."""
        declared = header(scope, "content-length").lstrip("0")
        if declared.isdecimal():
            self._check_size(int(declared[:20]))
        try:
            async with asyncio.timeout(self._limits.timeout_s) as timeout:
                claim.evict = partial(_expire, timeout)
                return await self._collect(receive, claim)
        except TimeoutError:
            if claim.is_evicted:
                raise server_full() from None
            message = f"The request's body did not arrive within {self._limits.timeout_s:g} s."
            raise Refusal(408, "request_timeout", message, {"connection": "close"}) from None
        finally:
            claim.evict = None

    async def _measure(self, body: bytes, claim: Claim) -> JsonShape:
        shape = await scan(json_shape, body) if self._limits.is_json else JsonShape()
        _check_shape(shape)
        self._budget.resize(claim, claim.size_bytes + shape.memory_bytes)
        return shape

    async def _collect(self, receive: Receive, claim: Claim) -> bytes | None:
        """Bytes are counted as they come and not as they are declared, so a header alone keeps nobody out."""
        body = bytearray()
        try:
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                self._check_size(len(body))
                self._budget.resize(claim, len(body) * self._limits.memory_per_byte)
                if not message.get("more_body"):
                    return bytes(body)
            return None
        finally:
            body.clear()  # a traceback would keep it until the next garbage collection

    def _check_size(self, count: int) -> None:
        if count > self._limits.max_bytes:
            message = f"The request's body is over the limit of {self._limits.max_bytes:,} bytes."
            raise Refusal(413, "request_too_large", message)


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
        raise Refusal(400, "json_too_deep", message)
    for count, limit, what in (
        (shape.nodes, MAX_JSON.nodes, "strings, arrays and objects"),
        (shape.values, MAX_JSON.values, "values"),
        (shape.quoted, MAX_JSON.quoted, "commas and opening brackets inside strings"),
    ):
        if count > limit:
            message = f"The request's JSON has {count:,} {what}, and the limit is {limit:,}."
            raise Refusal(413, "request_too_large", message)
