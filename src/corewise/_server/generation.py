"""One generating request's run, in any dialect.

A route validates its body and makes a `ResponseFormatter`. `GenerationResponse` has that tokenize the
prompts, submits them through `GenerationService`, and sends what the formatter makes of the output.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corewise._engine.api import AsyncStream, Piece
from corewise._engine.api.streams import Submit
from corewise._engine.outputs import joined
from corewise._errors import EngineError
from corewise._server.dialect import SSE, StreamFormat, as_api_error
from corewise._server.http.access_log import HUNG_UP, AccessLogEntry
from corewise._server.http.asgi import ApiError, dumps_yielding, encode_headers, hang_up
from corewise._server.http.body import in_thread
from corewise._server.http.ignored import IgnoredFields
from corewise._server.service import GenerationRequest, GenerationService

KEEP_ALIVE_S = 10.0

_STREAM_HEADERS = {
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the stream back
}


class ResponseFormatter(ABC):
    """One route's wire format, for one request. `index` counts the samples of all its prompts."""

    id_prefix: ClassVar[str]
    stream_format: ClassVar[StreamFormat] = SSE

    def __init__(self, service: GenerationService, *, samples: int, streams: bool) -> None:
        self.service, self.samples, self.streams = service, samples, streams
        self.id = self.id_prefix + secrets.token_hex(12)
        self.headers: dict[str, str] = {}
        """More for a successful response. `encode` may still add some."""
        self.ignored = IgnoredFields()
        """What the request has and the answer does without, as far as `encode` finds it."""

    @abstractmethod
    def encode(self) -> GenerationRequest:
        """Tokenizes, so it is called on a worker thread. Nothing else is called before it."""

    @abstractmethod
    def body(self, outputs: list[Piece]) -> object:
        """The body of an answer that is not streamed, from one piece for each sample."""

    def opening_events(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing_events(self, ends: list[Piece]) -> str: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> str:
        """How a stream ends if something goes wrong after its status has been sent."""


class GenerationResponse(Response):
    def __init__(self, formatter: ResponseFormatter) -> None:
        super().__init__()
        self._formatter, self._service = formatter, formatter.service
        self._hung_up = False
        self._ends: list[Piece] = []  # each sample's last piece

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry: AccessLogEntry = scope["state"]["entry"]
        formatter, service, tenant = self._formatter, self._service, scope["state"]["key_id"]

        def prepare(request: GenerationRequest) -> Submit:
            return service.prepare(request, streams=formatter.streams, tenant=tenant, started=entry.started)

        try:
            with service.admitting(formatter.samples):
                entry.details["id"] = formatter.id
                request = await in_thread(formatter.encode, scope["state"]["body_bytes"])
                entry.ignored.include(formatter.ignored)
                stream = AsyncStream(partial(prepare, request))
                with _background(self._watch(receive, stream)):
                    async with stream:
                        if formatter.streams:
                            await self._stream(stream, entry, send)
                            return
                        response = await self._collect(stream)
        except Exception as error:
            response = as_api_error(error).response()
        finally:
            entry.details |= _log_details(self._ends)
        if not self._hung_up:
            await response(scope, receive, send)

    async def _watch(self, receive: Receive, stream: AsyncStream) -> None:
        """After a hang-up the samples still end, as `cancelled`, so that their work is counted."""
        await hang_up(receive)
        self._hung_up = True
        stream.cancel()

    async def _collect(self, stream: AsyncStream) -> Response:
        outputs: dict[int, Piece] = {}
        while pieces := await self._next(stream):
            outputs |= pieces
        if self._hung_up:
            return Response(status_code=HUNG_UP)
        in_order = [outputs[index] for index in sorted(outputs)]
        body = await asyncio.to_thread(lambda: dumps_yielding(self._formatter.body(in_order)))
        return Response(body, headers=self._formatter.headers, media_type="application/json")

    async def _stream(self, stream: AsyncStream, entry: AccessLogEntry, send: Send) -> None:
        formatter = self._formatter
        headers = {
            "content-type": formatter.stream_format.content_type,
            **_STREAM_HEADERS,
            **formatter.headers,
        }
        await send({"type": "http.response.start", "status": 200, "headers": encode_headers(headers)})
        try:
            with _background(_keep_alive(send, formatter.stream_format.keep_alive)):
                await _write(send, formatter.opening_events())
                while pieces := await self._next(stream):
                    if not self._hung_up:
                        await _write(send, "".join([formatter.events(*each) for each in pieces.items()]))
            entry.status, last = (
                (HUNG_UP, "") if self._hung_up else (200, formatter.closing_events(self._ends))
            )
        except Exception as error:
            failure = as_api_error(error)
            entry.status, entry.error, last = failure.status, str(failure), formatter.error_events(failure)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _next(self, stream: AsyncStream) -> dict[int, Piece]:
        """What is new for each sample. A client that lags gets all that it has missed as one piece."""
        pieces_by_index: dict[int, list[Piece]] = {}
        for index, piece in await stream._receive_all():
            pieces_by_index.setdefault(index, []).append(piece)
            if piece.stats and piece.finish_reason:
                self._service.metrics.observe(
                    self._service.name, piece.stats, piece.finish_reason, is_first_sample=not piece.index
                )
                self._ends.append(piece)
                if piece.finish_reason == "cancelled" and not self._hung_up:
                    raise EngineError("The engine was closed.")
        return {index: joined(pieces) for index, pieces in pieces_by_index.items()}


async def _write(send: Send, text: str) -> None:
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def _keep_alive(send: Send, filler: str) -> None:
    """Clients and proxies give up on a stream that is silent through a long queue or prompt."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_S)
        await _write(send, filler)


@contextmanager
def _background(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()


class TokenUsage(NamedTuple):
    """Token counts of one request."""

    prompt: int
    cached: int
    generated: int
    reasoning: int

    @classmethod
    def of(cls, ends: Sequence[Piece]) -> Self:
        """A prompt counts once, however many samples share it."""
        samples = [end.stats for end in ends if end.stats]
        prompts = [end.stats for end in ends if end.stats and not end.index]
        return cls(
            sum(stats.prompt_tokens for stats in prompts),
            sum(stats.cached_tokens for stats in prompts),
            sum(stats.generated_tokens for stats in samples),
            sum(stats.reasoning_tokens for stats in samples),
        )


def _log_details(ends: Sequence[Piece]) -> dict[str, object]:
    if not ends:
        return {}
    usage = TokenUsage.of(ends)
    ttfts_s = [end.stats.ttft_s for end in ends if end.stats and end.stats.ttft_s is not None]
    return {
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "generated_tokens": usage.generated,
        "ttft_s": f"{min(ttfts_s):.3f}" if ttfts_s else None,
        "finish": ",".join(sorted({str(end.finish_reason) for end in ends})),
    }
