"""A whole report, as text or as one HTML file that has no script and fetches nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import NamedTuple

from corewise._reports.plots import Plot
from corewise._reports.tables import Table
from corewise._stats import format_number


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
    figures: Sequence[Headline] = ()
    plots: Sequence[Plot] = ()
    facts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Names and values, under headings. These, the figures and the plots are on the page only."""

    def as_text(self) -> str:
        closing = "".join(f"{line}\n" for line in (*self.findings, self.command) if line)
        parts = [f"{self.title}\n{self.subtitle}\n", *(table.as_text() for table in self.tables), closing]
        return "\n".join(filter(None, parts))

    def as_html(self) -> str:
        import jinja2

        files = resources.files("corewise._reports")
        page, style = ((files / name).read_text("utf-8") for name in ("page.html", "page.css"))
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters["number"] = format_number
        return environment.from_string(page).render(report=self, style=style)
