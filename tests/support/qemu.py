"""Runs kernels that were compiled for Arm, under QEMU, on a copy of their arrays."""

import atexit
import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from corewise._runtime.jit import ISAS
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import allocate_team_state

_BASE = 0x1000_0000

# Maps standard input at _BASE, and calls the kernel with the three pointers that the file begins with.
_START = f"""
    .global _start
_start:
    mov x0, 0
    mov x1, 0
    mov x2, 2
    mov x8, 62          // lseek(0, 0, SEEK_END)
    svc 0
    mov x1, x0
    mov x0, {_BASE}
    mov x2, 3
    mov x3, 0x11
    mov x4, 0
    mov x5, 0
    mov x8, 222         // mmap(_BASE, size, READ | WRITE, SHARED | FIXED, 0, 0)
    svc 0
    ldr x2, [x0, 16]
    ldp x0, x1, [x0]
    bl corewise_entry
    mov x0, 0
    mov x8, 93          // exit(0)
    svc 0
"""


class QemuTeam:
    """A team of one."""

    size = 1

    def __init__(self, isa):
        self.isa = isa

    def run(self, program):
        for call in program.calls:
            run_once(self.isa, call)


def run_once(isa, call):
    if isa.triple == ISAS["generic"].triple:
        call()
        return
    _, (state,) = allocate_team_state(1)
    header, words, scratch = (
        np.zeros(8, np.uint64),
        call.words.copy(),
        np.full(call.code.scratch_bytes + 8, 0xEE, np.uint8),
    )

    regions, size = [], 0
    for start, stop in [
        byte_bounds(header),
        *_merged(map(_whole_bounds, [words, scratch, state, *call.arrays])),
    ]:
        regions.append((start, stop, size))
        size += round_up(stop - start, 64)

    def moved(array):
        address = array.ctypes.data
        return next(
            _BASE + offset + address - start for start, stop, offset in regions if start <= address < stop
        )

    words[:, 0] = [moved(array) for array in call.arrays]
    header[:3] = moved(words), moved(scratch), moved(state)
    with tempfile.TemporaryFile() as file:
        image = np.memmap(file, np.uint8, "w+", shape=size)
        for start, stop, offset in regions:
            image[offset : offset + stop - start] = _bytes_at(start, stop)
        cpu = (
            "max" if isa.has_dot8 else "neoverse-n1" if isa.features else "cortex-a53"
        )  # no more than it may use
        subprocess.run(["qemu-aarch64", "-cpu", cpu, _executable(call.code.image)], stdin=file, check=True)
        for start, stop, offset in regions:
            _bytes_at(start, stop)[:] = image[offset : offset + stop - start]


def _whole_bounds(array):
    """Of the array that this is a view of, so that guard bytes travel too."""
    return byte_bounds(array.base if isinstance(array.base, np.ndarray) else array)


def _merged(bounds):
    merged = []
    for start, stop in sorted(bounds):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _bytes_at(start, stop):
    return np.ctypeslib.as_array((ctypes.c_uint8 * (stop - start)).from_address(start))


@cache
def _executable(image):
    """Linking against nothing also shows that the kernel calls no library."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    (folder / "kernel.o").write_bytes(image)
    subprocess.run(["aarch64-linux-gnu-as", "-o", "start.o"], input=_START.encode(), cwd=folder, check=True)
    subprocess.run(["aarch64-linux-gnu-ld", "start.o", "kernel.o", "-o", "kernel"], cwd=folder, check=True)
    return folder / "kernel"
