"""Anonymous memory mappings, and arenas of typed arrays laid out in them."""

import math
import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError, format_bytes
from corewise._runtime.jit import CACHE_LINE, Type

_HUGE_PAGE = 2 << 20


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class ArraySpec(NamedTuple):
    """The element type and shape of an array that is not allocated yet."""

    type: Type
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.type.size * math.prod(self.shape)

    def allocate(self) -> NDArray[Any]:
        return reserve(self.nbytes).view(self.type.dtype).reshape(self.shape)


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory that takes no RAM until touched. Large blocks ask for huge pages."""
    slack = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else 0
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, max(size + slack, 1))
        else:
            region = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise CorewiseError(
            f"The system refused {format_bytes(size)} of memory ({error}). "
            "Use a smaller model, max_context or kv_memory."
        ) from error
    if slack and sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(region, np.uint8)
    start = -block.ctypes.data % slack if slack else 0
    return block[start : start + size]


def discard(array: NDArray[Any]) -> None:
    """Gives the whole pages of a contiguous part of a `reserve`d block back. They must not be read again.

    Windows has no such call for a mapping, and pages them out when it needs the room.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if sys.platform != "win32" and isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap):
        offset = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        start, stop = (
            round_up(offset, mmap.PAGESIZE),
            (offset + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE,
        )
        if start < stop:
            owner.obj.madvise(
                mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, start, stop - start
            )


def packed_size(specs: Mapping[str, ArraySpec]) -> int:
    """The bytes that `carve` needs for these arrays."""
    return sum(round_up(spec.nbytes, CACHE_LINE) for spec in specs.values())


def carve(block: NDArray[np.uint8], specs: Mapping[str, ArraySpec]) -> dict[str, NDArray[Any]]:
    """Views along the last axis of `block`, each aligned to a cache line. Leading axes are kept."""
    arrays, offset = {}, 0
    for name, spec in specs.items():
        piece = block[..., offset : offset + spec.nbytes].view(spec.type.dtype)
        arrays[name] = piece.reshape(*block.shape[:-1], *spec.shape)
        offset += round_up(spec.nbytes, CACHE_LINE)
    return arrays


def allocate(specs: Mapping[str, ArraySpec]) -> dict[str, NDArray[Any]]:
    return carve(reserve(packed_size(specs)), specs)
