"""A language model's routes, the chat page, and the middleware in front of both."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from corewise import __version__
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._server.http import Access, Guard
from corewise._server.http.access_log import AccessLog, Log
from corewise._server.http.asgi import App, Receive, Scope, Send, dumps_yielding
from corewise._server.http.body import in_thread, loads_yielding, scan
from corewise._server.http.listening import HttpServer
from corewise._server.http.routes import add_model_routes, add_polled_routes
from corewise._server.http.static import StaticSite
from corewise._server.openai import completions
from corewise._server.openai.chat import ChatCompletionFormatter, ChatRequest
from corewise._server.openai.completions import CompletionFormatter, CompletionRequest
from corewise._server.openai.protocol import RequestFields, as_api_error
from corewise._server.openai.responses import ResponseRequest, ResponsesFormatter
from corewise._server.openai.service import GenerationResponse, GenerationService

MAX_VALUES = 400_000
"""JSON values in a body, other than token ids. They are copied on their way to a template or a grammar."""


@contextmanager
def single_server(
    config: EngineConfig, name: str, access: Access, *, max_queue: int, log: Log
) -> Iterator[HttpServer]:
    """Loads the model in this process."""
    with LoadedModel(config) as model:
        service = GenerationService(model, name, max_queue=max_queue)
        yield HttpServer(create_app(service, access, log=log), service.check)


def create_app(service: GenerationService, access: Access, *, log: Log) -> App:
    return AccessLog(guarded(create_api(service), access), service.metrics, log)


def guarded(api: App, access: Access) -> App:
    """Puts the chat page beside the routes, and the guards in front of both."""
    site = StaticSite(api, resources.files("corewise._server") / "static")
    return Guard(site, access, open_paths={"/health", *site.paths})


def create_api(service: GenerationService) -> FastAPI:
    api = FastAPI(
        title="corewise",
        version=__version__,
        docs_url=None,  # these two pages would load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "The request was refused."}},
        exception_handlers=dict.fromkeys((CorewiseError, RequestValidationError, HTTPException), _refuse),
    )
    api.router.route_class = JsonRoute

    @api.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        service.check_model(request.model)
        return GenerationResponse(ChatCompletionFormatter(service, request))

    @api.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        service.check_model(request.model)
        return GenerationResponse(CompletionFormatter(service, request))

    @api.post("/v1/responses")
    async def respond(request: ResponseRequest) -> Response:
        service.check_model(request.model)
        return GenerationResponse(ResponsesFormatter(service, request))

    @api.post("/tokenize")
    async def tokenize(request: completions.TokenizeRequest) -> Response:
        service.check_model(request.model)
        return _TokenizerResponse(service, completions.tokenize, request)

    @api.post("/detokenize")
    async def detokenize(request: completions.DetokenizeRequest) -> Response:
        service.check_model(request.model)
        return _TokenizerResponse(service, completions.detokenize, request)

    add_model_routes(api, service.name, {"max_model_len": service.context})
    add_polled_routes(api, service.metrics, service.engine.check)
    return api


class JsonRoute(APIRoute):
    """Parses large bodies off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


class _JsonRequest(Request):
    async def json(self) -> Any:
        return await scan(partial(_parsed, values=self.state.json_values), await self.body())


def _parsed(body: bytes, values: int) -> Any:
    fields = loads_yielding(body)
    if values > MAX_VALUES and (others := values - _count_token_ids(fields)) > MAX_VALUES:
        del fields  # or the traceback would keep them
        message = (
            f"The request's JSON has {others:,} values beside token ids, and the limit is {MAX_VALUES:,}."
        )
        raise HTTPException(413, message)  # FastAPI reports any other exception as bad JSON
    return fields


def _count_token_ids(fields: object) -> int:
    match fields:
        case {"prompt": list(ids)} | {"tokens": list(ids)}:
            return sum(len(each) if isinstance(each, list) else 1 for each in ids)
    return 0


class _TokenizerResponse(Response):
    """An answer that takes the tokenizer and not the engine."""

    def __init__(
        self,
        service: GenerationService,
        answer: Callable[[GenerationService, Any], object],
        request: RequestFields,
    ) -> None:
        super().__init__()
        self._service, self._body = service, lambda: dumps_yielding(answer(service, request))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admitting(1):
                body = await in_thread(self._body, scope["state"]["body_bytes"])
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
