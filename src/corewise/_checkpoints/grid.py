"""Vector quantization as in ggml's IQ1, IQ2 and IQ3 types: an index picks several weights from a grid.

The decoding is written once, on `Word`s, and runs both in NumPy and in kernels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Word: TypeAlias = Any
"""Unsigned 32-bit integers, one for each group of 32 weights: a NumPy array, or a kernel's value."""

NIBBLE_SHIFTS = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)
"""Where each of eight consecutive 4-bit codes is in a word. One mask leaves four of them, one to a byte."""


class BitField(NamedTuple):
    """Consecutive fields of `bits` bits, from bit `start` of each group's entry in an array of `factors`."""

    array: str
    start: int
    bits: int

    def read(self, words: Mapping[str, Word], index: int = 0) -> Word:
        return (words[self.array] >> (self.start + index * self.bits)) & (2**self.bits - 1)


@dataclass(frozen=True)
class Grid:
    """How a group of 32 weights gets its 4-bit codes, and the integer part of its scales.

    A tensor's `codes` hold the low byte of each index. The other fields are in its `factors`.
    """

    points: bytes
    """A `uint32` for each index, with `size` codes at `NIBBLE_SHIFTS`. Every possible index has one."""
    size: Literal[4, 8]
    scales: BitField
    """A field `s` for every `span` weights, which multiplies their scale by `(2s + 1) × unit`."""
    span: Literal[16, 32]
    unit: float
    high: BitField | None = None
    """The bits of each index above its low byte."""
    signs: BitField | None = None
    """The top bit of each code. Weight `8k + j` has bit `NIBBLE_SHIFTS[j] + k` of a field of 32.

    A field of 28 lacks every eighth weight's, which makes the parity even. A field of 1 serves all 32.
    """

    def code_words(
        self, low: Sequence[Word], words: Mapping[str, Word], look_up: Callable[[Word], Word]
    ) -> Iterator[Word]:
        """A group's codes, eight to a word. `low` are its indices' low bytes; `look_up` reads `points`."""

        def point(index: int) -> Word:
            return look_up(low[index] | (self.high.read(words, index) << 8) if self.high else low[index])

        signs = _all_signs(self.signs.read(words), self.signs.bits) if self.signs else None
        for k in range(4):
            codes = point(k) if self.size == 8 else point(2 * k) | (point(2 * k + 1) << 4)
            yield codes if signs is None else codes | ((signs << (3 - k)) & 0x8888_8888)

    def odd_scale(self, words: Mapping[str, Word], subgroup: int) -> Word:
        return self.scales.read(words, subgroup) * 2 + 1

    def expand(
        self, codes: NDArray[np.uint8], factors: Mapping[str, NDArray[Any]]
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Each weight's 4-bit code, and what its scale is multiplied by."""
        rows, count = codes.shape[:-1], 32 // self.size
        shape = *rows, codes.shape[-1] * self.size
        low = [codes[..., index::count].astype(np.uint32) for index in range(count)]
        fields = filter(None, (self.scales, self.high, self.signs))
        words = {field.array: factors[field.array].astype(np.uint32) for field in fields}
        packed = self.code_words(low, words, np.frombuffer(self.points, np.uint32).take)
        steps = np.stack([(word >> shift) & 0x0F0F_0F0F for word in packed for shift in (0, 4)], axis=-1)
        scales = np.stack([self.odd_scale(words, index) for index in range(32 // self.span)], axis=-1)
        multipliers = np.repeat(scales.astype(np.float32) * np.float32(self.unit), self.span, axis=-1)
        return np.ascontiguousarray(steps).view(np.uint8).reshape(shape), multipliers.reshape(shape)


def _all_signs(stored: Word, bits: int) -> Word:
    if bits == 1:
        return stored * 0xFFFF_FFFF
    if bits == 32:
        return stored
    parity = stored
    for shift in (16, 8, 4):  # the top nibble ends as the XOR of all eight
        parity = parity ^ (parity << shift)
    return stored | (parity & 0xF000_0000)
