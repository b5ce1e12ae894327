"""Checked reads at any offset of a container, for a table that is too large to copy into memory.

A memory map would follow whatever is written over the file, and raise SIGBUS once it is truncated. Here the
file stays open, so it may be deleted or replaced by a rename, and any change to its bytes is an error.
"""

import weakref

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corewise._checkpoints.container import Container
from corewise._checkpoints.tensors import read_into
from corewise._errors import CorewiseError
from corewise._files import open_regular, unreadable

_BLOCK_BYTES = 4096
"""Each block of the data has a checksum of its own: the sum of its 64-bit words."""

_BATCH_BYTES = 1 << 20
"""Blocks are read this many bytes at a time, and checked while they are still in cache."""


class RandomAccess:
    """`note` must be the visitor of a pass that verifies the container. Only one thread may `read`."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._checksums = np.zeros(container.data_bytes // _BLOCK_BYTES + 2, np.uint64)
        try:
            self._file = open_regular(container.path)
        except OSError as error:
            raise unreadable(container.path, error) from None
        weakref.finalize(self, self._file.close)

    def note(self, start: int, chunk: NDArray[np.uint8]) -> None:
        words = chunk.view(np.uint64)
        sums = np.add.reduceat(words, np.arange(0, len(words), _BLOCK_BYTES // words.itemsize))
        self._checksums[start // _BLOCK_BYTES :][: len(sums)] = sums

    def read(self, name: str, ids: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """`out[i] = tensor[ids[i]]`, for a `U8` matrix."""
        info, size = self._container.tensors[name], out.shape[1]
        firsts, skips = np.divmod(info.offset - self._container.start + ids * size, _BLOCK_BYTES)
        count = -(-size // _BLOCK_BYTES) + 1
        step = max(1, _BATCH_BYTES // (count * _BLOCK_BYTES))
        for batch in (slice(start, start + step) for start in range(0, len(ids), step)):
            windows = sliding_window_view(self._blocks(firsts[batch], count), size, axis=1)
            out[batch] = windows[np.arange(len(windows)), skips[batch]]

    def _blocks(self, firsts: NDArray[np.int64], count: int) -> NDArray[np.uint8]:
        """A row of `count` blocks from each of `firsts`. What lies past the file's end reads as zeros."""
        path, rows = self._container.path, np.zeros((len(firsts), count * _BLOCK_BYTES), np.uint8)
        try:
            for first, row in zip(firsts.tolist(), rows, strict=True):
                read_into(self._file, self._container.start + first * _BLOCK_BYTES, row)
        except OSError as error:
            raise unreadable(path, error) from None
        sums = rows.view(np.uint64).reshape(len(rows), count, -1).sum(axis=2)
        if not np.array_equal(sums, self._checksums[firsts[:, None] + np.arange(count)]):
            raise CorewiseError(
                f"{path} was overwritten while the model was reading embeddings from it. Load the model "
                "again. To update such a file safely, rename the new one over it."
            )
        return rows
