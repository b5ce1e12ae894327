"""`corewise cache list` and `corewise cache prune`."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise import _checks as check
from corewise._cache import cache_folder
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag
from corewise._errors import format_bytes
from corewise._files import json_line
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._measure.cache_inventory import CacheEntry

_DAY_S = 86_400

commands = typer.Typer(help="Show or delete converted weights, compiled kernels and measurements.")


@commands.command("list")
def list_entries(as_json: JsonFlag = False) -> None:
    """Show the converted weights, compiled kernels and measurements on disk."""
    from corewise._measure.cache_inventory import find_entries

    entries = find_entries()
    _show(entries, as_json=as_json)
    if not as_json:
        terminal.write(f"{_size(entries)} in {cache_folder()}\n")


@commands.command("prune")
def prune(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Only this model's weights, as `cache list` names it."),
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Only what has not been used for this long.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and keep it.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete all converted weights, compiled kernels and measurements, or some of them.

    With no arguments, everything that `cache list` shows is deleted, except a partial file written to in the
    last 10 minutes. What is needed again is made again, but a stopped `bench` loses its rows, and a CNN
    its tuning. Downloaded models, and files that corewise did not write, are never touched.
    """
    from corewise._measure.cache_inventory import delete_entries, find_unused

    idle_s = 0 if older_than is None else check.number("--older-than", older_than, 0, 1e5) * _DAY_S
    chosen = find_unused(model, idle_s)
    if not dry_run:
        delete_entries(chosen)
    _show(chosen, as_json=as_json, dry_run=dry_run)
    if not as_json:
        terminal.write(f"{'Would free' if dry_run else 'Freed'} {_size(chosen)} in {cache_folder()}\n")


def _show(entries: Sequence["CacheEntry"], *, as_json: bool, **extra: object) -> None:
    """Weights are listed one by one, and each other kind as a total."""
    weights, cnns, kernels, measurements, partials = (
        [entry for entry in entries if entry.kind == kind]
        for kind in ("weights", "cnn", "kernel", "measurement", "partial")
    )
    if as_json:
        report = {
            "folder": str(cache_folder()),
            "weights": [_record(entry) for entry in weights],
            "cnns": {"files": len(cnns), "bytes": _bytes(cnns)},
            "kernels": {"files": len(kernels), "bytes": _bytes(kernels)},
            "measurements": {"files": len(measurements), "bytes": _bytes(measurements)},
            "partial": {"files": len(partials), "bytes": _bytes(partials)},
            "bytes": _bytes(entries),
        }
        terminal.write(json_line(report | extra))
    elif entries:
        groups = [(entry.model or "(damaged)", entry.format or "", [entry]) for entry in weights]
        others = {
            "CNN": cnns,
            "compiled kernel": kernels,
            "measurement": measurements,
            "partial file": partials,
        }
        for noun, group in others.items():
            if group:
                groups.append((f"({format_count(len(group), noun)})", "", group))
        rows = [
            (name, format, _size(group), f"{_time(group[0]):%Y-%m-%d %H:%M}")
            for name, format, group in groups
        ]
        terminal.write_table([("MODEL", "FORMAT", "SIZE", "LAST USED"), *rows])


def _record(entry: "CacheEntry") -> dict[str, Any]:
    return {
        "model": entry.model,
        "format": entry.format,
        "bytes": entry.size_bytes,
        "last_used": _time(entry).isoformat(timespec="seconds"),
        "path": str(entry.path),
    }


def _bytes(entries: Sequence["CacheEntry"]) -> int:
    return sum(entry.size_bytes for entry in entries)


def _size(entries: Sequence["CacheEntry"]) -> str:
    return format_bytes(_bytes(entries))


def _time(entry: "CacheEntry") -> datetime:
    return datetime.fromtimestamp(entry.last_used).astimezone()
