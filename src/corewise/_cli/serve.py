"""`corewise serve`: all that can be refused is refused before the model loads."""

import os
from functools import partial
from typing import Annotated

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import option, with_flag_groups
from corewise._cli.model_flags import ModelFlags
from corewise._errors import CorewiseError

_KEYS_VARIABLE = "COREWISE_API_KEY"

_server = partial(option, "Server")


@with_flag_groups
def serve(
    *,
    flags: ModelFlags,
    host: Annotated[str, _server("ADDRESS", "Where to listen. By default 127.0.0.1.")] = "127.0.0.1",
    port: Annotated[int, _server("N", "By default 8000. 0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, _server("KEY", f"Repeatable. By default those in {_KEYS_VARIABLE}, if it is set.")
    ] = None,
    served_model_name: Annotated[str | None, _server("NAME", "What clients call the model.")] = None,
    allow_host: Annotated[list[str] | None, _server("NAME", "Also answer to this Host. Repeatable.")] = None,
    allow_origin: Annotated[
        list[str] | None, _server("ORIGIN", "Let pages from here call the server. Repeatable.")
    ] = None,
    max_queue: Annotated[int, _server("N", "How many samples may wait their turn. By default 256.")] = 256,
) -> None:
    """Serve a model over OpenAI's API, with a chat page at `/`."""
    from corewise import _server as server
    from corewise._text import check_unicode
    from corewise._web import Access

    flags.check()
    check.integer("--port", port, 0, 65_535)
    check.integer("--max-queue", max_queue, 0)
    name = flags.model if served_model_name is None else served_model_name
    if served_model_name == "":
        raise check.refusal("--served-model-name", name, "a name")
    check_unicode(name, "The model's name")
    access = Access(host, keys=api_key or _keys(), hosts=allow_host or (), origins=allow_origin or ())
    if warning := access.warning():
        terminal.note(f"warning: {warning}")

    with server.bind(host, port) as listener, flags.load() as llm:
        app = server.create_app(server.Service(llm, name, max_queue=max_queue), access, log=terminal.note)
        url = server.listen(listener)
        server.run(app, listener, on_ready=partial(terminal.note, f"Serving {name} at {url}"))


def _keys() -> list[str]:
    if (keys := os.environ.get(_KEYS_VARIABLE)) is None:
        return []
    if not keys.strip():
        raise CorewiseError(f"{_KEYS_VARIABLE} is set but empty. Put a key in it, or unset it.")
    return keys.split(",")
