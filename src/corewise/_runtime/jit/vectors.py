"""Vector operations: shuffles, reductions, and the math and conversions that libm would supply."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

from corewise._runtime.jit.tracing import LANES, Type, bf16, f16, f32, i32, target, u16, u32
from corewise._runtime.jit.values import (
    Value,
    clamp,
    coerce,
    constant,
    fma,
    instruction,
    intrinsic,
    maximum,
    minimum,
    select,
)

_MAGIC = 1.5 * 2**23
"""Adding this leaves a float's nearest integer in the low bits of the sum."""
_MAGIC_BITS = 0x4B400000
LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG2_E = 1 / math.log(2)
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(7))
ROUGH_EXP_SERIES = (1.0, 0.69328293, 0.24221096, 0.05500893)
"""A fit to 2^x on [-1/2, 1/2]."""
_MAX_FINITE = {f32: 3.4028234e38, bf16: 3.3895313e38, f16: 65504.0}


def zeros(scalar: Type, count: int = LANES) -> Value:
    return constant(scalar[count], 0)


def splat(scalar: Value, count: int = LANES) -> Value:
    return coerce(scalar, scalar.type[count])


def iota() -> Value:
    """The lane numbers, as `i32`."""
    return constant(i32[LANES], range(LANES))


def lane(vector: Value, index: int) -> Value:
    return instruction(vector.type.scalar, f"extractelement {vector}, i32 {index}")


def shuffle(a: Value, order: Iterable[int], b: Value | None = None) -> Value:
    """The lanes that `order` names, counting through `a` and then `b` (zeros, if not given)."""
    indices = list(order)
    if len(indices) == 1 and b is None:
        return lane(a, indices[0])
    other = zeros(a.type.scalar, a.type.lanes) if b is None else b
    mask = constant(i32[len(indices)], indices)
    return instruction(a.type[len(indices)], f"shufflevector {a}, {other}, {mask}")


def resize(vector: Value, count: int) -> Value:
    """The first `count` lanes, with zeros past the vector's end. A scalar counts as one lane."""
    have = vector.type.lanes
    if have == count:
        return vector
    if have == 1:
        return instruction(vector.type[count], f"insertelement {zeros(vector.type, count)}, {vector}, i32 0")
    return shuffle(vector, (min(index, have) for index in range(count)))


def split(vector: Value, parts: int) -> list[Value]:
    if parts == 1:
        return [vector]
    size = vector.type.lanes // parts
    return [shuffle(vector, range(part * size, (part + 1) * size)) for part in range(parts)]


def concat(parts: Sequence[Value]) -> Value:
    """Joins a power-of-two number of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    low, high = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    return shuffle(low, range(2 * low.type.lanes), high)


def interleave(a: Value, b: Value) -> list[Value]:
    """Alternates the lanes of `a` and `b`: one vector from their low halves, and one from their high."""
    size = a.type.lanes
    return [shuffle(a, (first + i // 2 + size * (i % 2) for i in range(size)), b) for first in (0, size // 2)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors. Each round of interleaves rotates the bits of (row, lane) by one."""
    result, half = list(rows), len(rows) // 2
    for _ in range(len(rows).bit_length() - 1):
        result = [vector for row in range(half) for vector in interleave(result[row], result[row + half])]
    return result


def _reduce(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """A tree reduction, with the same order of operations on every instruction set."""
    while vector.type.lanes > 1:
        vector = combine(*split(vector, 2))
    return vector


def reduce_sum(vector: Value) -> Value:
    return _reduce(vector, operator.add)


def reduce_max(vector: Value) -> Value:
    return _reduce(vector, maximum)


def reduce_min(vector: Value) -> Value:
    return _reduce(vector, minimum)


def movemask(mask: Value) -> Value:
    """A boolean vector as the bits of an `i32`, with lane 0 in the lowest."""
    return mask.view(Type("uint", mask.type.lanes)).to(i32)


def count_trailing_zeros(bits: Value) -> Value:
    """The index of the lowest set bit, or the type's width if there is none."""
    return intrinsic(bits.type, f"llvm.cttz.{bits.type.suffix}", bits, constant(Type("bool", 1), 0))


def round_to_int(x: Value) -> Value:
    """The nearest `i32`, ties to even, for |x| < 2²². Other inputs give some integer, never a trap."""
    return (x + _MAGIC).view(i32) - _MAGIC_BITS


def rint(x: Value) -> Value:
    """`round_to_int`, as a float."""
    return (x + _MAGIC) - _MAGIC


def sqrt(x: Value) -> Value:
    return intrinsic(x.type, f"llvm.sqrt.{x.type.suffix}", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """Relative error under 3e-7. Exactly 0 at or below -88, and e⁸⁸ from 88 up."""
    x = clamp(x, -88.0, 88.0)
    shifted = fma(x, LOG2_E, _MAGIC + 127)  # its low bits are the biased exponent
    exponent = shifted - (_MAGIC + 127)
    rest = fma(exponent, -LN2_LOW, fma(exponent, -LN2_HIGH, x))
    series = _polynomial(rest, EXP_SERIES)
    return series * (shifted.view(i32) << 23).view(f32)


def rough_exp(x: Value) -> Value:
    """`exp` for x ≤ 0, in two thirds of the work. Relative error under 1.2e-4."""
    x = maximum(x, -88.0)
    shifted = fma(x, LOG2_E, _MAGIC + 127)
    rest = fma(x, LOG2_E, (_MAGIC + 127) - shifted)
    return _polynomial(rest, ROUGH_EXP_SERIES) * (shifted.view(i32) << 23).view(f32)


def log1p(x: Value) -> Value:
    """log(1 + x) for x in [-0.3, 0.5], through the series of 2 atanh(x / (2 + x))."""
    ratio = x / (x + 2.0)
    return ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])


def log(x: Value) -> Value:
    """The natural logarithm of a positive, normal float."""
    exponent = (x.view(i32) - 0x3F3504F3) >> 23  # of x / √½, so the mantissa is in [√½, √2)
    rest = (x.view(i32) - (exponent << 23)).view(f32)
    return fma(exponent.to(f32), math.log(2), log1p(rest - 1.0))


def widen(x: Value) -> Value:
    """An `f32`, `bf16` or `f16` as an `f32`, exactly."""
    if x.type.scalar == f32:
        return x
    bits = x.view(u16).to(u32)
    if x.type.scalar == bf16:
        return (bits << 16).view(f32)
    result = f32[x.type.lanes]
    if target().converts_halves:
        half = instruction(x.type, f"bitcast {x} to {_llvm_half(x)}")
        return instruction(result, f"fpext {_llvm_half(x)} {half.ref} to {result}")
    moved = (bits & 0x7FFF) << 13
    normal = (moved + (112 << 23)).view(f32)
    subnormal = (moved + (113 << 23)).view(f32) - 2.0**-14
    magnitude = select(moved < (1 << 23), subnormal, normal).view(u32)
    magnitude = select(moved >= (31 << 23), moved | 0x7F800000, magnitude)
    return (magnitude | ((bits & 0x8000) << 16)).view(f32)


def narrow(x: Value, scalar: Type) -> Value:
    """The nearest *finite* `f32`, `bf16` or `f16`, ties to even. A NaN becomes the lowest one."""
    x = clamp(x, -_MAX_FINITE[scalar], _MAX_FINITE[scalar])
    if scalar == f32:
        return x
    bits = x.view(u32)
    if scalar == bf16:
        return to_bf16(x)
    result = f16[x.type.lanes]
    if target().converts_halves:
        half = instruction(result, f"fptrunc {x} to {_llvm_half(x)}")
        return instruction(result, f"bitcast {_llvm_half(x)} {half.ref} to {result}")
    normal = _shift_rounding(abs(x).view(u32) - (112 << 23), 13)
    subnormal = round_to_int(minimum(abs(x), 1.0 / 2**14) * 2.0**24).view(u32)
    return (select(abs(x) < 2.0**-14, subnormal, normal) | ((bits >> 16) & 0x8000)).to(u16).view(f16)


def to_bf16(x: Value) -> Value:
    """The nearest `bf16`, ties to even. Unlike `narrow`, it lets infinities and NaNs through."""
    return _shift_rounding(x.view(u32), 16).to(u16).view(bf16)


def _shift_rounding(bits: Value, places: int) -> Value:
    return (bits + ((1 << (places - 1)) - 1) + ((bits >> places) & 1)) >> places


def _llvm_half(like: Value) -> str:
    return str(f32[like.type.lanes]).replace("float", "half")
