"""RoPE's cosines and sines."""

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import Rope
from corewise._jit import f32
from corewise._runtime import Spec

_BLOCK = 512


def rope_angles(rope: Rope, head_dim: int, positions: range) -> NDArray[np.float32]:
    """`[position, cosines or sines, head_dim / 2]`. Angles are rounded to floats, as in training."""
    angles = np.outer(np.array(positions, np.float32), rope.frequencies(head_dim))
    return np.stack([np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude], axis=1)


class RopeTable:
    """The angles of a whole context, worked out as positions are reached and always in the same blocks."""

    def __init__(self, rope: Rope, head_dim: int, max_context: int) -> None:
        self._rope, self._head_dim, self._filled = rope, head_dim, 0
        self.angles = Spec(f32, (max_context, 2, head_dim // 2)).allocate()

    def cover(self, positions: int) -> None:
        while self._filled < positions:
            block = range(self._filled, min(self._filled + _BLOCK, len(self.angles)))
            self.angles[block.start : block.stop] = rope_angles(self._rope, self._head_dim, block)
            self._filled += _BLOCK
