"""Text and JSON from files that other people wrote: any usual encoding, bounded size, errors by name."""

import codecs
import io
import json
import os
import stat
from pathlib import Path
from typing import Any

from corewise._errors import CorewiseError, format_bytes

MAX_JSON_BYTES = 64_000_000  # the shard index of a large mixture of experts is about 15 MB
MAX_JSON_DEPTH = 64

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte-order mark and with every line ending in LF."""
    mark, encoding = detect_encoding(data)
    try:
        text = data[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        raise CorewiseError(
            f"{name} is not valid {encoding} at byte {len(mark) + error.start}. Save it as UTF-8 text."
        ) from None
    if "\0" in text:
        raise CorewiseError(f"{name} holds NUL bytes, so it is binary or damaged. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def detect_encoding(data: bytes) -> tuple[bytes, str]:
    """The byte-order mark, if there is one, and the encoding."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    # UTF-8 text has no NUL. In unmarked UTF-16, the high byte of every Latin letter is one.
    even, odd = data[0:4096:2], data[1:4096:2]
    for high, low, encoding in ((odd, even, "UTF-16-LE"), (even, odd, "UTF-16-BE")):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 8:
            return b"", encoding
    return b"", "UTF-8"


def is_file(path: Path) -> bool:
    """As `Path.is_file`, but a name that is too long or out of reach gives False instead of an exception."""
    return os.path.isfile(path)  # noqa: PTH113


def open_regular(path: Path) -> io.FileIO:
    """An unbuffered binary file. Pipes and devices are refused, since reading one may never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError("it is not a regular file")
    return path.open("rb", buffering=0)


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """A text file of at most `limit_bytes`, cleaned as by `decode_text`."""
    try:
        with open_regular(Path(path)) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit_bytes:
                raise CorewiseError(
                    f"{path} is {format_bytes(size)}, over the limit of {format_bytes(limit_bytes)}. "
                    "Check that it is the right file."
                )
            data = file.read()
    except OSError as error:
        raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None
    return decode_text(data, str(path))


def read_json(
    path: str | os.PathLike[str], limit_bytes: int = MAX_JSON_BYTES, *, unique_keys: bool = False
) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_json(read_text(path, limit_bytes), str(path), unique_keys=unique_keys)


def parse_json(text: str, name: str, *, unique_keys: bool = False) -> dict[str, Any]:
    """The JSON object in `text`. A repeated key keeps its last value, unless `unique_keys` forbids it."""
    if not text.strip():
        raise CorewiseError(f"{name} is empty. Fetch it again.")
    too_deep = CorewiseError(f"{name} nests more than {MAX_JSON_DEPTH} levels deep. Fetch it again.")
    try:
        value = json.loads(text, object_pairs_hook=reject_duplicate_keys if unique_keys else None)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CorewiseError(f"{name} is not valid JSON ({error}). Correct it or fetch it again.") from None
    if not isinstance(value, dict):
        raise CorewiseError(f"{name} must hold a JSON object, {{...}}. Check that it is the right file.")
    if _deeper_than(value, MAX_JSON_DEPTH):
        raise too_deep
    return value


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key[:200]!r} appears twice")
        members[key] = value
    return members


def _deeper_than(value: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)
