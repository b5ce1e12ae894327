"""`int4` weights, 4.25 bits each: `byte = code * step + offset`, and then as `int8`.

Each row's group of 32 picks one of 256 *grids*, named by one byte:

    step   = (grid & 15) + 1
    offset = 104 - 8 * step + 4 * (grid >> 4)       always such that all 16 levels are within 0..255

A vector holds four inputs of each row in its low nibbles and the next four in its high ones.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._jit import (
    LINE,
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
    in_order,
    loop,
    maximum,
    minimum,
    nearest,
    rounded,
    scratch,
    select,
    shuffle,
    target,
    u8,
    u16,
    var,
    zeros,
)
from corewise._quant.base import PANEL, Inputs, Stored, Sums
from corewise._quant.int8 import CENTRE, ByteFormat, interleave, row_peaks
from corewise._runtime import Spec

_GROUP = 32
_BASE = 104
_STEPS_TRIED = range(-3, 2)
_SHIFTS_TRIED = range(-2, 3)
"""The search about the grid that just spans a group. Finer steps often win by clipping an end."""


def _offset(step: Any, shift: Any) -> Any:
    return _BASE - 8 * step + 4 * shift


class Int4(ByteFormat):
    name = "int4"
    group = _GROUP

    def layout(self, panels: int, width: int) -> dict[str, Spec]:
        return {
            "codes": Spec(u8, (panels, width // _GROUP, 4, LINE)),
            "grids": Spec(u8, (panels, width // _GROUP, PANEL)),
            "scales": Spec(f32, (panels, PANEL)),
        }

    def pack(self, stored: Stored, panel: Value, columns: Array) -> None:
        scales = row_peaks(columns) / 127.0
        stored["scales"][panel, :] = scales
        inverse = 1.0 / scales
        ideal = scratch(f32, _GROUP, PANEL)  # the bytes that a group would like to be
        for group in loop(columns.length // _GROUP):
            for i in loop(_GROUP):
                ideal[i, :] = fma(columns[group * _GROUP + i, :], inverse, CENTRE)
            step, shift = _best_grid(ideal)
            stored["grids"][panel, group, :] = ((step - 1) | (shift << 4)).to(u8)
            spacing, offset = step.to(f32), _offset(step, shift).to(f32)
            for vector in loop(4):
                wanted = [(ideal[8 * vector + i, :] - offset) / spacing for i in range(8)]
                nibbles = [nearest(clamp(code, 0.0, 15.0)) for code in wanted]
                stored["codes"][panel, group, vector, :] = interleave(nibbles[:4]) | (
                    interleave(nibbles[4:]) << 4
                )

    def is_signed(self) -> bool:
        return target().prefers_signed and not target().prefers_dot2

    def unpack(self, stored: Stored, panel: Index, group: Index) -> Iterator[Value]:
        grids = stored["grids"][panel, group, :].to(i32)
        step = (grids & 15) + 1
        steps, offset = _repeat_low(step, u16), _offset(step, grids >> 4) - CENTRE * self.is_signed()
        for vector in range(4):
            both = stored["codes"][panel, group, vector, :].view(u16)
            for codes in (both & 0x0F0F, (both >> 4) & 0x0F0F):
                if target().prefers_dot2:
                    yield codes.view(u8)
                else:  # no product passes 255, so one 16-bit multiply serves two bytes
                    yield ((codes * steps).view(u8) + _repeat_low(offset, u8)).view(
                        i8 if self.is_signed() else u8
                    )
        if target().prefers_dot2:
            yield steps.view(u8)
            yield offset.view(u8)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: Inputs) -> None:
        if not target().prefers_dot2:
            return super().multiply(sums, panels, inputs)
        # The same integer, as step * Σ(code * x) + offset * Σx: sixteen products of a code fit 16 bits.
        partial = [[zeros(i16, 2 * PANEL) for _ in panels] for _ in sums]
        for step in range(self.steps):
            codes = [next(panel) for panel in panels]
            for token, row in enumerate(partial):
                x = inputs.word(token, step).view(i8)
                row[:] = [in_order(running + dot2(code, x)) for running, code in zip(row, codes, strict=True)]
        for column, panel in enumerate(panels):
            steps, offset = (vector.view(i16) for vector in panel)
            for token, (wide, short) in enumerate(zip(sums, partial, strict=True)):
                shifted = dot2_words(offset, inputs.note("totals", token).view(i16))
                wide[column].set(in_order(wide[column] + dot2_words(short[column], steps) + shifted))
        return None

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        packed = arrays["codes"].astype(np.int32)
        panels, groups = packed.shape[:2]
        codes = np.stack([packed & 15, packed >> 4], axis=3).reshape(panels, groups, 8, PANEL, 4)
        grids = arrays["grids"].astype(np.int32)[:, :, None, :, None]
        step = (grids & 15) + 1
        levels = codes * step + _offset(step, grids >> 4)
        return self.scaled_rows(levels.reshape(panels, -1, LINE), arrays["scales"])


def _repeat_low(lanes: Value, part: Any) -> Value:
    """Fills each 32-bit lane with copies of its lowest `part`."""
    copies = 32 // part.bits
    return shuffle(lanes.view(part), (index - index % copies for index in range(PANEL * copies)))


def _best_grid(ideal: Array) -> tuple[Value, Value]:
    """For each row, the step and shift whose levels lie nearest to the group, in squared error."""
    values = [ideal[i, :] for i in range(_GROUP)]
    low, high = reduce(minimum, values), reduce(maximum, values)
    spanning_step = nearest((high - low) / 15.0)
    least, best_step, best_shift = var(zeros(f32) + float("inf")), var(zeros(i32) + 1), var(zeros(i32) + 6)
    for step_change in loop(_STEPS_TRIED.stop, start=_STEPS_TRIED.start):
        step = clamp(spanning_step + step_change.to(i32), 1, 16)
        spacing, lowest = step.to(f32), _offset(step, 0)
        centred_shift = nearest(((low + high) * 0.5 - fma(spacing, 7.5, lowest.to(f32))) * 0.25)
        first, last = maximum((3 - lowest) >> 2, 0), minimum((255 - 15 * step - lowest) >> 2, 15)
        inverse = 1.0 / spacing
        for shift_change in loop(_SHIFTS_TRIED.stop, start=_SHIFTS_TRIED.start):
            shift = clamp(centred_shift + shift_change.to(i32), first, last)
            error = _misfit(ideal, inverse, -_offset(step, shift).to(f32) * inverse) * spacing * spacing
            better = error < least
            for best, tried in ((least, error), (best_step, step), (best_shift, shift)):
                best.set(select(better, tried, best))
    return best_step.get(), best_shift.get()


def _misfit(ideal: Array, slope: Value, intercept: Value) -> Value:
    """The squared distance of `ideal * slope + intercept` from the codes."""
    halves = [var(zeros(f32)), var(zeros(f32))]  # two chains, to hide the latency of each
    for start in loop(_GROUP, step=8):
        for i in range(8):
            wanted = fma(ideal[start + i, :], slope, intercept)
            miss = wanted - rounded(clamp(wanted, 0.0, 15.0))
            halves[i % 2].set(fma(miss, miss, halves[i % 2]))
    return halves[0] + halves[1]
