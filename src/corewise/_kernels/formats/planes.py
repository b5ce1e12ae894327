"""Bit planes: a panel's group of 32 N-bit codes a row, packed into N cache lines.

Codes are split into *planes* of 1, 2, 4 or 8 bits: five bits are a plane of four and a plane of one. Each of
the group's eight steps is a vector with four inputs of each row, and takes the same bits of every byte of one
line in each plane. So unpacking a step needs only shifts and masks.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._runtime.jit import CACHE_LINE, Array, Value, i32, u8, u16, zeros

_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_STEPS = 8


def store(lines: Array, steps: Sequence[Value]) -> None:
    """Packs eight `u8` vectors, with one code a byte, into `lines[bit, CACHE_LINE]`."""
    packed = [zeros(u16, CACHE_LINE // 2)] * _bits(lines)
    for step, vector in enumerate(steps):
        for line, shift, mask in fields(step, len(packed)):
            packed[line] |= _shifted(vector.view(u16) & (mask * 0x0101), -shift)
    for line, vector in enumerate(packed):
        lines[line, :] = vector.view(u8)


def load(lines: Array, step: int) -> Value:
    return extract([lines[line, :] for line in range(_bits(lines))], step)


def extract(lines: Sequence[Value], step: int) -> Value:
    """One step's codes, one a byte, typed as a `u16` vector."""
    parts = fields(step, len(lines))
    return reduce(
        or_, (_shifted(lines[line].view(u16), shift) & (mask * 0x0101) for line, shift, mask in parts)
    )


def element(lines: Array, lane: Value, column: Value) -> Value:
    """The code of one row and column."""
    step, code, low = column // 4 % _STEPS, zeros(i32, 1), 0
    for bits in _PLANES[_bits(lines)]:
        byte = lines[low + step * bits // 8, 4 * lane + column % 4].to(i32)
        code |= ((byte >> (step * bits % 8).to(i32)) & ((1 << bits) - 1)) << low
        low += bits
    return code


def codes(packed: NDArray[Any]) -> NDArray[np.int32]:
    """Unpacks in NumPy, from `[panel, group, line, CACHE_LINE]` to `[panel, group, step, CACHE_LINE]`."""
    lines, bits = packed.astype(np.int32), packed.shape[2]
    steps = [
        sum((lines[:, :, line] << 8 >> (8 + shift)) & mask for line, shift, mask in fields(step, bits))
        for step in range(_STEPS)
    ]
    return np.stack(steps, axis=2)


def _bits(lines: Array) -> int:
    assert isinstance(lines.length, int)
    return lines.length


def fields(step: int, code_bits: int) -> Iterator[tuple[int, int, int]]:
    """For each plane of a step: its line, the right shift that puts its bits in place, and their mask."""
    low = 0
    for bits in _PLANES[code_bits]:
        line, position = divmod(step * bits, 8)
        yield low + line, position - low, ((1 << bits) - 1) << low
        low += bits


def _shifted(bits: Value, right: int) -> Value:
    return bits >> right if right >= 0 else bits << -right
