"""Writes the docs' tables of options: `PYTHONPATH=tests python -m support.option_tables`."""

import re
from pathlib import Path

from corewise._engine.config import ENGINE_OPTIONS
from corewise._engine.request_options import REQUEST_OPTIONS

PAGE = Path(__file__).parents[2] / "docs/usage.md"
TABLES = {"model": ENGINE_OPTIONS, "request": REQUEST_OPTIONS}


def table(options):
    rows = [
        f"| `{name}` | {'' if option.default is None else option.default} | {option.range} | {option.help} |"
        for name, option in options.items()
    ]
    return "\n".join(["| Keyword | Default | Range | Meaning |", "|---|---|---|---|", *rows])


def filled(page):
    for name, options in TABLES.items():
        start, end = f"<!-- options: {name} -->", "<!-- /options -->"
        page, count = re.subn(f"(?s){start}.*?{end}", f"{start}\n{table(options)}\n{end}", page)
        assert count == 1, f"{PAGE} has no place for the table of {name} options"
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
