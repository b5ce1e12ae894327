"""Decodes image files to what a viewer shows: upright 8-bit RGB."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular

MAX_BYTES = 100_000_000
MAX_PIXELS = 80_000_000

# An allow-list: Pillow knows more formats, and runs external programs for some.
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "BMP": ".bmp",
    "PPM": ".pbm .pgm .ppm .pnm",
}
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_PNG_ORIENTATIONS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def read_bytes(path: Path) -> bytes:
    try:
        with open_regular(path) as file:
            check_bytes(os.fstat(file.fileno()).st_size, str(path))
            return file.read()
    except (OSError, ValueError) as error:
        raise CorewiseError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def open_image(data: bytes, name: str) -> Image.Image:
    """Reads only the header, and detects the format from it. Of several frames, it gives the first."""
    check_bytes(len(data), name)
    if not data:
        raise CorewiseError(f"{name} is empty.")
    try:
        Image.init()
        return Image.open(io.BytesIO(data), formats=[known for known in FORMATS if known in Image.OPEN])
    except UnidentifiedImageError:
        raise CorewiseError(
            f"{name} is damaged, or in none of the formats {', '.join(FORMATS)}. Save it in one of them."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise CorewiseError(f"{name} has over {MAX_PIXELS:,} pixels, the limit. Scale it down.") from None
    except Exception as error:  # the decoders raise errors of many kinds
        raise damaged(name, error) from None


def upright_size(data: bytes, name: str) -> tuple[int, int]:
    """The width and height that `clean` will give, with no pixel decoded if the format allows."""
    image = open_image(data, name)
    _check_pixels(image, name)
    # Pillow has turned a TIFF's size already, and would decode a whole PNG to look for metadata at its end.
    is_final = image.format == "TIFF" or (
        image.format == "PNG" and not any(chunk in data for chunk in _PNG_ORIENTATIONS)
    )
    return image.size if is_final or _orientation(image) not in _QUARTER_TURNS else image.size[::-1]


def clean(image: Image.Image, name: str) -> Image.Image:
    """Decodes to RGB as a viewer would: EXIF orientation applied, and transparency composited on white."""
    _check_pixels(image, name)
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise CorewiseError(f"{name} was closed before Pillow had read it. Call its load() while it is open.")
    try:
        image.load()  # for a TIFF, this applies the orientation and drops its tag
        transpose = _EXIF_TRANSPOSES.get(_orientation(image))
        rgb = _as_rgb(image, name)
    except CorewiseError:
        raise
    except Exception as error:
        raise damaged(name, error) from None
    return rgb if transpose is None else rgb.transpose(transpose)


def _check_pixels(image: Image.Image, name: str) -> None:
    if not image.width * image.height:
        raise CorewiseError(f"{name} has no pixels.")
    if image.width * image.height > MAX_PIXELS:
        raise CorewiseError(
            f"{name} has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXELS:,}. "
            "Scale it down."
        )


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


def check_bytes(count: int, name: str) -> None:
    if count > MAX_BYTES:
        raise CorewiseError(f"{name} is {format_bytes(count)}, over the limit of {format_bytes(MAX_BYTES)}.")


def damaged(name: str, error: Exception) -> CorewiseError:
    return CorewiseError(f"{name} is damaged or cut short ({str(error)[:200] or type(error).__name__}).")
