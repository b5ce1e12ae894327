"""Running one kernel at a time, between guard bytes."""

from dataclasses import replace

import numpy as np
import pytest

from corewise._runtime.cpu import host_isas
from corewise._runtime.jit import ISAS
from corewise._runtime.team import Program

_ARM = "aarch64-unknown-linux-gnu"
_FOREIGN = {
    "arm-generic": replace(ISAS["generic"], triple=_ARM),
    "arm-dotprod": replace(ISAS["neon"], triple=_ARM),
    "arm-i8mm": replace(ISAS["neon"], triple=_ARM).with_extras(frozenset(["i8mm", "lse"])),
}
TARGETS = [
    *(isa.name for isa in host_isas()),
    "amx-emulated",
    *(pytest.param(name, marks=pytest.mark.arm) for name in _FOREIGN),
]


def runnable(name):
    here = {isa.name: isa for isa in host_isas()}
    if name == "amx-emulated":
        wide = replace(here["generic"], registers=128)  # so that AVX-512's tile shapes run on any CPU
        return replace(here.get("avx512vnni", wide), name="amx", emulates_tiles=True)
    return (here | _FOREIGN)[name]


_GUARD_BYTES = 256
_GUARD = 0xA5


class Guarded:
    """Hands out arrays with a pattern on either side, and checks that kernels have left it alone."""

    def __init__(self):
        self._blocks = []

    def zeros(self, shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        block = np.full(size + 2 * _GUARD_BYTES, _GUARD, np.uint8)
        block[_GUARD_BYTES:-_GUARD_BYTES] = 0
        self._blocks.append(block)
        return block[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape)

    def copy(self, array):
        result = self.zeros(array.shape, array.dtype)
        result[...] = array
        return result

    def allocate(self, specs):
        return {name: self.zeros(spec.shape, spec.type.dtype) for name, spec in specs.items()}

    def check(self):
        for block in self._blocks:
            assert (block[:_GUARD_BYTES] == _GUARD).all(), "a kernel wrote before an array"
            assert (block[-_GUARD_BYTES:] == _GUARD).all(), "a kernel wrote past an array"


def launch(team, kernel, *arguments, **constants):
    team.run(Program([kernel.bind(team.isa, *arguments, **constants)]))


def counted(count):
    return np.array([count], np.int64)


def hadamard_matrix(width):
    """Block-diagonal and not normalised, as the kernels rotate."""
    block = np.ones((1, 1))
    while len(block) < 256 and width % (2 * len(block)) == 0:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(width // len(block)), block)
