"""ggml's IQ1, IQ2 and IQ3 types, at their size in the file: the kernel looks each point up in the `Grid`.

One gather gives a point for each of a panel's rows. From its 4-bit codes on, this is the grouped format.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import QuantScheme
from corewise._kernels.formats.base import PANEL, MatrixArrays
from corewise._kernels.formats.grouped import GroupedFormat
from corewise._kernels.formats.scheme import load_factor
from corewise._runtime.jit import CACHE_LINE, Array, Index, Value, f32, gather, i32, loop, select, u8, u32
from corewise._runtime.memory import ArraySpec


class GridFormat(GroupedFormat):
    """`codes` is `[panel, group, line, CACHE_LINE]`. A line has the low bytes of four indices of each row."""

    def __init__(self, scheme: QuantScheme) -> None:
        super().__init__(scheme)
        assert scheme.grid
        self._grid, self.subgroup = scheme.grid, scheme.grid.span
        self._lines = self.group // self._grid.size // 4

    def code_layout(self, panels: int, width: int) -> ArraySpec:
        return ArraySpec(u8, (panels, width // self.group, self._lines, CACHE_LINE))

    def code_rows(self, codes: NDArray[Any]) -> NDArray[np.uint8]:
        return codes.reshape(len(codes), -1, PANEL, 4).swapaxes(1, 2).reshape(len(codes) * PANEL, -1)

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for group in loop(stored["codes"].item_shape[0]):
            for line in range(self._lines):
                stored["codes"][panel, group, line, :] = columns[group * self._lines + line, :].view(u8)

    def codes(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        for word in self._code_words(stored, panel, group, slice(None)):
            yield (word & 0x0F0F_0F0F).view(u8)
            yield ((word >> 4) & 0x0F0F_0F0F).view(u8)

    def code(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        word, *others = self._code_words(stored, panel, column // self.group, lane)
        for index, other in enumerate(others, 1):
            word = select((column // 8 % 4).equals(index), other, word)
        return ((word >> (column % 4 * 8 + (column & 4)).to(u32)) & 15).view(i32)

    def scale(self, stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice) -> Value:
        words = self._words(stored, panel, column, rows)
        odd: Value = self._grid.odd_scale(words, 0)
        if self.subgroup < self.group:
            assert isinstance(column, Value)
            odd = select(column % self.group < self.subgroup, odd, self._grid.odd_scale(words, 1))
        return super().scale(stored, panel, column, rows) * self._grid.unit * odd.view(i32).to(f32)

    def _code_words(
        self, stored: MatrixArrays, panel: Index, group: Index, rows: Value | slice
    ) -> Iterator[Value]:
        lines = [stored["codes"].view(u32)[panel, group, line, rows] for line in range(self._lines)]
        low = [(line >> shift) & 255 for line in lines for shift in range(0, 32, 8)]
        words = self._words(stored, panel, group * self.group, rows)
        return self._grid.code_words(low, words, partial(gather, self._grid.points))

    def _words(
        self, stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice
    ) -> dict[str, Value]:
        fields = self.scheme.grid_fields
        return {each.array: load_factor(each, stored, panel, column, rows).to(u32) for each in fields}
