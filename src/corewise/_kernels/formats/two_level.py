"""Two-level quantization, for `int4`, `int5` and `int6`: integer group scales under a float row scale.

Each group of 32 weights of a row has a 4-bit scale and a 4-bit zero point, in one byte `p` of the array
`grids`. They dequantize a code to an exact byte, so the dot product stays in int32:

    scale  = (p & 15) + 1
    offset = 104 - 2^(bits - 1) * scale + 4 * (p >> 4)       chosen so that every code gives 0..255
    weight = (code * scale + offset - 128) * row_scale

Codes lie in bit planes, as `planes` describes.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, WeightFormat
from corewise._kernels.formats.int8 import ZERO_POINT, interleave, row_absmax
from corewise._kernels.formats.low_bit import GROUP, LowBitFormat, repeat_low
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
    clamp,
    dot2,
    dot2_words,
    dot4,
    dot4_signed,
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
    target,
    u8,
    u16,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec

OFFSET_BASE = 104
_CENTRED = 6
"""The zero point at which the middle code stands for 0."""
_SCALES_TRIED = range(-1, 2)
_ZERO_POINTS_TRIED = range(-2, 3)
"""The search window around the parameters that just span a group. A smaller scale may win by clipping."""


class TwoLevelFormat(LowBitFormat):
    def __init__(self, bits: Literal[4, 5, 6]) -> None:
        self.name, self.max_code = f"int{bits}", (1 << bits) - 1
        self.bits: Literal[4, 5, 6] = bits
        self._dot2_steps = 32767 // (2 * 127 * self.max_code)
        """Steps of `dot2` that a 16-bit sum can hold."""
        self.relative_error = {4: 0.0056, 5: 0.0016, 6: 0.0005}[bits]

    def offset(self, scale: Any, zero_point: Any) -> Any:
        """The byte that code 0 stands for. Takes kernel values or NumPy arrays."""
        return OFFSET_BASE - (self.max_code + 1) // 2 * scale + 4 * zero_point

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(u8, (panels, width // GROUP, self.bits, CACHE_LINE)),
            "grids": ArraySpec(u8, (panels, width // GROUP, PANEL)),
            "scales": ArraySpec(f32, (panels, PANEL)),
        }

    def choose_scales(self, stored: MatrixArrays, panel: Value, columns: Array) -> Value:
        return row_absmax(columns) / 127.0

    def choose_group_params(self, targets: Array) -> tuple[Value, Value]:
        """Each row's group scale and zero point."""
        return _search_group_params(targets, self)

    def round_group(
        self, stored: MatrixArrays, panel: Value, group: Value, targets: Array, levels: Array
    ) -> None:
        scale, zero_point = self.choose_group_params(targets)
        stored["grids"][panel, group, :] = ((scale - 1) | (zero_point << 4)).to(u8)
        spacing, offset = scale.to(f32), (self.offset(scale, zero_point) - ZERO_POINT).to(f32)
        inverse = 1.0 / spacing
        codes = scratch(u8, self.steps, CACHE_LINE)
        for vector in loop(self.steps):
            four = [4 * vector + i for i in range(4)]
            chosen = [
                round_to_int(clamp((targets[i, :] - offset) * inverse, 0.0, float(self.max_code)))
                for i in four
            ]
            codes[vector, :] = interleave(chosen)
            for i, code in zip(four, chosen, strict=True):
                levels[i, :] = fma(code.to(f32), spacing, offset)
        planes.store(stored["codes"].at(panel, group), [codes[i, :] for i in range(self.steps)])

    def for_tokens(self, tokens: int) -> WeightFormat:
        return _ScaledSums(self.bits) if tokens <= 2 and (target().has_vnni or target().has_sdot) else self

    def is_signed(self) -> bool:
        return target().prefers_signed and not target().prefers_dot2

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        params = stored["grids"][panel, group, :].to(i32)
        scale = (params & 15) + 1
        scales = repeat_low(scale, u16)
        offset = self.offset(scale, params >> 4) - ZERO_POINT * self.is_signed()
        for index in range(self.steps):
            codes = planes.load(stored["codes"].at(panel, group), index)
            if not target().prefers_dot2:  # no product passes 255, so one 16-bit multiply serves two bytes
                levels = (codes * scales).view(u8) + repeat_low(offset, u8)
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
        params = stored["grids"][panel, column // GROUP, lane].to(i32)
        code = planes.element(stored["codes"].at(panel, column // GROUP), lane, column)
        scale = (params & 15) + 1
        level: Value = code * scale + self.offset(scale, params >> 4) - ZERO_POINT
        return level.to(f32) * stored["scales"][panel, lane]

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        codes = planes.codes(arrays["codes"])
        params = np.repeat(arrays["grids"].astype(np.int32), 4, axis=-1)[:, :, None]
        scale = (params & 15) + 1
        levels = codes * scale + self.offset(scale, params >> 4)
        return self.scaled_rows(levels.reshape(len(codes), -1, CACHE_LINE), arrays["scales"])


class _ScaledSums(TwoLevelFormat):
    """The same integer as `scale * Σ(code * x) + offset * Σx`: one product a token, and not one a step."""

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        lines = stored["codes"].at(panel, group)
        for step in range(self.steps):
            if self._shifts_sums:
                yield lines[step // 2, :] & (0xF0 if step % 2 else 0x0F)
            elif self.bits == 4:
                yield lines[step // 2, :] >> 4 if step % 2 else lines[step // 2, :] & 0x0F
            else:
                yield planes.load(lines, step).view(u8)
        params = stored["grids"][panel, group, :].to(i32)
        yield (scale := (params & 15) + 1)
        yield self.offset(scale, params >> 4) - ZERO_POINT * self.is_signed()

    @property
    def _shifts_sums(self) -> bool:
        """Whether a high nibble stays in place, and its sum is shifted instead. x86 cannot shift bytes."""
        return self.bits == 4 and target().is_x86

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        terms = self._x86_terms if target().is_x86 else self._arm_terms
        for column, panel in enumerate(panels):
            for row, (scaled, offsets) in zip(sums, terms(panel, inputs, len(sums)), strict=True):
                row[column].set(row[column] + scaled + offsets)

    def _x86_terms(self, panel: Iterator[Value], inputs: GroupInputs, tokens: int) -> Iterator[list[Value]]:
        """Each token's two terms. Even and odd steps are separate chains, for latency and `_shifts_sums`."""
        chains = [[zeros(i32)] * 2 for _ in range(tokens)]
        for step, codes in enumerate(islice(panel, self.steps)):
            for token, own in enumerate(chains):
                own[step % 2] = dot4(own[step % 2], codes, inputs.word(token, step).view(i8))
        scale, offset = panel
        for token, (even, odd) in enumerate(chains):
            products, total = (
                even + (odd >> 4 if self._shifts_sums else odd),
                inputs.statistic("totals", token),
            )
            yield [products * scale, dot2_words(offset.view(i16), total.view(i16))]

    def _arm_terms(self, panel: Iterator[Value], inputs: GroupInputs, tokens: int) -> Iterator[list[Value]]:
        """One chain for each token, since a vector is four registers already."""
        chains = [zeros(i32)] * tokens
        for step, codes in enumerate(islice(panel, self.steps)):
            for token, own in enumerate(chains):
                chains[token] = dot4_signed(own, codes.view(i8), inputs.word(token, step).view(i8))
        scale, offset = panel
        for token, products in enumerate(chains):
            yield [products * scale, offset * inputs.statistic("totals", token)]


class UnsearchedFormat(TwoLevelFormat):
    """The same arrays, packed far faster: every group gets the parameters that span its whole row."""

    def __repr__(self) -> str:
        return f"unsearched {self.name}"

    def choose_group_params(self, targets: Array) -> tuple[Value, Value]:
        return zeros(i32) + 256 // (self.max_code + 1), zeros(i32) + _CENTRED


def _search_group_params(targets: Array, format: TwoLevelFormat) -> tuple[Value, Value]:
    """For each row, the group scale and zero point with the least squared error."""
    max_code = format.max_code
    values = [targets[i, :] for i in range(GROUP)]
    low, high = (reduce(extreme, values) + ZERO_POINT for extreme in (minimum, maximum))
    # Offsets stay near the centre, so a narrow group far from it needs a larger scale than would span it.
    min_scale = maximum(
        (high - format.offset(0, 15)) / float(max_code // 2), (OFFSET_BASE - low) / float(max_code // 2 + 1)
    )
    spanning_scale = round_to_int(maximum((high - low) / float(max_code), min_scale))
    least_error = var(zeros(f32) + float("inf"))
    best_scale, best_zero_point = var(zeros(i32) + 1), var(zeros(i32) + _CENTRED)
    for scale_change in loop(_SCALES_TRIED.stop, start=_SCALES_TRIED.start):
        scale = clamp(spanning_scale + scale_change.to(i32), 1, 256 // (max_code + 1))
        spacing, lowest = scale.to(f32), format.offset(scale, 0)
        centred = round_to_int(((low + high) * 0.5 - fma(spacing, max_code / 2, lowest.to(f32))) * 0.25)
        first, last = maximum((3 - lowest) >> 2, 0), minimum((255 - max_code * scale - lowest) >> 2, 15)
        inverse = 1.0 / spacing
        for zero_point_change in loop(_ZERO_POINTS_TRIED.stop, start=_ZERO_POINTS_TRIED.start):
            zero_point = clamp(centred + zero_point_change.to(i32), first, last)
            intercept = (ZERO_POINT - format.offset(scale, zero_point)).to(f32) * inverse
            error = _squared_error(targets, inverse, intercept, max_code) * spacing * spacing
            better = error < least_error
            for best, tried in ((least_error, error), (best_scale, scale), (best_zero_point, zero_point)):
                best.set(select(better, tried, best))
    return best_scale.get(), best_zero_point.get()


def _squared_error(targets: Array, slope: Value, intercept: Value, max_code: int) -> Value:
    """The squared distance of `targets * slope + intercept` from the nearest codes."""
    halves = [var(zeros(f32)), var(zeros(f32))]  # two chains, to hide the latency of each
    for start in loop(GROUP, step=8):
        for i in range(8):
            wanted = fma(targets[start + i, :], slope, intercept)
            miss = wanted - rint(clamp(wanted, 0.0, float(max_code)))
            halves[i % 2].set(fma(miss, miss, halves[i % 2]))
    return halves[0] + halves[1]
