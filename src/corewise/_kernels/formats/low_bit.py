"""What the formats of 3 to 6 bits share: rows are rounded a group at a time, with error feedback."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats.base import PANEL, MatrixArrays, TableFormat
from corewise._kernels.formats.int8 import TINY, ByteFormat
from corewise._runtime.jit import Array, Value, f32, fma, loop, scratch, shuffle, var, zeros

GROUP = 32

_CHAINS = 4
"""Independent FMA chains, to hide latency."""


class ErrorFeedback(NamedTuple):
    """The tables of `plan_feedback`: NumPy arrays outside a kernel, and `Array`s inside."""

    correction: Any
    """`f32[groups, group, rank]`: maps the drift to what a group adds to its weights before rounding."""
    projection: Any
    """`f32[groups, rank, group]`: maps a group's rounding errors to their part of the drift."""


class LowBitFormat(ByteFormat, TableFormat):
    """A weight is an integer *level* within -128 to 127, times its row's scale."""

    group = GROUP

    relative_error: float
    """The squared error of rounding a Gaussian row, as a share of its energy."""

    @abstractmethod
    def choose_scales(self, stored: MatrixArrays, panel: Value, columns: Array) -> Value:
        """Returns each row's scale, and stores any others that are chosen before the groups are rounded."""

    @abstractmethod
    def round_group(
        self, stored: MatrixArrays, panel: Value, group: Value, targets: Array, levels: Array
    ) -> None:
        """Stores the codes nearest to `targets`, and writes their `levels`. Both are `f32[GROUP, PANEL]`."""

    def pack(
        self, stored: MatrixArrays, panel: Value, columns: Array, feedback: ErrorFeedback | None = None
    ) -> None:
        row_scales = self.choose_scales(stored, panel, columns)
        inverse = 1.0 / row_scales
        targets, levels, errors = (scratch(f32, GROUP, PANEL) for _ in range(3))
        drift = _Drift(feedback) if feedback else None
        energy, correlation = var(zeros(f32) + TINY), var(zeros(f32) + TINY)
        for group in loop(columns.length // GROUP):
            for i in loop(GROUP):
                targets[i, :] = columns[group * GROUP + i, :] * inverse
            if drift:
                drift.correct(group, targets)
            self.round_group(stored, panel, group, targets, levels)
            for i in loop(GROUP):
                exact = columns[group * GROUP + i, :] * inverse
                energy.set(fma(exact, exact, energy))
                correlation.set(fma(exact, levels[i, :], correlation))
                errors[i, :] = fma(levels[i, :], 1 + self.relative_error, -exact)  # about as corrected below
            if drift:
                drift.add(group, errors)
        # Minimum-error rounding shrinks a row a little. That bias would add up over layers, so undo it.
        stored["scales"][panel, :] = row_scales * energy / correlation


def repeat_low(lanes: Value, part: Any) -> Value:
    """Fills each 32-bit lane with copies of its lowest `part`."""
    copies = 32 // part.bits
    return shuffle(lanes.view(part), (index - index % copies for index in range(PANEL * copies)))


def plan_feedback(directions: NDArray[Any], group: int) -> ErrorFeedback:
    """GPTQ's error feedback for a covariance of low rank, which a short text can estimate.

    `directions` is Vᵀ, `[rank, width]`, for the inputs' weighted principal directions V. A row's rounding
    error `e` costs |e|² + |Vᵀe|², so all that earlier groups pass on is their *drift* Vᵀe. Each group applies
    its part of the least-squares correction that it and the later groups can make.
    """
    rank = len(directions)
    projection = directions.astype(np.float64).reshape(rank, -1, group).transpose(1, 0, 2)
    # VᵀV over each group and all after it.
    remaining = np.cumsum((projection @ projection.mT)[::-1], axis=0)[::-1]
    correction = -np.linalg.solve(np.eye(rank) + remaining, projection).mT
    return ErrorFeedback(*(np.ascontiguousarray(each, np.float32) for each in (correction, projection)))


class _Drift:
    """The drift of one panel's rows, `f32[rank, PANEL]`. Weights and errors are `f32[group, PANEL]`."""

    def __init__(self, feedback: ErrorFeedback) -> None:
        self._feedback, self._sums = feedback, scratch(f32, feedback.correction.width, PANEL)
        for direction in loop(self._sums.length):
            self._sums[direction, :] = zeros(f32)

    def correct(self, group: Value, weights: Array) -> None:
        _add_product(weights, self._feedback.correction.at(group), self._sums)

    def add(self, group: Value, errors: Array) -> None:
        _add_product(self._sums, self._feedback.projection.at(group), errors)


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
