"""Weights that are still on the hub. Range requests read their headers, to check them before a download."""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corewise._checkpoints import pytorch, safetensors
from corewise._checkpoints.pytorch import unpickle
from corewise._checkpoints.tensors import CorruptFileError, TensorInfo
from corewise._errors import CorewiseError

_READ_AHEAD_BYTES = 2**16
_FIRST_MEMBER = re.compile(rb"PK\x03\x04.{4}\0\0.{16}(.{4})", re.DOTALL)
"""An uncompressed zip member's header, which ends with the lengths of its name and of its padding."""


@dataclass(frozen=True)
class RemoteFile:
    """A file on the hub, with the `read` of a `StampedFile`."""

    path: Path
    """owner/name/file, for messages."""
    size: int
    read_range: Callable[[int, int], bytes]
    """From a start to a stop, both within the file."""

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_RangeStream(self), _READ_AHEAD_BYTES)

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        data = self.read_range(offset, offset + math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


class _RangeStream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_range(self._position, min(self._position + len(buffer), self._file.size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def read_header(file: RemoteFile) -> safetensors.SafetensorsHeader:
    with file.open() as stream:
        return safetensors.parse_header(stream, file.size, str(file.path))


def read_state_dict(file: RemoteFile) -> dict[str, TensorInfo] | None:
    """Names, shapes and types. Offsets are left at 0, since each would cost a request of its own.

    None for a file that is not laid out as `torch.save` does it, which only the whole reader can judge.
    """
    head = io.BytesIO(file.read_range(0, min(file.size, pytorch.MAX_TABLE_BYTES)))
    if member := _FIRST_MEMBER.match(head.getvalue()):
        name_bytes, padding_bytes = struct.unpack("<HH", member[1])
        head.seek(member.end())
        if not head.read(name_bytes).endswith(b"/data.pkl"):
            return None
        head.seek(padding_bytes, io.SEEK_CUR)
    elif not head.getvalue().startswith(pickle.PROTO):
        return None
    try:
        for _ in range(0 if member else 3):  # before PyTorch 1.6: a magic number, a version and the machine
            unpickle(head)
        views = pytorch.views_of(unpickle(head))
    except CorruptFileError as error:
        raise CorewiseError(f"{file.path} cannot be read as PyTorch weights: {error}.") from None
    if not all(type(length) is int for view in views.values() for length in view.shape):
        return None
    return {name: TensorInfo(view.shape, view.storage.code, 0, 0) for name, view in views.items()}
