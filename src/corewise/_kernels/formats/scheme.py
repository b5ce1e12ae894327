"""The base of the formats that hold a `QuantScheme`: its factors stay as the file had them.

Each factor is an array `[panel, width / span, lane]`, decoded as it is used.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import GroupFactor, QuantizedTensor, QuantScheme
from corewise._kernels.formats.base import PANEL, MatrixArrays, TableFormat
from corewise._runtime.jit import Index, Type, Value, bf16, f16, f32, i16, i32, maximum, widen
from corewise._runtime.memory import ArraySpec


class SchemeFormat(TableFormat):
    """Each 32-bit element of the columns that `pack` gets holds four bytes of `QuantizedTensor.codes`."""

    packs_codes = True

    def __init__(self, scheme: QuantScheme) -> None:
        self.scheme, self.name = scheme, scheme.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.scheme!r})"

    @abstractmethod
    def code_layout(self, panels: int, width: int) -> ArraySpec: ...

    @abstractmethod
    def code_rows(self, codes: NDArray[Any]) -> NDArray[np.uint8]:
        """From `code_layout` to `QuantizedTensor.codes`."""

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        factors = {
            f"factor {name}": ArraySpec(Type.of(factor.dtype), (panels, -(-width // factor.span), PANEL))
            for name, factor in self.scheme.arrays.items()
        }
        return {"codes": self.code_layout(panels, width), **factors}

    def pack_factors(self, arrays: dict[str, NDArray[Any]], factors: Mapping[str, NDArray[Any]]) -> None:
        """Each of the `factors` is `[row, width / span]`."""
        for name, by_row in factors.items():
            arrays[f"factor {name}"][:] = by_row.reshape(-1, PANEL, by_row.shape[1]).swapaxes(1, 2)

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        codes = self.code_rows(arrays["codes"])
        factors = {
            name: arrays[f"factor {name}"].swapaxes(1, 2).reshape(len(codes), -1)
            for name in self.scheme.arrays
        }
        return QuantizedTensor(self.scheme, codes, factors).astype(np.float32)


def load_factor(
    factor: GroupFactor, stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice
) -> Value:
    return stored[f"factor {factor.array}"][panel, column // factor.span, rows]


def factor_product(
    factors: Sequence[GroupFactor], stored: MatrixArrays, panel: Index, column: Index, rows: Value | slice
) -> Value:
    return reduce(mul, (_decode(each, load_factor(each, stored, panel, column, rows)) for each in factors))


def power_of_two(biased: Value) -> Value:
    """`2^(biased - 127)`, for an `i32` from 0 to 254. 0 gives a subnormal."""
    return maximum(biased << 23, 1 << 22).view(f32)


def widen_e4m3(words: Value) -> Value:
    """A 256th of the E4M3 in the high byte of each `i16`, as `f32`.

    Its bits, with a zero put after the sign, are that number's `f16`. This holds for subnormals too, and CPUs
    widen those at full speed.
    """
    return widen(((words >> 1) & 0xBF80).view(f16))


def _decode(factor: GroupFactor, raw: Value) -> Value:
    """`GroupFactor.values`"""
    if factor.kind == "half e4m3":
        return widen_e4m3(raw.to(i16) << 8) * 128.0
    if factor.kind == "bf16":
        return widen(raw.view(bf16))
    if not raw.type.is_integer:
        return widen(raw)
    number = raw.to(i32)
    if factor.bias:
        return power_of_two(number) * 2.0 ** (127 - factor.bias)
    if factor.kind.endswith("nibble"):
        number = number & 15 if factor.kind == "low nibble" else number >> 4
    return number.to(f32)
