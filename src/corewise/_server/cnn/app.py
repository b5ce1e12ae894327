"""The classification server: its routes, its middleware and its start."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from corewise._cnn.classifier import Result
from corewise._cnn.tuning_cache import ConfiguredModel
from corewise._errors import CorewiseError
from corewise._server.cnn.service import ClassifyService
from corewise._server.cnn.uploads import read_top_k, read_uploads
from corewise._server.http import Access, App, BodyLimits, Guard, error_body
from corewise._server.http.access_log import AccessLog, Log
from corewise._server.http.asgi import (
    Receive,
    Scope,
    Send,
    as_api_error,
    dumps_yielding,
    header,
    while_connected,
)
from corewise._server.http.listening import HttpServer
from corewise._server.http.routes import add_model_routes, add_polled_routes
from corewise._stats import format_seconds

LIMITS = BodyLimits(max_bytes=128 * 2**20, is_json=False, memory_bytes=512 * 2**20)


@contextmanager
def open_server(
    configured: ConfiguredModel,
    name: str,
    access: Access,
    *,
    is_batch_given: bool,
    window_s: float,
    max_queue: int,
    log: Log,
) -> Iterator[HttpServer]:
    """Loads and warms up the model. Clients see it as `name`, in errors too, and never see its path."""
    model, settings, goal = configured
    may_batch = not is_batch_given and goal is None
    with ClassifyService(
        replace(model, name=name), settings, window_s=window_s, max_queue=max_queue, may_batch=may_batch
    ) as service:
        origin = f"Tuned for {goal}" if goal else "Settings"
        log(f"{origin}: {service.settings}, window {format_seconds(window_s)}")
        yield HttpServer(create_app(service, access, log=log, tuned=goal))


def create_app(service: ClassifyService, access: Access, *, log: Log, tuned: str | None = None) -> App:
    """`tuned` is the goal of the tuning that the settings came from."""
    api = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((CorewiseError, HTTPException), _refuse),
    )
    api.router.routes.append(Route("/v1/classify", _ClassifyEndpoint(service), methods=["POST"]))
    settings = service.settings._asdict() | {"tuned": tuned, "window_s": service.window_s}
    shape, dtype = service.model.sample
    facts = {"input": {"shape": shape, "dtype": dtype.name}, "settings": settings}
    add_model_routes(api, service.model.name, facts)
    add_polled_routes(api, service.metrics)
    return AccessLog(Guard(api, access, open_paths={"/health"}, limits=LIMITS), service.metrics, log)


class _ClassifyEndpoint:
    """`POST /v1/classify`. It is raw ASGI, so that it sees a client disconnect."""

    def __init__(self, service: ClassifyService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]

        async def answer() -> None:
            try:
                response = await self._response(scope, body)
            except Exception as error:
                response = as_api_error(error).response()
            await response(scope, receive, send)

        await while_connected(answer(), receive)

    async def _response(self, scope: Scope, body: bytes) -> Response:
        details, top_k = scope["state"]["entry"].details, read_top_k(scope["query_string"])
        self._service.admission.check(1)  # a full server need not parse a form to refuse it
        uploads = await asyncio.to_thread(read_uploads, header(scope, "content-type"), body)
        details["images"] = len(uploads)
        results = await self._service.classify(uploads, top_k)
        details["errors"] = sum(result.error is not None for result in results)
        return await asyncio.to_thread(_json_response, results)


def _json_response(results: list[Result]) -> Response:
    """The status is 400 if every image failed. The body still gives each image's error."""
    body: dict[str, object] = {"results": [result._as_dict() for result in results]}
    if is_refused := all(result.error for result in results):
        opening = f"None of the {len(results):,} images can be classified. " * (len(results) > 1)
        body |= error_body(400, f"{opening}{results[0].error}", code="invalid_image")
    return Response(dumps_yielding(body), 400 if is_refused else 200, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
