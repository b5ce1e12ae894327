"""AMX: eight registers of sixteen vectors each, and a whole matrix product in one instruction."""

from abc import ABC, abstractmethod

from corewise._jit.control import loop, var
from corewise._jit.dots import dot2_bf16, dot4
from corewise._jit.memory import Array, dense, lanes, scratch
from corewise._jit.tracing import target
from corewise._jit.types import CACHE_LINE, LANES, Type, bf16, f32, i8, i32, i64, u8
from corewise._jit.values import Value, constant, effect
from corewise._jit.vectors import splat

TILE_ROWS = 16
_TILES = 8


class Tiles(ABC):
    """Tiles are named by number. In memory, one is a vector every `stride` bytes."""

    @abstractmethod
    def configure(self) -> None:
        """Each thread must, before it uses a tile."""

    @abstractmethod
    def release(self) -> None:
        """Spares the system saving 8 kB of registers at every switch."""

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

    def load(self, tile: int, address: Value, stride: int) -> None:
        effect("llvm.x86.tileloadd64", constant(i8, tile), address, constant(i64, stride))

    def store(self, tile: int, address: Value, stride: int) -> None:
        effect("llvm.x86.tilestored64", constant(i8, tile), address, constant(i64, stride))

    def multiply(self, sums: int, inputs: int, weights: int, input_type: Type) -> None:
        name = "llvm.x86.tdpbf16ps" if input_type == bf16 else "llvm.x86.tdpbsud"  # signed by unsigned
        effect(name, *(constant(i8, tile) for tile in (sums, inputs, weights)))


class _Emulated(Tiles):
    """Where the hardware would fault on tiles that are not configured, this has tiles of no rows."""

    def __init__(self) -> None:
        self._tiles = scratch(i32, _TILES, TILE_ROWS, LANES)
        self._rows = var(0)

    def configure(self) -> None:
        self._rows.set(TILE_ROWS)

    def release(self) -> None:
        self._rows.set(0)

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
