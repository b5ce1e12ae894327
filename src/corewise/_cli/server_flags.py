"""Where a server listens and whom it lets in, for every command that serves a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import option
from corewise._errors import EngineError

if TYPE_CHECKING:
    from corewise._web import Access
    from corewise._web.listening import HttpServer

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
        from corewise._web import listening
        from corewise._web.routes import served_name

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
        from corewise._web import Access, environment_keys

        keys = self.api_key or environment_keys()
        access = Access(self.host, keys=keys, hosts=self.allow_host or (), origins=self.allow_origin or ())
        if warning := access.warning():
            terminal.note(f"warning: {warning}")
        return access
