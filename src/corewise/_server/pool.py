"""Which models are in memory. A request leases one by name, for as long as it runs."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Self, TypeVar

from corewise._engine.api.model import LoadedModel
from corewise._errors import EngineError
from corewise._server.catalog import ServedModel
from corewise._server.http.asgi import ApiError
from corewise._server.http.routes import check_model
from corewise._server.metrics import ModelMetrics
from corewise._server.service import GenerationService, Service

S = TypeVar("S", bound=Service)


class LoadedStatus(NamedTuple):
    """Times are seconds since the epoch."""

    model: ServedModel
    memory_bytes: int
    context: int
    requests: int
    last_used_at: float
    expires_at: float | None
    """When it is unloaded if no request comes. None is never."""


class ModelPool:
    """Only the event loop calls it."""

    def __init__(self, model: LoadedModel, name: str, *, max_queue: int) -> None:
        self.metrics = ModelMetrics(lambda: {name: model.engine.load()})
        self.service = GenerationService(model, name, self.metrics, max_queue=max_queue)
        self._model, self._requests, self._used_at = ServedModel.describe(name, model.config), 0, time.time()

    @classmethod
    def holding(cls, model: LoadedModel, name: str, *, max_queue: int) -> Self:
        """A pool of one model, which stays loaded and is its caller's to close."""
        return cls(model, name, max_queue=max_queue)

    async def served(self) -> list[ServedModel]:
        return [self._model]

    async def find(self, name: str | None) -> ServedModel:
        """Raises a 404 unless it is served. It loads nothing."""
        check_model(name, self._model.name)
        return self._model

    def loaded(self) -> list[LoadedStatus]:
        memory_bytes, context = self.service.model.weight_bytes, self.service.context
        return [LoadedStatus(self._model, memory_bytes, context, self._requests, self._used_at, None)]

    @asynccontextmanager
    async def lease(
        self, name: str | None, service: type[S], *, keep_alive_s: float | None = None
    ) -> AsyncIterator[S]:
        model = await self.find(name)
        if not isinstance(self.service, service):
            raise ApiError(f"{model.name} is a {model.kind} model, and this route needs another kind.")
        self._requests += 1
        try:
            yield self.service
        finally:
            self._requests, self._used_at = self._requests - 1, time.time()

    async def unload(self, name: str | None) -> None:
        """As soon as its requests have ended. A server's only model stays."""
        await self.find(name)

    def check(self) -> None:
        """Raises once the server is of no more use, in words for the operator."""
        try:
            self.service.check()
        except EngineError:
            cause = self.service.engine.failure or "The log has the cause."
            raise EngineError(f"The engine has failed, so this process ends. {cause}") from None
