"""`corewise ps`."""

import math
import time
from typing import Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import JsonFlag
from corewise._errors import CorewiseError, format_bytes
from corewise._files import json_line

_TIMEOUT_S = 15


def ps(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The server's.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="By default the first in COREWISE_API_KEY.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the models that a server has in memory."""
    models = _loaded(url if "://" in url else f"http://{url}", api_key)
    if as_json:
        terminal.write(json_line({"models": models}))
    elif models:
        heading = ("MODEL", "FORMAT", "MEMORY", "CONTEXT", "REQUESTS", "UNLOADS", "INSTANCE")
        columns = len(heading) - ("instance" not in models[0])
        terminal.write_table([row[:columns] for row in (heading, *map(_row, models))])
    else:
        terminal.note("No model is loaded. The server loads one when a request names it.")


def _loaded(url: str, api_key: str | None) -> list[dict[str, Any]]:
    import httpx2

    from corewise._server.http import Access, environment_keys

    keys = [api_key] if api_key else environment_keys()[:1]
    Access(keys=keys)  # refuses what no header could hold, and does not repeat it
    headers = {"authorization": f"Bearer {keys[0].strip()}"} if keys else {}
    address = f"{url.rstrip('/').removesuffix('/v1')}/ps"
    try:
        response = httpx2.get(address, headers=headers, timeout=_TIMEOUT_S, trust_env=False)
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise CorewiseError(
            f"No server answers at {url} ({error}). Start one with `corewise serve`, or give its --url."
        ) from None
    if response.status_code == 401:
        raise CorewiseError(f"The server at {url} wants one of its keys. Set --api-key or COREWISE_API_KEY.")
    try:
        models: list[dict[str, Any]] = response.json()["models"]
        for model in models:
            _row(model)
    except (ValueError, LookupError, TypeError, OverflowError):
        raise CorewiseError(
            f"{address} answers {response.status_code}, and not as a corewise server would. Check the --url."
        ) from None
    return models


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    if model["expires_at"] is None:
        unloads = "not when idle"
    else:
        left_s = max(0, math.ceil(model["expires_at"] - time.time()))
        unloads = f"in {left_s} s" if left_s < 120 else f"in {round(left_s / 60):,} min"
    sizes = format_bytes(model["memory_bytes"]), f"{model['context']:,}", f"{model['requests']:,}"
    return str(model["name"]), str(model["format"]), *sizes, unloads, str(model.get("instance"))
