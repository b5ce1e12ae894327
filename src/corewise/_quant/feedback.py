"""Error feedback: each group of a row is rounded so as to cancel the errors of the groups before it.

Inputs are far from white. With their main directions as the columns of V, a row's rounding error `e` costs
|e|² + |Vᵀe|². GPTQ minimises the like with the whole covariance, which a short text cannot estimate. Of low
rank, all that the earlier groups leave behind is their *drift* Vᵀe, a few numbers for each row.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._jit import Array, Value, f32, fma, loop, scratch, var, zeros
from corewise._quant.base import PANEL

_CHAINS = 4


class ErrorFeedback(NamedTuple):
    """Arrays, outside a kernel or inside."""

    pull: Any
    """`f32[groups, group, rank]`: from the drift to what a group should add to its weights."""
    push: Any
    """`f32[groups, rank, group]`: from a group's errors to what they add to the drift."""


def plan_feedback(directions: NDArray[Any], group: int) -> ErrorFeedback:
    """`directions` is Vᵀ. The least cost comes of each group's doing its share of what those left can do."""
    rank = len(directions)
    push = directions.astype(np.float64).reshape(rank, -1, group).transpose(1, 0, 2)
    reach = np.cumsum((push @ push.mT)[::-1], axis=0)[::-1]  # VᵀV of each group and all after it
    pull = -np.linalg.solve(np.eye(rank) + reach, push).mT
    return ErrorFeedback(*(np.ascontiguousarray(each, np.float32) for each in (pull, push)))


class Drift:
    """Of one panel's rows, inside a kernel. A group's values are `f32[group, PANEL]`."""

    def __init__(self, feedback: ErrorFeedback) -> None:
        self._feedback, self._sums = feedback, scratch(f32, feedback.pull.width, PANEL)
        for direction in loop(self._sums.length):
            self._sums[direction, :] = zeros(f32)

    def steer(self, group: Value, weights: Array) -> None:
        _add_product(weights, self._feedback.pull.at(group), self._sums)

    def add(self, group: Value, errors: Array) -> None:
        _add_product(self._sums, self._feedback.push.at(group), errors)


def _add_product(out: Array, matrix: Array, rows: Array) -> None:
    """`out += matrix @ rows`, where each row of `out` and `rows` is a vector."""
    for first in loop(out.length, step=_CHAINS):
        sums = [var(out[first + i, :]) for i in range(_CHAINS)]
        for column in loop(rows.length):
            row = rows[column, :]
            for i, total in enumerate(sums):
                total.set(fma(row, matrix[first + i, column], total))
        for i, total in enumerate(sums):
            out[first + i, :] = total
