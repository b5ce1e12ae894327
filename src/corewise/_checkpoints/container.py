"""The files that corewise writes: safetensors, with a version, checksums and every tensor on a cache line.

Saved models and the weight cache both use them. docs/file-format.md specifies the bytes.
"""

import errno
import json
import math
import mmap
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._checkpoints.arrays import TYPES
from corewise._checkpoints.fields import quote
from corewise._checkpoints.safetensors import read_header
from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular

VERSION = 1
ALIGNMENT = 64

_MAGIC = b'{"__metadata__":{"format":"corewise","version":"'
_OPENING = re.compile(rb'.{8}%b(\d{1,9})"(?:,"header_checksum":"(\w{32}))?' % re.escape(_MAGIC), re.DOTALL)
_OPENING_BYTES = 128
_BLANK = "0" * 32
_PADDING = ":padding"
_PAGE_BYTES = 4096
_CHUNK_BYTES = 4 << 20
"""Small enough that a chunk is hashed while it is still in cache, and a whole number of huge pages."""

Shapes: TypeAlias = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each tensor's type, as safetensors spells it, and its shape."""


def is_container(path: Path) -> bool:
    try:
        with open_regular(path) as file:
            return file.read(8 + len(_MAGIC))[8:] == _MAGIC
    except OSError:
        return False


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def check_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            errno.ENOSPC, f"it needs {format_bytes(size)}, and the disk has {format_bytes(free)} free"
        )


class Container:
    """A file whose header is intact. No file stays open, and the data is checked whenever it is fetched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            head = file.read(_OPENING_BYTES)
            if not (opening := _OPENING.match(head)):
                raise self.damaged("its header has no version")
            if (version := int(opening[1])) > VERSION:
                raise CorewiseError(
                    f"{path} is in version {version} of corewise's file format, and this release reads up to "
                    f"version {VERSION}. Upgrade corewise, or quantize the original model again."
                )
            header = read_header(path)
            self.start = 8 + int.from_bytes(head[:8], "little")
            """Where the data begins in the file."""
            self.data_bytes = os.fstat(file.fileno()).st_size - self.start
            file.seek(opening.end())
            self.identity = checksum(file.read(max(self.start - opening.end(), 0)))
            """Covers the header, and so the data's checksum too."""
        if version < 1 or self.identity.encode() != opening[2]:
            raise self.damaged("its header does not match its checksum")
        self.metadata = header.metadata
        self.tensors = {name: info for name, info in header.tensors.items() if not name.endswith(_PADDING)}
        for name, info in self.tensors.items():
            if info.offset % ALIGNMENT or self.start % ALIGNMENT or self.data_bytes % ALIGNMENT:
                raise self.damaged(f"the tensor {quote(name)} does not lie on whole cache lines")

    def damaged(self, reason: str) -> CorewiseError:
        return CorewiseError(
            f"{self.path} is damaged: {reason}. Fetch it again, or quantize the original model again."
        )

    def read_bytes(self, name: str) -> bytes:
        """One tensor, unchecked."""
        with self._opened() as file:
            file.seek(self.tensors[name].offset)
            return file.read(self.tensors[name].nbytes)

    def copy(self, block: NDArray[np.uint8], threads: int) -> None:
        """Fills `block` with all of the data."""
        self._verify(
            lambda start: _read(self.path, self.start + start, block[start:][:_CHUNK_BYTES]), threads
        )

    def map(self, threads: int, *, is_resident: bool) -> NDArray[np.uint8]:
        """All of the data, read-only. Unless it `is_resident`, checking it leaves none in this process."""
        with self._opened() as file:
            if os.fstat(file.fileno()).st_size != self.start + self.data_bytes:
                raise CorewiseError(f"{self.path} changed while it was being read. Load the model again.")
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if is_resident and sys.platform == "linux":
            with suppress(OSError):  # few file systems can
                region.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(region, np.uint8)[self.start :]
        if is_resident:
            self._verify(lambda start: block[start:][:_CHUNK_BYTES], threads)
        else:
            self._verify(_reader(self.path, self.start, self.data_bytes), threads)
        return block

    def _verify(self, chunk_at: Callable[[int], NDArray[np.uint8]], threads: int) -> None:
        with self._explaining_failures():
            if _data_checksum(chunk_at, self.data_bytes, threads) != self.metadata.get("data_checksum"):
                raise self.damaged("its weights do not match their checksum")

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._explaining_failures(), open_regular(self.path) as file:
            yield file

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CorewiseError(f"Cannot read {self.path}: {error.strerror or error}.") from None


class Outline:
    """Where tensors would lie in a file, in order."""

    def __init__(self, shapes: Shapes, metadata: Mapping[str, str]) -> None:
        self._metadata, self._data_bytes = metadata, 0
        self._entries: dict[str, Any] = {}
        for name, (code, shape) in shapes.items():
            self._append(name, code, shape)
            if gap := -self._data_bytes % ALIGNMENT:  # the safetensors library allows no holes
                self._append(name + _PADDING, "U8", (gap,))
        self._start = len(self._header(_BLANK))
        self.size = self._start + self._data_bytes

    def offset(self, name: str) -> int:
        """From the start of the data."""
        return int(self._entries[name]["data_offsets"][0])

    def _append(self, name: str, code: str, shape: tuple[int, ...]) -> None:
        begin = self._data_bytes
        self._data_bytes += math.prod(shape) * TYPES[code][1]
        self._entries[name] = {"dtype": code, "shape": shape, "data_offsets": (begin, self._data_bytes)}

    def _header(self, data_checksum: str) -> bytes:
        own = {"format": "corewise", "version": str(VERSION), "header_checksum": _BLANK}
        metadata = {**own, "data_checksum": data_checksum, **self._metadata}
        text = json.dumps({"__metadata__": metadata, **self._entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _PAGE_BYTES)
        opening, _, rest = text.partition(_BLANK.encode())
        return len(text).to_bytes(8, "little") + opening + checksum(rest).encode() + rest


class Writer(Outline):
    """A new file. Its tensors are zeros until they are written, in any order."""

    def __init__(self, file: BinaryIO, shapes: Shapes, metadata: Mapping[str, str]) -> None:
        super().__init__(shapes, metadata)
        self._file, self._path = file, Path(file.name)
        check_room(self._path.parent, self.size)
        file.truncate(self.size)

    def map(self) -> NDArray[np.uint8]:
        """The data, read-only: a write through a map would meet a full disk with SIGBUS."""
        with self._path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)[
                self._start :
            ]

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(self._start + offset)
        self._file.write(data)
        self._file.flush()

    def finish(self, threads: int) -> None:
        """The header comes last, so nothing takes an unfinished file for a model."""
        chunk_at = _reader(self._path, self._start, self._data_bytes)
        self.write(-self._start, self._header(_data_checksum(chunk_at, self._data_bytes, threads)))


def _data_checksum(chunk_at: Callable[[int], NDArray[np.uint8]], size: int, threads: int) -> str:
    with ThreadPoolExecutor(threads) as pool:
        starts = range(0, size, _CHUNK_BYTES)
        return checksum(b"".join(pool.map(lambda at: xxhash.xxh3_128_digest(chunk_at(at).data), starts)))


def _reader(path: Path, first: int, size: int) -> Callable[[int], NDArray[np.uint8]]:
    """Of chunks that nobody keeps."""
    return lambda start: _read(path, first + start, np.empty(min(size - start, _CHUNK_BYTES), np.uint8))


def _read(path: Path, offset: int, chunk: NDArray[np.uint8]) -> NDArray[np.uint8]:
    unfilled = chunk.data
    with open_regular(path) as file:
        file.seek(offset)
        while unfilled and (count := file.readinto(unfilled)):
            unfilled = unfilled[count:]
    return chunk[: len(chunk) - len(unfilled)]
