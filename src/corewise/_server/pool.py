"""What routes know of a server's models: a request leases one by name, for as long as it runs."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

from corewise._checkpoints.cached_models import known_name
from corewise._checkpoints.kinds import ModelKind
from corewise._engine.api.kinds import OpenedModel, open_model, opener_of
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._errors import EngineError
from corewise._server.catalog import ServedModel
from corewise._server.encoder_service import EmbeddingService, RerankService
from corewise._server.http.asgi import ApiError
from corewise._server.http.routes import check_model
from corewise._server.metrics import ModelMetrics
from corewise._server.service import GenerationService, Service, ServiceOptions

SERVICES: Mapping[ModelKind, Any] = {
    "chat": GenerationService,
    "embedding": EmbeddingService,
    "reranker": RerankService,
}
"""Each is a `Service`, made from what `OpenedModel.load` gives, a name, the metrics and the options."""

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


class Lease(NamedTuple, Generic[S]):
    """In two steps, so that a request counts under its model even if it never gets to hold it."""

    choose: Callable[[], Awaitable[ServedModel]]
    holding: Callable[[ServedModel], AbstractAsyncContextManager[S]]
    """Loads the model if need be."""


class ModelPool(ABC):
    """Only the event loop calls it."""

    digest = ""
    """Of a model that must be the same in all instances, at every start."""

    def __init__(self) -> None:
        self.metrics = ModelMetrics(self._engine_loads)

    @staticmethod
    def holding(model: LoadedModel, name: str, *, max_queue: int) -> "SingleModel":
        """A pool of one model, which is its caller's to close."""
        opened = open_model(opener_of(model.config), model.config)
        return SingleModel(opened, model, name, ServiceOptions(max_queue))

    @abstractmethod
    async def served(self) -> list[ServedModel]: ...

    @abstractmethod
    async def find(self, name: str | None) -> ServedModel:
        """Raises a 404 unless it is served. It loads nothing."""

    @abstractmethod
    def loaded(self) -> list[LoadedStatus]: ...

    def warm_names(self) -> list[str] | None:
        """Of the models that are loaded or about to be. None if that never changes."""
        return None

    def lease(self, name: str | None, service: type[S], *, keep_alive_s: float | None = None) -> Lease[S]:
        """`service` is the class that the route can use."""

        def holding(model: ServedModel) -> AbstractAsyncContextManager[S]:
            if not issubclass(SERVICES[model.kind], service):
                message = (
                    f"This route is for {service.kind} models, and {model.name} is of kind {model.kind}."
                )
                raise ApiError(message, code="wrong_model_kind", param="model")
            return cast(AbstractAsyncContextManager[S], self._holding(model, keep_alive_s))

        return Lease(partial(self._choose, name, service), holding)

    async def pull(self, name: str) -> ServedModel:
        """Downloads the model, unless it is served already."""
        try:
            return await self.find(name)
        except ApiError:
            message = "This server downloads no models. Its operator can run `corewise pull`, or allow it."
            raise ApiError(message, status=403, code="download_not_allowed", param="model") from None

    @abstractmethod
    async def unload(self, name: str | None) -> None:
        """As soon as its requests have ended."""

    @abstractmethod
    def check(self) -> None:
        """Raises once the server is of no more use, in words for the operator."""

    def is_stuck(self) -> bool:
        """One engine may be waiting for the thread team, so all that have requests must have stood still."""
        verdicts = [(service.is_stuck(), service.is_busy) for service in self._services()]
        busy = [is_stuck for is_stuck, is_busy in verdicts if is_stuck or is_busy]
        return bool(busy) and all(busy)

    @abstractmethod
    async def _choose(self, name: str | None, service: type[Service]) -> ServedModel: ...

    @abstractmethod
    def _holding(
        self, model: ServedModel, keep_alive_s: float | None
    ) -> AbstractAsyncContextManager[Service]: ...

    @abstractmethod
    def _services(self) -> list[Service]:
        """Of the loaded models."""

    def _engine_loads(self) -> dict[str, Any]:
        return {service.name: load for service in self._services() if (load := service.engine_load())}


class SingleModel(ModelPool):
    """One model that is loaded before the port opens, and stays. If its engine fails, so does the server."""

    def __init__(self, opened: OpenedModel, loaded: object, name: str, options: ServiceOptions) -> None:
        super().__init__()
        self.service: Service = SERVICES[opened.kind](loaded, name, self.metrics, options)
        self._model = ServedModel.describe(name, opener_of(opened.config), opened, self.service.context)
        self._requests, self._used_at = 0, time.time()
        self.digest = getattr(loaded, "digest", self._model.digest)

    async def served(self) -> list[ServedModel]:
        return [self._model]

    async def find(self, name: str | None) -> ServedModel:
        if name and not known_name(name, [self._model.name]):
            check_model(name, self._model.name)
        return self._model

    def loaded(self) -> list[LoadedStatus]:
        model = self._model
        return [LoadedStatus(model, model.size_bytes, model.context, self._requests, self._used_at, None)]

    async def unload(self, name: str | None) -> None:
        await self.find(name)

    def check(self) -> None:
        try:
            self.service.check()
        except EngineError:
            cause = self.service.failure or "The log has the cause."
            raise EngineError(f"The engine has failed, so this process ends. {cause}") from None

    async def _choose(self, name: str | None, service: type[Service]) -> ServedModel:
        return await self.find(name)

    @asynccontextmanager
    async def _holding(self, model: ServedModel, keep_alive_s: float | None) -> AsyncIterator[Service]:
        self._requests += 1
        try:
            yield self.service
        finally:
            self._requests, self._used_at = self._requests - 1, time.time()

    def _services(self) -> list[Service]:
        return [self.service]


@contextmanager
def single_model(config: EngineConfig, name: str, options: ServiceOptions) -> Iterator[SingleModel]:
    opened = open_model(opener_of(config), config)
    loaded = opened.load(config)
    try:
        yield SingleModel(opened, loaded, name, options)
    finally:
        loaded.close()
