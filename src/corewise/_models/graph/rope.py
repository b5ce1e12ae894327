"""RoPE's cosines and sines.

LongRoPE and dynamic NTK choose their frequencies by a sequence's length. A *stage* is a range of lengths
between two of a model's thresholds. Keys of different stages never meet: a sequence that grows into the next
stage is computed again from its first token.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import Rope
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec

Floats: TypeAlias = NDArray[np.float32]

_BLOCK = 512


def rope_angles(rope: Rope, dim: int, positions: range, length: int | None = None) -> Floats:
    """`[position, cosines or sines, rotating pair]`. Angles are rounded to `float32`, as in training.

    `length` is the sequence's, which by default ends where `positions` do.
    """
    angles = np.outer(np.array(positions, np.float32), rope.frequencies(dim, length or positions.stop))
    return np.stack([np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude], axis=1)


def rotated(x: Floats, cos: Floats, sin: Floats, dim: int) -> Floats:
    """Rotate-half RoPE along the last axis: angle `i` turns channels `i` and `i + dim / 2`."""
    first, second = slice(cos.shape[-1]), slice(dim // 2, dim // 2 + cos.shape[-1])
    a, b, result = x[..., first], x[..., second], x.copy()
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result


def apply_rope(x: Floats, rope: Rope, dim: int, direction: int = 1) -> Floats:
    """RoPE on the first `dim` channels of `x[..., token, channel]`. A direction of -1 gives the transpose."""
    cos, sin = rope_angles(rope, dim, range(x.shape[-2])).transpose(1, 0, 2)
    return rotated(x, cos, direction * sin, dim)


class RopeTable:
    """`angles[position, stage, cosines or sines, pair]`, filled in fixed blocks, as far as needed."""

    def __init__(self, rope: Rope, dim: int, max_context: int, thresholds: Sequence[int] = ()) -> None:
        """`thresholds` are the whole model's. A RoPE that has none of its own gets a single stage."""
        self._rope, self._dim, self._filled = rope, dim, 0
        self._shortest = [1, *(threshold + 1 for threshold in thresholds if rope.thresholds)]
        pairs = len(rope.frequencies(dim))
        self.angles = ArraySpec(f32, (max_context, len(self._shortest), 2, pairs)).allocate()

    def cover(self, positions: int) -> None:
        while self._filled < positions:
            block = range(self._filled, min(self._filled + _BLOCK, len(self.angles)))
            for stage, length in enumerate(self._shortest):
                self.angles[block.start : block.stop, stage] = rope_angles(
                    self._rope, self._dim, block, length
                )
            self._filled += _BLOCK
