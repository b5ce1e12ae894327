"""Instruction sets: what each needs of the CPU, and what it offers kernels."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

HOST_TRIPLE = str(llvm.get_process_triple())


@dataclass(frozen=True)
class Isa:
    """A compilation target: CPU features, the register file and cache sizes."""

    name: str
    features: tuple[str, ...]
    """LLVM's names for all that the code may use, beyond the architecture's baseline."""
    register_bits: int
    registers: int
    extras: tuple[str, ...] = ()
    """Features that are used where the CPU has them. `with_extras` moves them into `features`."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    triple: str = HOST_TRIPLE
    emulates_tiles: bool = False
    """Lowers the AMX primitives to plain IR, so that the kernels built on them can be tested anywhere."""

    def with_extras(self, offered: frozenset[str]) -> "Isa":
        return replace(
            self, features=self.features + tuple(filter(offered.__contains__, self.extras)), extras=()
        )

    @property
    def vectors(self) -> int:
        """How many 16-lane vectors the register file holds."""
        return self.registers * self.register_bits // 512

    @property
    def tile(self) -> tuple[int, int]:
        """The register tile, `(rows, vectors)`: the most accumulators that leave room for the operands."""
        if self.prefers_dot2:  # its products pass through registers of their own
            return (4, 4) if self.vectors >= 32 else (4, 1)
        if self.has_sdot:  # each row's input takes a register too
            return 4, 1
        return (6, 4) if self.vectors >= 32 else (6, 1) if self.vectors >= 8 else (2, 1)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def converts_halves(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avxvnni" in self.features or "avx512vnni" in self.features

    @property
    def prefers_dot2(self) -> bool:
        """Whether bytes multiply fastest through `dot2`, whose 16-bit sums the caller must keep in range."""
        return "avx2" in self.features and not self.has_vnni

    @property
    def prefers_signed(self) -> bool:
        """Whether `dot4_signed` is faster than `dot4`."""
        return self.prefers_dot2 or (self.has_sdot and not self.has_dot8)

    @property
    def has_sdot(self) -> bool:
        return "dotprod" in self.features

    @property
    def has_dot8(self) -> bool:
        return "i8mm" in self.features

    @property
    def has_tiles(self) -> bool:
        return "amx-tile" in self.features or self.emulates_tiles

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.features or self.has_tiles


_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

ISAS = {
    isa.name: isa
    for isa in (  # slowest first
        Isa("generic", (), 128, 16),
        Isa("neon", ("dotprod",), 128, 32, extras=("i8mm", "lse")),
        Isa("avx2", _AVX2, 256, 16),
        Isa("avx512", _AVX512, 512, 32),
        Isa("avxvnni", (*_AVX2, "avxvnni"), 256, 16),
        Isa("avx512vnni", (*_AVX512, "avx512vnni"), 512, 32, extras=("avx512bf16",)),
        Isa("amx", (*_AVX512, "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"), 512, 32),
    )
}


@cache
def reported_features() -> frozenset[str]:
    """LLVM's view of this CPU's features. On x86 it checks that the operating system has enabled each."""
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # it cannot ask on every platform
        return frozenset()
