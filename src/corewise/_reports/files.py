"""The files that `--output` names. A file's suffix chooses its form."""

import os
import tempfile
from pathlib import Path
from typing import Protocol

from corewise._cache import write_atomically
from corewise._errors import CorewiseError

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
