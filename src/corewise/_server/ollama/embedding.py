"""`/api/embed`, and the older `/api/embeddings`."""

import threading
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import Field, SkipValidation

from corewise import _checks as check
from corewise._engine.embedding.vector_files import json_vector
from corewise._server.encoder_service import (
    MAX_INPUTS,
    EmbeddingService,
    EncoderResponse,
    Work,
    count_tokens,
)
from corewise._server.fields import Integer
from corewise._server.http.asgi import dumps
from corewise._server.ollama.answer import Stopwatch
from corewise._server.ollama.request import ModelRequest, keep_alive_s
from corewise._server.pool import ModelPool
from corewise._server.responses import ModelResponse


class EmbedRequest(ModelRequest):
    input: Annotated[str | list[str], SkipValidation] = ""
    truncate: bool = True
    dimensions: Integer = Field(0, ge=0, description="0 keeps them all.")


class LegacyRequest(ModelRequest):
    prompt: str = ""


def add_routes(api: FastAPI, models: ModelPool) -> None:
    """As in Ollama, a request with no text only loads its model."""

    @api.post("/api/embed")
    async def ollama_embed(request: EmbedRequest, http: Request) -> Response:
        def answer(service: EmbeddingService) -> Response:
            watch = Stopwatch(http.state.entry.started)
            return EncoderResponse(service, partial(_embed, service, request, watch))

        keep_s = keep_alive_s(request.keep_alive)
        return ModelResponse(models.lease(request.model, EmbeddingService, keep_alive_s=keep_s), answer)

    @api.post("/api/embeddings")
    async def ollama_embeddings(request: LegacyRequest) -> Response:
        return ModelResponse(
            models.lease(request.model, EmbeddingService, keep_alive_s=keep_alive_s(request.keep_alive)),
            lambda service: EncoderResponse(service, partial(_embed_prompt, service, request.prompt)),
        )


def _embed(service: EmbeddingService, request: EmbedRequest, watch: Stopwatch) -> Work:
    given: Any = request.input
    items = ([given] if given else []) if isinstance(given, str) else given
    if not isinstance(items, list) or len(items) > MAX_INPUTS:
        raise check.invalid("input", given, f"a string, or a list of at most {MAX_INPUTS:,}")
    name = "input[{}]".format if items is given else lambda _: "input"
    texts = service.inputs.encode(
        items, name, truncate=request.truncate, prompt=service.inputs.choose_prompt()
    )

    def answer(cancelled: threading.Event) -> str:
        dimensions = request.dimensions or None
        vectors = service.model.embed(texts, dimensions=dimensions, normalize=True, cancelled=cancelled)
        fields = {"model": request.model or service.name, "prompt_eval_count": count_tokens(texts)}
        head = dumps(fields | watch.durations()).removesuffix("}")
        return f'{head},"embeddings":[{",".join(map(json_vector, vectors))}]}}'

    return Work(texts, answer)


def _embed_prompt(service: EmbeddingService, text: str) -> Work:
    """This route has no `truncate`, and in Ollama too it refuses a text that is too long."""
    texts = service.inputs.encode(
        [text] if text else [],
        lambda _: "prompt",
        truncate=service.truncates(None),
        prompt=service.inputs.choose_prompt(),
    )

    def answer(cancelled: threading.Event) -> str:
        return f'{{"embedding":{json_vector(service.model.embed(texts, cancelled=cancelled).reshape(-1))}}}'

    return Work(texts, answer)
