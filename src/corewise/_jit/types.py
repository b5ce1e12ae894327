"""The types of the kernel language: scalars, and vectors of any length."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

LANES = 16
"""Kernels think in vectors of sixteen 32-bit lanes on every CPU; LLVM splits them to fit its registers."""

CACHE_LINE = 64
"""Bytes in a cache line, and in a vector."""


@dataclass(frozen=True)
class Type:
    """`half` and `bfloat` are for storage: they convert to and from `f32` and do no arithmetic."""

    kind: Literal["float", "half", "bfloat", "int", "uint", "bool", "pointer"]
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> "Type":
        """`f32[16]` is a vector of sixteen `f32`."""
        return Type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        """The type as LLVM spells it."""
        scalar = {"float": "float", "pointer": "ptr"}.get(self.kind, f"i{self.bits}")
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    @property
    def scalar(self) -> "Type":
        return self[1]

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return self.bits * self.lanes // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "bool")

    @property
    def suffix(self) -> str:
        """The type in the name of an overloaded intrinsic."""
        scalar = "f32" if self.kind == "float" else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(dtype for dtype, type in _BY_DTYPE.items() if type == self.scalar)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "Type":
        return bf16 if dtype.name == "bfloat16" else _BY_DTYPE[dtype]


f32, f16, bf16 = Type("float", 32), Type("half", 16), Type("bfloat", 16)
i8, i16, i32, i64 = (Type("int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
boolean, pointer = Type("bool", 1), Type("pointer", 64)

_BY_DTYPE: dict[np.dtype[Any], Type] = {
    np.dtype(np.float32): f32,
    np.dtype(np.float16): f16,
    np.dtype([("bfloat16", np.uint16)]): bf16,  # a stand-in, since ml_dtypes takes half a second to import
    **{np.dtype(f"{type.kind}{type.bits}"): type for type in (i8, i16, i32, i64, u8, u16, u32, u64)},
}
