"""The application on the public port. It has the guards, the page, `/health` and `/metrics`."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response

from corewise._engine.config import EngineConfig
from corewise._server.app import guarded, route_paths
from corewise._server.http import Access, App
from corewise._server.http.access_log import HUNG_UP, AccessLog, Log, ProcessMetrics
from corewise._server.http.asgi import Receive, Scope, Send, dumps, while_connected
from corewise._server.http.body import scan
from corewise._server.http.listening import HttpServer, connection_limit
from corewise._server.on_demand import PoolConfig
from corewise._server.replicas.forwarding import ForwardedRequest, InstancePool, no_instance
from corewise._server.replicas.link import InstanceHandle
from corewise._server.replicas.listings import JOINS
from corewise._server.replicas.routing import Hints, Router, hints_of
from corewise._server.replicas.supervisor import Supervisor, plan_instances
from corewise._server.service import ServiceOptions


@contextmanager
def replicated_server(
    config: EngineConfig,
    count: int | str,
    name: str,
    access: Access,
    *,
    pool: PoolConfig | None,
    options: ServiceOptions,
    log: Log,
) -> Iterator[HttpServer]:
    """Starts the instances, and gives the server of their front."""
    configs = plan_instances(config.as_dict(), count, name=name, options=options, pool=pool)
    # A request also has a socket to its instance. Each instance has two pipes, and a probe for each path.
    max_connections = connection_limit(files_per_connection=2, reserved_files=(4 + len(JOINS)) * len(configs))
    with Supervisor(configs, log=log) as supervisor:
        for index, (each, pid) in enumerate(zip(configs, supervisor.pids, strict=True)):
            log(f"Instance {index} is process {pid}: {each.placement}")
        front = create_front(supervisor, access, log=log, by_prefix=config.prefix_cache, by_model=bool(pool))
        yield HttpServer(front, supervisor.check, on_stop=supervisor.retire, max_connections=max_connections)


def create_front(
    pool: InstancePool, access: Access, *, log: Log, by_prefix: bool = True, by_model: bool = False
) -> App:
    """Without `by_prefix`, as for instances that cache none, requests go by load alone."""
    front = _Front(pool, partial(hints_of, by_prefix=by_prefix, by_model=by_model))
    return AccessLog(guarded(front, access), front.metrics, log)


class _Front:
    def __init__(self, pool: InstancePool, read_hints: Callable[..., Hints]) -> None:
        self.metrics = ProcessMetrics(route_paths())
        meaning = "Requests that an instance lost before it had begun to answer."
        self._retries = self.metrics.counter("retries", meaning)
        self._pool, self._read_hints = pool, read_hints
        self._router: Router[InstanceHandle] = Router()
        self._probes: dict[str, asyncio.Task[list[str | None]]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match scope["method"], scope["path"]:
            case "GET" | "HEAD", "/health":
                await (await self._health())(scope, receive, send)
            case "GET" | "HEAD", "/metrics":
                await (await self._metrics())(scope, receive, send)
            case "GET" | "HEAD", path if path in JOINS and (joined := await self._joined(path)):
                await joined(scope, receive, send)
            case _:
                await self._forward(scope, receive, send)

    async def _health(self) -> Response:
        """The server is of use, and so not to be restarted, while any instance is."""
        answers = await self._probe("/health")
        if not (healthy := sum(answer is not None for answer in answers)):
            return no_instance().response()
        status = "ok" if healthy == len(answers) else "degraded"
        return JSONResponse({"status": status, "instances": len(answers), "healthy": healthy})

    async def _metrics(self) -> Response:
        pages = await self._probe("/metrics")
        page = merged(generate_latest(self.metrics.registry), pages, self._pool.restarts)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _joined(self, path: str) -> Response | None:
        """None if no instance answers in time. The request then waits for one, as any other does."""
        answers = {index: json.loads(page) for index, page in enumerate(await self._probe(path)) if page}
        return Response(dumps(JOINS[path](answers)), media_type="application/json") if answers else None

    async def _probe(self, path: str) -> list[str | None]:
        """Each instance's answer, in order. Callers share a probe, so many cannot use up the sockets."""
        if path not in self._probes or self._probes[path].done():
            self._probes[path] = asyncio.create_task(self._probe_all(path))
        return await asyncio.shield(self._probes[path])

    async def _probe_all(self, path: str) -> list[str | None]:
        ready = self._pool.ready()
        answers = await asyncio.gather(*(instance.probe(path) for instance in ready))
        by_index = {instance.index: answer for instance, answer in zip(ready, answers, strict=True)}
        return [by_index.get(index) for index in range(len(self._pool.restarts))]

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A hang-up cancels the forwarding, which closes its connection, which stops the instance's work."""
        body = (await receive())["body"]
        tenant = scope["state"]["key_id"]
        hints = await scan(partial(self._read_hints, path=scope["path"], tenant=tenant), body)
        forwarded = ForwardedRequest(self._pool, self._router, scope, body, send)
        if not await while_connected(forwarded.run(hints), receive):
            scope["state"]["entry"].status = HUNG_UP
        self._retries.inc(forwarded.was_lost)


LABEL = "instance_id"
"""Not `instance`, which Prometheus gives to the address that it scrapes."""


def merged(front: bytes, instances: list[str | None], restarts: list[int]) -> bytes:
    """Series stay apart, since a sum of counters would fall when an instance is restarted.

    `instances` has each one's page, or None if it gave none.
    """
    up = GaugeMetricFamily("corewise_instance_up", "Whether the instance answers.", labels=[LABEL])
    restarted = CounterMetricFamily("corewise_instance_restarts", "Starts after the first.", labels=[LABEL])
    pages = {"front": front.decode()}
    for index, (page, count) in enumerate(zip(instances, restarts, strict=True)):
        up.add_metric([str(index)], page is not None)
        restarted.add_metric([str(index)], count)
        pages[str(index)] = page or ""
    return generate_latest(_Families([up, restarted, *_labelled(pages)]))


def _labelled(pages: Mapping[str, str]) -> Iterable[Metric]:
    """A family may stand only once on a page."""
    families: dict[str, Metric] = {}
    for name, page in pages.items():
        for family in text_string_to_metric_families(page):
            whole = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += (each._replace(labels=each.labels | {LABEL: name}) for each in family.samples)
    return families.values()


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
