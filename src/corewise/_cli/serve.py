"""`corewise serve`: all that can be refused is refused before the model loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import option, with_flag_groups
from corewise._cli.model_flags import ModelFlags
from corewise._cli.server_flags import ServerFlags

if TYPE_CHECKING:
    from corewise._web import Access
    from corewise._web.listening import HttpServer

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
    from corewise._server import GenerationService, create_app
    from corewise._web.listening import HttpServer

    with flags.load() as llm:
        service = GenerationService(llm, name, max_queue=max_queue)
        yield HttpServer(create_app(service, access, log=terminal.note), service.check)


@contextmanager
def _behind_a_front(
    flags: ModelFlags, count: int | str, max_queue: int, name: str, access: "Access"
) -> Iterator["HttpServer"]:
    from corewise._instances import Supervisor, create_front, plan_instances
    from corewise._web.connections import connection_limit
    from corewise._web.listening import HttpServer

    orders = plan_instances(flags._arguments(), count, name=name, max_queue=max_queue)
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
