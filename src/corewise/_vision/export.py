"""Turns a transformers classifier into an ONNX file in the cache, once, in a process of its own."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from corewise._cache import unwritable_cache, vision_folder
from corewise._checkpoints.folder import LocalFolder
from corewise._checkpoints.hub import Snapshot
from corewise._checkpoints.tensors import changed
from corewise._errors import CorewiseError
from corewise._files import is_file
from corewise._progress import progress

DESCRIPTION_KEY = "corewise.vision"
"""In an ONNX file's metadata: JSON with the labels and the preprocessing."""
DESCRIPTION_VERSION = 1
FILES = ("config.json", "preprocessor_config.json")

_RECIPE = 1  # to be raised when exports must be made again. Not the source's digest, since that takes torch
_NEEDED = ("torch", "transformers", "onnxscript")


def exported(name: str, source: LocalFolder | Snapshot) -> Path:
    # A commit tells the content, so nothing is asked of files that the user may have deleted since.
    if isinstance(source, Snapshot) and is_file(path := _cached_path(source, ())):
        return path
    files = _files(name, source)
    path = _cached_path(source, files)
    if is_file(path):
        return path
    if missing := [package for package in _NEEDED if find_spec(package) is None]:
        raise CorewiseError(
            f"{name} must be exported to ONNX once, which needs {missing[0]}. "
            "Run `pip install '.[vision-export]'` in a clone of corewise, or name an ONNX file."
        )
    source.fetch(files)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_file(path):
                _export(name, source.folder, path)
                if _cached_path(source, files) != path:
                    path.unlink()
                    raise changed(name)
    except OSError as error:
        raise unwritable_cache(path.parent, error) from None
    return path


def _files(name: str, source: LocalFolder | Snapshot) -> list[str]:
    if missing := [file for file in FILES if not source.has(file)]:
        raise CorewiseError(
            f"{name} has no {missing[0]}, so it is not an image classifier in the transformers format. "
            "Name one of those, or an ONNX file."
        )
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if source.has(weights):
            return [*FILES, weights]
    raise CorewiseError(f"{name} has no model.safetensors. If it has an ONNX file, name that.")


def _cached_path(source: LocalFolder | Snapshot, files: Sequence[str]) -> Path:
    identity = hashlib.sha256(os.fsencode(f"{source.folder} {source.identify(files)}")).hexdigest()[:32]
    return vision_folder() / f"{identity}-export{_RECIPE}.onnx"


def _export(name: str, folder: Path, path: Path) -> None:
    command = [sys.executable, "-P", "-m", "corewise._vision.exporter", str(folder), str(path)]
    with progress(f"Exporting {name} to ONNX", 1):
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2] or f"The exporter ended with {done.returncode}."
        raise CorewiseError(f"Cannot export {name} to ONNX. {last_words}")
