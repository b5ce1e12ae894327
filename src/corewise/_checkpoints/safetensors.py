"""The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from corewise._checkpoints.fields import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular, parse_json

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 8

# The format's code for a type: NumPy's name for it, and its size in bytes.
_TYPES = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


@dataclass(frozen=True)
class TensorInfo:
    """A row-major tensor at `offset` bytes from the start of its file. `code` is its type, such as `BF16`."""

    shape: tuple[int, ...]
    code: str
    offset: int
    nbytes: int

    @property
    def dtype(self) -> np.dtype[Any]:
        name, _ = _TYPES[self.code]
        if not hasattr(np, name):
            # Importing it teaches NumPy the name. That takes about half a second, so it waits until now.
            import ml_dtypes  # noqa: F401
        return np.dtype(name)


@dataclass(frozen=True)
class Header:
    """A file's tensors, each known to lie inside the file and clear of the others."""

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]


class _Damage(Exception):
    """What is wrong with a header, as the end of a sentence."""


def read_header(path: str | os.PathLike[str]) -> Header:
    """Padding between tensors is allowed, so that they can be aligned. Bytes after the last one are not."""
    try:
        with open_regular(Path(path)) as file:
            file_bytes = os.fstat(file.fileno()).st_size
            entries = parse_json(_read_header_text(file, file_bytes), f"{path}'s header", unique_keys=True)
            start = file.tell()
        metadata = _parse_metadata(entries.pop("__metadata__", None))
        tensors = {name: _parse_entry(name, entry, start) for name, entry in entries.items()}
        _check_layout(tensors, start, file_bytes)
    except _Damage as damage:
        raise CorewiseError(f"{path} is not a valid safetensors file: {damage}. Fetch it again.") from None
    except OSError as error:
        raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None
    return Header(tensors, metadata)


def _read_header_text(file: BinaryIO, file_bytes: int) -> str:
    prefix = file.read(8)
    if prefix == b"version ":
        raise _Damage("it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
    length = int.from_bytes(prefix, "little")
    if 8 + length > file_bytes:
        raise _Damage(f"it is truncated or of another format, as its {file_bytes:,} bytes hold no header")
    if length > MAX_HEADER_BYTES:
        raise _Damage(f"its header has {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    try:
        return file.read(length).decode()
    except UnicodeDecodeError:
        raise _Damage("its header is not UTF-8") from None


def _parse_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _Damage("its metadata is not a table of strings")
    return metadata


def _parse_entry(name: str, entry: object, start: int) -> TensorInfo:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]}:
            counts = (*shape, begin, end)
        case _:
            raise _Damage(f"tensor {quote(name)} lacks a type, a shape or its two offsets")
    if code not in _TYPES:
        raise _Damage(f"tensor {quote(name)} has the type {quote(code)}, not one of {', '.join(_TYPES)}")
    if len(shape) > MAX_DIMENSIONS or not all(type(count) is int and 0 <= count < 2**63 for count in counts):
        raise _Damage(f"tensor {quote(name)} has an impossible shape or offset")
    _, item_bytes = _TYPES[code]
    # NumPy cannot represent even an empty array whose other dimensions overflow.
    if math.prod(shape) * item_bytes != end - begin or math.prod(filter(None, shape)) * item_bytes >= 2**63:
        raise _Damage(f"tensor {quote(name)} has {end - begin:,} bytes, which is wrong for {code} {shape}")
    return TensorInfo(tuple(shape), code, start + begin, end - begin)


def _check_layout(tensors: dict[str, TensorInfo], start: int, file_bytes: int) -> None:
    end, previous = start, ""
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise _Damage(f"tensors {quote(previous)} and {quote(name)} overlap")
        end, previous = tensor.offset + tensor.nbytes, name
    if end > file_bytes:
        raise _Damage(f"it is truncated, with {file_bytes:,} of its {end:,} bytes")
    # A header length that is short by some of its padding still parses, and would shift every tensor.
    if end < file_bytes:
        raise _Damage(f"it has {file_bytes:,} bytes, but its header accounts for {end:,}")
