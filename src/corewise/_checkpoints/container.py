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
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._checkpoints.safetensors import read_header
from corewise._checkpoints.tensors import TYPES, changed, read_into
from corewise._checks import quote
from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular, unreadable

VERSION = 1
ALIGNMENT = 64

_MAGIC = b'{"__metadata__":{"format":"corewise","version":"'
_PREFIX = re.compile(rb'.{8}%b(\d{1,9})"(?:,"header_checksum":"(\w{32}))?' % re.escape(_MAGIC), re.DOTALL)
_PREFIX_BYTES = 128
_BLANK = "0" * 32
_PADDING = ":padding"
_PAGE_BYTES = 4096
_CHUNK_BYTES = 4 << 20
"""Small enough that a chunk is hashed while it is still in cache, and a whole number of huge pages."""

Shapes: TypeAlias = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each tensor's type, as safetensors spells it, and its shape."""

Visitor: TypeAlias = Callable[[int, NDArray[np.uint8]], None]
"""Is shown each chunk of the data that a check reads, with its offset, on any thread."""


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
    """A file whose header is intact.

    Data is copied out and the copy is checked, never mapped: a mapping would follow whatever is written over
    the file, and raise SIGBUS once it is truncated. No file stays open.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self._head = head = file.read(_PREFIX_BYTES)
            if not (prefix := _PREFIX.match(head)):
                raise self.damaged("its header has no version")
            if (version := int(prefix[1])) > VERSION:
                raise CorewiseError(
                    f"{path} is in version {version} of corewise's file format, and this release reads up to "
                    f"version {VERSION}. Upgrade corewise, or quantize the original model again."
                )
            header = read_header(path)
            self.start = 8 + int.from_bytes(head[:8], "little")
            """Where the data begins in the file."""
            self.data_bytes = os.fstat(file.fileno()).st_size - self.start
            file.seek(prefix.end())
            self.identity = checksum(file.read(max(self.start - prefix.end(), 0)))
            """Covers the header, and so the data's checksum too."""
        if version < 1 or self.identity.encode() != prefix[2]:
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

    def copy(self, block: NDArray[np.uint8], threads: int, visit: Visitor | None = None) -> None:
        """Checks all of the data, and fills `block` with as much of its beginning as fits."""

        def chunk_at(start: int) -> NDArray[np.uint8]:
            if len(kept := block[start:][:_CHUNK_BYTES]) == _CHUNK_BYTES:
                return self._read_chunk(start, kept)
            chunk = self._read_chunk(start)
            kept[:] = chunk[: len(kept)]
            return chunk

        self._verify(chunk_at, threads, visit)

    def reader(self, threads: int, visit: Visitor | None = None) -> Callable[[str], NDArray[np.uint8]]:
        """Checks all of the data and keeps none. The result copies out one tensor, and checks that again."""
        digests = self._verify(self._read_chunk, threads, visit)

        @lru_cache(maxsize=2)  # small tensors share chunks
        def checked_chunk(index: int) -> NDArray[np.uint8]:
            chunk = self._read_chunk(index * _CHUNK_BYTES)
            if _digest(chunk) != digests[index]:
                raise changed(self.path)
            return chunk

        def read(name: str) -> NDArray[np.uint8]:
            info = self.tensors[name]
            tensor, filled = np.empty(info.nbytes, np.uint8), 0
            while filled < info.nbytes:
                index, skipped = divmod(info.offset - self.start + filled, _CHUNK_BYTES)
                part = checked_chunk(index)[skipped:][: info.nbytes - filled]
                tensor[filled:][: len(part)] = part
                filled += len(part)
            return tensor

        return read

    def _read_chunk(self, start: int, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        out = _new_chunk(start, self.data_bytes) if out is None else out
        with self._opened() as file:
            if not read_into(file, self.start + start, out):
                raise changed(self.path)
        return out

    def _verify(
        self, chunk_at: Callable[[int], NDArray[np.uint8]], threads: int, visit: Visitor | None
    ) -> list[bytes]:
        """Returns the digest of each chunk."""

        def visited(start: int) -> NDArray[np.uint8]:
            chunk = chunk_at(start)
            if visit:
                visit(start, chunk)
            return chunk

        digests = _chunk_digests(visited, self.data_bytes, threads)
        if checksum(b"".join(digests)) == self.metadata.get("data_checksum"):
            return digests
        with self._opened() as file:
            if file.read(_PREFIX_BYTES) != self._head:
                raise changed(self.path)
        raise self.damaged("its weights do not match their checksum")

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with open_regular(self.path) as file:
                yield file
        except OSError as error:
            raise unreadable(self.path, error) from None


class ContainerLayout:
    """The header of a container with these tensors in this order, and so their offsets and its size."""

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
        prefix, _, rest = text.partition(_BLANK.encode())
        return len(text).to_bytes(8, "little") + prefix + checksum(rest).encode() + rest


class ContainerWriter(ContainerLayout):
    """A new file, open for reading too. Its tensors are zeros until they are written, in any order.

    The values in `metadata` may change until `finish`, but not their lengths.
    """

    def __init__(self, file: BinaryIO, shapes: Shapes, metadata: Mapping[str, str]) -> None:
        super().__init__(shapes, metadata)
        self._file = file
        check_room(Path(file.name).parent, self.size)
        file.truncate(self.size)

    def map(self) -> NDArray[np.uint8]:
        """The data, read-only: a write through a map would meet a full disk with SIGBUS."""
        region = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(region, np.uint8)[self._start :]

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(self._start + offset)
        self._file.write(data)
        self._file.flush()

    def finish(self, threads: int) -> None:
        """The header comes last, so nothing takes an unfinished file for a model."""
        position = threading.Lock()

        def chunk_at(start: int) -> NDArray[np.uint8]:
            chunk = _new_chunk(start, self._data_bytes)
            with position:
                if not read_into(self._file, self._start + start, chunk):
                    raise OSError(errno.EIO, "it was truncated while it was being written")
            return chunk

        header = self._header(checksum(b"".join(_chunk_digests(chunk_at, self._data_bytes, threads))))
        assert len(header) == self._start
        self.write(-self._start, header)


def _chunk_digests(chunk_at: Callable[[int], NDArray[np.uint8]], size: int, threads: int) -> list[bytes]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda start: _digest(chunk_at(start)), range(0, size, _CHUNK_BYTES)))


def _digest(chunk: NDArray[np.uint8]) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(chunk.data)  # releases the GIL, which the one-shot functions of xxhash 3 do not
    return hasher.digest()


def _new_chunk(start: int, data_bytes: int) -> NDArray[np.uint8]:
    return np.empty(min(data_bytes - start, _CHUNK_BYTES), np.uint8)
