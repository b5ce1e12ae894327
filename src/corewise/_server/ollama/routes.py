"""Ollama's routes."""

import asyncio
from collections.abc import AsyncIterator
from typing import NoReturn, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from corewise import __version__
from corewise._server.affinity import EVERY_INSTANCE
from corewise._server.catalog import ServedModel
from corewise._server.dialect import NDJSON, Dialect, as_api_error
from corewise._server.fields import Object, RequestFields
from corewise._server.generation import KEEP_ALIVE_S, GenerationResponse
from corewise._server.http.asgi import ApiError
from corewise._server.ollama import embedding, listing
from corewise._server.ollama.answer import (
    ChatFormatter,
    GenerateFormatter,
    OllamaFormatter,
    Stopwatch,
    envelope,
    error_body,
    error_line,
    line,
)
from corewise._server.ollama.request import ChatRequest, GenerateRequest, GenerationFields, keep_alive_s
from corewise._server.pool import ModelPool
from corewise._server.responses import ModelResponse
from corewise._server.service import GenerationService

R = TypeVar("R", bound=GenerationFields)

API_VERSION = "0.33.0"
"""The release of Ollama whose API this follows. Apps refuse a server that is older than they need."""

_NOT_OFFERED = {
    "/api/create": "create models. Send a system message and options with each request",
    "/api/blobs/{digest}": "take uploads. Its operator can serve a GGUF file as it is",
    "/api/copy": "copy models. Its operator chooses their names",
    "/api/delete": "delete models. Its operator can run `corewise rm`",
    "/api/push": "upload models",
}


class NameRequest(RequestFields):
    model: str | None = None
    name: str | None = None  # its older name, which Continue sends


class PullRequest(NameRequest):
    stream: bool = True


def add_routes(api: FastAPI, models: ModelPool) -> None:
    async def generating(request: R, formatter: type[OllamaFormatter[R]], started: float) -> Response:
        keep_s = keep_alive_s(request.keep_alive)

        def done(name: str, reason: str, headers: dict[str, str] | None = None) -> Response:
            fields = (
                envelope(request.model or name) | formatter.content() | {"done": True, "done_reason": reason}
            )
            return Response(line(fields), headers=headers, media_type="application/json")

        def answer(service: GenerationService) -> Response:
            if request.is_empty:
                return done(service.name, "load")
            return GenerationResponse(formatter(service, request, Stopwatch(started)))

        if request.is_empty and keep_s == 0:
            await models.unload(request.model)
            return done("", "unload", {EVERY_INSTANCE: "1"})
        return ModelResponse(models.lease(request.model, GenerationService, keep_alive_s=keep_s), answer)

    @api.post("/api/chat")
    async def ollama_chat(request: ChatRequest, http: Request) -> Response:
        return await generating(request, ChatFormatter, http.state.entry.started)

    @api.post("/api/generate")
    async def ollama_generate(request: GenerateRequest, http: Request) -> Response:
        return await generating(request, GenerateFormatter, http.state.entry.started)

    @api.head("/api/version", include_in_schema=False)
    @api.get("/api/version")
    async def ollama_version() -> Object:
        return {"version": API_VERSION, "corewise": __version__}

    embedding.add_routes(api, models)
    _add_model_routes(api, models)
    for path, action in _NOT_OFFERED.items():
        _add_refusal(api, path, f"This server does not {action}.")


def _add_model_routes(api: FastAPI, models: ModelPool) -> None:
    shown: dict[tuple[str, str, int], Object] = {}

    @api.head("/api/tags", include_in_schema=False)
    @api.get("/api/tags")
    async def ollama_tags() -> Object:
        return {"models": [listing.listed(model) for model in await models.served()]}

    @api.head("/api/ps", include_in_schema=False)
    @api.get("/api/ps")
    async def ollama_ps() -> Object:
        return {"models": [listing.running(status) for status in models.loaded()]}

    reading = asyncio.Lock()

    @api.post("/api/show")
    async def ollama_show(request: NameRequest) -> Object:
        model = await models.find(request.model or request.name)
        context = next((each for each in models.loaded() if each.model.name == model.name), model).context
        if (key := (model.name, model.digest, context)) not in shown:
            async with reading:  # apps ask about all models at once, and a tokenizer takes hundreds of MB
                shown[key] = shown.get(key) or await asyncio.to_thread(listing.shown, model, context)
        return shown[key]

    @api.post("/api/pull")
    async def ollama_pull(request: PullRequest) -> Response:
        if not (name := request.model or request.name):
            raise ApiError("model is required.", code="missing_required_parameter", param="model")
        pulling = asyncio.create_task(models.pull(name))
        await asyncio.wait([pulling], timeout=_QUICK_S if request.stream else None)
        if not pulling.done():
            return StreamingResponse(_progress(pulling, name), media_type=NDJSON.content_type)
        pulling.result()
        return Response(line(_PULLED), media_type="application/json")


_QUICK_S = 1.0
"""A pull that is refused within this time has the status of its refusal."""
_PULLED = {"status": "success"}


async def _progress(pulling: asyncio.Task[ServedModel], name: str) -> AsyncIterator[str]:
    try:
        while not pulling.done():
            yield line({"status": f"pulling {name}"})
            await asyncio.wait([pulling], timeout=KEEP_ALIVE_S)
        pulling.result()
        yield line(_PULLED)
    except Exception as error:
        yield error_line(as_api_error(error))
    finally:
        pulling.cancel()


def _add_refusal(api: FastAPI, path: str, message: str) -> None:
    @api.api_route(path, methods=["POST", "DELETE"], include_in_schema=False, response_model=None)
    async def refuse() -> NoReturn:
        raise ApiError(message, code="not_offered")


OLLAMA = Dialect(add_routes, "/api/", error_body, error_line, is_always_json=True)
