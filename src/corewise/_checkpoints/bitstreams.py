"""Packed codes to bytes, quickly: several codes move at once, in blocks that stay in the cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 18
_TILE = 64


def unpack(packed: NDArray[Any], bits: int, order: NDArray[np.int32] | None = None) -> NDArray[np.uint8]:
    """Each row of a matrix is a stream of codes, lowest bits first. `order` picks the result's columns."""
    stream = packed.view(np.uint8)
    codes = np.empty((len(stream), stream.shape[1] * 8 // bits), np.uint8)
    for rows in blocks(codes):
        if order is None:
            codes[rows] = _spread(stream[rows], bits)
        else:
            _spread(stream[rows], bits).take(order, axis=1, out=codes[rows], mode="clip")  # "raise" buffers
    return codes


def blocks(matrix: NDArray[Any]) -> Iterator[slice]:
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
    """Loads a few codes into a word with a byte for each, then moves its halves apart, its quarters..."""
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
