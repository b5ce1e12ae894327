"""Where an array lies in a file, which is what the safetensors and PyTorch readers each find out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_DIMENSIONS = 8

# Safetensors' code for a type: NumPy's name for it, and its size in bytes.
TYPES = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor at `offset` bytes from the start of its file. `code` is its type, such as `BF16`."""

    shape: tuple[int, ...]
    code: str
    offset: int
    nbytes: int
    strides: tuple[int, ...] | None = None
    """In items, unless it is row-major."""

    @property
    def dtype(self) -> np.dtype[Any]:
        name, _ = TYPES[self.code]
        if not hasattr(np, name):
            # Importing it teaches NumPy the name. That takes about half a second, so it waits until now.
            import ml_dtypes  # noqa: F401
        return np.dtype(name)


class CorruptFileError(Exception):
    """What is wrong with a file, as the end of a sentence."""


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many items lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
