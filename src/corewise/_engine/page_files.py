"""The prompt cache's folder: private, checksummed files of bytes, the least recently used deleted first.

A file is named by its key, and holds its data and then a checksum of both. Since no file is believed without
that, none needs a lock or an atomic write: what a crash or another process leaves half-written is a miss.
"""

import errno
import logging
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._checkpoints.tensors import read_into
from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular
from corewise._runtime.atomic import OWNER_ONLY
from corewise._runtime.memory import round_up
from corewise._runtime.system import is_ours, others_can_write

_log = logging.getLogger("corewise")

Buffers: TypeAlias = Sequence[NDArray[np.uint8]]

KEY_BYTES = 16
_CHECKSUM_BYTES = 16
_SUBFOLDER = "corewise-kv"
_NAME = re.compile(rf"[0-9a-f]{{{2 * KEY_BYTES}}}\.kv")
_DISK_BLOCK = 4096

_SCANS_PER_FILL = 32
"""A process measures the folder again once it has written this fraction of the limit. So each further process
that writes at the same time can exceed the limit by that much, until the next scan."""
_FREE_SHARE, _MOST_FREE_BYTES = 0.05, 10**9
"""How much of the disk is left to other programs."""


def private_folder(parent: Path) -> Path:
    """Where the files go. Even their names are private, since they would confirm a guess at a prompt."""
    folder = parent.absolute() / _SUBFOLDER
    try:
        for each in (parent, folder):
            each.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            status = each.stat()
            if others_can_write(status):
                raise CorewiseError(
                    f"Other users can write in {each}, so it cannot hold the prompt cache. "
                    "Name a folder of your own, and remove their access with `chmod go-w`."
                )
        if status.st_mode & 0o077:
            folder.chmod(OWNER_ONLY)
    except OSError as error:
        reason = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
        raise CorewiseError(
            f"Cannot keep the prompt cache in {parent}: {reason}. Name a writable folder."
        ) from None
    return folder


class PageFiles:
    """Any thread may read, and one may write. A file's modification time is its last use."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._allowance = 0  # the bytes that may be written before the next scan
        self._has_warned = False

    def has(self, key: bytes, data_bytes: int) -> bool:
        with suppress(OSError):
            return self._path(key).lstat().st_size == data_bytes + _CHECKSUM_BYTES
        return False

    def read(self, key: bytes, buffers: Buffers) -> bool:
        """Fills the buffers and checks them. If that fails, they are zeroed and the file is deleted."""
        with suppress(OSError), open_regular(self._path(key)) as file:
            is_read = is_ours(os.fstat(file.fileno())) and all(
                read_into(file, file.tell(), buffer) for buffer in buffers
            )
            if is_read and file.read(_CHECKSUM_BYTES) == _checksum(key, buffers):
                return True
        for buffer in buffers:
            buffer[:] = 0
        _delete(self._path(key))
        return False

    def touch(self, key: bytes, used_ns: int) -> None:
        with suppress(OSError):
            os.utime(self._path(key), ns=(used_ns, used_ns))

    def write(self, key: bytes, buffers: Buffers, used_ns: int, is_unchanged: Callable[[], bool]) -> bool:
        """Whether there was room. `is_unchanged` tells if the buffers have kept their data meanwhile."""
        path = self._path(key)
        try:
            self._reserve(sum(map(len, buffers)) + _CHECKSUM_BYTES, used_ns)
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(buffer.data for buffer in buffers)
                checksum = _checksum(key, buffers)
                if is_whole := is_unchanged():
                    file.write(checksum)
        except FileExistsError:  # another process is writing the same bytes
            return True
        except OSError as error:
            _delete(path)
            self._allowance = 0
            self._warn(error)
            return False
        if is_whole:
            self.touch(key, used_ns)
        else:
            _delete(path)
        return True

    def trim(self) -> None:
        """For a limit that is lower than it was."""
        with suppress(OSError):
            self._make_room(0, sys.maxsize)

    def _reserve(self, size: int, used_ns: int) -> None:
        if (size := round_up(size, _DISK_BLOCK)) > self._allowance:
            wanted = max(size, self._limit_bytes // _SCANS_PER_FILL) if size <= self._limit_bytes else 0
            self._allowance = min(wanted, self._make_room(wanted, used_ns))
        if size > self._allowance:
            limit = format_bytes(self._limit_bytes)
            raise OSError(errno.ENOSPC, f"the disk is full, or prompt_cache_size of {limit} is too small")
        self._allowance -= size

    def _make_room(self, wanted: int, used_ns: int) -> int:
        """Deletes only files that were last used before `used_ns`. Returns the bytes that are then free."""
        if not self._folder.exists():  # deleting it is the way to empty the cache
            self._folder.mkdir(OWNER_ONLY)
        files = sorted(self._scan())
        disk = shutil.disk_usage(self._folder)
        room = min(
            self._limit_bytes - sum(size for _, size, _ in files),
            disk.free - min(int(disk.total * _FREE_SHARE), _MOST_FREE_BYTES),
        )
        for last_used_ns, size, path in files:
            if room >= wanted or last_used_ns >= used_ns:
                break
            Path(path).unlink(missing_ok=True)
            room += size
        return room

    def _scan(self) -> Iterator[tuple[int, int, str]]:
        """The last use, size and path of each file of ours. A last use in the future counts as none."""
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _NAME.fullmatch(entry.name) and stat.S_ISREG((status := os.lstat(entry)).st_mode):
                        used_ns = status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0
                        yield used_ns, round_up(status.st_size, _DISK_BLOCK), entry.path

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"Cannot keep all of a prompt in {self._folder.parent} ({error.strerror}), "
                "so the rest will be computed again after a restart."
            )

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.kv"


def _checksum(key: bytes, buffers: Buffers) -> bytes:
    hasher = xxhash.xxh3_128(key)
    for buffer in buffers:
        hasher.update(buffer.data)
    return hasher.digest()


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
