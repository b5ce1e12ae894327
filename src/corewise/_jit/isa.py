"""Instruction sets: what each needs of the CPU, what it offers kernels, and which one to use."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from corewise._errors import CorewiseError


@dataclass(frozen=True)
class Isa:
    name: str
    features: frozenset[str]
    """LLVM's names for all that the code may use, beyond the architecture's baseline."""
    register_bits: int
    registers: int

    @property
    def vectors(self) -> int:
        """How many 16-lane vectors the register file holds."""
        return self.registers * self.register_bits // 512

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and vectors of the largest block of sums that leaves registers for its operands."""
        return (6, 4) if self.vectors >= 32 else (6, 1) if self.vectors >= 8 else (2, 1)

    @property
    def is_x86(self) -> bool:
        return str(llvm.get_process_triple()).startswith("x86_64")

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features

    @property
    def has_dot4(self) -> bool:
        return not self.features.isdisjoint({"avxvnni", "avx512vnni"})

    @property
    def prefers_dot2(self) -> bool:
        """Whether bytes multiply fastest through `dot2`, whose 16-bit sums the caller must keep in range."""
        return "avx2" in self.features and not self.has_dot4


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

ISAS = {
    isa.name: isa
    for isa in (  # slowest first
        Isa("generic", frozenset(), 128, 16),
        Isa("avx2", _AVX2, 256, 16),
        Isa("avx512", _AVX512, 512, 32),
        Isa("avxvnni", _AVX2 | {"avxvnni"}, 256, 16),
        Isa("avx512vnni", _AVX512 | {"avx512vnni"}, 512, 32),
    )
}


@cache
def host_features() -> frozenset[str]:
    """The features that this CPU has and its operating system has switched on."""
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot ask on every platform
        return frozenset()


def host_isas() -> list[Isa]:
    """The instruction sets that run here, slowest first."""
    return [isa for isa in ISAS.values() if isa.features <= host_features()]


def choose_isa() -> Isa:
    """The instruction set that `COREWISE_ISA` names, or else the fastest that runs here."""
    usable = host_isas()
    name = os.environ.get("COREWISE_ISA", "").strip().lower()
    if not name:
        return usable[-1]
    advice = f"Unset it, or use one of: {', '.join(isa.name for isa in usable)}."
    if name not in ISAS:
        raise CorewiseError(f"COREWISE_ISA is {name!r}, for which corewise has no kernels. {advice}")
    if missing := sorted(ISAS[name].features - host_features()):
        raise CorewiseError(f"COREWISE_ISA is {name!r}, but this CPU lacks {', '.join(missing)}. {advice}")
    return ISAS[name]
