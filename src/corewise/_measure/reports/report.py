"""Results as text tables, CSV, and one HTML page that has no script and fetches nothing."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from itertools import groupby
from typing import Any, NamedTuple

from corewise._measure.reports.plots import Plot
from corewise._stats import format_number

FLAG = " (!)"
"""Ends a cell whose value is in doubt. A note under its table says why."""

_GAP = "  "

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


class Column(NamedTuple):
    title: str
    group: str = ""
    """A heading shared with the neighbouring columns."""
    is_number: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    best: Mapping[int, str] = field(default_factory=dict)
    """The rows that won, by index, and what each is best at."""

    @property
    def groups(self) -> list[tuple[str, range]]:
        """Each heading, with the indices of the adjacent columns under it."""
        runs = groupby(range(len(self.columns)), lambda index: self.columns[index].group)
        places = ((group, list(run)) for group, run in runs)
        return [(group, range(run[0], run[-1] + 1)) for group, run in places]

    def as_text(self) -> str:
        """Plain columns that are never wrapped or cut, so that they can be searched and pasted."""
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

        header, *body = map(aligned, rows)
        for index, label in self.best.items():
            body[index] += f"{_GAP}<- {_one_line(label)}"
        lines = [self.title, _GAP.join(headings), header, *body, *map(_one_line, self.notes)]
        return "".join(f"{line.rstrip()}\n" for line in lines if line.strip())


def _one_line(text: str) -> str:
    return " ".join(text.split())


class Headline(NamedTuple):
    """A key figure, shown above the page's tables."""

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
    """The command that the findings recommend."""
    headlines: Sequence[Headline] = ()
    plots: Sequence[Plot] = ()
    facts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Values by heading and name. Facts, headlines and plots appear only in the HTML page."""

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
        return environment.from_string(page).render(report=self, style=style, flag=FLAG)


def as_csv(records: Iterable[Mapping[str, Any]]) -> str:
    """A column for each leaf of any record, named by its path, such as `latency.p50`. None is left empty."""
    rows = [dict(_leaves(record)) for record in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    # A nested record that is None in some rows looks like a leaf there, and needs no column of its own.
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
    """Escapes CSV injection: a spreadsheet runs text that starts like a formula, unless `'` precedes it."""
    if isinstance(value, bool | list | tuple):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1].isspace()):
        return f"'{value}"
    return value
