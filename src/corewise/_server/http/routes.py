"""What every server has: routes for its model, its health and its metrics, and a bounded queue.

Each declares HEAD, which older versions of FastAPI do not derive from GET.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import time
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from corewise._checks import invalid
from corewise._errors import CorewiseError
from corewise._server.http.access_log import ProcessMetrics
from corewise._server.http.asgi import ApiError


def served_name(keyword: str, given: object, model: str) -> str:
    """What clients call the model: by default, what its operator did."""
    if given is not None and not (isinstance(given, str) and given):
        raise invalid(keyword, given, "a name")
    if re.search("[\ud800-\udfff]", name := given or model):  # what Python makes of undecodable arguments
        raise CorewiseError(f"The model's name is not valid Unicode. Give {keyword} one in UTF-8.")
    return name


def check_model(asked: str | None, name: str) -> None:
    if asked and asked != name:
        message = f"There is no model {asked!r:.100} here. Ask for {name!r}."
        raise ApiError(message, status=404, code="model_not_found", param="model")


def add_model_routes(api: FastAPI, served: str, facts: Mapping[str, Any]) -> None:
    model = {"id": served, "object": "model", "created": int(time()), "owned_by": "corewise", **facts}

    @api.head("/v1/models", include_in_schema=False)
    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @api.head("/v1/models/{name:path}", include_in_schema=False)
    @api.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        check_model(name, served)
        return model


def add_polled_routes(api: FastAPI, counts: ProcessMetrics, check: Callable[[], None] = lambda: None) -> None:
    """`check` raises an `EngineError` once the server is of no more use."""

    @api.head("/health", include_in_schema=False)
    @api.get("/health")
    async def health() -> dict[str, str]:
        check()
        return {"status": "ok"}

    @api.head("/metrics", include_in_schema=False)
    @api.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(counts.registry), media_type=CONTENT_TYPE_LATEST)


class Admission:
    """A bounded count of work in hand. An idle server admits any request, which otherwise might never fit."""

    def __init__(self, capacity: int, unit: str) -> None:
        self._capacity, self._unit = capacity, unit
        self.held = 0

    def check(self, count: int) -> None:
        if self.held and self.held + count > self._capacity:
            message = f"The server is full: it has {self.held:,} {self._unit} to finish. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"})

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Only the event loop calls this."""
        self.check(count)
        self.held += count
        try:
            yield
        finally:
            self.held -= count
