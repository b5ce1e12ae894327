"""Lists and prunes the files that corewise wrote in the cache folder, which may hold other files too."""

import logging
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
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
from corewise._errors import CorewiseError
from corewise._models.convert import SUFFIX, read_label
from corewise._runtime.atomic import PARTIAL_NAME

CacheEntryKind = Literal["weights", "cnn", "kernel", "measurement", "partial"]

_ABANDONED_S = 600
"""A partial file is written in one go, so one that has not grown for this long has lost its process."""

_log = logging.getLogger("corewise")


@dataclass(frozen=True)
class CacheEntry:
    kind: CacheEntryKind
    path: Path
    size_bytes: int
    last_used: float
    model: str | None = None
    """This and the format are known for weights whose label is intact."""
    format: str | None = None


def find_entries(only: CacheEntryKind | None = None) -> list[CacheEntry]:
    """Most recently used first. Lock files are left out: they are empty, and deleting one would defeat it."""
    locations: list[tuple[CacheEntryKind, Path, str]] = [
        ("weights", weights_folder(), rf"[0-9a-f]{{16}}-[a-z0-9-]+{re.escape(SUFFIX)}"),
        ("cnn", vision_folder(), r"[0-9a-f]{32}-(?:export\d+|int8)\.onnx"),
        ("measurement", vision_folder(), r"[0-9a-f]{32}-(?:latency|throughput)\.json"),
        ("kernel", kernels_folder(), r"\w+-[0-9a-f]{32}\.o"),
        ("measurement", sweeps_folder(), r"[0-9a-f]{16}\.json"),
        ("measurement", cache_folder(), re.escape(roofline_file().name)),
    ]
    entries = []
    for kind, folder, pattern in locations:
        for path, status in _files(folder, pattern) if only in (None, kind) else ():
            # Loading weights sets their modification time. The other files are only read.
            found = path, status.st_size, status.st_mtime
            if PARTIAL_NAME.fullmatch(path.name):
                entries.append(CacheEntry("partial", *found))
            elif kind == "weights" and (label := read_label(path)):
                entries.append(CacheEntry(kind, *found, str(label.model), str(label.weights)))
            else:
                entries.append(CacheEntry(kind, *found))
    return sorted(entries, key=lambda entry: (-entry.last_used, entry.path))


def find_unused(model: str | None, idle_s: float) -> list[CacheEntry]:
    """The entries that have not been used for `idle_s`. With a `model`, only its weights."""
    entries = find_entries()
    if model is not None and not (entries := [entry for entry in entries if _is_of(entry, model)]):
        raise CorewiseError(f"The cache has no weights of {model}. `corewise cache list` shows what it has.")
    return [entry for entry in entries if _is_idle(entry, idle_s)]


def delete_entries(entries: Sequence[CacheEntry]) -> None:
    """A running model is not harmed: it holds its weights and kernels in memory."""
    failures = []
    for entry in entries:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"{entry.path}: {error.strerror}")
    if failures:
        raise CorewiseError(
            f"Cannot delete {len(failures):,} of {len(entries):,} files, such as {failures[0]}."
        )


def _is_of(entry: CacheEntry, model: str) -> bool:
    """By the name that it was loaded under, or another path to the same folder."""
    return entry.model is not None and os.path.realpath(entry.model) == os.path.realpath(model)


def _is_idle(entry: CacheEntry, idle_s: float) -> bool:
    needed_s = max(idle_s, _ABANDONED_S) if entry.kind == "partial" else idle_s
    return not needed_s or time.time() - entry.last_used >= needed_s


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """The regular files whose names match, and the partial files of such names."""
    try:
        if folder.is_symlink() and folder != cache_folder():
            _log.warning(f"{folder} is a link that leads out of the cache, so it is left alone.")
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
