"""FP8 checkpoints: E4M3 codes, which no byte can hold as integers, so they multiply as floats.

`codes` has two inputs of each row side by side. A scale for a whole row multiplies the finished sum, and a
scale for a block multiplies each weight as it is unpacked.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import QuantScheme
from corewise._checkpoints.tensors import WHOLE_ROW
from corewise._kernels.formats.base import PANEL, MatrixArrays, WeightFormat
from corewise._kernels.formats.floats import FloatFormat, bf16_pairs
from corewise._kernels.formats.scheme import SchemeFormat, factor_product, widen_e4m3
from corewise._runtime.jit import Array, Index, Isa, Value, bf16, i16, i32, loop, u8
from corewise._runtime.memory import ArraySpec


class Fp8(SchemeFormat, FloatFormat):
    group = 16

    def __init__(self, scheme: QuantScheme) -> None:
        super().__init__(scheme)
        self._has_blocks = any(factor.span != WHOLE_ROW for factor in scheme.scale)

    def on(self, isa: Isa) -> WeightFormat:
        return Fp8Pairs(self.scheme) if isa.has_bf16_dot and not self._has_blocks else self

    def code_layout(self, panels: int, width: int) -> ArraySpec:
        return ArraySpec(u8, (panels, width // 2, 2 * PANEL))

    def code_rows(self, codes: NDArray[Any]) -> NDArray[np.uint8]:
        return codes.reshape(len(codes), -1, PANEL, 2).swapaxes(1, 2).reshape(len(codes) * PANEL, -1)

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for step in loop(stored["codes"].item_shape[0] // 2):
            four = columns[step, :].view(i32)
            for half in range(2):
                stored["codes"][panel, 2 * step + half, :] = (four >> 16 * half).to(i16).view(u8)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        scales = self._scale(stored, panel, group * self.group, slice(None)) if self._has_blocks else None
        pairs = stored["codes"].at(panel).after(group * (self.group // 2))
        for pair in range(self.group // 2):
            both = pairs[pair, :].view(i16)
            for weights in map(widen_e4m3, (both << 8, both)):
                yield weights if scales is None else weights * scales

    def finish(self, stored: MatrixArrays, panel: Index, sums: Value, total: Callable[[], Value]) -> Value:
        return sums if self._has_blocks else sums * self._scale(stored, panel, 0, slice(None))

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        code = stored["codes"][panel, column // 2, 2 * lane + column % 2]
        return widen_e4m3(code.to(i16) << 8) * self._scale(stored, panel, column, lane)

    def _scale(self, stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice) -> Value:
        """For what `widen_e4m3` gives."""
        return factor_product(self.scheme.scale, stored, panel, column, rows) * 256.0


class Fp8Pairs(Fp8):
    """The same weights, which `bf16` holds exactly before their row's scale, with inputs rounded to it."""

    input_type = bf16

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        return bf16_pairs(super().unpack(stored, panel, group))
