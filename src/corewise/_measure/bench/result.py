"""What either bench returns, and the files that `--output` writes it to."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corewise._errors import CorewiseError
from corewise._measure.reports import Report, as_csv
from corewise._runtime.atomic import write_atomically

_SUFFIXES = (".json", ".csv", ".html")


@dataclass(frozen=True, kw_only=True)
class BenchResult:
    document: Mapping[str, Any]
    """The JSON output."""
    records: Sequence[Mapping[str, Any]]
    """The CSV output: one nested record for each line."""
    report: Report
    """The text and HTML output."""
    succeeded: bool
    """False gives exit status 1: nothing was answered, met the SLO or won the tuning."""

    def write(self, path: Path, *, remedy: str) -> None:
        """Replaces `path` atomically, in the format that its suffix names. `remedy` ends any error."""
        match path.suffix.lower():
            case ".json":
                text = json.dumps(self.document, indent=1, allow_nan=False) + "\n"
            case ".csv":
                text = as_csv(self.records)
            case _:
                text = self.report.as_html()
        try:
            with write_atomically(path) as file:
                file.write(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise CorewiseError(f"Cannot write {path}: {error.strerror}. {remedy}") from None


def check_outputs(paths: Iterable[Path], *, may_exist: bool = False) -> list[Path]:
    """The distinct paths. One that could not be written is refused now, before anything is measured."""
    distinct = list(dict.fromkeys(paths))
    for path in distinct:
        if path.suffix.lower() not in _SUFFIXES:
            raise CorewiseError(f"--output must end in one of {', '.join(_SUFFIXES)}, and {path} does not.")
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (pathlib's raises on a long name)
            raise CorewiseError(f"{path} is not a file. Choose another --output.")
        try:
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        except OSError as error:
            raise CorewiseError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
        if not may_exist and os.path.lexists(path):
            raise CorewiseError(f"{path} exists. Remove it, or choose another --output.")
    return distinct
