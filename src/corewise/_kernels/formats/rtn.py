"""Round-to-nearest formats, which need no calibration: `int4-rtn` and OCP Microscaling (MX) v1.0.

Each block of a row gets its scale from its own extremes. In MX, 32 weights share a power of two, the E8M0
`2^(byte - 127)`, which brings their absmax into the elements' highest binade. Elements round to nearest, ties
to even, and saturate.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import GroupFactor, QuantScheme
from corewise._kernels.formats.base import PANEL, MatrixArrays, WeightFormat, rows_of
from corewise._kernels.formats.floats import FloatFormat, bf16_pairs
from corewise._kernels.formats.grouped import GroupedFormat
from corewise._kernels.formats.int8 import TINY, interleave
from corewise._kernels.formats.scheme import power_of_two, widen_e4m3
from corewise._runtime.jit import (
    Array,
    Index,
    Isa,
    Value,
    bf16,
    clamp,
    f32,
    i8,
    i16,
    i32,
    loop,
    maximum,
    minimum,
    round_to_int,
    scratch,
    select,
    u8,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec

_Rounding: TypeAlias = tuple[Value, Callable[[Value], Value]]
"""A block's scales as they are stored, and the function that quantizes a column to `i32` codes."""

_BLOCK = 32
_BIAS = 127
"""Of E8M0's exponent, and of `f32`'s."""


def _blocks(columns: Array, span: int) -> Iterator[tuple[Value, Array]]:
    """Yields `(index, block)` for a panel's blocks of `span` columns, of which the last may be short."""
    for start in loop(columns.length, step=span):
        yield start // span, columns.after(start).first(minimum(columns.length - start, span))


def _extremes(block: Array) -> tuple[Value, Value]:
    """Each row's `(-minimum, maximum)`, both at least zero."""
    below, above = var(zeros(f32)), var(zeros(f32))
    for column in loop(block.length):
        below.set(maximum(-block[column, :], below))
        above.set(maximum(block[column, :], above))
    return below.get(), above.get()


class RoundToNearestFormat(GroupedFormat):
    """A grouped format with one scale factor, which `pack` quantizes from floats."""

    packs_codes = False

    @abstractmethod
    def rounding(self, block: Array) -> _Rounding:
        """`block` is `f32[span, PANEL]`."""

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        (factor,) = self.scheme.scale
        words = scratch(f32, stored["codes"].item_shape[0] * self.steps, PANEL)
        for index, block in _blocks(columns, factor.span):
            scales, encode = self.rounding(block)
            stored[f"factor {factor.array}"][panel, index, :] = scales
            for step in loop(block.length // 4):
                four = [encode(block[4 * step + place, :]) for place in range(4)]
                words[index * (factor.span // 4) + step, :] = interleave(four).view(f32)
        super().pack(stored, panel, words)


class Int4Rtn(RoundToNearestFormat):
    """Neural Speed's symmetric `int4_clip`, with its default `f32` scales: levels -8 to 7.

    If one extreme of a block exceeds the other by an eighth or more, it maps to -8, so the scale may be
    negative. Otherwise the absmax maps to ±7.5.
    """

    def __init__(self, span: int) -> None:
        super().__init__(QuantScheme(f"int4-rtn-g{span}", 4, (GroupFactor("scales", "f32", span),), zero=8))

    def rounding(self, block: Array) -> _Rounding:
        below, above = _extremes(block)
        absmax, skew = maximum(below, above), above - below
        scales = absmax / select(abs(skew) >= absmax / 8.0, select(skew > 0.0, -8.0, 8.0), 7.5)
        inverse = select(absmax > TINY, 1.0 / scales, 0.0)
        return scales, lambda column: minimum(_nearest_away(column * inverse), 7) + self.scheme.zero


def _nearest_away(x: Value) -> Value:
    """`round_to_int`, with ties away from zero. Weights of few bits, such as `bf16`, often tie."""
    even = round_to_int(abs(x))
    magnitude = even + (abs(x) - even.to(f32)).equals(0.5).to(i32)
    return select(x < 0.0, -magnitude, magnitude)


def _shared_exponents(block: Array, largest: float) -> tuple[Value, Value]:
    """Each row's E8M0 and its inverse, for elements up to `largest`.

    A block of zeros gets a scale of one, since the smallest scale is subnormal and slow to multiply by.
    """
    absmax = maximum(*_extremes(block))
    exponents = select(absmax > 0.0, maximum((absmax.view(i32) >> 23) - int(math.log2(largest)), 0), _BIAS)
    return exponents.to(u8), power_of_two(2 * _BIAS - exponents)


class _Minifloat(NamedTuple):
    """A float with subnormals and no infinity."""

    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    def encode(self, x: Value) -> Value:
        """The bits of the nearest value. A mantissa that rounds up carries into the exponent by itself."""
        magnitude, least = minimum(abs(x), self.largest), _BIAS + 1 - self.bias
        exponent = maximum(magnitude.view(i32) >> 23, least)
        steps = round_to_int(magnitude * power_of_two(2 * _BIAS - exponent + self.mantissa_bits))
        sign = (x.view(i32) >> 31) & (1 << (self.exponent_bits + self.mantissa_bits))
        return sign | (((exponent - least) << self.mantissa_bits) + steps)

    def rounding(self, block: Array) -> _Rounding:
        exponents, inverse = _shared_exponents(block, self.largest)
        return exponents, lambda column: self.encode(column * inverse)


_E2M1, _E4M3 = _Minifloat(2, 1, 6.0), _Minifloat(4, 3, 448.0)


class MxFp4(RoundToNearestFormat):
    """Twice an E2M1 value is an integer, so the elements are a codebook of int8 levels."""

    def __init__(self) -> None:
        levels = tuple(sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12))
        super().__init__(
            QuantScheme("mxfp4", 4, (GroupFactor("exponents", "exponent", _BLOCK),), codebook=levels)
        )

    def rounding(self, block: Array) -> _Rounding:
        return _E2M1.rounding(block)


class MxInt8(RoundToNearestFormat):
    """An element is a multiple of 1/64. As the specification allows, -128 goes unused, for symmetry."""

    def __init__(self) -> None:
        super().__init__(
            QuantScheme("mxint8", 8, (GroupFactor("exponents", "small exponent", _BLOCK),), zero=128)
        )

    def rounding(self, block: Array) -> _Rounding:
        exponents, inverse = _shared_exponents(block, 127 / 64)
        return (
            exponents,
            lambda column: clamp(round_to_int(column * inverse * 64.0), -127, 127) + self.scheme.zero,
        )


class MxFp8(FloatFormat):
    """E4M3 elements, laid out and multiplied as in `Fp8`."""

    name = "mxfp8"
    group = 16

    def on(self, isa: Isa) -> WeightFormat:
        return MxFp8Pairs() if isa.has_bf16_dot else self

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(i8, (panels, width // 2, 2 * PANEL)),
            "exponents": ArraySpec(u8, (panels, width // _BLOCK, PANEL)),
        }

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for index, block in _blocks(columns, _BLOCK):
            exponents, encode = _E4M3.rounding(block)
            stored["exponents"][panel, index, :] = exponents
            for pair in loop(_BLOCK // 2):
                even, odd = (encode(block[2 * pair + half, :]) for half in range(2))
                stored["codes"][panel, index * (_BLOCK // 2) + pair, :] = (even | (odd << 8)).to(i16).view(i8)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        exponents = stored["exponents"][panel, group // (_BLOCK // self.group), :]
        pairs = stored["codes"].at(panel).after(group * (self.group // 2))
        for pair in range(self.group // 2):
            both = pairs[pair, :].view(i16)
            yield _decode_high_byte(both << 8, exponents)
            yield _decode_high_byte(both, exponents)

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        code = stored["codes"][panel, column // 2, 2 * lane + column % 2]
        return _decode_high_byte(code.to(i16) << 8, stored["exponents"][panel, column // _BLOCK, lane])

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        halves = ((arrays["codes"].astype(np.int16) << 7) & ~0x4000).view(np.float16)
        exponents = np.repeat(rows_of(arrays["exponents"]).astype(np.int32), _BLOCK, axis=1)
        return np.ldexp(rows_of(halves), exponents + 8 - _BIAS)


class MxFp8Pairs(MxFp8):
    """The same weights, which `bf16` holds exactly, with inputs rounded to it as for `Bf16Pairs`."""

    name = "mxfp8 pairs"
    input_type = bf16

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        return bf16_pairs(super().unpack(stored, panel, group))


def _decode_high_byte(words: Value, exponents: Value) -> Value:
    """The E4M3 at the top of each `i16`, scaled. 256 times the scale of finite weights is a normal `f32`."""
    return widen_e4m3(words) * ((exponents.to(i32) + 8) << 23).view(f32)
