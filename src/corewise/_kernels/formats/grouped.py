"""Group-wise quantization: codes with a float scale, and perhaps an offset, for every few weights.

This holds a quantized checkpoint's integer and 4-bit weights without changing a value. Codes lie in bit
planes, as `planes` describes.

Inputs are quantized to int8 with a scale for every 32, since no rotation has spread their outliers. A
*subgroup* of 32 or 16 is summed exactly in integers, and subgroups are then added in floats, always in order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import QuantScheme
from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, rows_of
from corewise._kernels.formats.scheme import SchemeFormat, factor_product
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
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
    reassociation_barrier,
    resize,
    splat,
    table_lookup,
    target,
    u8,
    zeros,
)
from corewise._runtime.memory import ArraySpec

Dot: TypeAlias = Callable[[Value, Value, Value], Value]


class GroupedFormat(SchemeFormat):
    group = 32
    input_type, sum_type = i8, f32

    def __init__(self, scheme: QuantScheme) -> None:
        super().__init__(scheme)
        self.subgroup = min(self.group, *(factor.span for factor in scheme.arrays.values()))
        """Inputs that share their scale and offset, and so are summed in integers."""
        self._zero = -min(scheme.codebook) if scheme.codebook else scheme.zero
        self._max_byte = max(scheme.codebook) + self._zero if scheme.codebook else (1 << scheme.bits) - 1
        """A weight unpacks to a byte from 0 to this, which is its level plus `_zero`."""

    def tile(self) -> tuple[int, int]:
        tokens, panels = target().tile
        if target().has_sdot:
            return 2, 1
        return tokens, max(1, panels // 2)  # each float sum has an integer one beside it

    def code_layout(self, panels: int, width: int) -> ArraySpec:
        return ArraySpec(u8, (panels, width // self.group, self.scheme.bits, CACHE_LINE))

    def code_rows(self, codes: NDArray[Any]) -> NDArray[np.uint8]:
        return rows_of(planes.codes(codes).reshape(len(codes), -1, CACHE_LINE)).astype(np.uint8)

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for group in loop(stored["codes"].item_shape[0]):
            steps = [columns[group * self.steps + step, :] for step in range(self.steps)]
            planes.store(stored["codes"].at(panel, group), steps)

    def codes(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        """Each of a group's steps, with one code a byte."""
        lines = stored["codes"].at(panel, group)
        return (planes.load(lines, step).view(u8) for step in range(self.steps))

    def code(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        """One weight's, as `i32`."""
        return planes.element(stored["codes"].at(panel, column // self.group), lane, column)

    def scale(self, stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice) -> Value:
        return factor_product(self.scheme.scale, stored, panel, column, rows)

    def _signed_shift(self) -> int:
        """What `unpack` subtracts so that its bytes fit `i8`, on a target that needs them to."""
        return 128 if target().prefers_signed and self._max_byte > 127 else 0

    def zero_point(self) -> int:
        """The unpacked byte that stands for level 0, on the target being traced."""
        return self._zero - self._signed_shift()

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        """Yields each subgroup's steps, then its scale and any offset."""
        for step, codes in enumerate(self.codes(stored, panel, group)):
            if codebook := self.scheme.codebook:
                yield table_lookup([level + self.zero_point() for level in codebook], codes)
            else:
                yield codes - self._signed_shift()
            if 4 * (step + 1) % self.subgroup == 0:
                column = group * self.group + 4 * step
                yield self.scale(stored, panel, column, slice(None)).view(u8)
                if self.scheme.offset:
                    yield factor_product(self.scheme.offset, stored, panel, column, slice(None)).view(u8)

    @property
    def factors(self) -> int:
        """How many vectors follow each subgroup's steps."""
        return 2 if self.scheme.offset else 1

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        for subgroup in range(self.group // self.subgroup):
            self.add_scaled(
                sums, self._integer_sums(len(sums), panels, inputs, subgroup), panels, inputs, subgroup
            )

    def initial_sum(self, inputs: GroupInputs, token: int, subgroup: int) -> Value:
        """What cancels the zero point in a subgroup's integer sum."""
        return inputs.statistic("totals", token, subgroup) if self.zero_point() else zeros(i32)

    def add_scaled(
        self,
        sums: Sums,
        exact: Sequence[Sequence[Value]],
        panels: Sequence[Iterator[Value]],
        inputs: GroupInputs,
        subgroup: int,
    ) -> None:
        """Adds a subgroup's `exact[token][panel]` to `sums`. `panels` are about to yield its factors."""
        for column, panel in enumerate(panels):
            scales = next(panel).view(f32)
            offsets = next(panel).view(f32) if self.scheme.offset else None
            for token, row in enumerate(sums):
                both = scales * inputs.statistic("scales", token)
                result = fma(exact[token][column].to(f32), both, row[column])
                if offsets is not None:
                    result = fma(offsets, inputs.statistic("sums", token, subgroup), result)
                row[column].set(reassociation_barrier(result))

    def _integer_sums(
        self, tokens: int, panels: Sequence[Iterator[Value]], inputs: GroupInputs, subgroup: int
    ) -> list[list[Value]]:
        """Σ level × input over one subgroup, `[token][panel]`."""
        steps = range(subgroup * self.subgroup // 4, (subgroup + 1) * self.subgroup // 4)

        def run(dot: Dot, first: Callable[[int], Value], steps: range) -> list[list[Value]]:
            sums = [[first(token)] * len(panels) for token in range(tokens)]
            for step in steps:
                weights = [next(panel) for panel in panels]
                for token, row in enumerate(sums):
                    x = inputs.word(token, step).view(i8)
                    row[:] = [dot(running, w, x) for running, w in zip(row, weights, strict=True)]
            return sums

        def start(token: int) -> Value:
            return self.initial_sum(inputs, token, subgroup)

        if self._signed_shift() or not target().prefers_dot2:
            signed = target().prefers_signed
            return run(
                (lambda sums, w, x: dot4_signed(sums, w.view(i8), x)) if signed else dot4, start, steps
            )
        length, nothing = 32767 // (2 * 127 * self._max_byte), zeros(i16, 2 * PANEL)  # steps that fit 16 bits
        wide = [[zeros(i32)] * len(panels)] * tokens
        for first in range(0, len(steps), length):
            short = run(
                lambda sums, w, x: reassociation_barrier(sums + dot2(w, x)),
                lambda _: nothing,
                steps[first:][:length],
            )
            wide = [
                [reassociation_barrier(a + dot2_words(b, nothing + 1)) for a, b in zip(*rows, strict=True)]
                for rows in zip(wide, short, strict=True)
            ]
        return [[each + start(token) for each in row] for token, row in enumerate(wide)]

    def finish(self, stored: MatrixArrays, panel: Index, sums: Value, total: Callable[[], Value]) -> Value:
        return sums

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        code = self.code(stored, panel, lane, column)
        if codebook := self.scheme.codebook:
            level = resize(table_lookup(codebook, splat(code.to(u8), CACHE_LINE)), 1).view(i8).to(i32)
        else:
            level = code - self.scheme.zero
        value = level.to(f32) * self.scale(stored, panel, column, lane)
        if self.scheme.offset:
            return value + factor_product(self.scheme.offset, stored, panel, column, lane)
        return value
