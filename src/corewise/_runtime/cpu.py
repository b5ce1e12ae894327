"""CPU feature detection, and the choice of instruction set."""

import ctypes
import os
import sys
from functools import cache

import numpy as np

from corewise._errors import CorewiseError
from corewise._runtime import jit, macos, system
from corewise._runtime.jit import ISAS, Array, Isa

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 0x1023, 18
_TILE_LEAF = 0x1D


@cache
def host_features() -> frozenset[str]:
    """LLVM's names for the features that both the CPU and the operating system support."""
    features = jit.reported_features()
    if ISAS["generic"].is_arm:
        return features | _arm_features()
    if "amx-tile" in features and not (_has_tile_palette() and _may_use_tiles()):
        return features - {"amx-tile"}
    return features


def host_isas() -> list[Isa]:
    """The instruction sets that run here, slowest first."""
    offered = host_features()
    return [isa.with_extras(offered) for isa in ISAS.values() if offered.issuperset(isa.features)]


def choose_isa() -> Isa:
    """The instruction set that `COREWISE_ISA` names, or else the fastest that runs here."""
    usable = {isa.name: isa for isa in host_isas()}
    name = os.environ.get("COREWISE_ISA", "").strip().lower() or list(usable)[-1]
    if name in usable:
        return usable[name]
    advice = f"Unset it, or use one of: {', '.join(usable)}."
    if name not in ISAS:
        raise CorewiseError(f"COREWISE_ISA is {name!r}, for which corewise has no kernels. {advice}")
    missing = sorted(set(ISAS[name].features) - host_features())
    raise CorewiseError(f"COREWISE_ISA is {name!r}, but this CPU lacks {', '.join(missing)}. {advice}")


def _arm_features() -> frozenset[str]:
    """LLVM's own detection leaves the dot products out on most systems."""
    if sys.platform == "linux":
        getauxval = system.libc().getauxval
        getauxval.restype = ctypes.c_ulong
        first, second = getauxval(_AT_HWCAP), getauxval(_AT_HWCAP2)
        found = {"lse": first >> 8 & 1, "dotprod": first >> 20 & 1, "i8mm": second >> 13 & 1}
    elif sys.platform == "darwin":
        names = {"lse": "LSE", "dotprod": "DotProd", "i8mm": "I8MM"}
        found = {feature: macos.number(f"hw.optional.arm.FEAT_{name}") for feature, name in names.items()}
    elif sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        found = {"lse": present(34), "dotprod": present(43), "i8mm": present(66)}
    else:
        found = {}
    return frozenset(feature for feature, present in found.items() if present)


def _identify(registers: Array) -> None:
    for index, value in enumerate(jit.cpuid(registers[0], registers[2])):
        registers[index] = value


def cpuid(leaf: int, subleaf: int) -> list[int]:
    """EAX, EBX, ECX and EDX."""
    registers = np.array([leaf, 0, subleaf, 0], np.uint32)
    jit.bind(_identify, ISAS["generic"], registers)()
    values: list[int] = registers.tolist()
    return values


def _has_tile_palette() -> bool:
    """Eight tiles of 16 rows of 64 bytes. Some virtual machines advertise AMX and describe no tiles."""
    if cpuid(0, 0)[0] < _TILE_LEAF or cpuid(_TILE_LEAF, 0)[0] < 1:
        return False
    _, tiles_and_row_bytes, rows, _ = cpuid(_TILE_LEAF, 1)
    return tiles_and_row_bytes >> 16 >= 8 and tiles_and_row_bytes & 0xFFFF >= 64 and rows & 0xFFFF >= 16


def _may_use_tiles() -> bool:
    """Requests AMX permission. Linux kills a process that uses tiles without it; Windows needs none."""
    if sys.platform != "linux":
        return True
    try:
        system.syscall("arch_prctl", _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    except OSError:
        return False
    return True
