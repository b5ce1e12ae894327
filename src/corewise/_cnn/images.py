"""Finds image files and decodes them to upright 8-bit RGB. Also reads .npy arrays, and writes .npz."""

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
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular, unwritable, user_path
from corewise._runtime.atomic import write_atomically

Picture: TypeAlias = Image.Image | NDArray[Any]

MAX_BYTES = 100_000_000
MAX_PIXELS = 80_000_000

# An allow-list: Pillow knows more formats, and runs external programs for some.
_SUFFIXES = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "BMP": ".bmp",
    "PPM": ".pbm .pgm .ppm .pnm",
}
_LISTED_SUFFIXES = {
    *" ".join(_SUFFIXES.values()).split(),
    ".npy",
    ".heic",
    ".heif",
}  # the last two get an error
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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
            raise CorewiseError(f"The folder {path} has no images. The formats are {', '.join(_SUFFIXES)}.")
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
    try:
        with open_regular(path) as file:
            _check_bytes(os.fstat(file.fileno()).st_size, str(path))
            return decode(file.read(), str(path))
    except (OSError, ValueError) as error:
        raise CorewiseError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def decode(data: bytes, name: str) -> Picture:
    """Detects the format from the content. Of several frames or pages, it gives the first."""
    picture = open_picture(data, name)
    return clean(picture, name) if isinstance(picture, Image.Image) else picture


def open_picture(data: bytes, name: str) -> Picture:
    """Reads only an image's header, which gives its size. `clean` decodes the pixels."""
    _check_bytes(len(data), name)
    if not data:
        raise CorewiseError(f"{name} is empty.")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _decode_array(data, name)
    try:
        Image.init()
        return Image.open(io.BytesIO(data), formats=[known for known in _SUFFIXES if known in Image.OPEN])
    except UnidentifiedImageError:
        raise CorewiseError(
            f"{name} is damaged, or in none of the formats {', '.join(_SUFFIXES)}. Save it in one of them."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise CorewiseError(f"{name} has over {MAX_PIXELS:,} pixels, the limit. Scale it down.") from None
    except Exception as error:  # the decoders raise errors of many kinds
        raise _damaged(name, error) from None


def clean(image: Image.Image, name: str) -> Image.Image:
    """Decodes to RGB as a viewer would: EXIF orientation applied, and transparency composited on white."""
    if not image.width * image.height:
        raise CorewiseError(f"{name} has no pixels.")
    if image.width * image.height > MAX_PIXELS:
        raise CorewiseError(
            f"{name} has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXELS:,}. "
            "Scale it down."
        )
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise CorewiseError(f"{name} was closed before Pillow had read it. Call its load() while it is open.")
    try:
        image.load()  # for a TIFF, this applies the orientation and drops its tag
        transpose = _EXIF_TRANSPOSES.get(_orientation(image))
        rgb = _as_rgb(image, name)
    except CorewiseError:
        raise
    except Exception as error:
        raise _damaged(name, error) from None
    return rgb if transpose is None else rgb.transpose(transpose)


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, or upright if the metadata is damaged."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _as_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_uint8(image, name)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        return _cmyk_to_srgb(image, profile)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_uint8(grey: Image.Image, name: str) -> Image.Image:
    """Scales 16-bit or float greyscale to 8 bits. Pillow's own conversion would clip at 255."""
    levels = np.asarray(grey)
    white = 65_535 if grey.mode != "F" else 1 if levels.max() <= 1 else 255
    if not 0 <= levels.min() <= levels.max() <= white:
        raise CorewiseError(f"{name} has values outside 0 to {white:,}. Save it with 8 or 16 bits a pixel.")
    scaled = np.rint(levels.astype(np.float32) * (255 / white)).astype(np.uint8)
    if "transparency" in grey.info:
        scaled[levels == grey.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _cmyk_to_srgb(cmyk: Image.Image, profile: bytes) -> Image.Image:
    """Converts by the ICC profile. Pillow's plain conversion assumes ideal inks, and shifts colours."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(cmyk, io.BytesIO(profile), srgb, outputMode="RGB") or cmyk
    except ImageCms.PyCMSError:
        return cmyk.convert("RGB")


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
        raise _damaged(name, error) from None


def write_npz(arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    """As `np.savez`, which would take arrays named `file` or `allow_pickle` for its own arguments."""
    try:
        with write_atomically(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise unwritable(path, error) from None


def _check_bytes(count: int, name: str) -> None:
    if count > MAX_BYTES:
        raise CorewiseError(f"{name} is {format_bytes(count)}, over the limit of {format_bytes(MAX_BYTES)}.")


def _damaged(name: str, error: Exception) -> CorewiseError:
    return CorewiseError(f"{name} is damaged or cut short ({str(error)[:200] or type(error).__name__}).")
