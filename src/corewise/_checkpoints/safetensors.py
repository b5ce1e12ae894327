"""The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from corewise._checkpoints.tensors import MAX_DIMENSIONS, TYPES, CorruptFileError, TensorInfo
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular, parse_json, unreadable

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class SafetensorsHeader:
    """A file's tensors, each known to lie inside the file and clear of the others."""

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]


def read_header(path: str | os.PathLike[str]) -> SafetensorsHeader:
    try:
        with open_regular(Path(path)) as file:
            return parse_header(file, os.fstat(file.fileno()).st_size, str(path))
    except OSError as error:
        raise unreadable(path, error) from None


def parse_header(file: BinaryIO, file_bytes: int, source: str) -> SafetensorsHeader:
    """Padding between tensors is allowed, so that they can be aligned. Bytes after the last one are not."""
    try:
        entries = parse_json(_read_header_text(file, file_bytes), f"{source}'s header", unique_keys=True)
        start = file.tell()
        metadata = _parse_metadata(entries.pop("__metadata__", None))
        tensors = {name: _parse_entry(name, entry, start) for name, entry in entries.items()}
        _check_layout(tensors, start, file_bytes)
    except CorruptFileError as error:
        raise CorewiseError(f"{source} is not a valid safetensors file: {error}. Fetch it again.") from None
    return SafetensorsHeader(tensors, metadata)


def _read_header_text(file: BinaryIO, file_bytes: int) -> str:
    prefix = file.read(8)
    if prefix == b"version ":
        raise CorruptFileError("it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
    length = int.from_bytes(prefix, "little")
    if 8 + length > file_bytes:
        raise CorruptFileError(
            f"it is truncated or of another format, as its {file_bytes:,} bytes hold no header"
        )
    if length > MAX_HEADER_BYTES:
        raise CorruptFileError(f"its header has {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    try:
        return file.read(length).decode()
    except UnicodeDecodeError:
        raise CorruptFileError("its header is not UTF-8") from None


def _parse_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CorruptFileError("its metadata is not a table of strings")
    return metadata


def _parse_entry(name: str, entry: object, start: int) -> TensorInfo:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]}:
            counts = (*shape, begin, end)
        case _:
            raise CorruptFileError(f"tensor {quote(name)} lacks a type, a shape or its two offsets")
    if code not in TYPES:
        raise CorruptFileError(
            f"tensor {quote(name)} has the type {quote(code)}, not one of {', '.join(TYPES)}"
        )
    if len(shape) > MAX_DIMENSIONS or not all(type(count) is int and 0 <= count < 2**63 for count in counts):
        raise CorruptFileError(f"tensor {quote(name)} has an impossible shape or offset")
    _, item_bytes = TYPES[code]
    # NumPy cannot represent even an empty array whose other dimensions overflow.
    if math.prod(shape) * item_bytes != end - begin or math.prod(filter(None, shape)) * item_bytes >= 2**63:
        raise CorruptFileError(
            f"tensor {quote(name)} has {end - begin:,} bytes, which is wrong for {code} {shape}"
        )
    return TensorInfo(tuple(shape), code, start + begin, end - begin)


def _check_layout(tensors: dict[str, TensorInfo], start: int, file_bytes: int) -> None:
    end, previous = start, ""
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise CorruptFileError(f"tensors {quote(previous)} and {quote(name)} overlap")
        end, previous = tensor.offset + tensor.nbytes, name
    if end > file_bytes:
        raise CorruptFileError(f"it is truncated, with {file_bytes:,} of its {end:,} bytes")
    # A header length that is short by some of its padding still parses, and would shift every tensor.
    if end < file_bytes:
        raise CorruptFileError(f"it has {file_bytes:,} bytes, but its header accounts for {end:,}")
