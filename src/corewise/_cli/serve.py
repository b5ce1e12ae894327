"""`corewise serve`. All that can be refused is refused before the model loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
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

FAILED = 1
"""The status of a server that can no longer serve, through no mistake of its user."""
MAX_INSTANCES = 256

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


@with_flag_groups
def serve(
    *,
    server: ServerFlags,
    instances: Annotated[
        str | None,
        option("Server", "auto|N", "Run N processes, each with the model. auto is one per NUMA node."),
    ] = None,
    flags: ModelFlags,
) -> None:
    """Serve a model over OpenAI's API, with a chat page at `/`."""
    config = flags.check()
    start: Callable[..., AbstractContextManager[HttpServer]]
    if instances is None:
        from corewise._server.app import single_server

        start = partial(single_server, config)
    else:
        from corewise._server.replicas import replicated_server

        start = partial(replicated_server, config, _count(instances))
    server.run(flags.model, partial(start, max_queue=server.max_queue, log=terminal.note))


def _count(instances: str) -> int | str:
    if instances == "auto":
        return instances
    if instances.isdecimal() and len(instances) < 10 and 1 <= int(instances) <= MAX_INSTANCES:
        return int(instances)
    raise check.invalid("--instances", instances, f"auto or a whole number from 1 to {MAX_INSTANCES}")
