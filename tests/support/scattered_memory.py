"""A program that links a kernel where small mappings land 5 GB apart: `scattered_memory.py TRIPLE`."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np

from corewise._runtime import jit

_HOLES, _APART = 16, 5 << 30
if sys.platform == "linux":  # elsewhere this is imported, but not run
    _libc = ctypes.CDLL(None)
    _libc.mmap.restype = ctypes.c_ssize_t


def _occupy(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = _libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))
    assert address != -1
    return address


def scatter():
    """Leaves holes of one page as the first that Linux hands out, since it searches from the top down."""
    start = _occupy(_HOLES * _APART)
    while _occupy(mmap.PAGESIZE) > start:
        pass
    for hole in range(_HOLES):
        _libc.munmap(ctypes.c_void_p(start + hole * _APART), ctypes.c_size_t(mmap.PAGESIZE))


def add_squares(out):
    """Its constant lies in a section apart from its text."""
    out[0, :] = out[0, :] + jit.constant(jit.i32[16], [n * n for n in range(16)])


def main(triple):
    out = np.ones((1, 16), np.int32)
    call = jit.bind(add_squares, replace(jit.ISAS["generic"], triple=triple), out)
    scatter()
    if triple == jit.ISAS["generic"].triple:
        call()
        assert out[0].tolist() == [1 + n * n for n in range(16)]
    else:
        from corewise._runtime.jit.linker import Linkage, link

        symbol = "_corewise_entry" if "apple" in triple else "corewise_entry"
        assert link(call.code.image, symbol, Linkage.of(triple))[symbol]


if __name__ == "__main__":
    main(sys.argv[1])
