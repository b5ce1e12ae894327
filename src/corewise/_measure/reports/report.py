"""Results as text tables, CSV and an HTML page, and the files that `--output` names."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from corewise._errors import CorewiseError
from corewise._measure.reports.plots import Plot
from corewise._runtime.atomic import write_atomically
from corewise._stats import format_number

_GAP = "  "


class Column(NamedTuple):
    title: str
    group: str = ""
    """A heading that it shares with its neighbours."""
    is_number: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @property
    def groups(self) -> list[tuple[str, range]]:
        """Each run of columns under one heading."""
        runs = groupby(range(len(self.columns)), lambda index: self.columns[index].group)
        places = ((group, list(run)) for group, run in runs)
        return [(group, range(run[0], run[-1] + 1)) for group, run in places]

    def as_text(self) -> str:
        """In plain columns that are never wrapped or cut, so that they can be searched and pasted."""
        rows = [[column.title for column in self.columns], *([*map(_one_line, row)] for row in self.rows)]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        headings = []
        for group, places in self.groups:
            room = sum(widths[place] for place in places) + len(_GAP) * (len(places) - 1)
            widths[places[0]] += max(0, len(group) - room)
            headings.append(group.center(room, "─" if group else " "))

        def aligned(row: Sequence[str]) -> str:
            cells = zip(row, widths, self.columns, strict=True)
            return _GAP.join(cell.rjust(n) if each.is_number else cell.ljust(n) for cell, n, each in cells)

        lines = [self.title, _GAP.join(headings), *map(aligned, rows), *map(_one_line, self.notes)]
        return "".join(f"{line.rstrip()}\n" for line in lines if line.strip())


def _one_line(text: str) -> str:
    return " ".join(text.split())


class Headline(NamedTuple):
    """A headline number."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    title: str
    subtitle: str
    tables: Sequence[Table]
    findings: Sequence[str] = ()
    command: str | None = None
    """What the findings recommend running."""
    headlines: Sequence[Headline] = ()
    plots: Sequence[Plot] = ()
    facts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Names and values, under headings. These, the figures and the plots are on the page only."""

    def as_text(self) -> str:
        closing = "".join(f"{line}\n" for line in (*self.findings, self.command) if line)
        parts = [f"{self.title}\n{self.subtitle}\n", *(table.as_text() for table in self.tables), closing]
        return "\n".join(filter(None, parts))

    def as_html(self) -> str:
        import jinja2

        files = resources.files("corewise._measure.reports")
        page, style = ((files / name).read_text("utf-8") for name in ("page.html", "page.css"))
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters["number"] = format_number
        return environment.from_string(page).render(report=self, style=style)


_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def as_csv(records: Iterable[Mapping[str, Any]]) -> str:
    """A column for each leaf of any record, named by its path, such as `latency.p50`. None is left empty."""
    rows = [dict(_leaves(record)) for record in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    # A part that one record lacks is a leaf there, and has columns of its own from the others.
    parents = {name[:place] for name in names for place, character in enumerate(name) if character == "."}
    names = [name for name in names if name not in parents]
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _leaves(record: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, however it is quoted, but not after `'`."""
    if isinstance(value, bool | list | tuple):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1].isspace()):
        return f"'{value}"
    return value


_SUFFIXES = (".json", ".csv", ".html")


class Renderable(Protocol):
    def as_json(self) -> str: ...
    def as_csv(self) -> str: ...
    def as_html(self) -> str: ...


def check_output(path: Path) -> None:
    """Refuses now what could not be written once everything has been measured."""
    if path.suffix.lower() not in _SUFFIXES:
        raise CorewiseError(f"--output must end in one of {', '.join(_SUFFIXES)}, and {path} does not.")
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (pathlib's raises on an over-long name)
        raise CorewiseError(f"{path} is not a file. Choose another --output.")
    try:
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise CorewiseError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None


def write_output(path: Path, results: Renderable, *, remedy: str) -> None:
    forms = dict(zip(_SUFFIXES, (results.as_json, results.as_csv, results.as_html), strict=True))
    text = forms[path.suffix.lower()]()
    try:
        with write_atomically(path) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise CorewiseError(f"Cannot write {path}: {error.strerror}. {remedy}") from None
