"""Images as people have them decode to the clean image, and bad ones are refused by name."""

import io
import logging
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from corewise import CorewiseError
from corewise._cnn import images
from corewise._images import MAX_BYTES, upright_size
from support.cnns import photo

CLEAN = photo(1)
GREY = CLEAN.convert("L")


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def distance(data, wanted):
    found = images.decode(data, "it")
    assert (found.mode, found.size) == ("RGB", wanted.size)
    return np.abs(np.asarray(found, int) - np.asarray(wanted.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("mode", "format", "options", "tolerance"),
    [
        *(("RGB", format, {}, 0) for format in ("PNG", "BMP", "TIFF", "PPM")),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "JPEG", {"quality": 98, "progressive": True, "subsampling": 0}, 1.5),
        ("RGB", "GIF", {}, 6),
        ("RGBA", "PNG", {}, 0),
        ("RGBA", "WEBP", {"lossless": True}, 0),
        ("CMYK", "TIFF", {}, 0),
        ("CMYK", "JPEG", {"quality": 98}, 1.5),
        ("CMYK", "JPEG", {"quality": 98, "icc_profile": b"not a profile"}, 1.5),
        ("LAB", "TIFF", {}, 2),
    ],
)
def test_colour(mode, format, options, tolerance):
    assert distance(encoded(CLEAN.convert(mode), format, **options), CLEAN) <= tolerance


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        ("u1", 255, "PNG"),
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("<u2", 65535, "PPM"),
        ("f4", 1, "TIFF"),
        ("f4", 255, "TIFF"),
    ],
)
def test_grey_of_any_depth(dtype, white, format):
    levels = np.asarray(GREY, float) * white / 255
    levels = levels if dtype == "f4" else levels.round()
    assert distance(encoded(Image.fromarray(levels.astype(dtype)), format), GREY) == 0


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of(width, height, depth, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_colour_of_16_bits():
    rows = b"".join(b"\0" + (row * 257).astype(">u2").tobytes() for row in np.asarray(CLEAN, int))
    assert distance(png_of(*CLEAN.size, 16, rows), CLEAN) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_turns_an_image_once(orientation, format):
    exif, tagged = Image.Exif(), CLEAN.copy()
    exif[0x0112] = tagged.getexif()[0x0112] = orientation
    data = encoded(CLEAN, format, exif=exif, **({"quality": 98} if format == "JPEG" else {"lossless": True}))
    assert distance(data, ImageOps.exif_transpose(tagged)) <= 3 * (format == "JPEG")
    assert upright_size(data, "it") == ImageOps.exif_transpose(tagged).size


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_does_not_spoil_the_pixels():
    assert distance(encoded(CLEAN, "PNG", exif=b"Exif\0\0rubbish"), CLEAN) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "I;16"])
def test_what_is_transparent_is_white(mode):
    options = {"transparency": 0} if mode in ("P", "I;16") else {}
    assert distance(encoded(Image.new(mode, (5, 4)), "PNG", **options), Image.new("L", (5, 4), 255)) == 0


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_arrays_in_either_order():
    array = np.arange(24, dtype=">f4").reshape(2, 3, 4)
    assert np.array_equal(images.decode(npy(np.asfortranarray(array)), "it"), array)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (encoded(CLEAN, "JPEG")[:-200], "cut short"),
        (encoded(CLEAN, "PNG")[:-200], "cut short"),
        (encoded(CLEAN, "WEBP")[:-50], "damaged"),
        (png_of(9_000, 9_000, 8, b""), "limit is 80,000,000"),
        (png_of(12_000, 12_000, 8, b""), "limit is 80,000,000"),
        (png_of(99_000, 99_000, 8, b""), "over 80,000,000"),
        (encoded(Image.new("F", (2, 2), float("nan")), "TIFF"), "values outside"),
        (encoded(Image.new("I", (2, 2), 10**6), "TIFF"), "values outside"),
        (npy(np.array([print])), "not plain numbers"),
        (npy(np.zeros((9, 9))).replace(b"(9, 9), }        ", b"(999999999, 9), }"), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(data, cause):
    with pytest.raises(CorewiseError, match=f"^it .*{cause}"):
        images.decode(data, "it")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(CorewiseError, match="over the limit of 100 MB"):
        images.read(tmp_path / "huge.png")


def test_folders(tmp_path, caplog):
    for name in ("b.JPG", "a.webp", "inner/c.Png", "._b.JPG", ".git/d.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "inner" / "loop").symlink_to(tmp_path)
    with caplog.at_level(logging.WARNING, "corewise"):
        found = images.find_images([tmp_path, tmp_path / "notes.txt"])
    names = [path.relative_to(tmp_path).as_posix() for path in found]
    assert names == ["a.webp", "b.JPG", "inner/c.Png", "notes.txt"]
    assert "Left out 1 of the files" in caplog.text
    (tmp_path / "empty").mkdir()
    with pytest.raises(CorewiseError, match="has no images"):
        images.find_images([tmp_path / "empty"])
