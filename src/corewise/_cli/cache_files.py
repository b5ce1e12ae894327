"""The files in the cache folder that corewise wrote. `COREWISE_CACHE` may name a folder with others in it."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from corewise._cache import (
    cache_folder,
    kernels_folder,
    roofline_file,
    sweeps_folder,
    vision_folder,
    weights_folder,
)
from corewise._cli import terminal
from corewise._errors import CorewiseError
from corewise._runtime.atomic import PARTIAL_NAME

Kind = Literal["weights", "cnn", "kernel", "measurement", "partial"]


@dataclass(frozen=True)
class CacheEntry:
    kind: Kind
    path: Path
    size_bytes: int
    last_used: float
    model: str | None = None
    """This and the format are known for weights whose label is intact."""
    format: str | None = None


def find_entries() -> list[CacheEntry]:
    """Most recently used first. Lock files are left out: they are empty, and deleting one would defeat it."""
    from corewise._models.convert import SUFFIX, read_label

    places: list[tuple[Kind, Path, str]] = [
        ("weights", weights_folder(), rf"[0-9a-f]{{16}}-[a-z0-9-]+{re.escape(SUFFIX)}"),
        ("cnn", vision_folder(), r"[0-9a-f]{32}-(?:export\d+|int8)\.onnx"),
        ("measurement", vision_folder(), r"[0-9a-f]{32}-(?:latency|throughput)\.json"),
        ("kernel", kernels_folder(), r"\w+-[0-9a-f]{32}\.o"),
        ("measurement", sweeps_folder(), r"[0-9a-f]{16}\.json"),
        ("measurement", cache_folder(), re.escape(roofline_file().name)),
    ]
    entries = []
    for kind, folder, pattern in places:
        for path, status in _files(folder, pattern):
            # Loading weights sets their modification time. The other files are only read.
            found = path, status.st_size, status.st_mtime
            if PARTIAL_NAME.fullmatch(path.name):
                entries.append(CacheEntry("partial", *found))
            elif kind == "weights" and (label := read_label(path)):
                entries.append(CacheEntry(kind, *found, str(label.model), str(label.weights)))
            else:
                entries.append(CacheEntry(kind, *found))
    return sorted(entries, key=lambda entry: (-entry.last_used, entry.path))


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """The regular files whose names fit, and those on the way to such a name."""
    try:
        if folder.is_symlink() and folder != cache_folder():
            terminal.note(f"warning: {folder} is a link that leads out of the cache, so it is left alone.")
            return
        paths = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise CorewiseError(f"Cannot read {folder}: {error.strerror}.") from None
    for path in paths:
        partial = PARTIAL_NAME.fullmatch(path.name)
        if re.fullmatch(pattern, partial[1] if partial else path.name):
            try:
                status = path.lstat()
            except OSError:  # another process has just renamed or deleted it
                continue
            if stat.S_ISREG(status.st_mode):
                yield path, status
