"""A language model's routes, the chat page, and the middleware in front of both."""

import hashlib
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath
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
from corewise._server.http.asgi import App, Receive, Scope, Send, dumps_yielding, header, respond
from corewise._server.http.body import in_thread, loads_yielding, scan
from corewise._server.http.listening import HttpServer
from corewise._server.http.routes import add_model_routes, add_polled_routes
from corewise._server.openai import completions
from corewise._server.openai.chat import ChatCompletionFormatter, ChatRequest
from corewise._server.openai.completions import CompletionFormatter, CompletionRequest
from corewise._server.openai.protocol import RequestFields, as_api_error
from corewise._server.openai.responses import ResponseRequest, ResponsesFormatter
from corewise._server.openai.service import GenerationResponse, GenerationService

MAX_VALUES = 400_000
"""JSON values in a body, other than token ids. They are copied on their way to a template or a grammar."""

# Not `mimetypes`, which on Windows reads a registry that often calls JavaScript plain text.
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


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


class StaticSite:
    """Serves `folder`'s files at `/NAME`, and index.html also at `/`. Other requests go on to `app`.

    The files are read once, here, so no request's path ever reaches the file system.
    """

    def __init__(self, app: App, folder: Traversable):
        self._app = app
        self._files = {
            f"/{file.name}": _response(file.read_bytes(), content_type)
            for file in folder.iterdir()
            if (content_type := _CONTENT_TYPES.get(PurePosixPath(file.name).suffix))
        }
        self._files["/"] = self._files["/index.html"]
        self.paths = frozenset(self._files)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "HEAD") or scope["path"] not in self.paths:
            await self._app(scope, receive, send)
            return
        headers, content = self._files[scope["path"]]
        if headers["etag"] in header(scope, "if-none-match"):
            await respond(send, 304, headers)
        else:
            await respond(send, 200, headers, content if scope["method"] == "GET" else b"")


def _response(content: bytes, content_type: str) -> tuple[dict[str, str], bytes]:
    headers = {
        "content-type": content_type,
        "content-length": str(len(content)),
        "content-security-policy": _POLICY,
        "referrer-policy": "same-origin",
        "cache-control": "no-cache",  # ask each time, so that an upgrade never mixes old and new files
        "etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"',
    }
    return headers, content
