"""The few directions in which a matrix's inputs mostly lie, and where its rounding errors do most harm."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._quant import FP32, PANEL, TINY, ErrorFeedback, TwoLevelFormat, plan_feedback
from corewise._runtime import Program, Team, allocate

Floats: TypeAlias = NDArray[np.float32]

RANK = 64

_TOKENS_EACH = 16
"""A direction for which there are fewer tokens is mostly chance."""
_LOUDEST = 16
"""Times the median token's energy. First tokens have up to a million times as much."""
_DAMPING = 2
"""A direction counts by its energy over this many times an average one's."""
_MOST_WEIGHT = 1 / 8
"""Times the width. With more, a row's last groups would be pulled far from their weights."""
_SPARE, _PASSES = 8, 3


class Directions(NamedTuple):
    rows: Floats
    """Up to `RANK`, such that rowsᵀ rows is the leading part of Σxxᵀ."""
    energy: Floats
    """Σx² for each channel. In both, loud tokens are turned down."""
    tokens: int


def main_directions(x: Floats, earlier: Directions | None = None) -> Directions:
    """By subspace iteration. Earlier tokens take part through their own directions."""
    loudness = np.einsum("tc,tc->t", x, x)
    x = x * np.sqrt(np.minimum(1, _LOUDEST * np.median(loudness) / np.maximum(loudness, TINY)))[:, None]
    energy, tokens = np.einsum("tc,tc->c", x, x), len(x)
    if earlier:
        x, energy, tokens = np.vstack([earlier.rows, x]), earlier.energy + energy, earlier.tokens + tokens
    if not np.isfinite(energy).all():  # which the caller reports
        return Directions(x[:0], energy, tokens)
    balanced = x / np.maximum(energy, TINY) ** 0.25  # about as they will be when they are multiplied
    mixes = np.random.default_rng(0).standard_normal((len(x), RANK + _SPARE), np.float32)
    for _ in range(_PASSES):
        mixes = np.linalg.qr(balanced @ (balanced.T @ mixes))[0]
    leading = mixes.T @ balanced
    best = np.linalg.eigh(leading @ leading.T)[1][:, ::-1][:, : min(RANK, tokens // _TOKENS_EACH)]
    return Directions((mixes @ best).T @ x, energy, tokens)


def feedback_for(directions: Directions, factors: Floats, team: Team) -> ErrorFeedback:
    """For rows that are multiplied by `factors` and rotated."""
    (count, inputs), width = directions.rows.shape, len(factors)
    rows, rotated = np.zeros((RANK, width), np.float32), allocate(FP32.layout(RANK // PANEL, width))
    rows[:count, :inputs] = directions.rows
    team.run(Program([kernels.pack.bind(team.isa, rotated, rows, 1 / factors, format=FP32)]))
    average = (
        (directions.energy / factors[:inputs] ** 2).sum(dtype=float) / width * kernels.rotation_block(width)
    )
    weighted = FP32.dequantize(rotated) / np.sqrt(_DAMPING * average + TINY)
    excess = np.maximum(1, np.vecdot(weighted, weighted) / (_MOST_WEIGHT * width))
    return plan_feedback(weighted / np.sqrt(excess)[:, None], TwoLevelFormat.group)
