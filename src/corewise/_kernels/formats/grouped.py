"""Group-wise quantization: codes with a float scale, and perhaps an offset, for every few weights.

This holds GGUF, GPTQ, AWQ and MXFP4 weights without changing a value. Codes lie in bit planes, as `planes`
describes. Each of the scheme's factors stays as the file had it, `[panel, width / span, lane]`.

Inputs are quantized to int8 with a scale for every 32, since no rotation has spread their outliers. A
*subgroup* of 32 or 16 is summed exactly in integers, and subgroups are then added in floats, always in order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import GroupFactor, QuantizedTensor, QuantScheme
from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, TableFormat, rows_of
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Type,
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
    maximum,
    reassociation_barrier,
    resize,
    splat,
    table_lookup,
    target,
    u8,
    widen,
    zeros,
)
from corewise._runtime.memory import ArraySpec

Dot: TypeAlias = Callable[[Value, Value, Value], Value]


class GroupedFormat(TableFormat):
    group = 32
    input_type, sum_type = i8, f32
    packs_codes = True

    def __init__(self, scheme: QuantScheme) -> None:
        self.scheme, self.name = scheme, scheme.name
        self.subgroup = min(self.group, *(factor.span for factor in scheme.arrays.values()))
        """Inputs that share their scale and offset, and so are summed in integers."""
        self._zero = -min(scheme.codebook) if scheme.codebook else scheme.zero
        self._max_byte = max(scheme.codebook) + self._zero if scheme.codebook else (1 << scheme.bits) - 1
        """A weight unpacks to a byte from 0 to this, which is its level plus `_zero`."""

    def __repr__(self) -> str:
        return repr(self.scheme)

    def tile(self) -> tuple[int, int]:
        tokens, panels = target().tile
        return tokens, max(1, panels // 2)  # each float sum has an integer one beside it

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        factors = {
            f"factor {name}": ArraySpec(Type.of(factor.dtype), (panels, -(-width // factor.span), PANEL))
            for name, factor in self.scheme.arrays.items()
        }
        return {
            "codes": ArraySpec(u8, (panels, width // self.group, self.scheme.bits, CACHE_LINE)),
            **factors,
        }

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        """Each 32-bit element of `columns` holds four codes. `pack_factors` stores the scales and offsets."""
        for group in loop(stored["codes"].item_shape[0]):
            steps = [columns[group * self.steps + step, :] for step in range(self.steps)]
            planes.store(stored["codes"].at(panel, group), steps)

    def pack_factors(self, arrays: dict[str, NDArray[Any]], factors: Mapping[str, NDArray[Any]]) -> None:
        """Each of the `factors` is `[row, width / span]`."""
        for name, by_row in factors.items():
            arrays[f"factor {name}"][:] = by_row.reshape(-1, PANEL, by_row.shape[1]).swapaxes(1, 2)

    def _signed_shift(self) -> int:
        """What `unpack` subtracts so that its bytes fit `i8`, on a target that needs them to."""
        return 128 if target().prefers_signed and self._max_byte > 127 else 0

    def zero_point(self) -> int:
        """The unpacked byte that stands for level 0, on the target being traced."""
        return self._zero - self._signed_shift()

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        """Yields each subgroup's steps, then its scale and any offset."""
        lines = stored["codes"].at(panel, group)
        for step in range(self.steps):
            codes = planes.load(lines, step).view(u8)
            if codebook := self.scheme.codebook:
                yield table_lookup([level + self.zero_point() for level in codebook], codes)
            else:
                yield codes - self._signed_shift()
            if 4 * (step + 1) % self.subgroup == 0:
                for factors in filter(None, (self.scheme.scale, self.scheme.offset)):
                    yield _factor_product(
                        factors, stored, panel, group * self.group + 4 * step, slice(None)
                    ).view(u8)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        for subgroup in range(self.group // self.subgroup):
            exact = self._integer_sums(len(sums), panels, inputs, subgroup)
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
            return inputs.statistic("totals", token, subgroup) if self.zero_point() else zeros(i32)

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
        code = planes.element(stored["codes"].at(panel, column // self.group), lane, column)
        if codebook := self.scheme.codebook:
            level = resize(table_lookup(codebook, splat(code.to(u8), CACHE_LINE)), 1).view(i8).to(i32)
        else:
            level = code - self.scheme.zero
        value = level.to(f32) * _factor_product(self.scheme.scale, stored, panel, column, lane)
        return (
            value + _factor_product(self.scheme.offset, stored, panel, column, lane)
            if self.scheme.offset
            else value
        )

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        steps = planes.codes(arrays["codes"])
        codes = rows_of(steps.reshape(len(steps), -1, CACHE_LINE)).astype(np.uint8)
        factors = {
            name: arrays[f"factor {name}"].swapaxes(1, 2).reshape(len(codes), -1)
            for name in self.scheme.arrays
        }
        return QuantizedTensor(self.scheme, codes, factors).astype(np.float32)


def power_of_two(biased: Value) -> Value:
    """`2^(biased - 127)`, for an `i32` from 0 to 254. 0 gives a subnormal."""
    return maximum(biased << 23, 1 << 22).view(f32)


def _factor_product(
    factors: Sequence[GroupFactor], stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice
) -> Value:
    raw = (stored[f"factor {factor.array}"][panel, column // factor.span, rows] for factor in factors)
    return reduce(mul, map(_decode_factor, factors, raw))


def _decode_factor(factor: GroupFactor, raw: Value) -> Value:
    if not raw.type.is_integer:
        return widen(raw)
    number = raw.to(i32)
    if factor.kind.endswith("exponent"):
        return power_of_two(number) * 2.0 ** (127 - factor.bias)
    if factor.kind.endswith("nibble"):
        number = number & 15 if factor.kind == "low nibble" else number >> 4
    return number.to(f32)
