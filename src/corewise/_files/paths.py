"""Paths that callers give, to read from and to write to."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from corewise._errors import CorewiseError


def user_path(role: str, name: str | os.PathLike[str]) -> Path:
    """`~` is the home folder, unless it names a file. Empty text would mean the current folder."""
    if not (text := os.fsdecode(name)) or "\0" in text:
        raise CorewiseError(f"{role} must be a path, not {text!r:.100}.")
    return Path(text if os.path.lexists(text) else os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises)


def check_output(path: Path, *, replace: bool, source: str, belongs: Callable[[Path], bool]) -> None:
    """Before the work that fills it. Whatever `belongs` to `source` is never replaced."""
    try:
        if not (target := path.resolve()).parent.is_dir():
            raise CorewiseError(f"There is no folder {target.parent}. Create it, or write elsewhere.")
        if target.exists() and not target.is_file():
            raise CorewiseError(f"{path} is a folder or a device. Name a file to write.")
        if belongs(target):
            raise CorewiseError(f"{path} would overwrite or hide part of {source}. Write elsewhere.")
        if target.exists() and not replace:
            raise CorewiseError(f"{path} exists. Pass --force to replace it.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        raise unwritable(path, error) from None


def unwritable(path: Path, error: Exception) -> CorewiseError:
    reason = getattr(error, "strerror", None) or error
    return CorewiseError(f"Cannot write {path}: {reason}. Choose a writable folder with room.")
