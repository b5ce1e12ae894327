"""The primitives that an instruction set supplies: dot products, table look-ups and AMX tiles.

Each has a portable fallback, which defines its meaning, and uses a native instruction where there is one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llvmlite.binding as llvm

from corewise._runtime.jit.memory import Array, dense, lanes, scratch
from corewise._runtime.jit.tracing import (
    CACHE_LINE,
    LANES,
    Type,
    bf16,
    boolean,
    current,
    f32,
    i8,
    i16,
    i32,
    i64,
    pointer,
    target,
    u8,
    u16,
    u32,
    u64,
)
from corewise._runtime.jit.values import (
    Value,
    constant,
    effect,
    fma,
    instruction,
    intrinsic,
    loop,
    select,
    var,
    when,
)
from corewise._runtime.jit.vectors import concat, lane, shuffle, splat, split, zeros

TILE_ROWS = 16
_TILES = 8


def _per_register(name: str, scalar: Type, *operands: Value) -> Value:
    """Applies an intrinsic to each register's worth of 512-bit operands."""
    bits = target().register_bits
    pieces = zip(*(split(operand, 512 // bits) for operand in operands), strict=True)
    return concat([intrinsic(scalar[bits // scalar.bits], name, *piece) for piece in pieces])


def _x86(avx2: str, avx512: str, scalar: Type, *operands: Value) -> Value:
    return _per_register(f"llvm.x86.{avx2 if target().register_bits == 256 else avx512}", scalar, *operands)


def _neon(name: str, sums: Value, a: Value, b: Value) -> Value:
    return _per_register(f"llvm.aarch64.neon.{name}.v4i32.v16i8", i32, sums, a, b)


def _add_neighbours(products: Value) -> Value:
    count = products.type.lanes
    return shuffle(products, range(0, count, 2)) + shuffle(products, range(1, count, 2))


def dot2(unsigned: Value, signed: Value) -> Value:
    """`i16[32]`: `u[2j] * s[2j] + u[2j+1] * s[2j+1]` of `u8[64]` and `i8[64]`. The sum must fit."""
    if "avx2" in target().features:
        return _x86("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", i16, unsigned, signed)
    return _add_neighbours(unsigned.to(i16) * signed.to(i16))


def reassociation_barrier(sums: Value) -> Value:
    """The same vector, through an empty `asm` that stops LLVM from reassociating sums across it.

    LLVM otherwise defers integer additions until their products spill from the registers. A dot product
    that is one instruction needs no barrier.
    """
    if not target().prefers_dot2:
        return sums
    pieces = split(sums, 512 // target().register_bits)
    return concat([instruction(p.type, f'call {p.type} asm sideeffect "", "=v,0"({p})') for p in pieces])


def dot2_words(a: Value, b: Value) -> Value:
    """`i32[16]`: `a[2j] * b[2j] + a[2j+1] * b[2j+1]` of two `i16[32]`."""
    if "avx2" in target().features:
        return _x86("avx2.pmadd.wd", "avx512.pmaddw.d.512", i32, a, b)
    return _add_neighbours(a.to(i32) * b.to(i32))


def dot4(sums: Value, unsigned: Value, signed: Value) -> Value:
    """`sums[j] + Σ u[4j+k] * s[4j+k]` over k < 4, of `u8[64]` and `i8[64]`. Exact for all bytes."""
    if target().has_vnni:
        if llvm.llvm_version_info < (22,):  # until then the intrinsic took its bytes as i32 lanes
            unsigned, signed = unsigned.view(i32), signed.view(i32)
        return _x86("avx512.vpdpbusd.256", "avx512.vpdpbusd.512", i32, sums, unsigned, signed)
    if "i8mm" in target().features:
        return _neon("usdot", sums, unsigned, signed)
    if "dotprod" in target().features:
        # `sdot` reads the top bit as -128 and not +128, so that bit's product is subtracted.
        top = _neon("sdot", zeros(i32), unsigned & 0x80, signed)
        return _neon("sdot", sums, unsigned & 0x7F, signed) - top
    return dot4_widened(sums, widen_bytes(unsigned), widen_bytes(signed))  # full bytes overflow `dot2`


def widen_bytes(x: Value) -> list[Value]:
    """The even and the odd lanes of a `u8` or `i8` vector, as `i16`."""
    if x.type.scalar == u8:
        return [(x.view(u16) & 0xFF).view(i16), (x.view(u16) >> 8).view(i16)]
    return [(x.view(i16) << 8) >> 8, x.view(i16) >> 8]


def dot4_widened(sums: Value, a: Sequence[Value], b: Sequence[Value]) -> Value:
    """`dot4` of operands that `widen_bytes` has prepared."""
    return reassociation_barrier(sums + dot2_words(a[0], b[0]) + dot2_words(a[1], b[1]))


def dot4_signed(sums: Value, a: Value, b: Value) -> Value:
    """`dot4` of two `i8[64]`, with `b` within ±127."""
    if "dotprod" in target().features:
        return _neon("sdot", sums, a, b)
    # Moving a's signs to b keeps `dot2` in range.
    has_sign = target().register_bits == 256
    flipped = _per_register("llvm.x86.avx2.psign.b", i8, b, a) if has_sign else select(a < 0, -b, b)
    return reassociation_barrier(sums + dot2_words(dot2(abs(a).view(u8), flipped), zeros(i16, 32) + 1))


def dot8(sums: Value, unsigned: Value, signed: Value) -> Value:
    """In each 16 bytes, two rows of eight `u8` by two of eight `i8`: `sums[2i+j]` gains `u[i] · s[j]`."""
    if target().has_dot8:
        return _neon("usmmla", sums, unsigned, signed)
    for half in range(2):
        u = shuffle(unsigned.view(i32), (lane // 4 * 4 + (lane & 2) + half for lane in range(LANES)))
        s = shuffle(signed.view(i32), (lane // 4 * 4 + 2 * (lane & 1) + half for lane in range(LANES)))
        sums = dot4(sums, u.view(u8), s.view(i8))
    return sums


def dot2_bf16(sums: Value, a: Value, b: Value) -> Value:
    """`sums[j] + a[2j+1] * b[2j+1] + a[2j] * b[2j]` of two `bf16[32]`, added in that order."""
    if "avx512bf16" in target().features:
        halves, name = "<32 x bfloat>", "llvm.x86.avx512bf16.dpbf16ps.512"
        x, y = (instruction(a.type, f"bitcast {operand} to {halves}").ref for operand in (a, b))
        current().declare(f"{sums.type} @{name}({sums.type}, {halves}, {halves})")
        return instruction(sums.type, f"call {sums.type} @{name}({sums}, {halves} {x}, {halves} {y})")
    (a_even, a_odd), (b_even, b_odd) = split_bf16(a), split_bf16(b)
    return fma(a_even, b_even, fma(a_odd, b_odd, sums))


def table_lookup(table: Sequence[int], indices: Value) -> Value:
    """`u8[64]`: the entry of a table of sixteen bytes for each of `u8[64]` indices, all below 16."""
    repeated = constant(u8[CACHE_LINE], [*table] * 4)
    if "avx2" in target().features:
        return _x86("avx2.pshuf.b", "avx512.pshuf.b.512", u8, repeated, indices)
    if target().is_arm:
        pieces = zip(split(repeated, 4), split(indices, 4), strict=True)
        return concat([intrinsic(u8[16], "llvm.aarch64.neon.tbl1.v16i8", *piece) for piece in pieces])
    entries = [constant(u8[CACHE_LINE], entry) for entry in table]
    for bit in (1, 2, 4, 8):
        is_odd = (indices & bit) > 0
        entries = [select(is_odd, odd, even) for even, odd in zip(entries[::2], entries[1::2], strict=True)]
    return entries[0]


def gather(table: bytes, indices: Value) -> Value:
    """The entry of a constant table of `u32` for each `u32` index, modulo its length, a power of two."""
    length, count = len(table) // u32.size, indices.type.lanes
    assert length.bit_count() == 1
    entries = dense(Value(pointer, current().constant_bytes(table), everywhere=True), u32, length)
    indices &= length - 1
    if count == 1:
        return entries[indices.to(i64)]
    result = zeros(u32, count)
    if not (target().prefers_dot2 and target().register_bits == 256):
        addresses = instruction(pointer[count], f"getelementptr i32, {entries.base}, {indices}")
        name, every = f"llvm.masked.gather.v{count}i32.v{count}p0", constant(boolean[count], 1)
        return intrinsic(result.type, name, addresses, constant(i32, u32.size), every, result)
    # CPUs with only AVX2 gather slowly. Indices leave the vector in pairs, which an empty `asm` keeps whole.
    for first in range(0, count, 2):
        pair = instruction(u64, f'call i64 asm "", "=r,0"({lane(indices.view(u64), first // 2)})')
        for place, index in enumerate((pair & 0xFFFF_FFFF, pair >> 32), first):
            result = instruction(
                result.type, f"insertelement {result}, {entries[index.view(i64)]}, i32 {place}"
            )
    return result


def split_bf16(pairs: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of a `bf16[32]`, as `f32`."""
    bits = pairs.view(u32)
    return (bits << 16).view(f32), (bits & 0xFFFF0000).view(f32)


class Tiles(ABC):
    """AMX's eight tile registers, by number. In memory a tile is 16 vectors, `stride` bytes apart."""

    @abstractmethod
    def configure(self) -> None:
        """`ldtilecfg`, which each thread must run before it uses a tile."""

    @abstractmethod
    def release(self) -> None:
        """`tilerelease`, which spares the system saving 8 kB of registers at every context switch."""

    @contextmanager
    def session(self, in_use: Value) -> Iterator[None]:
        """Configures the tiles and afterwards releases them, if the code within will use them."""
        with when(in_use):
            self.configure()
        yield
        with when(in_use):
            self.release()

    @abstractmethod
    def zero(self, tile: int) -> None: ...

    @abstractmethod
    def load(self, tile: int, address: Value, stride: int) -> None: ...

    @abstractmethod
    def store(self, tile: int, address: Value, stride: int) -> None: ...

    @abstractmethod
    def multiply(self, sums: int, inputs: int, weights: int, input_type: Type) -> None:
        """For each `k`, row `m` of `sums` gains the dot of `weights[k]` with word `k` of `inputs[m]`.

        That dot is `dot4` for `i8` inputs and `dot2_bf16` for `bf16` ones.
        """


def tiles() -> Tiles:
    return _Emulated() if target().emulates_tiles else _Native()


class _Native(Tiles):
    def configure(self) -> None:
        palette, unused = [1, *[0] * 15], 16 - _TILES
        row_bytes, rows = [CACHE_LINE, 0] * _TILES + [0, 0] * unused, [TILE_ROWS] * _TILES + [0] * unused
        config = scratch(u8, CACHE_LINE)
        config[:] = constant(u8[CACHE_LINE], palette + row_bytes + rows)
        effect("llvm.x86.ldtilecfg", config.base)

    def release(self) -> None:
        effect("llvm.x86.tilerelease")

    def zero(self, tile: int) -> None:
        effect("llvm.x86.tilezero", constant(i8, tile))

    def load(self, tile: int, address: Value, stride: int) -> None:
        effect("llvm.x86.tileloadd64", constant(i8, tile), address, constant(i64, stride))

    def store(self, tile: int, address: Value, stride: int) -> None:
        effect("llvm.x86.tilestored64", constant(i8, tile), address, constant(i64, stride))

    def multiply(self, sums: int, inputs: int, weights: int, input_type: Type) -> None:
        name = "llvm.x86.tdpbf16ps" if input_type == bf16 else "llvm.x86.tdpbsud"  # signed by unsigned
        effect(name, *(constant(i8, tile) for tile in (sums, inputs, weights)))


class _Emulated(Tiles):
    """AMX in plain IR, for tests. Unconfigured tiles have no rows here, where the hardware would fault."""

    def __init__(self) -> None:
        self._tiles = scratch(i32, _TILES, TILE_ROWS, LANES)
        self._rows = var(0)

    def configure(self) -> None:
        self._rows.set(TILE_ROWS)

    def release(self) -> None:
        self._rows.set(0)

    def zero(self, tile: int) -> None:
        for row in loop(self._rows):
            self._tiles[tile, row, :] = 0

    def load(self, tile: int, address: Value, stride: int) -> None:
        for row in loop(self._rows):
            self._tiles[tile, row, :] = _strided(address, stride)[row, lanes(0)]

    def store(self, tile: int, address: Value, stride: int) -> None:
        for row in loop(self._rows):
            _strided(address, stride)[row, lanes(0)] = self._tiles[tile, row, :]

    def multiply(self, sums: int, inputs: int, weights: int, input_type: Type) -> None:
        for row in loop(self._rows):
            for step in loop(TILE_ROWS):
                running, vector = self._tiles[sums, row, :], self._tiles[weights, step, :]
                word = splat(self._tiles[inputs, row, step])
                if input_type == bf16:
                    running = dot2_bf16(running.view(f32), vector.view(bf16), word.view(bf16)).view(i32)
                else:
                    running = dot4(running, vector.view(u8), word.view(i8))
                self._tiles[sums, row, :] = running


def _strided(address: Value, stride: int) -> Array:
    return dense(address, i32, TILE_ROWS, stride // 4)
