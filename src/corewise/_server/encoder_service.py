"""A loaded embedding model or reranker as routes use it, whatever their dialect."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from starlette.responses import Response

from corewise._engine.embedding.inputs import EncodedText, PairInputs, TextInputs
from corewise._engine.embedding.model import LoadedEncoder, sigmoid
from corewise._models.graph.ops.base import Floats
from corewise._server.dialect import as_api_error
from corewise._server.http.asgi import Receive, Scope, Send, while_connected
from corewise._server.http.body import in_thread
from corewise._server.http.routes import Admission
from corewise._server.metrics import ModelMetrics
from corewise._server.service import Service, ServiceOptions

I = TypeVar("I", TextInputs, PairInputs)  # noqa: E741

MAX_INPUTS, MAX_DOCUMENTS = 2048, 10_000
"""In one request, as at OpenAI and at Cohere."""

_RUNNING_REQUESTS = 32
"""So many wait in the model at once, where their texts share its steps."""


class Work(NamedTuple):
    """A tokenized request."""

    texts: Sequence[EncodedText]
    answer: Callable[[threading.Event], str]
    """Runs the model and gives the body's JSON. The event is set if the client hangs up."""


class EncoderService(Service, Generic[I]):
    inputs: I

    def __init__(
        self, model: LoadedEncoder, name: str, metrics: ModelMetrics, options: ServiceOptions
    ) -> None:
        admission = Admission(_RUNNING_REQUESTS + options.max_queue, "requests")
        super().__init__(name, model.inputs.context, metrics, admission)
        metrics.observe_encoded(name, 0, 0)
        self._truncates = options.truncate
        self.model, self.inputs = model, model.inputs  # type: ignore[assignment]
        self.threads = ThreadPoolExecutor(_RUNNING_REQUESTS, "encoder")
        """Its own, so that requests which wait for it hold up no other model's."""

    def truncates(self, asked: bool | None) -> bool:
        return self._truncates if asked is None else asked

    def check(self) -> None:
        self.model.check()

    def close(self) -> None:
        self.model.close()
        self.threads.shutdown()


class EmbeddingService(EncoderService[TextInputs]):
    kind = "embedding"


class RerankService(EncoderService[PairInputs]):
    kind = "reranker"

    def relevance(self, pairs: Sequence[EncodedText], cancelled: threading.Event) -> tuple[Floats, list[int]]:
        """Each document's score from 0 to 1, and their order. That goes by logits, which tie less often."""
        logits = self.model.logits(pairs, cancelled)
        return sigmoid(logits), (-logits).argsort(kind="stable").tolist()


class EncoderResponse(Response):
    """Tokenizes on one worker thread and runs the model on another. A hang-up stops it within a step."""

    def __init__(self, service: EmbeddingService | RerankService, prepare: Callable[[], Work]) -> None:
        super().__init__()
        self._service, self._prepare = service, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, cancelled, responses = self._service, threading.Event(), list[Response]()

        async def answer() -> None:
            try:
                with service.admitting(1):
                    work = await in_thread(self._prepare, scope["state"]["body_bytes"])
                    body = await asyncio.wrap_future(service.threads.submit(work.answer, cancelled))
                service.metrics.observe_encoded(service.name, len(work.texts), count_tokens(work.texts))
                responses.append(Response(body, media_type="application/json"))
            except Exception as error:
                responses.append(as_api_error(error).response())
            finally:
                cancelled.set()

        if await while_connected(answer(), receive):
            await responses[0](scope, receive, send)


def count_tokens(texts: Sequence[EncodedText]) -> int:
    return sum(len(text.ids) for text in texts)
