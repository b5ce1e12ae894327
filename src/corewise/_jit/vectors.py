"""Moving lanes about: building, cutting, shuffling and reducing vectors."""

import operator
from collections.abc import Callable, Iterable, Sequence

from corewise._jit.types import LANES, Type, i32
from corewise._jit.values import Value, coerce, constant, instruction, intrinsic, maximum, minimum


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
    """Lanes of `a` and `b` in turn: a vector from their first halves, and one from their second."""
    size = a.type.lanes
    return [shuffle(a, (first + i // 2 + size * (i % 2) for i in range(size)), b) for first in (0, size // 2)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors. Each round of riffles rotates the bits of (row, lane) by one."""
    result, half = list(rows), len(rows) // 2
    for _ in range(len(rows).bit_length() - 1):
        result = [vector for row in range(half) for vector in interleave(result[row], result[row + half])]
    return result


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Halves the vector down to one lane: the same order of operations on every instruction set."""
    while vector.type.lanes > 1:
        vector = combine(*split(vector, 2))
    return vector


def reduce_sum(vector: Value) -> Value:
    return _fold(vector, operator.add)


def reduce_max(vector: Value) -> Value:
    return _fold(vector, maximum)


def reduce_min(vector: Value) -> Value:
    return _fold(vector, minimum)


def movemask(mask: Value) -> Value:
    """A vector of truths as one `i32`, with lane 0 in the lowest bit."""
    return mask.view(Type("uint", mask.type.lanes)).to(i32)


def count_trailing_zeros(bits: Value) -> Value:
    """The position of the lowest bit that is set, or the type's width if there is none."""
    return intrinsic(bits.type, f"llvm.cttz.{bits.type.suffix}", bits, constant(Type("bool", 1), 0))
