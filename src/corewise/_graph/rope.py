"""RoPE's cosines and sines."""

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import Rope
from corewise._jit import f32
from corewise._runtime import Spec

_BLOCK = 512


def rope_angles(rope: Rope, dim: int, positions: range, context: int | None = None) -> NDArray[np.float32]:
    """`[position, cosines or sines, dim / 2]`. Angles are rounded to floats, as in training.

    Some scalings depend on the length of the `context`, which by default ends where `positions` do.
    """
    angles = np.outer(np.array(positions, np.float32), rope.frequencies(dim, context or positions.stop))
    return np.stack([np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude], axis=1)


class RopeTable:
    """The angles of a whole context, worked out as positions are reached and always in the same blocks.

    The scaling is that for `max_context`, however short a sequence is, so that no cached key goes stale.
    """

    def __init__(self, rope: Rope, dim: int, max_context: int) -> None:
        self._rope, self._dim, self._filled = rope, dim, 0
        self.angles = Spec(f32, (max_context, 2, dim // 2)).allocate()

    def cover(self, positions: int) -> None:
        while self._filled < positions:
            block = range(self._filled, min(self._filled + _BLOCK, len(self.angles)))
            self.angles[block.start : block.stop] = rope_angles(
                self._rope, self._dim, block, len(self.angles)
            )
            self._filled += _BLOCK
