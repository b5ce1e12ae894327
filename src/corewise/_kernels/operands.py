"""A matmul's two sides, as its inner loops see them.

A weight format supplies the unpacking and an instruction set the dot product. Every inner loop leaves the
same bits in `sums[token, panel]`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corewise._jit import (
    LINE,
    Array,
    Value,
    Var,
    bf16,
    f32,
    i32,
    prefetch,
    splat,
    target,
)
from corewise._kernels.inputs import SLAB_BYTES, Prepared
from corewise._quant import Grouped, Stored, WeightFormat

SLAB_STEPS = SLAB_BYTES // 4

Tile = Sequence[Sequence[Var]]


@dataclass
class Operands:
    format: WeightFormat
    weights: Stored
    x: Prepared[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return SLAB_STEPS // self.format.steps

    @property
    def words(self) -> Array:
        """The inputs as `[slab, row, step]`."""
        return self.x.values.view(f32 if self.format.input_type == f32 else i32)

    def multiply(self, tile: Tile, panels: Sequence[Iterator[Value]], first_row: Value, group: Value) -> None:
        inputs = _GroupInputs(self, first_row, group // self.slab_groups, group % self.slab_groups)
        self.format.multiply(tile, panels, inputs)

    def prefetch(self, panel: Value, group: Value) -> None:
        """Groups may be counted on past a panel's end, into the next."""
        for name, array in self.weights.items():
            if name != "scales":
                common = math.gcd(array.strides[0], self.groups)
                size, groups = array.strides[0] // common, self.groups // common
                for offset in range(0, -(-size // groups), LINE):
                    prefetch(array.address(panel), group * size // groups + offset)

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_rotated else result


class _GroupInputs(NamedTuple):
    operands: Operands
    first_row: Value
    slab: Value
    group: Value

    def word(self, token: int, step: int) -> Value:
        first = self.group * self.operands.format.steps
        return splat(self.operands.words[self.slab, self.first_row + token, first + step])

    def note(self, kind: str, token: int, part: int = 0) -> Value:
        format = self.operands.format
        parts = format.group // format.part if isinstance(format, Grouped) and kind != "scales" else 1
        notes: Array = getattr(self.operands.x, f"group_{kind}")
        return splat(notes[self.slab, self.first_row + token, self.group * parts + part])


def uses_tiles(format: WeightFormat) -> bool:
    return target().has_tiles and (format.is_rotated or format.input_type == bf16)
