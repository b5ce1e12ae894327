"""A language model's routes, the chat page, and the middleware in front of both."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException

from corewise import __version__
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._server.anthropic.routes import ANTHROPIC
from corewise._server.dialect import Dialect, as_api_error
from corewise._server.embeddings import add_embedding_routes
from corewise._server.fields import unknown_fields
from corewise._server.http import Access, Guard
from corewise._server.http.access_log import AccessLog, Log
from corewise._server.http.asgi import App, Receive, Scope, Send
from corewise._server.http.body import loads_yielding, scan
from corewise._server.http.listening import HttpServer
from corewise._server.http.routes import add_polled_routes
from corewise._server.http.static import StaticSite
from corewise._server.ollama.routes import OLLAMA
from corewise._server.on_demand import PoolConfig, open_pool
from corewise._server.openai.routes import OPENAI
from corewise._server.pool import ModelPool
from corewise._server.service import ServiceOptions
from corewise._server.status import add_status_route

DIALECTS = [
    OPENAI,
    ANTHROPIC,
    OLLAMA,
]

MAX_VALUES = 400_000
"""JSON values in a body, other than token ids. They are copied on their way to a template or a grammar."""


@contextmanager
def single_server(
    config: EngineConfig,
    name: str,
    access: Access,
    *,
    pool: PoolConfig | None,
    options: ServiceOptions,
    log: Log,
) -> Iterator[HttpServer]:
    """Has its models in this process."""
    with open_pool(pool, config, name, options, log) as models:
        yield HttpServer(create_app(models, access, log=log), models.check)


def create_app(models: ModelPool, access: Access, *, log: Log) -> App:
    return AccessLog(guarded(create_api(models), access), models.metrics, log)


def guarded(api: App, access: Access) -> App:
    """Puts the chat page beside the routes, and the guards in front of both."""
    site = StaticSite(api, resources.files("corewise._server") / "static")
    return in_dialect(Guard(site, access, open_paths={"/health", *site.paths}))


def dialect_of(path: str) -> Dialect:
    matches = (dialect for dialect in DIALECTS if path.startswith(dialect.prefix))
    return max(matches, key=lambda dialect: len(dialect.prefix), default=OPENAI)


def in_dialect(app: App) -> App:
    """Whatever refuses a request within `app` does so in the shape that the path's clients expect."""

    async def shaping(scope: Scope, receive: Receive, send: Send) -> None:
        state = {**scope.get("state", {}), "error_body": dialect_of(scope.get("path", "")).error_body}
        await app({**scope, "state": state}, receive, send)

    return shaping


def route_paths() -> list[str]:
    """For a front, which counts requests to routes that only its instances have."""
    api = FastAPI()
    _add_routes(api, cast(ModelPool, None))  # only a route that is called uses it
    return _paths(api)


def _add_routes(api: FastAPI, models: ModelPool) -> None:
    for dialect in DIALECTS:
        dialect.add_routes(api, models)
    add_embedding_routes(api, models)
    add_status_route(api, models)


def _paths(api: FastAPI) -> list[str]:
    return ["/", *(route.path for route in api.routes if isinstance(route, APIRoute))]


def create_api(models: ModelPool) -> FastAPI:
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
    _add_routes(api, models)
    add_polled_routes(api, models.metrics, models.check)
    models.metrics.name_routes(_paths(api))
    return api


class JsonRoute(APIRoute):
    """Parses large bodies off the event loop, and notes their unknown fields."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model = self.body_field and self.body_field.field_info.annotation
        is_always_json = dialect_of(self.path).is_always_json

        async def handler(request: Request) -> Response:
            if is_always_json:
                MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request, model))

        return handler


class _JsonRequest(Request):
    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._model = model

    async def json(self) -> Any:
        return await scan(self._read, await self.body())

    def _read(self, body: bytes) -> Any:
        fields = _parsed(body, self.state.json_values)
        self.state.entry.ignored.update(unknown_fields(self._model, fields))
        return fields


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
        case {"prompt": list(ids)} | {"tokens": list(ids)} | {"input": [int() | list(), *_] as ids}:
            return sum(len(each) if isinstance(each, list) else 1 for each in ids)
    return 0


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
