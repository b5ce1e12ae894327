"""Weights in floats. Each output is one chain of multiply-adds, in the order of its inputs."""

from collections.abc import Callable, Iterator, Sequence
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
    Array,
    Index,
    Isa,
    Value,
    bf16,
    dot2_bf16,
    f16,
    f32,
    fma,
    loop,
    narrow,
    split_bf16,
    u16,
    u32,
    widen,
)
from corewise._runtime.memory import ArraySpec


class FloatFormat(TableFormat):
    group = 4
    input_type, sum_type = f32, f32

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        if self.input_type == bf16:
            accumulate(lambda running, w, x: dot2_bf16(running, w, x.view(bf16)), sums, panels, inputs)
        else:
            accumulate(lambda running, w, x: fma(w, x, running), sums, panels, inputs)

    def finish(self, stored: MatrixArrays, panel: Index, sums: Value, total: Callable[[], Value]) -> Value:
        return sums


class Fp32(FloatFormat):
    """A vector holds one input of each row."""

    name = "fp32"
    _stored_as = f32

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {"codes": ArraySpec(self._stored_as, (panels, width, PANEL))}

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for column in loop(columns.length):
            stored["codes"][panel, column, :] = narrow(columns[column, :], self._stored_as)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        for step in range(self.steps):
            yield widen(stored["codes"][panel, group * self.steps + step, :])

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        return widen(stored["codes"][panel, column, lane])

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        return rows_of(arrays["codes"])


class Fp16(Fp32):
    name = "fp16"
    _stored_as = f16


class Bf16(FloatFormat):
    """A vector holds two inputs of each row, the pairing that BF16 dot products and AMX read."""

    name = "bf16"

    def on(self, isa: Isa) -> WeightFormat:
        return Bf16Pairs() if isa.has_bf16_dot else self

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {"codes": ArraySpec(bf16, (panels, width // 2, 2 * PANEL))}

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for pair in loop(columns.length // 2):
            even, odd = (narrow(columns[2 * pair + half, :], bf16).view(u16).to(u32) for half in range(2))
            stored["codes"][panel, pair, :] = (even | (odd << 16)).view(bf16)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        for pair in range(self.steps // 2):
            yield from split_bf16(stored["codes"][panel, group * (self.steps // 2) + pair, :])

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        return widen(stored["codes"][panel, column // 2, 2 * lane + column % 2])

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        return rows_of((arrays["codes"].view(np.uint16).astype(np.uint32) << 16).view(np.float32))


class Bf16Pairs(Bf16):
    """The same weights, with inputs rounded to `bf16` too, so that one instruction multiplies a pair."""

    name = "bf16 pairs"
    group = 16
    input_type = bf16

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        for step in range(self.steps):
            yield stored["codes"][panel, group * self.steps + step, :]


def bf16_pairs(floats: Iterator[Value]) -> Iterator[Value]:
    """Joins each two vectors of `f32`, whose values `bf16` must hold exactly, into one step of pairs."""
    for even, odd in zip(floats, floats, strict=True):
        yield ((even.view(u32) >> 16) | (odd.view(u32) & 0xFFFF0000)).view(bf16)
