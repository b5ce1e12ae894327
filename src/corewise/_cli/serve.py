"""`corewise serve`. All that can be refused is refused before the model loads."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import EngineFlags, flags_of, option, with_flag_groups
from corewise._engine.config import EngineConfig
from corewise._engine.request_options import REQUEST_OPTIONS, SAMPLING, check_options
from corewise._errors import CorewiseError, EngineError

if TYPE_CHECKING:
    from corewise._server.http import Access
    from corewise._server.http.listening import HttpServer
    from corewise._server.on_demand import PoolConfig

FAILED = 1
"""The status of a server that can no longer serve, through no mistake of its user."""
MAX_INSTANCES = 256

_OF_ONE_MODEL = ("revision", "template", "lora", "mmproj", "draft")
_UNITS_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}

_server, _on_demand = partial(option, "Server"), partial(option, "Loading on demand")


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, _server("ADDRESS", "Where to listen. By default 127.0.0.1.")] = "127.0.0.1"
    port: Annotated[int, _server("N", "By default 8000. 0 takes any free one.")] = 8000
    api_key: Annotated[
        list[str] | None, _server("KEY", "Repeatable. By default those in COREWISE_API_KEY, if it is set.")
    ] = None
    served_model_name: Annotated[
        list[str] | None, _server("NAME", "What clients call the model. One for each model.")
    ] = None
    allow_host: Annotated[list[str] | None, _server("NAME", "Also answer to this Host. Repeatable.")] = None
    allow_origin: Annotated[
        list[str] | None, _server("ORIGIN", "Let pages from here call the server. Repeatable.")
    ] = None
    max_queue: Annotated[int, _server("N", "How many samples may wait their turn. By default 256.")] = 256

    def names(self, models: Sequence[str]) -> list[str]:
        from corewise._server.http.routes import served_name

        given: Sequence[str | None] = self.served_model_name or [None] * len(models)
        if len(given) != len(models):
            raise CorewiseError("Give one --served-model-name for each model that you name, or none.")
        names = [served_name("--served-model-name", *pair) for pair in zip(given, models, strict=True)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise CorewiseError(
                f"Two models would be served as {twice}. Drop one, or set --served-model-name."
            )
        return names

    def run(self, model: str, start: Callable[[str, "Access"], AbstractContextManager["HttpServer"]]) -> None:
        """`start(name, access)` loads the model."""
        (name,) = self.names([model])
        self.serve(name, partial(start, name))

    def serve(self, title: str, start: Callable[["Access"], AbstractContextManager["HttpServer"]]) -> None:
        """Serves until told to stop. `start` is called once the port is ours."""
        from corewise._server.http import listening

        check.integer("--port", self.port, 0, 65_535)
        check.integer("--max-queue", self.max_queue, 0)
        access = self._access()
        with listening.bind(self.host, self.port) as listener, start(access) as server:
            url = listening.listen(listener)
            try:
                listening.run(server, listener, on_ready=partial(terminal.note, f"Serving {title} at {url}"))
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


@dataclass(frozen=True)
class PoolFlags:
    max_memory: Annotated[
        str | None,
        _on_demand("SIZE", "For the server and all its models. By default 90% of what is available."),
    ] = None
    keep_alive: Annotated[
        str | None,
        _on_demand("TIME", "How long an idle model stays, such as 30s, 2h or forever. By default 5m."),
    ] = None
    allow_download: Annotated[
        bool, _on_demand(None, "Let a request fetch a model from the hub. Name no model.", "--allow-download")
    ] = False

    def check(self, named: dict[str, str], config: EngineConfig) -> "PoolConfig | None":
        """None for one model that stays loaded."""
        if len(named) == 1 and self == PoolFlags():
            return None
        from corewise._server.on_demand import PoolConfig

        if config.layout:
            raise CorewiseError(
                "A model on ranks cannot be loaded on demand. Name one model, and drop the flags for that."
            )
        if named and self.allow_download:
            raise CorewiseError(
                "--allow-download adds to the models on disk, and those are served only if you name none."
            )
        given = config.as_dict() | ({"draft": None} if config.draft in ("auto", "off") else {})
        if len(named) != 1 and (flag := next((name for name in _OF_ONE_MODEL if given.get(name)), None)):
            raise CorewiseError(f"--{flag} belongs to one model. Name only that model, or drop the flag.")
        budget_bytes = None if self.max_memory is None else check.size("--max-memory", self.max_memory)
        pool = PoolConfig(named, budget_bytes, allows_download=self.allow_download)
        return pool if self.keep_alive is None else pool._replace(keep_alive_s=_keep_alive_s(self.keep_alive))


_DefaultFlags: Any = flags_of(
    {
        name: declared._replace(group="Sampling, where a request does not say")
        for name, declared in REQUEST_OPTIONS.items()
        if (declared.group == SAMPLING and name != "logit_bias") or name == "max_tokens"
    }
)


@with_flag_groups
def serve(
    *,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...",
            help="Hub ids, folders, GGUF files or corewise files. With none, every model on this machine.",
        ),
    ] = None,
    server: ServerFlags,
    instances: Annotated[
        str | None,
        option("Server", "auto|N", "Run N processes, each with the models. auto is one per NUMA node."),
    ] = None,
    truncate: Annotated[
        bool,
        _server(
            None,
            "Cut texts that are too long to embed or rerank, where a request does not say.",
            "--truncate",
        ),
    ] = False,
    on_demand: PoolFlags,
    sampling: _DefaultFlags,
    flags: EngineFlags,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs, with a chat page at `/`.

    One model is loaded at the start, and stays. Several are loaded on demand, as is one with a flag for that.
    """
    models = models or []
    config = EngineConfig(models[0] if len(models) == 1 else "", **flags.arguments())
    defaults = {name: value for name, value in asdict(sampling).items() if value is not None}
    check_options(defaults, {}, vocab_size=1)
    names = server.names(models)
    pool = on_demand.check(dict(zip(names, models, strict=True)), config)
    from corewise._server.service import ServiceOptions

    start: Callable[..., AbstractContextManager[HttpServer]]
    if instances is None:
        from corewise._server.app import single_server

        start = partial(single_server, config)
    else:
        from corewise._server.replicas import replicated_server

        start = partial(replicated_server, config, _count(instances))
    title, options = (
        ", ".join(names) or "the models on this machine",
        ServiceOptions(server.max_queue, defaults, truncate),
    )
    server.serve(title, partial(start, title, pool=pool, options=options, log=terminal.note))


def _keep_alive_s(text: str) -> float:
    """Ollama spells for ever as -1."""
    if text in ("forever", "-1"):
        return math.inf
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|m|min|h|)", text):
        return float(match[1]) * _UNITS_S[match[2]]
    raise check.invalid("--keep-alive", text, "a time such as 30s, 5m or 2h, or 0, or forever")


def _count(instances: str) -> int | str:
    if instances == "auto":
        return instances
    if instances.isdecimal() and len(instances) < 10 and 1 <= int(instances) <= MAX_INSTANCES:
        return int(instances)
    raise check.invalid("--instances", instances, f"auto or a whole number from 1 to {MAX_INSTANCES}")
