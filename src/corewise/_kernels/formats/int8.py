"""`int8` weights: a byte each and one scale per row, `weight = (byte - 128) * scale`.

A vector holds four inputs of each row. Sums are exact 32-bit integers, so no order of work changes them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats.base import (
    PANEL,
    GroupInputs,
    MatrixArrays,
    Sums,
    TableFormat,
    WeightFormat,
    accumulate,
    rows_of,
)
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
    dot4,
    dot4_signed,
    f32,
    i8,
    i32,
    loop,
    maximum,
    reduce_sum,
    round_to_int,
    target,
    u8,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec

ZERO_POINT = 128
"""Weights are the dot product's unsigned operand, since only the signed one can be broadcast."""

TINY = 1e-30
"""The floor of an absmax, so that all-zero values still get a scale that can be divided by."""


class ByteFormat(WeightFormat):
    """A format whose weights unpack to exact bytes: `weight = (byte - ZERO_POINT) * row scale`."""

    input_type, sum_type = i8, i32
    is_rotated = True

    def is_signed(self) -> bool:
        """Whether, for the target being traced, `unpack` subtracts the zero point and yields `i8`."""
        return target().prefers_signed

    def group_total(self, inputs: Value) -> Value:
        """The entry of `PackedInput.group_totals` for 32 quantized inputs, given as `i32`."""
        return reduce_sum(inputs)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        dot = dot4_signed if self.is_signed() else dot4
        accumulate(lambda running, w, x: dot(running, w, x.view(i8)), sums, panels, inputs)

    def finish(self, stored: MatrixArrays, panel: Index, sums: Value, total: Callable[[], Value]) -> Value:
        corrected = sums if self.is_signed() else sums - total() * ZERO_POINT
        return corrected.to(f32) * stored["scales"][panel, :]

    @staticmethod
    def scaled_rows(panels: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[np.float32]:
        return (rows_of(panels) - ZERO_POINT) * scales.reshape(-1, 1)


def row_absmax(columns: Array) -> Value:
    absmax = var(zeros(f32) + TINY)
    for column in loop(columns.length):
        absmax.set(maximum(abs(columns[column, :]), absmax))
    return absmax.get()


def interleave(four: Sequence[Value]) -> Value:
    """Four `i32` vectors of byte values as one `u8` vector, with each lane's four side by side."""
    return reduce(or_, (value << (8 * place) for place, value in enumerate(four))).view(u8)


class Int8(ByteFormat, TableFormat):
    name = "int8"
    group = 16

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(u8, (panels, width // 4, CACHE_LINE)),
            "scales": ArraySpec(f32, (panels, PANEL)),
        }

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        scales = row_absmax(columns) / 127.0
        stored["scales"][panel, :] = scales
        inverse = 1.0 / scales
        for step in loop(columns.length // 4):
            four = [round_to_int(columns[4 * step + place, :] * inverse) + ZERO_POINT for place in range(4)]
            stored["codes"][panel, step, :] = interleave(four)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        for step in range(self.steps):
            codes = stored["codes"][panel, group * self.steps + step, :]
            yield (codes ^ ZERO_POINT).view(i8) if self.is_signed() else codes

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        code = stored["codes"][panel, column // 4, 4 * lane + column % 4]
        return (code.to(i32) - ZERO_POINT).to(f32) * stored["scales"][panel, lane]

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        return self.scaled_rows(arrays["codes"], arrays["scales"])
