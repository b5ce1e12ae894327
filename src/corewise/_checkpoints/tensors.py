"""A checkpoint's tensors by name, whatever kind of file holds them."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corewise._checkpoints.fields import quote
from corewise._checkpoints.quantized import QuantizedTensor, StoredFormat
from corewise._errors import CorewiseError
from corewise._files import open_regular


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values that a tensor means, however they are packed."""


class Tensors(Mapping[str, Shaped]):
    """Headers are read at once, values on request. No file stays open, and any thread may read."""

    def __init__(self, model: str, entries: Mapping[str, Shaped]) -> None:
        self.model = model
        """What errors call the checkpoint."""
        self._entries = entries

    def __getitem__(self, name: str) -> Shaped:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @abstractmethod
    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        """A tensor, or a run of its first axis. An array is new, C-contiguous and of the stored type."""

    @abstractmethod
    def storage(self, name: str) -> StoredFormat:
        """Reads no weights. Raises `CorewiseError` if the tensor's type is none that weights can have."""

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        """Raises unless these are weights of the `expected` shapes, and ignorable tensors besides."""
        if missing := [name for name in expected if name not in self]:
            raise self.inconsistent(f"it lacks {_some(missing)}")
        for name, shape in expected.items():
            self.storage(name)
            if (found := self[name].shape) != shape:
                raise self.inconsistent(
                    f"{quote(name)} has the shape {list(found)}, but its config implies {list(shape)}"
                )
        if unexplained := [name for name in self if name not in expected and not ignorable(name)]:
            raise self.inconsistent(f"its config has no place for {_some(unexplained)}")

    def inconsistent(self, reason: str) -> CorewiseError:
        return CorewiseError(
            f"{self.model} is inconsistent: {reason}. Check that all of its files come from one model."
        )


@dataclass(frozen=True)
class FileStamp:
    """What changes when a file is rewritten or replaced."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class StampedFile:
    """A file that must stay as it is now. Make one before reading the header that gives the offsets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = stat_weights(path)
        # A copy can restore the modification time of the file that it overwrites, but not the change time.
        self.stamp, self._changed_ns = FileStamp.of(status), status.st_ctime_ns

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """The array at `offset` bytes, which the caller has checked to lie within the file.

        A copy rather than a memory map: converted layers do not stay resident, and a file that is cut
        meanwhile is an error instead of SIGBUS.
        """
        array = np.empty(shape, dtype)
        try:
            with open_regular(self.path) as file:
                is_whole = read_into(file, offset, array.reshape(-1).view(np.uint8))
                status = os.fstat(file.fileno())
        except OSError as error:
            raise CorewiseError(f"Cannot read {self.path}: {error.strerror or error}.") from None
        if not is_whole or (FileStamp.of(status), status.st_ctime_ns) != (self.stamp, self._changed_ns):
            raise changed(self.path)
        return array


def read_into(file: BinaryIO, offset: int, out: NDArray[np.uint8]) -> bool:
    """Whether the file had enough bytes to fill `out`. One call to the system returns at most 2 GB."""
    unfilled = out.data
    file.seek(offset)
    while unfilled and (count := file.readinto(unfilled)):  # type: ignore[attr-defined]
        unfilled = unfilled[count:]
    return not unfilled


def changed(name: str | Path) -> CorewiseError:
    return CorewiseError(f"{name} changed while it was being read. Load the model again.")


def consecutive(rows: slice, length: int) -> range:
    """The indices that `rows` picks along an axis of that length."""
    span = range(length)[rows]
    assert span.step == 1, "rows must be consecutive"
    return range(span.start, span.start + len(span))


def stat_weights(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise CorewiseError(
            f"Cannot read the weights in {path}: {error.strerror}. Fetch them again."
        ) from None


def _some(names: Sequence[str]) -> str:
    return f"the tensor {quote(names[0])}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
