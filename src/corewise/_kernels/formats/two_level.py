"""Two-level quantization, for `int4`, `int5` and `int6`: integer group scales under a float row scale.

Each group of 32 weights of a row has a 4-bit scale and a 4-bit zero point, in one byte `p` of the array
`grids`. They dequantize a code to an exact byte, so the dot product stays in int32:

    scale  = (p & 15) + 1
    offset = 104 - 2^(bits - 1) * scale + 4 * (p >> 4)       chosen so that every code gives 0..255
    weight = (code * scale + offset - 128) * row_scale

Codes lie in bit planes, as `planes` describes. Rounding may use error feedback: see `plan_feedback`.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, TableFormat
from corewise._kernels.formats.int8 import TINY, ZERO_POINT, ByteFormat, interleave, row_absmax
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
    clamp,
    dot2,
    dot2_words,
    f32,
    fma,
    i8,
    i16,
    i32,
    loop,
    maximum,
    minimum,
    reassociation_barrier,
    rint,
    round_to_int,
    scratch,
    select,
    shuffle,
    target,
    u8,
    u16,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec

_CHAINS = 4
"""Independent FMA chains, to hide latency."""

_GROUP = 32
_BASE = 104
_SCALES_TRIED = range(-2, 3)
_ZERO_POINTS_TRIED = range(-2, 3)
"""The search window around the parameters that just span a group. A smaller scale may win by clipping."""


class ErrorFeedback(NamedTuple):
    """The tables of `plan_feedback`: NumPy arrays outside a kernel, and `Array`s inside."""

    correction: Any
    """`f32[groups, group, rank]`: maps the drift to what a group adds to its weights before rounding."""
    projection: Any
    """`f32[groups, rank, group]`: maps a group's rounding errors to their part of the drift."""


class TwoLevelFormat(ByteFormat, TableFormat):
    group = _GROUP

    def __init__(self, bits: Literal[4, 5, 6]) -> None:
        self.name, self.bits, self.max_code = f"int{bits}", bits, (1 << bits) - 1
        self._dot2_steps = 32767 // (2 * 127 * self.max_code)
        """Steps of `dot2` that a 16-bit sum can hold."""
        self._scale_correction = 1 + 1.44 / 4**bits
        """About the factor by which `pack` corrects a row's scale, which error feedback allows for."""

    def offset(self, scale: Any, zero_point: Any) -> Any:
        """The byte that code 0 stands for. Takes kernel values or NumPy arrays."""
        return _BASE - (self.max_code + 1) // 2 * scale + 4 * zero_point

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(u8, (panels, width // _GROUP, self.bits, CACHE_LINE)),
            "grids": ArraySpec(u8, (panels, width // _GROUP, PANEL)),
            "scales": ArraySpec(f32, (panels, PANEL)),
        }

    def pack(
        self, stored: MatrixArrays, panel: Value, columns: Array, feedback: ErrorFeedback | None = None
    ) -> None:
        row_scales = row_absmax(columns) / 127.0
        inverse = 1.0 / row_scales
        targets = scratch(f32, _GROUP, PANEL)  # a group's weights in byte units, unrounded
        levels, errors = scratch(f32, _GROUP, PANEL), scratch(f32, _GROUP, PANEL)
        drift = _Drift(feedback) if feedback else None
        energy, correlation = var(zeros(f32) + TINY), var(zeros(f32) + TINY)
        for group in loop(columns.length // _GROUP):
            for i in loop(_GROUP):
                targets[i, :] = fma(columns[group * _GROUP + i, :], inverse, ZERO_POINT)
            if drift:
                drift.correct(group, targets)
            self._quantize_group(stored, panel, group, targets, levels)
            for i in loop(_GROUP):
                exact = columns[group * _GROUP + i, :] * inverse
                energy.set(fma(exact, exact, energy))
                correlation.set(fma(exact, levels[i, :], correlation))
                errors[i, :] = fma(levels[i, :], self._scale_correction, -exact)
            if drift:
                drift.add(group, errors)
        # Minimum-error rounding shrinks a row a little. That bias would add up over layers, so undo it.
        stored["scales"][panel, :] = row_scales * energy / correlation

    def _quantize_group(
        self, stored: MatrixArrays, panel: Value, group: Value, targets: Array, levels: Array
    ) -> None:
        """Stores a group, and writes its dequantized bytes, less `ZERO_POINT`, to `levels`."""
        scale, zero_point = _search_group_params(targets, self)
        stored["grids"][panel, group, :] = ((scale - 1) | (zero_point << 4)).to(u8)
        spacing, offset = scale.to(f32), self.offset(scale, zero_point).to(f32)
        codes = scratch(u8, self.steps, CACHE_LINE)
        for vector in loop(self.steps):
            four = [4 * vector + i for i in range(4)]
            chosen = [
                round_to_int(clamp((targets[i, :] - offset) / spacing, 0.0, float(self.max_code)))
                for i in four
            ]
            codes[vector, :] = interleave(chosen)
            for i, code in zip(four, chosen, strict=True):
                levels[i, :] = fma(code.to(f32), spacing, offset - ZERO_POINT)
        planes.store(stored["codes"].at(panel, group), [codes[i, :] for i in range(self.steps)])

    def is_signed(self) -> bool:
        return target().prefers_signed and not target().prefers_dot2

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        params = stored["grids"][panel, group, :].to(i32)
        scale = (params & 15) + 1
        scales = _repeat_low(scale, u16)
        offset = self.offset(scale, params >> 4) - ZERO_POINT * self.is_signed()
        for index in range(self.steps):
            codes = planes.load(stored["codes"].at(panel, group), index)
            if not target().prefers_dot2:  # no product passes 255, so one 16-bit multiply serves two bytes
                levels = (codes * scales).view(u8) + _repeat_low(offset, u8)
                yield levels.view(i8 if self.is_signed() else u8)
            else:
                yield codes.view(u8)
                if (index + 1) % self._dot2_steps == 0:
                    yield scales.view(u8)
        if target().prefers_dot2:
            yield offset.view(u8)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        if not target().prefers_dot2:
            return super().multiply(sums, panels, inputs)
        # The same integer, as scale * Σ(code * x) + offset * Σx, since a run's products fit 16 bits.
        for first in range(0, self.steps, self._dot2_steps):
            partial = [[zeros(i16, 2 * PANEL) for _ in panels] for _ in sums]
            for step in range(first, first + self._dot2_steps):
                codes = [next(panel) for panel in panels]
                for token, row in enumerate(partial):
                    x = inputs.word(token, step).view(i8)
                    row[:] = [
                        reassociation_barrier(each + dot2(code, x))
                        for each, code in zip(row, codes, strict=True)
                    ]
            for column, panel in enumerate(panels):
                scales = next(panel).view(i16)
                offset = next(panel).view(i16) if first + self._dot2_steps == self.steps else None
                for token, (wide, short) in enumerate(zip(sums, partial, strict=True)):
                    result = wide[column] + dot2_words(short[column], scales)
                    if offset is not None:
                        result += dot2_words(offset, inputs.statistic("totals", token).view(i16))
                    wide[column].set(reassociation_barrier(result))
        return None

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        params = stored["grids"][panel, column // _GROUP, lane].to(i32)
        code = planes.element(stored["codes"].at(panel, column // _GROUP), lane, column)
        scale = (params & 15) + 1
        level: Value = code * scale + self.offset(scale, params >> 4) - ZERO_POINT
        return level.to(f32) * stored["scales"][panel, lane]

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        codes = planes.codes(arrays["codes"])
        params = np.repeat(arrays["grids"].astype(np.int32), 4, axis=-1)[:, :, None]
        scale = (params & 15) + 1
        levels = codes * scale + self.offset(scale, params >> 4)
        return self.scaled_rows(levels.reshape(len(codes), -1, CACHE_LINE), arrays["scales"])


def _repeat_low(lanes: Value, part: Any) -> Value:
    """Fills each 32-bit lane with copies of its lowest `part`."""
    copies = 32 // part.bits
    return shuffle(lanes.view(part), (index - index % copies for index in range(PANEL * copies)))


def _search_group_params(targets: Array, format: TwoLevelFormat) -> tuple[Value, Value]:
    """For each row, the group scale and zero point with the least squared error."""
    max_code = format.max_code
    values = [targets[i, :] for i in range(_GROUP)]
    low, high = reduce(minimum, values), reduce(maximum, values)
    # Offsets stay near the centre, so a narrow group far from it needs a larger scale than would span it.
    min_scale = maximum(
        (high - format.offset(0, 15)) / float(max_code // 2), (_BASE - low) / float(max_code // 2 + 1)
    )
    spanning_scale = round_to_int(maximum((high - low) / float(max_code), min_scale))
    least_error = var(zeros(f32) + float("inf"))
    best_scale, best_zero_point = var(zeros(i32) + 1), var(zeros(i32) + 6)
    for scale_change in loop(_SCALES_TRIED.stop, start=_SCALES_TRIED.start):
        scale = clamp(spanning_scale + scale_change.to(i32), 1, 256 // (max_code + 1))
        spacing, lowest = scale.to(f32), format.offset(scale, 0)
        centred = round_to_int(((low + high) * 0.5 - fma(spacing, max_code / 2, lowest.to(f32))) * 0.25)
        first, last = maximum((3 - lowest) >> 2, 0), minimum((255 - max_code * scale - lowest) >> 2, 15)
        inverse = 1.0 / spacing
        for zero_point_change in loop(_ZERO_POINTS_TRIED.stop, start=_ZERO_POINTS_TRIED.start):
            zero_point = clamp(centred + zero_point_change.to(i32), first, last)
            intercept = -format.offset(scale, zero_point).to(f32) * inverse
            error = _squared_error(targets, inverse, intercept, max_code) * spacing * spacing
            better = error < least_error
            for best, tried in ((least_error, error), (best_scale, scale), (best_zero_point, zero_point)):
                best.set(select(better, tried, best))
    return best_scale.get(), best_zero_point.get()


def _squared_error(targets: Array, slope: Value, intercept: Value, max_code: int) -> Value:
    """The squared distance of `targets * slope + intercept` from the nearest codes."""
    halves = [var(zeros(f32)), var(zeros(f32))]  # two chains, to hide the latency of each
    for start in loop(_GROUP, step=8):
        for i in range(8):
            wanted = fma(targets[start + i, :], slope, intercept)
            miss = wanted - rint(clamp(wanted, 0.0, float(max_code)))
            halves[i % 2].set(fma(miss, miss, halves[i % 2]))
    return halves[0] + halves[1]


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
