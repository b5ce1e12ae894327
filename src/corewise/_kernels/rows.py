"""Operations on rows of floats that kernels share: ragged tails, Hadamard rotation and int8 quantization."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

from corewise._kernels.formats import TINY
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    constant,
    f32,
    fma,
    i8,
    i32,
    lanes,
    loop,
    maximum,
    reduce_max,
    resize,
    round_to_int,
    shuffle,
    widen,
)

_MAX_ROTATION = 256


def spans(width: int) -> Iterator[tuple[Index, int]]:
    """Yields `(start, count)` for each vector of a row: a run-time loop, then the ragged tail if any."""
    whole = width - width % LANES
    for start in loop(whole, step=LANES):
        yield start, LANES
    if whole < width:
        yield whole, width - whole


def vector_spans(width: int) -> list[tuple[int, int]]:
    """`spans`, unrolled, for a row that is to stay in registers."""
    return [(start, min(LANES, width - start)) for start in range(0, width, LANES)]


def load_padded(row: Array, start: Index, count: int, *, less: Value | None = None) -> Value:
    """`count` elements, minus `less`, as a whole `f32` vector padded with zeros."""
    elements = row[lanes(start, count)]
    return widen(resize(elements if less is None else elements - less, LANES))


def store_first(row: Array, start: Index, count: int, vector: Value) -> None:
    row[lanes(start, count)] = resize(vector, count)


def rotation_block(width: int) -> int:
    """The Hadamard block size: the largest power of two that divides the width, up to `_MAX_ROTATION`."""
    return math.gcd(width, _MAX_ROTATION)


def hadamard(vectors: Sequence[Value]) -> list[Value]:
    """The Walsh-Hadamard transform of each block of the row that the vectors hold.

    It is not normalised: it lengthens a row by √block, and applied twice multiplies it by `block`.
    """
    result = list(vectors)
    for bit in (1, 2, 4, 8):
        signs = constant(f32[LANES], [-1.0 if index & bit else 1.0 for index in range(LANES)])
        result = [fma(x, signs, shuffle(x, (index ^ bit for index in range(LANES)))) for x in result]
    for level in range((rotation_block(LANES * len(result)) // LANES).bit_length() - 1):
        bit = 1 << level
        result = [result[i ^ bit] - x if i & bit else x + result[i ^ bit] for i, x in enumerate(result)]
    return result


def rotate(row: Array, block: int | None = None) -> None:
    """`hadamard`, in place. A slice of a wider row must be given that row's `block`."""
    block = block or rotation_block(row.width)
    for start in loop(row.width, step=block):
        places = [lanes(start + offset) for offset in range(0, block, LANES)]
        for place, vector in zip(places, hadamard([row[place] for place in places]), strict=True):
            row[place] = vector


def magnitude_bits(x: Value) -> Value:
    """`abs(x)` as `i32`, which orders the same but puts NaN above all, so a NaN reaches the scale."""
    return abs(x).view(i32)


def byte_scale(magnitudes: Value) -> Value:
    """The absmax scale that maps the largest of these `magnitude_bits` to 127. Never zero."""
    return maximum(reduce_max(magnitudes), constant(f32, TINY).view(i32)).view(f32) * (1 / 127)


def to_bytes(vectors: Sequence[Value]) -> tuple[list[Value], Value]:
    """Symmetric quantization: `i8` vectors within ±127, and their one scale."""
    scale = byte_scale(reduce(maximum, map(magnitude_bits, vectors)))
    inverse = 1.0 / scale
    return [round_to_int(x * inverse).to(i8) for x in vectors], scale
