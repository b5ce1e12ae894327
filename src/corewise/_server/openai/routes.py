"""OpenAI's routes, the tokenizer's as vLLM has them, and llama.cpp's for completions."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from corewise._server.catalog import ServedModel
from corewise._server.dialect import Dialect
from corewise._server.generation import GenerationResponse, ResponseFormatter
from corewise._server.openai import completions
from corewise._server.openai.chat import ChatCompletionFormatter, ChatRequest
from corewise._server.openai.completions import CompletionFormatter, CompletionRequest
from corewise._server.openai.llama_cpp import InfillRequest, NativeFormatter, NativeRequest
from corewise._server.openai.protocol import GenerationFields, error_events
from corewise._server.openai.responses import ResponseRequest, ResponsesFormatter, not_stored
from corewise._server.openai.store import ResponseStore
from corewise._server.pool import ModelPool
from corewise._server.responses import ModelResponse, ThreadedResponse
from corewise._server.service import GenerationService

R = TypeVar("R", bound=GenerationFields)


def add_routes(api: FastAPI, models: ModelPool) -> None:
    store = ResponseStore()

    def generating(request: R, formatter: Callable[[GenerationService, R], ResponseFormatter]) -> Response:
        lease = models.lease(request.model, GenerationService)
        return ModelResponse(lease, lambda service: GenerationResponse(formatter(service, request)))

    @api.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        return generating(request, ChatCompletionFormatter)

    @api.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        return generating(request, CompletionFormatter)

    @api.post("/v1/responses")
    async def respond(request: ResponseRequest, http: Request) -> Response:
        return generating(request, partial(ResponsesFormatter, store=store, owner=http.state.key_id))

    @api.get("/v1/responses/{id}")
    async def get_response(id: str, http: Request) -> Response:
        if (stored := store.get(http.state.key_id, id)) is None:
            raise not_stored("This response", status=404)
        return Response(stored.body, media_type="application/json")

    @api.delete("/v1/responses/{id}")
    async def delete_response(id: str, http: Request) -> dict[str, Any]:
        if not store.delete(http.state.key_id, id):
            raise not_stored("This response", status=404)
        return {"id": id, "object": "response", "deleted": True}

    @api.post("/infill")
    async def infill(request: InfillRequest) -> Response:
        return generating(request, NativeFormatter)

    @api.post("/completion")
    async def complete_natively(request: NativeRequest) -> Response:
        return generating(request, NativeFormatter)

    @api.post("/tokenize")
    async def tokenize(request: completions.TokenizeRequest, http: Request) -> Response:
        count = partial(completions.tokenize, request=request, ignored=http.state.entry.ignored)
        return ModelResponse(
            models.lease(request.model, GenerationService),
            lambda service: ThreadedResponse(service, partial(count, service)),
        )

    @api.post("/detokenize")
    async def detokenize(request: completions.DetokenizeRequest) -> Response:
        return ModelResponse(
            models.lease(request.model, GenerationService),
            lambda service: ThreadedResponse(service, partial(completions.detokenize, service, request)),
        )

    @api.head("/v1/models", include_in_schema=False)
    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        entries = [_entry(model, models) for model in await models.served()]
        return {"object": "list", "data": entries, "has_more": False}

    @api.head("/v1/models/{name:path}", include_in_schema=False)
    @api.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return _entry(await models.find(name), models)


def _entry(model: ServedModel, models: ModelPool) -> dict[str, Any]:
    loaded = next((each for each in models.loaded() if each.model.name == model.name), None)
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.modified_at),
        "owned_by": "corewise",
        "max_model_len": (loaded or model).context,
        "kind": model.kind,
        "features": model.capabilities,  # Anthropic's clients take `capabilities` for an object
        "loaded": loaded is not None,
        # As Anthropic's clients read it.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(int(model.modified_at), UTC),
        "lifecycle": "active",
        "max_input_tokens": (loaded or model).context,
    }


OPENAI = Dialect(add_routes, "/", lambda error: error.body, error_events)
