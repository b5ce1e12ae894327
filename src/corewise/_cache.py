"""The cache's folders, and the source digests that key it. Everything in it can be made again."""

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs

from corewise._errors import CorewiseError
from corewise._files import extended


def cache_folder() -> Path:
    chosen = os.environ.get("COREWISE_CACHE")
    return extended(Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("corewise"))


def kernels_folder() -> Path:
    return cache_folder() / "kernels"


def weights_folder() -> Path:
    return cache_folder() / "weights"


def sweeps_folder() -> Path:
    """Holds the results of `corewise bench` runs that have not finished."""
    return cache_folder() / "bench"


def vision_folder() -> Path:
    """Holds CNNs' ONNX exports and their tuning results."""
    return cache_folder() / "vision"


def roofline_file() -> Path:
    """Holds this machine's measured peak compute and bandwidth."""
    return cache_folder() / "ceilings.json"


def unwritable_cache(folder: Path, error: OSError) -> CorewiseError:
    return CorewiseError(
        f"Cannot write in {folder}: {error.strerror}. Set COREWISE_CACHE to a writable folder."
    )


@cache
def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def source_digest(*patterns: str) -> str:
    """A digest of the package's files that match, so that a cache keyed on it cannot outlive that code."""
    package = Path(__file__).parent
    matches = {pattern: list(package.glob(pattern)) for pattern in patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        raise AssertionError(f"no source file matches {unmatched[0]}, so its cache could go stale")
    files = sorted(file for found in matches.values() for file in found)
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()
