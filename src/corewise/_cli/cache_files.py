"""The files in the cache folder that corewise wrote. `COREWISE_CACHE` may name a folder with others in it."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from corewise._cache import PARTIAL_SUFFIX, kernels_folder, weights_folder
from corewise._cli import terminal
from corewise._errors import CorewiseError

_PARTIAL = re.compile(rf"(.+)\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")


@dataclass(frozen=True)
class Entry:
    kind: Literal["weights", "kernel", "partial"]
    path: Path
    size_bytes: int
    last_used: float
    model: str | None = None
    """This and the format are known for weights whose label is intact."""
    format: str | None = None


def find_entries() -> list[Entry]:
    """Most recently used first. Lock files are left out: they are empty, and deleting one would defeat it."""
    from corewise._convert import SUFFIX, read_label

    entries = []
    for path, status in _files(weights_folder(), rf"[0-9a-f]{{16}}-[a-z0-9-]+{re.escape(SUFFIX)}"):
        if path.suffix == PARTIAL_SUFFIX:
            entries.append(Entry("partial", path, status.st_size, status.st_mtime))
        else:
            known = (str(label.model), str(label.weights)) if (label := read_label(path)) else (None, None)
            entries.append(Entry("weights", path, status.st_size, status.st_mtime, *known))
    for path, status in _files(kernels_folder(), r"\w+-[0-9a-f]{32}\.o"):
        if path.suffix == PARTIAL_SUFFIX:
            entries.append(Entry("partial", path, status.st_size, status.st_mtime))
        else:  # loading weights sets their modification time, but a kernel is only read
            entries.append(Entry("kernel", path, status.st_size, status.st_mtime))
    return sorted(entries, key=lambda entry: (-entry.last_used, entry.path))


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """The regular files whose names fit, and those on the way to such a name."""
    try:
        if folder.is_symlink():
            terminal.note(f"warning: {folder} is a link that leads out of the cache, so it is left alone.")
            return
        paths = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise CorewiseError(f"Cannot read {folder}: {error.strerror}.") from None
    for path in paths:
        partial = _PARTIAL.fullmatch(path.name)
        if re.fullmatch(pattern, partial[1] if partial else path.name):
            try:
                status = path.lstat()
            except OSError:  # another process has just renamed or deleted it
                continue
            if stat.S_ISREG(status.st_mode):
                yield path, status
