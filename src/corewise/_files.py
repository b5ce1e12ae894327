"""Users' paths, and their text and JSON files: bounded reads, with errors that name the file."""

import errno
import io
import json
import os
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path, WindowsPath
from typing import Any

from corewise._errors import CorewiseError, format_bytes

MAX_JSON_BYTES = 64_000_000  # the shard index of a large mixture of experts is about 15 MB
MAX_JSON_DEPTH = 64

_FRAGILE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
"""Legal unescaped, but they drive terminals, end a line for some readers, or have no UTF-8."""

_SHORT_PATH = 150
"""Leaves room for a cache's subfolder and a partial file's name."""
_MAX_NAME = 255


# pathlib's own versions of these three raise on an over-long name, a forbidden folder or an unknown user.
def is_file(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def expand_user(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def user_path(role: str, name: str | os.PathLike[str]) -> Path:
    """Expands `~`, unless a file has that very name. Refuses the empty string, which would mean `.`."""
    if not (text := os.fsdecode(name)) or "\0" in text:
        raise CorewiseError(f"{role} must be a path, not {text!r:.100}.")
    return extended(Path(text) if os.path.lexists(text) else expand_user(text))


def extended(path: Path) -> Path:
    """The same file, spelled so that Windows opens it, or one within it, beyond its 260 characters."""
    if not isinstance(path, WindowsPath) or len(whole := os.path.abspath(path)) < _SHORT_PATH:  # noqa: PTH100
        return path
    return Path(
        whole if whole.startswith(("\\\\?\\", "\\\\.\\")) else "\\\\?\\" + re.sub(r"^\\\\", r"UNC\\", whole)
    )


def check_output(
    path: Path,
    *,
    replace: bool,
    source: str,
    belongs: Callable[[Path], bool],
    advice: str = "Pass --force to replace it.",
) -> None:
    """Fails early if `path` cannot be written. A file that `belongs` to `source` is never replaced."""
    try:
        if len(path.name) > _MAX_NAME:
            raise OSError(errno.ENAMETOOLONG, "the name is too long")
        if not (target := extended(path).resolve()).parent.is_dir():
            raise CorewiseError(f"There is no folder {target.parent}. Create it, or write elsewhere.")
        if target.exists() and not target.is_file():
            raise CorewiseError(f"{path} is a folder or a device. Name a file to write.")
        if belongs(target):
            raise CorewiseError(f"{path} would overwrite or hide part of {source}. Write elsewhere.")
        if target.exists() and not replace:
            raise CorewiseError(f"{path} exists. {advice}")
        tempfile.TemporaryFile(dir=target.parent).close()
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        raise unwritable(path, error) from None


def unreadable(path: str | os.PathLike[str], error: OSError) -> CorewiseError:
    return CorewiseError(f"Cannot read {path}: {error.strerror or error}.")


def unwritable(path: Path, error: Exception) -> CorewiseError:
    reason = getattr(error, "strerror", None) or error
    return CorewiseError(f"Cannot write {path}: {reason}. Choose a writable folder with room.")


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte-order mark and with every line ending in LF."""
    try:
        text = text_reader(io.BufferedReader(io.BytesIO(data)), "strict").read()
    except UnicodeDecodeError as error:
        offset = len(data) - len(error.object) + error.start  # a codec may have dropped the mark
        raise CorewiseError(
            f"{name} is not valid {error.encoding.upper()} at byte {offset}. Save it as UTF-8 text."
        ) from None
    if "\0" in text:
        raise CorewiseError(f"{name} holds NUL bytes, so it is binary or damaged. Save it as UTF-8 text.")
    return text


def text_reader(file: "io.BufferedReader[Any]", errors: str) -> io.TextIOWrapper:
    """Decodes as `json.loads` does, which reads UTF-8 unless a byte-order mark or a NUL comes first."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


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
        raise unreadable(path, error) from None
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
    if deeper_than(value, MAX_JSON_DEPTH):
        raise too_deep
    return value


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key[:200]!r} appears twice")
        members[key] = value
    return members


def deeper_than(value: dict[str, Any] | list[Any], limit: int) -> bool:
    level: list[Any] = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            break
    return bool(level)


def json_line(value: object) -> str:
    """Strict JSON on one line. It has no infinity and no NaN, so they become null."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return json_line(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return _FRAGILE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"
