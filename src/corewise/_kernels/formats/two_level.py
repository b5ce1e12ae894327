"""`int4`, `int5` and `int6`: an integer scale and zero point for each group, and a float scale a row.

Inputs are far from white. With their main directions as the columns of V, a row's rounding error `e` costs
|e|² + |Vᵀe|². GPTQ minimises the like with the whole covariance, which a short text cannot estimate. Of low
rank, all that the earlier groups leave behind is their *drift* Vᵀe, a few numbers for each row.

Each row's group of 32 picks one of 256 *grids*, named by one byte:

    step   = (grid & 15) + 1
    offset = 104 - levels / 2 * step + 4 * (grid >> 4)       always such that all levels are within 0..255

A group takes as many cache lines as a code has bits. Each of the first four holds four inputs of each row in
its low nibbles and the next four in its high ones. The others hold the codes' higher bits in the same order.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, TableFormat
from corewise._kernels.formats.int8 import TINY, ZERO_POINT, ByteFormat, interleave, row_peaks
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


_GROUP = 32
_BASE = 104
_STEPS_TRIED = range(-2, 3)
_SHIFTS_TRIED = range(-2, 3)
"""The search about the grid that just spans a group. Finer steps may win by clipping an end."""


class TwoLevelFormat(ByteFormat, TableFormat):
    group = _GROUP

    def __init__(self, bits: Literal[4, 5, 6]) -> None:
        self.name, self.bits, self.top = f"int{bits}", bits, (1 << bits) - 1
        self._run = 32767 // (2 * 127 * self.top)
        """So many steps of `dot2` fit 16 bits."""
        self._stretch = 1 + 1.44 / 4**bits
        """About what `pack` multiplies a row's scale by in the end, which feedback must allow for."""

    def offset(self, step: Any, shift: Any) -> Any:
        return _BASE - (self.top + 1) // 2 * step + 4 * shift

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(u8, (panels, width // _GROUP, self.bits, CACHE_LINE)),
            "grids": ArraySpec(u8, (panels, width // _GROUP, PANEL)),
            "scales": ArraySpec(f32, (panels, PANEL)),
        }

    def pack(
        self, stored: MatrixArrays, panel: Value, columns: Array, feedback: ErrorFeedback | None = None
    ) -> None:
        scales = row_peaks(columns) / 127.0
        inverse = 1.0 / scales
        ideal = scratch(f32, _GROUP, PANEL)  # the bytes that a group would like to be
        levels, errors = scratch(f32, _GROUP, PANEL), scratch(f32, _GROUP, PANEL)
        drift = Drift(feedback) if feedback else None
        energy, kept = var(zeros(f32) + TINY), var(zeros(f32) + TINY)
        for group in loop(columns.length // _GROUP):
            for i in loop(_GROUP):
                ideal[i, :] = fma(columns[group * _GROUP + i, :], inverse, ZERO_POINT)
            if drift:
                drift.steer(group, ideal)
            self._round(stored, panel, group, ideal, levels)
            for i in loop(_GROUP):
                exact = columns[group * _GROUP + i, :] * inverse
                energy.set(fma(exact, exact, energy))
                kept.set(fma(exact, levels[i, :], kept))
                errors[i, :] = fma(levels[i, :], self._stretch, -exact)
            if drift:
                drift.add(group, errors)
        # The nearest grid shrinks a row a little. Unlike noise, that would add up from layer to layer.
        stored["scales"][panel, :] = scales * energy / kept

    def _round(self, stored: MatrixArrays, panel: Value, group: Value, ideal: Array, levels: Array) -> None:
        """Stores a group, and gives in `levels` what its codes mean, about the centre."""
        step, shift = _best_grid(ideal, self)
        stored["grids"][panel, group, :] = ((step - 1) | (shift << 4)).to(u8)
        spacing, offset = step.to(f32), self.offset(step, shift).to(f32)
        codes = scratch(u8, self.steps, CACHE_LINE)
        for vector in loop(self.steps):
            four = [4 * vector + i for i in range(4)]
            chosen = [
                round_to_int(clamp((ideal[i, :] - offset) / spacing, 0.0, float(self.top))) for i in four
            ]
            codes[vector, :] = interleave(chosen)
            for i, code in zip(four, chosen, strict=True):
                levels[i, :] = fma(code.to(f32), spacing, offset - ZERO_POINT)
        planes.store(stored["codes"].at(panel, group), [codes[i, :] for i in range(self.steps)])

    def is_signed(self) -> bool:
        return target().prefers_signed and not target().prefers_dot2

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        grids = stored["grids"][panel, group, :].to(i32)
        step = (grids & 15) + 1
        steps, offset = _repeat_low(step, u16), self.offset(step, grids >> 4) - ZERO_POINT * self.is_signed()
        for index in range(self.steps):
            codes = planes.load(stored["codes"].at(panel, group), index)
            if not target().prefers_dot2:  # no product passes 255, so one 16-bit multiply serves two bytes
                levels = (codes * steps).view(u8) + _repeat_low(offset, u8)
                yield levels.view(i8 if self.is_signed() else u8)
            else:
                yield codes.view(u8)
                if (index + 1) % self._run == 0:
                    yield steps.view(u8)
        if target().prefers_dot2:
            yield offset.view(u8)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        if not target().prefers_dot2:
            return super().multiply(sums, panels, inputs)
        # The same integer, as step * Σ(code * x) + offset * Σx, since a run's products fit 16 bits.
        for first in range(0, self.steps, self._run):
            partial = [[zeros(i16, 2 * PANEL) for _ in panels] for _ in sums]
            for step in range(first, first + self._run):
                codes = [next(panel) for panel in panels]
                for token, row in enumerate(partial):
                    x = inputs.word(token, step).view(i8)
                    row[:] = [
                        reassociation_barrier(each + dot2(code, x))
                        for each, code in zip(row, codes, strict=True)
                    ]
            for column, panel in enumerate(panels):
                steps = next(panel).view(i16)
                offset = next(panel).view(i16) if first + self._run == self.steps else None
                for token, (wide, short) in enumerate(zip(sums, partial, strict=True)):
                    result = wide[column] + dot2_words(short[column], steps)
                    if offset is not None:
                        result += dot2_words(offset, inputs.note("totals", token).view(i16))
                    wide[column].set(reassociation_barrier(result))
        return None

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        grid = stored["grids"][panel, column // _GROUP, lane].to(i32)
        code = planes.element(stored["codes"].at(panel, column // _GROUP), lane, column)
        step = (grid & 15) + 1
        level: Value = code * step + self.offset(step, grid >> 4) - ZERO_POINT
        return level.to(f32) * stored["scales"][panel, lane]

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        codes = planes.codes(arrays["codes"])
        grids = np.repeat(arrays["grids"].astype(np.int32), 4, axis=-1)[:, :, None]
        step = (grids & 15) + 1
        levels = codes * step + self.offset(step, grids >> 4)
        return self.scaled_rows(levels.reshape(len(codes), -1, CACHE_LINE), arrays["scales"])


def _repeat_low(lanes: Value, part: Any) -> Value:
    """Fills each 32-bit lane with copies of its lowest `part`."""
    copies = 32 // part.bits
    return shuffle(lanes.view(part), (index - index % copies for index in range(PANEL * copies)))


def _best_grid(ideal: Array, format: TwoLevelFormat) -> tuple[Value, Value]:
    """For each row, the step and shift whose levels lie nearest to the group, in squared error."""
    top = format.top
    values = [ideal[i, :] for i in range(_GROUP)]
    low, high = reduce(minimum, values), reduce(maximum, values)
    # Offsets stay near the centre, so a narrow group far from it needs longer steps than would span it.
    reach = maximum((high - format.offset(0, 15)) / float(top // 2), (_BASE - low) / float(top // 2 + 1))
    spanning_step = round_to_int(maximum((high - low) / float(top), reach))
    least, best_step, best_shift = var(zeros(f32) + float("inf")), var(zeros(i32) + 1), var(zeros(i32) + 6)
    for step_change in loop(_STEPS_TRIED.stop, start=_STEPS_TRIED.start):
        step = clamp(spanning_step + step_change.to(i32), 1, 256 // (top + 1))
        spacing, lowest = step.to(f32), format.offset(step, 0)
        centred_shift = round_to_int(((low + high) * 0.5 - fma(spacing, top / 2, lowest.to(f32))) * 0.25)
        first, last = maximum((3 - lowest) >> 2, 0), minimum((255 - top * step - lowest) >> 2, 15)
        inverse = 1.0 / spacing
        for shift_change in loop(_SHIFTS_TRIED.stop, start=_SHIFTS_TRIED.start):
            shift = clamp(centred_shift + shift_change.to(i32), first, last)
            intercept = -format.offset(step, shift).to(f32) * inverse
            error = _misfit(ideal, inverse, intercept, top) * spacing * spacing
            better = error < least
            for best, tried in ((least, error), (best_step, step), (best_shift, shift)):
                best.set(select(better, tried, best))
    return best_step.get(), best_shift.get()


def _misfit(ideal: Array, slope: Value, intercept: Value, top: int) -> Value:
    """The squared distance of `ideal * slope + intercept` from the codes."""
    halves = [var(zeros(f32)), var(zeros(f32))]  # two chains, to hide the latency of each
    for start in loop(_GROUP, step=8):
        for i in range(8):
            wanted = fma(ideal[start + i, :], slope, intercept)
            miss = wanted - rint(clamp(wanted, 0.0, float(top)))
            halves[i % 2].set(fma(miss, miss, halves[i % 2]))
    return halves[0] + halves[1]
