"""The folder of compiled kernels, converted weights and measurements. Everything in it can be made again."""

import os
from pathlib import Path

import platformdirs

from corewise._errors import CorewiseError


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


def roofline_file() -> Path:
    return cache_folder() / "ceilings.json"
