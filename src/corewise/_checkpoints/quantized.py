"""The one form that every already quantized tensor is read into, whether GGUF, GPTQ, AWQ or MXFP4.

    weight = scale × (level of its code) + offset

where the scale and the offset are each a product of small numbers that neighbouring weights of a row share.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class GroupFactor(NamedTuple):
    array: str
    """Its name in `QuantizedTensor.factors`. Two factors may read one array."""
    kind: Literal["f32", "f16", "i16", "i8", "low nibble", "high nibble", "exponent", "small exponent"]
    """The last four are held as `u8`. An exponent stands for 2^(byte - `bias`)."""
    span: int
    """How many inputs share it: 16, or a multiple of 32."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype({"f32": "f4", "f16": "f2", "i16": "i2", "i8": "i1"}.get(self.kind, "u1"))

    @property
    def bias(self) -> int:
        """E8M0's 127, and more for the unit of the levels: halves in MXFP4, and 64ths in MXINT8."""
        return {"exponent": 128, "small exponent": 133}[self.kind]

    def values(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.kind.endswith("exponent"):
            return np.ldexp(np.float32(1), stored.astype(np.int32) - self.bias)
        if self.kind.endswith("nibble"):
            stored = stored & 15 if self.kind == "low nibble" else stored >> 4
        return stored.astype(np.float32)


@dataclass(frozen=True)
class QuantScheme:
    name: str
    bits: Literal[2, 3, 4, 5, 6, 8]
    scale: tuple[GroupFactor, ...]
    offset: tuple[GroupFactor, ...] = ()
    """No factors means no offset."""
    zero: int = 0
    """A code's level is `code - zero`, which is at most 128..."""
    codebook: tuple[int, ...] | None = None
    """...or else its entry among these sixteen, each within ±127."""

    @property
    def arrays(self) -> dict[str, GroupFactor]:
        return {factor.array: factor for factor in (*self.scale, *self.offset)}


class StoredFormat(NamedTuple):
    """How a checkpoint holds a tensor, which is known without reading it."""

    scheme: QuantScheme | Literal["F32", "F16", "BF16"]
    order: bytes | None = None
    """For act-order: `int32`s, the input that each column of the codes belongs to."""


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix or a stack of them. It answers to the little of NumPy's interface that weights need."""

    scheme: QuantScheme
    codes: NDArray[np.uint8]
    """`[..., row, input]`, one to a byte. The width is a multiple of 32."""
    factors: Mapping[str, NDArray[Any]]
    """Each `[..., row, ceil(width / span)]`, of its factor's `dtype`."""
    order: bytes | None = None
    is_transposed: bool = False
    """Whether the tensor that this stands for is `[..., input, row]`, as GPT-2's matrices are."""

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, width = self.codes.shape
        return (*stack, width, rows) if self.is_transposed else (*stack, rows, width)

    def swapaxes(self, first: Literal[-1], second: Literal[-2]) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, index: int | slice | NDArray[np.integer[Any]]) -> Self:
        """Along the first axis, which must not be the inputs."""
        assert self.codes.ndim > 2 or not (self.is_transposed or isinstance(index, int))
        factors = {name: array[index] for name, array in self.factors.items()}
        return replace(self, codes=self.codes[index], factors=factors)

    def astype(self, dtype: type[np.float32]) -> NDArray[np.float32]:
        """The values that it means."""
        scheme = self.scheme
        levels = np.array(scheme.codebook or range(-scheme.zero, 256 - scheme.zero), dtype)
        values = self._product(scheme.scale) * levels[self.codes]
        if scheme.offset:
            values += self._product(scheme.offset)
        if self.order:
            values = values[..., np.argsort(np.frombuffer(self.order, np.int32))]
        return values.swapaxes(-1, -2) if self.is_transposed else values

    def _product(self, factors: tuple[GroupFactor, ...]) -> NDArray[np.float32]:
        width = self.codes.shape[-1]
        spread = (np.repeat(f.values(self.factors[f.array]), f.span, axis=-1)[..., :width] for f in factors)
        return math.prod(spread, start=np.ones(1, np.float32))
