"""`corewise vision serve`: all that can be refused is refused before the model loads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import option, with_flag_groups
from corewise._cli.serve import ServerFlags
from corewise._cli.vision.flags import CnnEngineFlags, CnnModelFlags
from corewise._errors import CorewiseError
from corewise._stats import format_seconds, parse_duration

if TYPE_CHECKING:
    from corewise._server.http import Access
    from corewise._server.http.listening import HttpServer

MAX_WINDOW_S = 10


@with_flag_groups
def serve(
    *,
    model: CnnModelFlags,
    server: ServerFlags,
    engine: CnnEngineFlags,
    window: Annotated[
        str, option("Engine", "TIME", "How long an image waits for its batch to fill. By default 2ms.")
    ] = "2ms",
) -> None:
    """Classify uploaded images over HTTP, in batches."""

    engine.check()
    server.run(model.model, partial(_started, model, engine, _window_s(window), server.max_queue))


@contextmanager
def _started(
    flags: CnnModelFlags, engine: CnnEngineFlags, window_s: float, max_queue: int, name: str, access: "Access"
) -> Iterator["HttpServer"]:
    from corewise._server.cnn.app import create_app
    from corewise._server.cnn.service import ClassifyService
    from corewise._server.http.listening import HttpServer

    model, settings, goal = engine.choose(flags.open())
    model = replace(model, name=name)  # for the errors that clients get
    may_batch = engine.batch is None and goal is None
    with ClassifyService(
        model, settings, window_s=window_s, max_queue=max_queue, may_batch=may_batch
    ) as service:
        origin = f"Tuned for {goal}" if goal else "Settings"
        terminal.note(f"{origin}: {service.settings}, window {format_seconds(window_s)}")
        yield HttpServer(create_app(service, access, log=terminal.note, tuned=goal))


def _window_s(text: str) -> float:
    if re.fullmatch(r"0+(\.0*)?\s*(us|µs|ms|s|min)?", text.strip().lower()):
        return 0.0
    with suppress(CorewiseError):
        if (seconds := parse_duration("--window", text)) <= MAX_WINDOW_S:
            return seconds
    raise check.invalid("--window", text, f"0, or a time of up to {MAX_WINDOW_S}s with its unit, such as 2ms")
