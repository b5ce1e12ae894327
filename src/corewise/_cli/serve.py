"""`corewise serve`. All that can be refused is refused before the model loads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import ModelFlags, option, with_flag_groups
from corewise._errors import EngineError

if TYPE_CHECKING:
    from corewise._server.http import Access
    from corewise._server.http.listening import HttpServer
if TYPE_CHECKING:
    from corewise._server.http import Access
    from corewise._server.http.listening import HttpServer

FAILED = 1
"""The status of a server that can no longer serve, through no mistake of its user."""

_server = partial(option, "Server")


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, _server("ADDRESS", "Where to listen. By default 127.0.0.1.")] = "127.0.0.1"
    port: Annotated[int, _server("N", "By default 8000. 0 takes any free one.")] = 8000
    api_key: Annotated[
        list[str] | None, _server("KEY", "Repeatable. By default those in COREWISE_API_KEY, if it is set.")
    ] = None
    served_model_name: Annotated[str | None, _server("NAME", "What clients call the model.")] = None
    allow_host: Annotated[list[str] | None, _server("NAME", "Also answer to this Host. Repeatable.")] = None
    allow_origin: Annotated[
        list[str] | None, _server("ORIGIN", "Let pages from here call the server. Repeatable.")
    ] = None
    max_queue: Annotated[int, _server("N", "How many samples may wait their turn. By default 256.")] = 256

    def run(self, model: str, start: Callable[[str, "Access"], AbstractContextManager["HttpServer"]]) -> None:
        """Serves until told to stop. `start(name, access)` loads the model, once the port is ours."""
        from corewise._server.http import listening
        from corewise._server.http.routes import served_name

        check.integer("--port", self.port, 0, 65_535)
        check.integer("--max-queue", self.max_queue, 0)
        name = served_name("--served-model-name", self.served_model_name, model)
        access = self._access()
        with listening.bind(self.host, self.port) as listener, start(name, access) as server:
            url = listening.listen(listener)
            try:
                listening.run(server, listener, on_ready=partial(terminal.note, f"Serving {name} at {url}"))
            except EngineError as error:
                terminal.note(f"error: {error}")
                raise typer.Exit(FAILED) from None

    def _access(self) -> "Access":
        from corewise._server.http import Access, environment_keys

        keys = self.api_key or environment_keys()
        access = Access(self.host, keys=keys, hosts=self.allow_host or (), origins=self.allow_origin or ())
        if warning := access.warning():
            terminal.note(f"warning: {warning}")
        return access


MAX_INSTANCES = 256


@with_flag_groups
def serve(
    *,
    flags: ModelFlags,
    server: ServerFlags,
    instances: Annotated[
        str | None,
        option("Server", "auto|N", "Run N processes, each with the model. auto is one per NUMA node."),
    ] = None,
) -> None:
    """Serve a model over OpenAI's API, with a chat page at `/`."""
    flags.check()
    if instances is None:
        server.run(flags.model, partial(_alone, flags, server.max_queue))
    else:
        server.run(flags.model, partial(_behind_a_front, flags, _count(instances), server.max_queue))


@contextmanager
def _alone(flags: ModelFlags, max_queue: int, name: str, access: "Access") -> Iterator["HttpServer"]:
    from corewise._engine.api.model import LoadedModel
    from corewise._server.app import create_app
    from corewise._server.http.listening import HttpServer
    from corewise._server.openai.service import GenerationService

    with LoadedModel(flags.check()) as model:
        service = GenerationService(model, name, max_queue=max_queue)
        yield HttpServer(create_app(service, access, log=terminal.note), service.check)


@contextmanager
def _behind_a_front(
    flags: ModelFlags, count: int | str, max_queue: int, name: str, access: "Access"
) -> Iterator["HttpServer"]:
    from corewise._server.http.listening import HttpServer, connection_limit
    from corewise._server.replicas import Supervisor, create_front, plan_instances

    orders = plan_instances(flags.arguments(), count, name=name, max_queue=max_queue)
    # A request also has a socket to its instance. Each instance has two pipes, and two probes at a time.
    max_connections = connection_limit(files_per_connection=2, reserved_files=4 * len(orders))
    with Supervisor(orders, log=terminal.note) as supervisor:
        for index, (order, pid) in enumerate(zip(orders, supervisor.pids, strict=True)):
            terminal.note(f"Instance {index} is process {pid}: {order.place}")
        front = create_front(supervisor, access, log=terminal.note, by_prefix=flags.check().prefix_cache)
        yield HttpServer(front, supervisor.check, on_stop=supervisor.retire, max_connections=max_connections)


def _count(instances: str) -> int | str:
    if instances == "auto":
        return instances
    if instances.isdecimal() and len(instances) < 10 and 1 <= int(instances) <= MAX_INSTANCES:
        return int(instances)
    raise check.invalid("--instances", instances, f"auto or a whole number from 1 to {MAX_INSTANCES}")
