"""A table that is only ever looked up, so its rows are stored whole and not spread over a panel."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats.base import PANEL, MatrixArrays
from corewise._kernels.formats.floats import FloatFormat
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    TraceError,
    Value,
    bf16,
    lanes,
    loop,
    narrow,
    transpose,
    widen,
)
from corewise._runtime.memory import ArraySpec


class Bf16Rows(FloatFormat):
    """A lookup touches a sixteenth of the cache lines that it would in `bf16`."""

    name = "bf16 rows"

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {"codes": ArraySpec(bf16, (panels, PANEL, width))}

    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        for first in loop(columns.length, step=LANES):
            for row, vector in enumerate(transpose([columns[first + i, :] for i in range(LANES)])):
                stored["codes"][panel, row, lanes(first)] = narrow(vector, bf16)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        raise TraceError("a table of whole rows cannot be multiplied")

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        return widen(stored["codes"][panel, lane, column])

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        bits = arrays["codes"].view(np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(-1, bits.shape[-1])


BF16_ROWS = Bf16Rows()
