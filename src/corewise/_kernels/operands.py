"""A matmul's two sides, as its inner loops see them.

A weight format supplies the unpacking and an instruction set the dot product. Every inner loop leaves the
same bits in `sums[token, panel]`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from corewise._jit import (
    LINE,
    Array,
    Value,
    Var,
    bf16,
    f32,
    i8,
    i32,
    prefetch,
    splat,
    target,
)
from corewise._kernels.inputs import SLAB_BYTES, Prepared
from corewise._quant import Stored, WeightFormat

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
        slab, place = group // self.slab_groups, group % self.slab_groups
        self.format.multiply(
            tile,
            panels,
            lambda token, step: splat(self.words[slab, first_row + token, place * self.format.steps + step]),
            lambda token, _: splat(self.x.group_totals[slab, first_row + token, place]),
        )

    def prefetch(self, panel: Value, group: Value) -> None:
        """Groups may be counted on past a panel's end, into the next."""
        for name, array in self.weights.items():
            if name != "scales":
                size = array.strides[0] // self.groups
                for offset in range(0, size, LINE):
                    prefetch(array.address(panel), group * size + offset)

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_quantized else result


def uses_tiles(format: WeightFormat) -> bool:
    return target().has_tiles and format.input_type in (i8, bf16)
