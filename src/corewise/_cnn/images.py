"""A CNN's files: finds and reads images and .npy arrays, and writes .npz."""

import io
import logging
import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from corewise._errors import CorewiseError
from corewise._files import unwritable, user_path
from corewise._images import FORMATS, check_bytes, clean, damaged, open_image, read_bytes
from corewise._runtime.atomic import write_atomically

Picture: TypeAlias = Image.Image | NDArray[Any]

_LISTED_SUFFIXES = {*" ".join(FORMATS.values()).split(), ".npy", ".heic", ".heif"}
"""The last two get an error."""

_log = logging.getLogger("corewise")


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Expands each folder to its images at any depth, sorted by name. Other paths are kept, unchecked."""
    found = []
    for path in (user_path("An image", name) for name in paths):
        if not os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a long name)
            found.append(path)
            continue
        files = sorted(_walk(path, set()))
        if not (images := [file for file in files if file.suffix.lower() in _LISTED_SUFFIXES]):
            raise CorewiseError(f"The folder {path} has no images. The formats are {', '.join(FORMATS)}.")
        if others := [file for file in files if file.suffix.lower() not in _LISTED_SUFFIXES]:
            _log.warning(
                f"Left out {len(others):,} of the files in {path}, such as {others[0].name}: "
                "their names are not those of images."
            )
        found += images
    return found


def find_calibration_images(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):  # noqa: PTH112
        raise CorewiseError(f"There is no folder {folder}. --calibration names one that holds images.")
    return find_images([folder])


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Leaves out hidden files, such as macOS's `._` AppleDouble files. Links are followed, once."""
    seen.add(folder.resolve())
    try:
        with os.scandir(folder) as listing:
            entries = sorted(Path(entry.path) for entry in listing if not entry.name.startswith("."))
    except OSError as error:
        raise CorewiseError(f"Cannot open the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if not os.path.isdir(entry):  # noqa: PTH112
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def read(path: Path) -> Picture:
    return decode(read_bytes(path), str(path))


def decode(data: bytes, name: str) -> Picture:
    """Detects the format from the content. Of several frames or pages, it gives the first."""
    picture = open_picture(data, name)
    return clean(picture, name) if isinstance(picture, Image.Image) else picture


def open_picture(data: bytes, name: str) -> Picture:
    """Reads only an image's header, which gives its size. `clean` decodes the pixels."""
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return open_image(data, name)
    check_bytes(len(data), name)
    return _decode_array(data, name)


def _decode_array(data: bytes, name: str) -> NDArray[Any]:
    """Reads a .npy file without `np.load`, which would allocate whatever size the header claims."""
    stream = io.BytesIO(data)
    try:
        is_short = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.kind not in "biuf":
            raise CorewiseError(f"{name} holds {dtype}, and not plain numbers.")
        values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")
    except CorewiseError:
        raise
    except Exception as error:
        raise damaged(name, error) from None


def write_npz(arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    """As `np.savez`, which would take arrays named `file` or `allow_pickle` for its own arguments."""
    try:
        with write_atomically(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise unwritable(path, error) from None
