"""Integer dot products: the primitives that an instruction set supplies.

Each has a plain form, which is its meaning and runs on any CPU, and uses an instruction where there is one.
"""

from collections.abc import Callable

import llvmlite.binding as llvm

from corewise._jit.tracing import target
from corewise._jit.types import Type, i8, i16, i32, u8, u16
from corewise._jit.values import Value, intrinsic, select
from corewise._jit.vectors import concat, shuffle, split, zeros


def _per_register(build: Callable[..., Value], *operands: Value) -> Value:
    """Applies `build` to each register's worth of 512-bit operands."""
    parts = 512 // target().register_bits
    return concat([build(*pieces) for pieces in zip(*(split(x, parts) for x in operands), strict=True)])


def _x86(avx2: str, avx512: str, scalar: Type, *operands: Value) -> Value:
    bits = target().register_bits
    name = f"llvm.x86.{avx2 if bits == 256 else avx512}"
    return _per_register(lambda *pieces: intrinsic(scalar[bits // scalar.bits], name, *pieces), *operands)


def _add_neighbours(products: Value) -> Value:
    count = products.type.lanes
    return shuffle(products, range(0, count, 2)) + shuffle(products, range(1, count, 2))


def dot2(unsigned: Value, signed: Value) -> Value:
    """`i16[32]`: `u[2j] * s[2j] + u[2j+1] * s[2j+1]` of `u8[64]` and `i8[64]`. The sum must fit."""
    if "avx2" in target().features:
        return _x86("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", i16, unsigned, signed)
    return _add_neighbours(unsigned.to(i16) * signed.to(i16))


def dot2_words(a: Value, b: Value) -> Value:
    """`i32[16]`: `a[2j] * b[2j] + a[2j+1] * b[2j+1]` of two `i16[32]`."""
    if "avx2" in target().features:
        return _x86("avx2.pmadd.wd", "avx512.pmaddw.d.512", i32, a, b)
    return _add_neighbours(a.to(i32) * b.to(i32))


def dot4(sums: Value, unsigned: Value, signed: Value) -> Value:
    """`sums[j] + Σ u[4j+k] * s[4j+k]` over k < 4, of `u8[64]` and `i8[64]`. Exact for all bytes."""
    if target().has_dot4:
        if llvm.llvm_version_info < (22,):  # until then the intrinsic took its bytes as i32 lanes
            unsigned, signed = unsigned.view(i32), signed.view(i32)
        return _x86("avx512.vpdpbusd.256", "avx512.vpdpbusd.512", i32, sums, unsigned, signed)
    # Two products of full-range bytes overflow `dot2`, so even and odd bytes are widened first.
    u, s = unsigned.view(u16), signed.view(i16)
    even = dot2_words((u & 0xFF).view(i16), (s << 8) >> 8)
    odd = dot2_words((u >> 8).view(i16), s >> 8)
    return sums + even + odd


def dot4_signed(sums: Value, a: Value, b: Value) -> Value:
    """`dot4` of two `i8[64]`, with `b` within ±127. Moving `a`'s signs to `b` keeps `dot2` in range."""
    if target().register_bits == 256:
        flipped = _per_register(lambda x, signs: intrinsic(x.type, "llvm.x86.avx2.psign.b", x, signs), b, a)
    else:
        flipped = select(a < 0, -b, b)
    return sums + dot2_words(dot2(abs(a).view(u8), flipped.view(i8)), zeros(i16, 32) + 1)
