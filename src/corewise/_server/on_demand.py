"""The pool of several models: the catalog says which there are, and residency which are loaded."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from corewise._checkpoints.cached_models import known_name
from corewise._engine.config import EngineConfig
from corewise._engine.memory import INTERPRETER_BYTES, MemoryShortage
from corewise._engine.page_files import private_folder
from corewise._errors import CorewiseError, format_bytes
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology
from corewise._server.catalog import Catalog, ServedModel, download_link
from corewise._server.http.access_log import Log
from corewise._server.http.asgi import ApiError
from corewise._server.http.routes import Admission
from corewise._server.pool import SERVICES, LoadedStatus, ModelPool, single_model
from corewise._server.residency import Loadable, Residency, in_background
from corewise._server.service import Service, ServiceOptions
from corewise._stats import format_count

DEFAULT_SHARE = 0.9
"""Of the memory that is available at the start, for a server that is given no budget."""
RETRY_LOAD_S = 10.0
"""A model that failed to load is refused for so long, or each request for it could unload the others."""
RESCAN_S = 1.0
"""Requests for a model that is in memory look at the disk no more often than this."""
_MAX_DOWNLOADS = 4
_MAX_NAMED = 20

_log = logging.getLogger("corewise")


class PoolConfig(NamedTuple):
    """As JSON can hold it."""

    named: Mapping[str, str]
    """Models by their served names. With none, every model on disk is served."""
    budget_bytes: int | None = None
    keep_alive_s: float = 300.0
    allows_download: bool = False


class OnDemandPool(ModelPool):
    def __init__(self, pool: PoolConfig, config: EngineConfig, options: ServiceOptions, log: Log) -> None:
        """`config` stands for every model. Those that are named are checked and downloaded now."""
        super().__init__()
        placement = place(detect_topology(), cores=config.cores, numa=config.numa, threads=config.threads)
        self.budget_bytes = pool.budget_bytes or int(DEFAULT_SHARE * placement.topology.memory_bytes)
        if self.budget_bytes > (available_bytes := placement.topology.memory_bytes):
            _log.warning(
                f"--max-memory allows {format_bytes(self.budget_bytes)}, but {format_bytes(available_bytes)} "
                "is available. Models are sized for the first, so some may fail to load."
            )
        self.catalog = Catalog(pool.named, config, self.budget_bytes)
        self._options, self._allows_download, self._log = options, pool.allows_download, log
        self._residency: Residency[Service] = Residency(
            int(self.budget_bytes - INTERPRETER_BYTES),
            pool.keep_alive_s,
            self._prepare,
            self._note_failure,
            log,
        )
        self._max_waiting = options.max_queue + config.limits.max_sequences
        self._as_loaded: dict[str, ServedModel] = {}
        self._failures: dict[str, tuple[float, str]] = {}  # when, and what clients are told
        self._scanning, self._scanned_at = asyncio.Lock(), -math.inf
        self._downloads: dict[str, asyncio.Task[None]] = {}
        self._downloaders = Admission(self._max_waiting, "requests for downloads")
        self._loads = self.metrics.counter("model_loads", "Attempts to load a model.", "model", "outcome")
        self.metrics.registry.register(_ResidencyCollector(self._residency))
        models = format_count(len(self.catalog.models), "model")
        log(f"Loading {models} on demand, within {format_bytes(self.budget_bytes)} of memory.")

    async def served(self) -> list[ServedModel]:
        await self._scan()
        return list(self.catalog.models.values())

    async def find(self, name: str | None) -> ServedModel:
        if not name:
            return await self._only(object)
        if model := await self._look_up(name):
            return model
        too_large = self.catalog.too_large
        if reason := too_large.get(known_name(name, too_large) or ""):
            raise _load_failure(reason)
        message = f"There is no model {name!r:.100} here. {_offer(list(self.catalog.models))}"
        raise ApiError(message, status=404, code="model_not_found", param="model")

    def loaded(self) -> list[LoadedStatus]:
        now, statuses = time.time(), []
        for name, resident in self._residency.residents.items():
            used_at = now if resident.requests else now - (time.monotonic() - resident.used_at)
            # A keep-alive of centuries means for ever, and no calendar could show its end.
            expires_at = used_at + resident.keep_alive_s if resident.keep_alive_s < 3e9 else None
            facts = resident.size_bytes, resident.model.context, resident.requests, used_at, expires_at
            statuses.append(LoadedStatus(self._as_loaded[name], *facts))
        return statuses

    def warm_names(self) -> list[str]:
        return [*self._residency.residents, *self._residency.loading]

    async def pull(self, name: str) -> ServedModel:
        if not self._allows_download:
            return await super().pull(name)
        if not await self._look_up(name) and (link := download_link(name)):
            if link not in self._downloads:
                if len(self._downloads) >= _MAX_DOWNLOADS:
                    message = "The server is downloading other models. Try again later."
                    raise ApiError(
                        message, status=429, code="rate_limit_exceeded", headers={"retry-after": "10"}
                    )
                task = self._downloads[link] = asyncio.create_task(self._download(link))
                task.add_done_callback(lambda _: task.cancelled() or task.exception())  # all may have hung up
            with self._downloaders.holding(1):
                await asyncio.shield(self._downloads[link])
        return await self.find(name)

    async def unload(self, name: str | None) -> None:
        self._residency.expire((await self.find(name)).name)

    def check(self) -> None:
        """A model whose engine has failed is unloaded, and loaded afresh for the next request."""

    def is_stuck(self) -> bool:
        return super().is_stuck() and not self._residency.is_converting

    def close(self) -> None:
        self._residency.close()

    async def _choose(self, name: str | None, service: type[Service]) -> ServedModel:
        if not name:
            return await self._only(service)
        return await (self.pull if self._allows_download else self.find)(name)

    async def _only(self, service: type) -> ServedModel:
        """Where a request could mean only one model, it need not name it."""
        models = [model for model in await self.served() if issubclass(SERVICES[model.kind], service)]
        if len(models) != 1:
            message = f"model is required. {_offer([model.name for model in models])}"
            raise ApiError(message, code="missing_required_parameter", param="model")
        return models[0]

    async def _look_up(self, name: str) -> ServedModel | None:
        model = self.catalog.find(name)
        is_loaded = model is not None and model.name in self._residency.residents
        if not is_loaded or time.perf_counter() - self._scanned_at >= RESCAN_S:
            await self._scan()
            model = self.catalog.find(name)
        return model

    async def _scan(self) -> None:
        """All who wait through one scan share the next."""
        asked_at = time.perf_counter()
        if not self.catalog.is_fixed:
            await asyncio.shield(self._scan_since(asked_at))

    async def _scan_since(self, asked_at: float) -> None:
        async with self._scanning:
            if self._scanned_at < asked_at:
                self._scanned_at = time.perf_counter()
                await in_background(self.catalog.scan)
                self._retire_outdated()

    def _retire_outdated(self) -> None:
        for name in list(self._residency.residents):
            if (model := self.catalog.models.get(name)) is None:
                self._residency.retire(name, "its files have gone")
            elif model.digest != self._as_loaded[name].digest:
                self._residency.retire(name, "its files have changed")

    async def _download(self, link: str) -> None:
        self._log(f"Downloading {link}.")
        try:
            await in_background(lambda: self.catalog.download(link))
        except MemoryShortage as error:
            raise _load_failure(str(error)) from None
        except CorewiseError as error:
            _log.warning(str(error))
            message = "That model cannot be downloaded, or cannot run here. The server's log has the cause."
            raise ApiError(message, status=404, code="model_not_found", param="model") from None
        finally:
            del self._downloads[link]

    def _holding(
        self, model: ServedModel, keep_alive_s: float | None
    ) -> AbstractAsyncContextManager[Service]:
        failed_at, message = self._failures.get(model.name, (-math.inf, ""))
        if time.monotonic() - failed_at < RETRY_LOAD_S:
            raise _load_failure(message)
        if (waiting := len(self._residency.waiting.get(model.name, ()))) >= self._max_waiting:
            message = (
                f"The server is full: {waiting:,} requests are waiting for this model. Try again shortly."
            )
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"})
        return self._residency.holding(model.name, keep_alive_s)

    def _note_failure(self, name: str, error: Exception) -> ApiError:
        """Most causes name a path, so clients are not told them."""
        self._loads.labels(name, "failed").inc()
        is_expected = isinstance(error, CorewiseError)
        _log.error(f"{name} cannot be loaded. {error}", exc_info=None if is_expected else error)
        reason = "The machine has too little free memory." * isinstance(error, MemoryShortage)
        message = f"{name} cannot be loaded. {reason or 'The log of the server has the cause.'}"
        self._failures[name] = time.monotonic(), message
        return _load_failure(message)

    def _prepare(self, name: str) -> Loadable[Service]:
        """Its files may have changed since they were listed, so it is sized again."""
        if (model := self.catalog.models.get(name)) is None:
            raise CorewiseError("Its files have been removed.")
        opened = model.reopen()
        if opened.kind != model.kind:
            raise CorewiseError("It has been replaced by a model of another kind.")
        plan = opened.plan(name, self.budget_bytes)

        def load() -> Service:
            service: Service = SERVICES[opened.kind](
                opened.load(plan.config), name, self.metrics, self._options
            )
            self._as_loaded[name] = model
            self._loads.labels(name, "loaded").inc()
            return service

        return Loadable(plan.resident_bytes, plan.loading_bytes, load)

    def _services(self) -> list[Service]:
        return [resident.model for resident in self._residency.residents.values()]


def open_pool(
    pool: PoolConfig | None, config: EngineConfig, name: str, options: ServiceOptions, log: Log
) -> AbstractContextManager[ModelPool]:
    """Without a `pool`, the config's model is loaded now, and served as `name`."""
    if config.prompt_cache:
        private_folder(Path(config.prompt_cache))  # a bad folder is refused before any download
    return closing(OnDemandPool(pool, config, options, log)) if pool else single_model(config, name, options)


def _offer(names: list[str]) -> str:
    if not names:
        return "This server has none that would do. Its operator can add one with `corewise pull`."
    more = ", or another that /v1/models lists" * (len(names) > _MAX_NAMED)
    return f"Ask for one of {', '.join(map(repr, names[:_MAX_NAMED]))}{more}."


def _load_failure(message: str) -> ApiError:
    """The header keeps OpenAI's and Anthropic's clients from repeating the request at once."""
    return ApiError(message, status=500, code="model_load_failed", headers={"x-should-retry": "false"})


class _ResidencyCollector(Collector):
    def __init__(self, residency: Residency[Service]) -> None:
        self._residency = residency

    def collect(self) -> Iterator[Metric]:
        residency = self._residency
        sizes = GaugeMetricFamily(
            "corewise_model_memory_bytes", "The most that a loaded model takes.", labels=["model"]
        )
        for name, resident in residency.residents.items():
            sizes.add_metric([name], resident.size_bytes)
        waiting = GaugeMetricFamily(
            "corewise_model_waiting_requests", "Those that wait for a load.", labels=["model"]
        )
        for name, queue in residency.waiting.items():
            waiting.add_metric([name], len(queue))
        yield from (sizes, waiting)
