"""The server as a Ray Serve application, for replicas across a cluster. docs/scaling.md is the guide."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_type_hints

from pydantic import TypeAdapter

from corewise import _checks as check
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._server.http import Access, environment_keys
from corewise._server.http.routes import served_name
from corewise._server.replicas.ray import Replica

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]

_LLM_KEYWORDS = {name: hint for name, hint in get_type_hints(EngineConfig).items() if name != "_"}
_OWN_KEYWORDS = {
    "served_model_name": str,
    "max_queue": int,
    "allow_host": list[str],
    "allow_origin": list[str],
    "deployment": dict[str, Any],
}
_DRAIN_S = 300

_log = logging.getLogger("corewise")


def build_app(args: Mapping[str, Any]) -> "Application":
    """For `serve.run`, or as the `import_path` of `serve run` or a config file.

    `args` needs `model`, and `threads`, which is also how many CPUs each replica reserves. It may have the
    other keywords of `LLM`; `served_model_name`, `max_queue`, `allow_host` and `allow_origin`, as for
    `corewise serve`; and `deployment`, a dict of Ray's options such as `num_replicas`.
    The keys are those in COREWISE_API_KEY where this runs. Replicas get only their hashes.
    """
    arguments = _parsed(args)
    own = {name: arguments.pop(name) for name in _OWN_KEYWORDS if name in arguments}
    config = EngineConfig(**arguments)
    name = served_name("served_model_name", own.get("served_model_name"), str(arguments["model"]))
    max_queue = check.integer("max_queue", own.get("max_queue", 256), 0)
    access = _access(own.get("allow_host", []), own.get("allow_origin", []))
    options = _options(
        own.get("deployment", {}), arguments["threads"], config.limits.max_sequences + max_queue
    )
    try:
        from ray import serve
    except ImportError:
        raise CorewiseError("corewise.ray needs Ray Serve. In a clone, run: pip install '.[ray]'") from None
    application: Application = serve.deployment(Replica, **options).bind(config, name, max_queue, access)
    return application


def _parsed(args: Mapping[str, Any]) -> dict[str, Any]:
    known = _LLM_KEYWORDS | _OWN_KEYWORDS
    given = {
        check.choice("Each of args", name, known): _from_text(value, known[name])
        for name, value in args.items()
        if value is not None
    }
    if not given.keys() >= {"model", "threads"}:
        raise CorewiseError("args needs model, and threads: how many cores each replica is to have.")
    if given.get("ranks", 1) != 1 or "nodes" in given:
        raise CorewiseError("A replica is one process on one machine. Leave out ranks and nodes.")
    # By default each would keep to the socket with the most free memory, and all start at once.
    return {"numa": "off", **given}


def _from_text(value: object, annotation: Any) -> object:
    """`serve run` gives every argument as text. It is read as JSON where that suits the keyword."""
    if isinstance(value, str) and annotation is not str:
        with suppress(ValueError):
            parsed = json.loads(value)
            return TypeAdapter(annotation).validate_python(parsed, strict=True)
    return value


def _access(hosts: object, origins: object) -> Access:
    """The address is that of Ray's proxy, which may well be open to the network."""
    keys = environment_keys()
    if not keys:
        _log.warning(
            "COREWISE_API_KEY is not set, so anyone who can reach Ray Serve's port can use the model."
        )
    return Access(
        "0.0.0.0", keys=keys, hosts=_texts("allow_host", hosts), origins=_texts("allow_origin", origins)
    )


def _texts(name: str, value: object) -> list[str]:
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in values):
        raise check.invalid(name, value, "text, or a list of texts")
    return values


def _options(given: object, threads: int, capacity: int) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise check.invalid("deployment", given, "a dict of Ray Serve's deployment options")
    if not isinstance(actor := given.get("ray_actor_options", {}), Mapping):
        raise check.invalid("ray_actor_options", actor, "a dict of Ray's actor options")
    defaults = {
        "name": "corewise",
        # Above the replica's own limit, so that a full one answers 429 and /health does not queue.
        "max_ongoing_requests": 2 * capacity,
        "graceful_shutdown_timeout_s": _DRAIN_S,
        "max_constructor_retry_count": 3,
    }
    return {**defaults, **given, "ray_actor_options": {"num_cpus": threads, **actor}}
