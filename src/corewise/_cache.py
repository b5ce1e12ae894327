"""The folder of compiled kernels, converted weights and measurements. Everything in it can be made again."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import platformdirs

from corewise._errors import CorewiseError

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    chosen = os.environ.get("COREWISE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("corewise")


def kernels_folder() -> Path:
    return cache_folder() / "kernels"


def weights_folder() -> Path:
    return cache_folder() / "weights"


def sweeps_folder() -> Path:
    """Of the results of `corewise bench` runs that have not finished."""
    return cache_folder() / "bench"


def vision_folder() -> Path:
    """Of CNNs' exports, and the winners of their tunings."""
    return cache_folder() / "vision"


def unwritable_cache(folder: Path, error: OSError) -> CorewiseError:
    return CorewiseError(
        f"Cannot write in {folder}: {error.strerror}. Set COREWISE_CACHE to a writable folder."
    )


def ceilings_file() -> Path:
    return cache_folder() / "ceilings.json"


@cache
def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def source_digest(*patterns: str) -> str:
    """Of the package's own files. A cache that is keyed on the code that fills it cannot go stale."""
    package = Path(__file__).parent
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = os.fsencode(path.name)[:200].decode(errors="ignore")  # which leaves room in a name of 255 bytes
    partial = path.with_name(f"{stem}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
