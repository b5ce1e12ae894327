"""The application as a replica, which Ray Serve starts, routes to and restarts."""

import asyncio
import logging
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from corewise._engine.api.loading import within_memory
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError, EngineError
from corewise._server.app import create_app
from corewise._server.http import Access, App
from corewise._server.http.asgi import Message, Receive, Scope, Send
from corewise._server.http.listening import limit_gil_holds
from corewise._server.pool import ModelPool


class Replica:
    def __init__(self, config: EngineConfig, name: str, max_queue: int, access: Access) -> None:
        import ray

        context: Any = ray.get_runtime_context()
        reserved, threads = context.get_assigned_resources(), config.threads
        if (cpus := reserved.get("CPU", 0)) < threads:
            raise CorewiseError(
                f"A replica has {threads} threads, but Ray has reserved {cpus:g} CPUs for it. "
                f"Set num_cpus to {threads} in ray_actor_options."
            )
        if memory_bytes := reserved.get("memory"):
            config = within_memory(config, int(memory_bytes), "each replica")
        self._models = models = ModelPool.holding(LoadedModel(config), name, max_queue=max_queue)
        self._app = create_app(models, access, log=logging.getLogger("ray.serve").info)
        limit_gil_holds()

    async def __call__(self, request: Request) -> Response:
        return AsgiResponse(self._app)

    async def check_health(self) -> None:
        self._models.service.check()
        if self._models.is_stuck():
            raise EngineError("The engine has requests, and has not run since the last health check.")


class AsgiResponse(Response):
    """Ray calls a response as it would an application, so this gives ours the request untouched."""

    def __init__(self, app: App) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ray tells of a hang-up by cancelling. The application is told as ASGI would, and ends in order."""
        messages: asyncio.Queue[Message] = asyncio.Queue(1)
        reading = asyncio.create_task(_read(receive, messages))
        answering = asyncio.ensure_future(self._app(_unprefixed(scope), messages.get, send))
        try:
            await asyncio.shield(answering)
        except asyncio.CancelledError:
            reading.cancel()
            if not messages.empty():
                messages.get_nowait()
            messages.put_nowait({"type": "http.disconnect"})
            await answering
            raise
        finally:
            reading.cancel()


async def _read(receive: Receive, messages: asyncio.Queue[Message]) -> None:
    while (message := await receive())["type"] == "http.request":
        await messages.put(message)
    await messages.put(message)


def _unprefixed(scope: Scope) -> Scope:
    """Without the application's `route_prefix`, since the guards and the page go by whole paths."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return {**scope, "path": path or "/", "root_path": ""}
