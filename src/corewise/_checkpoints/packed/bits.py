"""Unpacking bit streams and transposing, in blocks that fit the cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 18
_TILE = 64


def unpack(packed: NDArray[Any], bits: int, order: NDArray[np.int32] | None = None) -> NDArray[np.uint8]:
    """One code to a byte. Each row is a little-endian bit stream, and `order` permutes the columns."""
    stream = packed.view(np.uint8)
    codes = np.empty((len(stream), stream.shape[1] * 8 // bits), np.uint8)
    for rows in row_blocks(codes):
        if order is None:
            codes[rows] = _spread(stream[rows], bits)
        else:
            _spread(stream[rows], bits).take(order, axis=1, out=codes[rows], mode="clip")  # "raise" buffers
    return codes


def row_blocks(matrix: NDArray[Any]) -> Iterator[slice]:
    """Slices of rows that each fit in the L2 cache."""
    step = max(1, _BLOCK_BYTES * len(matrix) // max(1, matrix.nbytes))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """As `matrix.T.copy()`, which would miss the cache at every item."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    # With rows of a power of two, a whole column falls in one cache set. Padded rows spread it out.
    padded = np.empty((_TILE, matrix.shape[1] + 16), matrix.dtype)[:, :-16]
    for row in range(0, len(matrix), _TILE):
        tile = padded[: len(matrix) - row]
        tile[:] = matrix[row : row + _TILE]
        result[:, row : row + _TILE] = tile.T
    return result


def _spread(stream: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """SWAR unpacking: widens a few codes to a word with a byte for each, then moves them apart by halves."""
    if bits == 8:
        return stream
    words: NDArray[Any]
    if bits == 3:
        words = np.zeros((len(stream), stream.shape[1] // 3), np.uint64)
        for byte in range(3):
            words.view(np.uint8)[:, byte::8] = stream[:, byte::3]
    else:
        words = stream.astype(f"u{8 // bits}")
    count = words.itemsize
    while count := count // 2:
        words |= words << count * (8 - bits)
        words &= sum((2 ** (count * bits) - 1) << 8 * byte for byte in range(0, words.itemsize, count))
    return words.view(np.uint8)


def sorted_by_group(groups: NDArray[Any], span: int) -> NDArray[np.int32] | None:
    """The act-order permutation for each input's group index. None unless the groups each have `span`."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    return order if np.array_equal(groups[order], np.arange(len(groups)) // span) else None
