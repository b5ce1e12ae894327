"""`corewise pull`, `list` and `rm`."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, flags_of, with_flag_groups
from corewise._engine.config import ENGINE_OPTIONS, EngineConfig
from corewise._errors import format_bytes
from corewise._files import json_line
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._measure.model_inventory import StoredModel

_ConversionFlags: Any = flags_of({name: ENGINE_OPTIONS[name] for name in ("weights", "revision", "threads")})


@dataclass(frozen=True)
class PullFlags(_ConversionFlags):  # type: ignore[misc]
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or link, or a folder to convert.")]


@with_flag_groups
def pull(*, flags: PullFlags, as_json: JsonFlag = False) -> None:
    """Download or update a model, and convert it, so that it loads at once."""
    config = EngineConfig(**{name: value for name, value in asdict(flags).items() if value is not None})
    from corewise._measure.model_inventory import pull_model

    pulled = pull_model(config)
    state = "is ready" if pulled.is_new or not pulled.commit else "is up to date"
    commit = f", at commit {pulled.commit[:7]}" if pulled.commit else ""
    summary = f"{pulled.name} {state}{commit}: {format_bytes(pulled.weight_bytes)} as {pulled.format}.\n"
    terminal.write(json_line(asdict(pulled)) if as_json else summary)


def list_models(
    everything: Annotated[
        bool, typer.Option("--all", help="Also unfinished downloads, and models that corewise cannot run.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the models on this machine, with the space that their files and conversions take."""
    from corewise._measure.model_inventory import stored_models

    found = [_record(model) for model in stored_models().values()]
    records = [each for each in found if everything or each["kind"] or each["formats"]]
    if as_json:
        terminal.write(json_line({"models": records}))
        return
    if records:
        heading = ("MODEL", "KIND", "SOURCE", "FILES", "CONVERTED", "MODIFIED")
        terminal.write_table([heading, *map(_row, records)])
    else:
        terminal.note("There are no models on this machine yet. `corewise pull MODEL` fetches one.")
    if hidden := len(found) - len(records):
        terminal.note(f"--all also shows {format_count(hidden, 'download')} that corewise cannot run.")


def _record(model: "StoredModel") -> dict[str, Any]:
    return {
        "name": model.name,
        "kind": model.kind(),
        "source": model.source,
        "file_bytes": model.file_bytes,
        "converted_bytes": model.converted_bytes,
        "formats": sorted({str(entry.format) for entry in model.conversions}),
        "modified": datetime.fromtimestamp(model.modified_at).astimezone().isoformat(timespec="seconds"),
    }


def _row(record: dict[str, Any]) -> tuple[str, ...]:
    converted = f"{format_bytes(record['converted_bytes'])} ({', '.join(record['formats'])})"
    return (
        record["name"],
        record["kind"] or "-",
        record["source"],
        format_bytes(record["file_bytes"]),
        converted if record["formats"] else "-",
        record["modified"][:16].replace("T", " "),
    )


def remove(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="As `corewise list` or `pull` names it.")],
    as_json: JsonFlag = False,
) -> None:
    """Delete a model's download and its conversions.

    Other programs share the hub's cache, and will download the model again if they need it. Your own folders
    and files, and Ollama's, are never deleted.
    """
    from corewise._measure.model_inventory import remove_model

    removal = remove_model(model)
    if as_json:
        terminal.write(json_line(asdict(removal) | {"kept": [str(path) for path in removal.kept]}))
        return
    downloaded, converted = map(format_bytes, (removal.download_bytes, removal.converted_bytes))
    terminal.write(f"{removal.name}: deleted {downloaded} of downloads and {converted} of conversions.\n")
    for path in removal.kept:
        terminal.note(f"Kept {path}, which is no download of corewise's.")
