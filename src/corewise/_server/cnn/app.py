"""The routes, and the layers in front of them."""

import asyncio

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from corewise._cnn.classifier import Result
from corewise._errors import CorewiseError
from corewise._server.cnn.service import ClassifyService
from corewise._server.cnn.uploads import read_top_k, read_uploads
from corewise._server.http import Access, App, BodyLimits, Guard, error_body
from corewise._server.http.access_log import AccessLog, Log
from corewise._server.http.asgi import (
    Receive,
    Scope,
    Send,
    as_failure,
    dumps_yielding,
    header,
    while_connected,
)
from corewise._server.http.routes import add_model_routes, add_polled_routes

LIMITS = BodyLimits(max_bytes=128 * 2**20, is_json=False, memory_bytes=512 * 2**20)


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
    """Raw ASGI, so that it sees a client hang up."""

    def __init__(self, service: ClassifyService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]

        async def answer() -> None:
            try:
                response = await self._response(scope, body)
            except Exception as error:
                response = as_failure(error).response()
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
    """A request with no good image is refused, and still learns what is wrong with each."""
    body: dict[str, object] = {"results": [result._as_dict() for result in results]}
    if is_refused := all(result.error for result in results):
        opening = f"None of the {len(results):,} images can be classified. " * (len(results) > 1)
        body |= error_body(400, f"{opening}{results[0].error}", code="invalid_image")
    return Response(dumps_yielding(body), 400 if is_refused else 200, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    return as_failure(error).response()
