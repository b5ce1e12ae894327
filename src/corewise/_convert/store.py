"""Converted weights on disk: the block as it lies in memory, then a JSON label, then the label's length.

Every load checks every byte against the label's checksum, so damage can only ever cost a new conversion.
"""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._cache import write_atomically

SUFFIX = ".weights"
_CHUNK_BYTES = 4 << 20
"""Small enough that a chunk is hashed while it is still in cache, and a whole number of huge pages."""
_MAX_LABEL_BYTES = 1 << 16


@dataclass(frozen=True)
class Label:
    model: str
    weights: str
    key: str
    """Covers everything that the block was made from."""
    checksum: str


def read_label(path: Path) -> Label | None:
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            length = min(int.from_bytes(file.read(), "little"), _MAX_LABEL_BYTES)
            file.seek(-8 - length, os.SEEK_END)
            return Label(**json.loads(file.read(length)))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def save(path: Path, block: NDArray[np.uint8], *, model: str, weights: str, key: str, threads: int) -> None:
    label = json.dumps(asdict(Label(model, weights, key, _checksum(block, key, threads)))).encode()
    with write_atomically(path) as file:
        file.write(block.data)
        file.write(label + len(label).to_bytes(8, "little"))


def load(path: Path, block: NDArray[np.uint8], *, key: str, threads: int) -> bool:
    """Whether `block` now holds the weights that `key` stands for. If not, it may hold anything."""
    label = read_label(path)
    if label is None or label.key != key:
        return False

    def read(start: int, chunk: memoryview) -> None:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while chunk and (count := file.readinto(chunk)):
                chunk = chunk[count:]

    try:
        intact = _checksum(block, key, threads, fetch=read) == label.checksum
    except OSError:
        return False
    with suppress(OSError):
        os.utime(path)  # `corewise cache` goes by the last use
    return intact


def _checksum(
    block: NDArray[np.uint8], key: str, threads: int, fetch: Callable[[int, memoryview], None] | None = None
) -> str:
    def digest(start: int) -> bytes:
        chunk = block[start : start + _CHUNK_BYTES].data
        if fetch:
            fetch(start, chunk)
        return xxhash.xxh3_128_digest(chunk)

    with ThreadPoolExecutor(threads) as pool:
        digests = pool.map(digest, range(0, len(block), _CHUNK_BYTES))
        return xxhash.xxh3_128_hexdigest(key.encode() + b"".join(digests))
