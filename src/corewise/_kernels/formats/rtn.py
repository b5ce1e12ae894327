"""Round-to-nearest: each few weights of a row get a scale from their own extremes, and nothing else."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeAlias

from corewise._checkpoints import GroupFactor, QuantScheme
from corewise._kernels.formats.base import PANEL, MatrixArrays
from corewise._kernels.formats.grouped import GroupedFormat
from corewise._kernels.formats.int8 import TINY, interleave
from corewise._runtime.jit import (
    Array,
    Value,
    f32,
    i32,
    loop,
    maximum,
    minimum,
    round_to_int,
    scratch,
    select,
    var,
    zeros,
)

Rounding: TypeAlias = tuple[Value, Callable[[Value], Value]]
"""A block's scales as they are stored, and what turns each of its columns into `i32` codes."""


def blocks(columns: Array, span: int) -> Iterator[tuple[Value, Array]]:
    """Counts through a panel's blocks of `span` columns, of which the last may be short."""
    for start in loop(columns.length, step=span):
        yield start // span, columns.after(start).first(minimum(columns.length - start, span))


def extremes(block: Array) -> tuple[Value, Value]:
    """How far each row reaches below zero, and how far above."""
    below, above = var(zeros(f32)), var(zeros(f32))
    for column in loop(block.length):
        below.set(maximum(-block[column, :], below))
        above.set(maximum(block[column, :], above))
    return below.get(), above.get()


class RoundToNearestFormat(GroupedFormat):
    """A scheme of one factor, whose codes are made here, from floats."""

    packs_codes = False

    @abstractmethod
    def rounding(self, block: Array) -> Rounding:
        """`block` is `f32[span, PANEL]`."""

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        (factor,) = self.scheme.scale
        words = scratch(f32, stored["codes"].item_shape[0] * self.steps, PANEL)
        for index, block in blocks(columns, factor.span):
            scales, encode = self.rounding(block)
            stored[f"factor {factor.array}"][panel, index, :] = scales
            for step in loop(block.length // 4):
                four = [encode(block[4 * step + place, :]) for place in range(4)]
                words[index * (factor.span // 4) + step, :] = interleave(four).view(f32)
        super().pack(stored, panel, words)


class Int4Rtn(RoundToNearestFormat):
    """Neural Speed's symmetric `int4_clip`, with its default `f32` scales: levels -8 to 7.

    A block that reaches further on one side, by an eighth or more, puts that end at -8, so its scale may be
    negative. Any other block puts its peak at ±7.5.
    """

    def __init__(self, span: int) -> None:
        super().__init__(QuantScheme(f"int4-rtn-g{span}", 4, (GroupFactor("scales", "f32", span),), zero=8))

    def rounding(self, block: Array) -> Rounding:
        below, above = extremes(block)
        peak, lean = maximum(below, above), above - below
        scales = peak / select(abs(lean) >= peak / 8.0, select(lean > 0.0, -8.0, 8.0), 7.5)
        inverse = select(peak > TINY, 1.0 / scales, 0.0)
        return scales, lambda column: minimum(_nearest_away(column * inverse), 7) + self.scheme.zero


def _nearest_away(x: Value) -> Value:
    """`round_to_int`, with ties away from zero. Weights of few bits, such as `bf16`, often tie."""
    even = round_to_int(abs(x))
    magnitude = even + (abs(x) - even.to(f32)).equals(0.5).to(i32)
    return select(x < 0.0, -magnitude, magnitude)
