"""Runs one generation for one client, streamed or not, and stops it if the client hangs up."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corewise._engine.api import AsyncStream, Piece
from corewise._engine.api.streams import Submit
from corewise._engine.outputs import joined
from corewise._errors import EngineError
from corewise._server.http.access_log import HUNG_UP, AccessLogEntry
from corewise._server.http.asgi import ApiError, dumps_yielding, hang_up
from corewise._server.http.body import in_thread
from corewise._server.openai.protocol import KEEP_ALIVE, as_failure, failure_events, log_details
from corewise._server.service import GenerationRequest, GenerationService

KEEP_ALIVE_S = 10.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class ResponseFormatter(ABC):
    """One request in one of the three dialects. `place` counts the samples of all its prompts."""

    id_prefix: ClassVar[str]

    def __init__(self, service: GenerationService, *, samples: int, streams: bool) -> None:
        self.service, self.samples, self.streams = service, samples, streams
        self.id = self.id_prefix + secrets.token_hex(12)

    @abstractmethod
    def order(self) -> GenerationRequest:
        """Tokenizes, so it is called on a worker thread. Nothing else is called before it."""

    @abstractmethod
    def whole(self, outputs: list[Piece]) -> dict[str, Any]:
        """The body of an answer that is not streamed, from one piece for each sample."""

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, place: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self, ends: list[Piece]) -> str: ...

    def failing(self, failure: ApiError) -> str:
        """How a stream ends if something goes wrong after its status has been sent."""
        return failure_events(failure)


class GenerationResponse(Response):
    def __init__(self, writer: ResponseFormatter) -> None:
        super().__init__()
        self._writer, self._service = writer, writer.service
        self._hung_up = False
        self._ends: list[Piece] = []  # each sample's last piece

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry: AccessLogEntry = scope["state"]["entry"]
        writer, service, tenant = self._writer, self._service, scope["state"]["key_index"]

        def prepare(order: GenerationRequest) -> Submit:
            return service.prepare(order, streams=writer.streams, tenant=tenant, started=entry.started)

        try:
            with service.admitting(writer.samples):
                entry.details["id"] = writer.id
                order = await in_thread(writer.order, scope["state"]["body_bytes"])
                stream = AsyncStream(partial(prepare, order))
                with _meanwhile(self._watch(receive, stream)):
                    async with stream:
                        if writer.streams:
                            await self._stream(stream, entry, send)
                            return
                        response = await self._whole(stream)
        except Exception as error:
            response = as_failure(error).response()
        finally:
            entry.details |= log_details(self._ends)
        if not self._hung_up:
            await response(scope, receive, send)

    async def _watch(self, receive: Receive, stream: AsyncStream) -> None:
        """After a hang-up the samples still end, as `cancelled`, so that their work is counted."""
        await hang_up(receive)
        self._hung_up = True
        stream.cancel()

    async def _whole(self, stream: AsyncStream) -> Response:
        outputs: dict[int, Piece] = {}
        while pieces := await self._next(stream):
            outputs |= pieces
        if self._hung_up:
            return Response(status_code=HUNG_UP)
        in_order = [outputs[place] for place in sorted(outputs)]
        body = await asyncio.to_thread(lambda: dumps_yielding(self._writer.whole(in_order)))
        return Response(body, media_type="application/json")

    async def _stream(self, stream: AsyncStream, entry: AccessLogEntry, send: Send) -> None:
        writer = self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            with _meanwhile(_keep_alive(send)):
                await _write(send, writer.opening())
                while pieces := await self._next(stream):
                    if not self._hung_up:
                        await _write(send, "".join([writer.events(*each) for each in pieces.items()]))
            entry.status, last = (HUNG_UP, "") if self._hung_up else (200, writer.closing(self._ends))
        except Exception as error:
            failure = as_failure(error)
            entry.status, last = failure.status, writer.failing(failure)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _next(self, stream: AsyncStream) -> dict[int, Piece]:
        """What is new for each sample. A client that lags gets all that it has missed as one piece."""
        news: dict[int, list[Piece]] = {}
        for place, piece in await stream._receive_all():
            news.setdefault(place, []).append(piece)
            if piece.stats and piece.finish_reason:
                self._service.metrics.observe(
                    piece.stats, piece.finish_reason, is_first_sample=not piece.index
                )
                self._ends.append(piece)
                if piece.finish_reason == "cancelled" and not self._hung_up:
                    raise EngineError("The engine was closed.")
        return {place: joined(pieces) for place, pieces in news.items()}


async def _write(send: Send, text: str) -> None:
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def _keep_alive(send: Send) -> None:
    """Clients and proxies give up on a stream that is silent through a long queue or prompt."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_S)
        await _write(send, KEEP_ALIVE)


@contextmanager
def _meanwhile(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
