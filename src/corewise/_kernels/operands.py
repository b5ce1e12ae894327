"""A matmul's two sides, as its inner loops see them.

A weight format supplies the unpacking and an instruction set the dot product. Every inner loop leaves the
same bits in `sums[token, panel]`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from corewise._jit import (
    CACHE_LINE,
    Array,
    Value,
    bf16,
    f32,
    i32,
    loop,
    minimum,
    prefetch,
    splat,
    target,
)
from corewise._kernels.inputs import SLAB_BYTES, PackedInput
from corewise._quant import GroupedFormat, GroupInputs, MatrixArrays, WeightFormat

SLAB_STEPS = SLAB_BYTES // 4


@dataclass
class Operands:
    format: WeightFormat
    weights: MatrixArrays
    x: PackedInput[Array]
    groups: int

    @property
    def slab_groups(self) -> int:
        return SLAB_STEPS // self.format.steps

    @property
    def words(self) -> Array:
        """The inputs as `[slab, row, step]`."""
        return self.x.values.view(f32 if self.format.input_type == f32 else i32)

    def each_group(
        self, row: Value, start: Value | int, count: Value | int
    ) -> Iterator[tuple[Value, GroupInputs]]:
        """Counts groups from `start`, where a slab begins, each with its inputs from `row` on."""
        for first in loop(count, step=self.slab_groups):
            slab = (start + first) // self.slab_groups
            arrays = {kind: getattr(self.x, f"group_{kind}") for kind in ("totals", "scales", "sums")}
            rows = {
                kind: array.at(slab).after(row) for kind, array in {**arrays, "words": self.words}.items()
            }
            for group in loop(minimum(count - first, self.slab_groups)):
                yield first + group, _GroupInputs(self.format, rows, group)

    def prefetch(self, panel: Value, group: Value) -> None:
        """Groups may be counted on past a panel's end, into the next."""
        for name, array in self.weights.items():
            if name != "scales":
                common = math.gcd(array.strides[0], self.groups)
                size, groups = array.strides[0] // common, self.groups // common
                for offset in range(0, -(-size // groups), CACHE_LINE):
                    prefetch(array.address(panel), group * size // groups + offset)

    def finish(self, sums: Value, row: Value, panel: Value) -> Value:
        result = self.format.finish(self.weights, panel, sums, lambda: self.x.totals[row, 0])
        return result * self.x.scales[row, 0] if self.format.is_rotated else result


class _GroupInputs(NamedTuple):
    format: WeightFormat
    rows: dict[str, Array]
    group: Value

    def word(self, token: int, step: int) -> Value:
        return self._load("words", self.format.steps, token, step)

    def note(self, kind: str, token: int, part: int = 0) -> Value:
        format = self.format
        parts = format.group // format.part if isinstance(format, GroupedFormat) and kind != "scales" else 1
        return self._load(kind, parts, token, part)

    def _load(self, kind: str, per_group: int, token: int, index: int) -> Value:
        """From one address for the whole group and a constant offset, which spares the scalar registers."""
        rows = self.rows[kind]
        return splat(replace(rows, base=rows.address(0, self.group * per_group))[token, index])


def uses_tiles(format: WeightFormat) -> bool:
    return target().has_tiles and (format.is_rotated or format.input_type == bf16)
