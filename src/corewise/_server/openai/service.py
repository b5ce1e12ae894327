"""What every generating route shares: admission, the engine's metrics, and one request's run.

A route validates its body and makes a `ResponseFormatter`. `GenerationResponse` has that tokenize the
prompts, submits them through `GenerationService`, and sends what the formatter makes of the output.
"""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corewise._engine.api import AsyncStream, Piece
from corewise._engine.api.model import LoadedModel
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Submit
from corewise._engine.engine import Engine, EngineLoad
from corewise._engine.outputs import Stats, joined
from corewise._errors import CorewiseError, EngineError
from corewise._runtime import system
from corewise._server.http.access_log import HUNG_UP, AccessLogEntry, ProcessMetrics
from corewise._server.http.asgi import ApiError, dumps, dumps_yielding, hang_up
from corewise._server.http.body import in_thread
from corewise._server.http.routes import Admission, check_model
from corewise._server.openai.protocol import (
    DONE,
    KEEP_ALIVE,
    ChoicesRequest,
    TokenUsage,
    as_api_error,
    error_events,
    event,
    log_details,
)

ROUTES = (
    "/", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/tokenize", "/detokenize",
)  # fmt: skip

_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_TPOT_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class GenerationMetrics(ProcessMetrics):
    def __init__(self, load: Callable[[], EngineLoad]) -> None:
        super().__init__(ROUTES)
        self.registry.register(_EngineCollector(load))
        counter, histogram = self.counter, self.histogram
        self._samples = counter("samples", "Samples that have ended.", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts that were begun.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._generated = counter("generated_tokens", "Tokens that were generated.")
        self._drafted = counter("drafted_tokens", "Tokens that speculation proposed.")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were kept.")
        self._queue = histogram(
            "queue", "From reaching the engine to the prompt's first step.", _WAIT_BUCKETS_S
        )
        self._ttft = histogram("ttft", "From a request's arrival to its first token.", _WAIT_BUCKETS_S)
        self._tpot = histogram("tpot", "A sample's mean time per token after the first.", _TPOT_BUCKETS_S)

    def observe(self, stats: Stats, finish_reason: str, *, is_first_sample: bool) -> None:
        self._samples.labels(finish_reason).inc()
        if is_first_sample and stats.queue_s is not None:  # the others share its prompt
            self._prompt.inc(stats.prompt_tokens)
            self._cached.inc(stats.cached_tokens)
        self._generated.inc(stats.generated_tokens)
        self._drafted.inc(stats.drafted_tokens)
        self._accepted.inc(round(stats.drafted_tokens * (stats.acceptance_rate or 0)))
        times = {self._queue: stats.queue_s, self._ttft: stats.ttft_s, self._tpot: stats.tpot_s}
        for histogram, seconds in times.items():
            if seconds is not None:
                histogram.observe(seconds)


class _EngineCollector(Collector):
    def __init__(self, load: Callable[[], EngineLoad]) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        yield GaugeMetricFamily("corewise_running_samples", "Samples in the batch.", load.running)
        yield GaugeMetricFamily("corewise_waiting_samples", "Samples that wait to join it.", load.waiting)
        yield GaugeMetricFamily(
            "corewise_kv_usage_ratio", "KV pages that running samples hold.", load.kv_share
        )
        yield CounterMetricFamily(
            "corewise_preemptions", "Samples sent back for lack of pages.", load.preemptions
        )


class EngineLiveness:
    """Detects a deadlock by the engine thread's CPU clock, which only Linux offers.

    It is not for ranks, whose engine sleeps while other processes compute.
    """

    def __init__(self, engine: Engine, batch_window_s: float) -> None:
        self._engine, self._window_s = engine, batch_window_s
        self._cpu_ns, self._active_at = 0, time.monotonic()
        self._clock = engine.between_steps(system.thread_cpu_clock)

    def is_stuck(self) -> bool:
        """Whether it has requests and has not run since the last call, nor is waiting for a batch to fill."""
        if self._clock is None:
            return False
        try:
            cpu_ns = self._clock()
        except OSError:  # the thread has ended
            return True
        load, now = self._engine.load(), time.monotonic()
        if cpu_ns != self._cpu_ns or not (load.running or load.waiting):
            self._cpu_ns, self._active_at = cpu_ns, now
        return now - self._active_at > self._window_s


MAX_LOGPROBS = 4_000_000
"""In one answer. Each is a few Python objects until it has been sent."""


class GenerationRequest(NamedTuple):
    """A tokenized request, with the keywords of the Python API."""

    prompts: list[EncodedPrompt]
    keywords: Mapping[str, Any]
    caller: bytes
    """Only requests with the same API key and the same caller share cached prefixes."""
    n: int = 1


class GenerationService:
    def __init__(self, model: LoadedModel, name: str, *, max_queue: int) -> None:
        self.name, self.context, self._model = name, model.max_context, model
        self.engine, self.prompts = model.engine, model.prompts
        self.tokenizer, self.vocab_size = model.tokenizer, model.vocab_size
        self.metrics = GenerationMetrics(self.engine.load)
        self._admission = Admission(self.engine.scheduler.limits.max_sequences + max_queue, "samples")
        self._warm_up()

    def check(self) -> None:
        """Raises once the engine has failed, in words for the operator."""
        try:
            self.engine.check()
        except EngineError:
            cause = self.engine.failure or "The log has the cause."
            raise EngineError(f"The engine has failed, so this process ends. {cause}") from None

    def check_model(self, name: str | None) -> None:
        check_model(name, self.name)

    def admitting(self, samples: int) -> AbstractContextManager[None]:
        """Holds a request's slots in the queue, from before it is tokenized."""
        self.engine.check()
        return self._admission.holding(samples)

    def encode_prompts(self, given: Any, keywords: Mapping[str, Any]) -> list[EncodedPrompt]:
        return self.prompts.prompts(given, keywords, self.context)

    def encode_chat(self, messages: Any, tools: Any, keywords: Mapping[str, Any]) -> EncodedPrompt:
        return self.prompts.chat(messages, tools, self.context, keywords)

    def prepare(
        self, request: GenerationRequest, *, streams: bool, tenant: Hashable, started: float
    ) -> Submit:
        tenant = tenant, request.caller
        submit = self._model.prepare(
            request.prompts, request.keywords, started=started, n=request.n, streams=streams, tenant=tenant
        )
        if (count := self._most_logprobs(request)) > MAX_LOGPROBS:
            raise ApiError(
                f"The answer could hold {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}. "
                "Ask for fewer samples, tokens or alternatives.",
                param="logprobs",
            )
        return submit

    def _most_logprobs(self, request: GenerationRequest) -> int:
        top, limit = request.keywords.get("logprobs"), request.keywords.get("max_tokens")
        if top is None:
            return 0
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        tokens = sum(
            min(self.context - length, self.context if limit is None else limit) for length in lengths
        )
        if request.keywords.get("prompt_logprobs") is not None:
            tokens += sum(lengths)
        return int(request.n * tokens * (1 + top))

    def _warm_up(self) -> None:
        """Indexing the vocabulary for a kind of grammar holds the GIL too long for a request to do it."""
        chat, tools, constraint = [{"role": "user", "content": "Hi"}], [{"name": "f"}], {"regex": "a"}
        with suppress(CorewiseError):  # whoever needs what failed will be told
            self.prompts.grammar(constraint)
            self.encode_chat(chat, None, constraint)
            self.encode_chat(chat, tools, {})


KEEP_ALIVE_S = 10.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class ResponseFormatter(ABC):
    """One route's wire format, for one request. `index` counts the samples of all its prompts."""

    id_prefix: ClassVar[str]

    def __init__(self, service: GenerationService, *, samples: int, streams: bool) -> None:
        self.service, self.samples, self.streams = service, samples, streams
        self.id = self.id_prefix + secrets.token_hex(12)

    @abstractmethod
    def encode(self) -> GenerationRequest:
        """Tokenizes, so it is called on a worker thread. Nothing else is called before it."""

    @abstractmethod
    def body(self, outputs: list[Piece]) -> dict[str, Any]:
        """The body of an answer that is not streamed, from one piece for each sample."""

    def opening_events(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing_events(self, ends: list[Piece]) -> str: ...

    def error_events(self, error: ApiError) -> str:
        """How a stream ends if something goes wrong after its status has been sent."""
        return error_events(error)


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
            entry.details |= log_details(self._ends)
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
        return Response(body, media_type="application/json")

    async def _stream(self, stream: AsyncStream, entry: AccessLogEntry, send: Send) -> None:
        formatter = self._formatter
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            with _background(_keep_alive(send)):
                await _write(send, formatter.opening_events())
                while pieces := await self._next(stream):
                    if not self._hung_up:
                        await _write(send, "".join([formatter.events(*each) for each in pieces.items()]))
            entry.status, last = (
                (HUNG_UP, "") if self._hung_up else (200, formatter.closing_events(self._ends))
            )
        except Exception as error:
            failure = as_api_error(error)
            entry.status, last = failure.status, formatter.error_events(failure)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _next(self, stream: AsyncStream) -> dict[int, Piece]:
        """What is new for each sample. A client that lags gets all that it has missed as one piece."""
        pieces_by_index: dict[int, list[Piece]] = {}
        for index, piece in await stream._receive_all():
            pieces_by_index.setdefault(index, []).append(piece)
            if piece.stats and piece.finish_reason:
                self._service.metrics.observe(
                    piece.stats, piece.finish_reason, is_first_sample=not piece.index
                )
                self._ends.append(piece)
                if piece.finish_reason == "cancelled" and not self._hung_up:
                    raise EngineError("The engine was closed.")
        return {index: joined(pieces) for index, pieces in pieces_by_index.items()}


async def _write(send: Send, text: str) -> None:
    if text:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def _keep_alive(send: Send) -> None:
    """Clients and proxies give up on a stream that is silent through a long queue or prompt."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_S)
        await _write(send, KEEP_ALIVE)


@contextmanager
def _background(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()


class ChoicesFormatter(ResponseFormatter):
    """What chats and completions share: an envelope around a list of choices, and `usage`."""

    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: GenerationService, request: ChoicesRequest, prompts: int = 1) -> None:
        super().__init__(service, samples=prompts * request.n, streams=request.stream)
        self._includes_usage = request.stream_options.include_usage
        self._envelope = {"id": self.id, "created": int(time.time()), "model": service.name}
        constant = (
            self._envelope | {"object": self.chunk_object} | ({"usage": None} if self._includes_usage else {})
        )
        self._chunk_start = f'data: {dumps(constant)[:-1]},"choices":['

    @abstractmethod
    def choice(self, index: int, output: Piece) -> dict[str, Any]: ...

    def chunk(self, choice: str) -> str:
        """An event around a choice's JSON. All the rest was serialised once, since this runs per token."""
        return f"{self._chunk_start}{choice}]}}\n\n"

    def body(self, outputs: list[Piece]) -> dict[str, Any]:
        choices = [self.choice(index, output) for index, output in enumerate(outputs)]
        return self._envelope | {"object": self.body_object, "choices": choices, "usage": _usage(outputs)}

    def closing_events(self, ends: list[Piece]) -> str:
        if not self._includes_usage:
            return DONE
        return (
            event(self._envelope | {"object": self.chunk_object, "choices": [], "usage": _usage(ends)}) + DONE
        )


def _usage(ends: Sequence[Piece]) -> dict[str, Any]:
    usage = TokenUsage.of(ends)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
