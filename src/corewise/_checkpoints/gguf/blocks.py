"""ggml's quantized blocks, unpacked into codes and factors with their values unchanged.

NumPy pays for every short inner loop, so a block's fields move as single opaque items, and bits are shifted
only in long contiguous arrays.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.grids import IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from corewise._checkpoints.grid import NIBBLE_SHIFTS, BitField, Grid
from corewise._checkpoints.tensors import WHOLE_ROW, FactorKind, GroupFactor, QuantizedTensor, QuantScheme

_CHUNK_WEIGHTS = 2**19  # few enough that a chunk's temporaries stay in the cache

_TENSOR_SCALE = GroupFactor("tensor scale", "f32", WHOLE_ROW)

Bytes = NDArray[np.uint8]
BlockFields = dict[str, Bytes]
"""Each field of some blocks, contiguous and flat, under ggml's name for it."""
Unpacked = dict[str, NDArray[Any]]
"""The `codes` and each factor's array, flat. A factor may be given as its bytes."""


@dataclass(frozen=True)
class GgmlType:
    """A quantized ggml type: a block of `weights` values, stored as the fields of `field_bytes`."""

    scheme: QuantScheme
    weights: int
    field_bytes: dict[str, int]
    unpack: Callable[[BlockFields], Unpacked]
    """It may omit the factors that are stored as plain fields."""

    @property
    def nbytes(self) -> int:
        return sum(self.field_bytes.values())

    @property
    def has_tensor_scale(self) -> bool:
        """Whether its scheme has a factor for the tensor NAME.scale, which multiplies the weights."""
        return _TENSOR_SCALE in self.scheme.scale

    def decode(self, data: Bytes, row_scales: NDArray[np.float32] | float = 1) -> QuantizedTensor:
        """`data` is `[..., row, bytes of a row]`. `row_scales` are for a type that `has_tensor_scale`."""
        blocks = data.reshape(-1).view([(name, f"V{size}") for name, size in self.field_bytes.items()])
        arrays = {"codes": np.empty((len(blocks), self.weights // self.scheme.weights_per_code), np.uint8)}
        for name, factor in self.scheme.arrays.items():
            if factor != _TENSOR_SCALE:
                arrays[name] = np.empty((len(blocks), self.weights // factor.span), factor.dtype)

        step = _CHUNK_WEIGHTS // self.weights
        for start in range(0, len(blocks), step):
            chunk = slice(start, start + step)
            fields = {name: blocks[name][chunk].copy().view(np.uint8) for name in self.field_bytes}
            unpacked = fields | self.unpack(fields)
            for name, array in arrays.items():
                array[chunk].reshape(-1)[:] = unpacked[name].view(array.dtype)

        *rows, row_bytes = data.shape
        per_row = row_bytes // self.nbytes
        factors = {name: array.reshape(*rows, per_row * array.shape[1]) for name, array in arrays.items()}
        if self.has_tensor_scale:
            factors[_TENSOR_SCALE.array] = np.full((*rows, 1), row_scales, np.float32)
        return QuantizedTensor(self.scheme, factors.pop("codes"), factors)


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """One value to a byte. Each `run` bytes give their lowest `bits` first, then their next, and so on."""
    item = np.dtype(f"V{run}")
    runs = np.empty((len(packed) // run, 8 // bits), item)
    for index, shift in enumerate(range(0, 8, bits)):
        runs[:, index] = ((packed >> shift) & (2**bits - 1)).view(item)
    return runs.reshape(-1).view(np.uint8)


def _join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    high *= 2**low_bits  # NumPy multiplies bytes faster than it shifts them left
    low |= high
    return low


def _negated(halves: Bytes) -> NDArray[np.uint16]:
    return halves.view(np.uint16) ^ np.uint16(0x8000)


def _nibbles(block: BlockFields) -> Unpacked:
    return {"codes": _spread(block["qs"], 4, 16)}


def _five_bits(block: BlockFields) -> Unpacked:
    return {"codes": _join(_spread(block["qs"], 4, 16), np.unpackbits(block["qh"], bitorder="little"), 4)}


def _signed_bytes(block: BlockFields) -> Unpacked:
    return {"codes": block["qs"] ^ 128}


def _q2_k(block: BlockFields) -> Unpacked:
    return {"codes": _spread(block["qs"], 2, 32), "dmin": _negated(block["dmin"])}


def _q3_k(block: BlockFields) -> Unpacked:
    return {
        "codes": _join(_spread(block["qs"], 2, 32), _spread(block["hmask"], 1, 32), 2),
        "scales": _join(_spread(block["scales_l"], 4, 8), _spread(block["scales_h"], 2, 4), 4) - 32,
    }


def _q4_k(block: BlockFields) -> Unpacked:
    """Of eight 6-bit scales and minima, four of each have a byte. The others fill the bits left over."""
    first_scales, first_mins, rest = block["scales"].view(np.uint32).reshape(-1, 3).T

    def six_bits(first: NDArray[Any], nibbles: NDArray[Any]) -> NDArray[Any]:
        return np.stack([first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).ravel()

    return {
        "codes": _spread(block["qs"], 4, 32),
        "scales": six_bits(first_scales, rest),
        "mins": six_bits(first_mins, rest >> 4),
        "dmin": _negated(block["dmin"]),
    }


def _q5_k(block: BlockFields) -> Unpacked:
    low = _q4_k(block)
    return low | {"codes": _join(low["codes"], _spread(block["qh"], 1, 32), 4)}


def _q6_k(block: BlockFields) -> Unpacked:
    return {"codes": _join(_spread(block["ql"], 4, 64), _spread(block["qh"], 2, 32), 4)}


def _iq4_xs(block: BlockFields) -> Unpacked:
    scales = _join(_spread(block["scales_l"], 4, 1), _spread(block["scales_h"], 2, 1), 4) - 32
    return _nibbles(block) | {"scales": scales}


def _nvfp4(block: BlockFields) -> Unpacked:
    """ggml reads a scale of NaN as zero, and ignores its sign."""
    return {"codes": _spread(block["qs"], 4, 8), "d": (block["d"] & 0x7F) * (block["d"] != 0x7F)}


def _tq1_0(block: BlockFields) -> Unpacked:
    """A byte is a fraction in base 3, of five digits, or of four in `qh`."""
    runs = ((block["qs_a"], 32, 5), (block["qs_b"], 16, 5), (block["qh"], 4, 4))
    fractions = [run.reshape(-1, size) * 3**digit for run, size, digits in runs for digit in range(digits)]
    return {"codes": (np.hstack(fractions).ravel().astype(np.uint16) * 3 >> 8).astype(np.uint8)}


_SPREAD_SIGNS = ((np.arange(256)[:, None] >> np.arange(8) & 1) << NIBBLE_SHIFTS).sum(axis=1).astype(np.uint32)


def _signs(by_eights: Iterable[NDArray[Any]]) -> NDArray[np.uint32]:
    """`Grid.signs`, from the sign bits of each of a group's four runs of eight weights."""
    first, second, third, fourth = (_SPREAD_SIGNS.take(each) for each in by_eights)
    return np.asarray(first | second << 1 | third << 2 | fourth << 3)


def _signs_and_scale(words: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(_signs(words >> shift & 127 for shift in range(0, 28, 7)) | words & 0xF000_0000)


def _iq2_xxs(block: BlockFields) -> Unpacked:
    indices, rest = block["qs"].view(np.uint32).reshape(-1, 2).T
    return {"codes": indices.copy(), "signs": _signs_and_scale(rest)}


def _iq2_xs(block: BlockFields) -> Unpacked:
    """Each index's ninth bit goes above the 28 signs."""
    upper = block["qs"][1::2].reshape(-1, 4).T
    ninths = sum((each & 1).astype(np.uint32) << 28 + index for index, each in enumerate(upper))
    return {"codes": block["qs"][::2].copy(), "signs": _signs(upper >> 1) | ninths}


def _iq2_s(block: BlockFields) -> Unpacked:
    return {"codes": block["qs"], "signs": _signs(block["signs"].reshape(-1, 4).T)}


def _iq3_xxs(block: BlockFields) -> Unpacked:
    return {"codes": block["qs"], "signs": _signs_and_scale(block["signs"].view(np.uint32))}


def _iq3_s(block: BlockFields) -> Unpacked:
    return _iq2_s(block) | {"scales": _spread(block["scales"], 4, 1)}


def _iq1_m(block: BlockFields) -> Unpacked:
    """Each 16-bit word of `scales` has two groups' pairs of 3-bit scales, and then a nibble of `d`."""
    words = block["scales"].view(np.uint16)
    d = sum(each >> 12 << 4 * index for index, each in enumerate(words.reshape(-1, 4).T))
    scales = np.stack([words & 63, words >> 6 & 63], axis=-1).astype(np.uint8).ravel()
    return {"codes": block["qs"], "scales": scales, "d": np.asarray(d)}


def _as_stored(block: BlockFields) -> Unpacked:
    return {"codes": block["qs"]}


def _crumbs(run: int) -> Callable[[BlockFields], Unpacked]:
    return lambda block: {"codes": _spread(block["qs"], 2, run)}


def _single_bits(block: BlockFields) -> Unpacked:
    return {"codes": np.unpackbits(block["qs"], bitorder="little")}


_D, _M, _E = (
    (GroupFactor("d", "f16", 32),),
    (GroupFactor("m", "f16", 32),),
    (GroupFactor("e", "exponent", 32),),
)
_SUPER_D, _SUPER_MIN = GroupFactor("d", "f16", 256), GroupFactor("dmin", "f16", 256)
_PER_16, _PER_32 = (_SUPER_D, GroupFactor("scales", "i8", 16)), (_SUPER_D, GroupFactor("scales", "i8", 32))
_MINS = (_SUPER_MIN, GroupFactor("mins", "i8", 32))
_LOW, _HIGH = (
    (_SUPER_D, GroupFactor("scales", "low nibble", 16)),
    (_SUPER_MIN, GroupFactor("scales", "high nibble", 16)),
)
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _iq(name: str, codebook: tuple[int, ...], grid: Grid, **arrays: FactorKind) -> QuantScheme:
    fields = tuple(GroupFactor(array, kind, 32) for array, kind in arrays.items())
    return QuantScheme(name, 4, (_SUPER_D,), codebook=codebook, grid=grid, grid_fields=fields)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return tuple(sign * level for sign in (1, -1) for level in (*magnitudes, *[0] * (8 - len(magnitudes))))


_TERNARY = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
"""IQ1's -1, 0 and 1 in eighths: plus one eighth, or with the top bit of the code, minus one."""
_IQ2_LEVELS = _signed(8, 25, 43)
_ALL_SIGNS, _EVEN_SIGNS = BitField("signs", 0, 32), BitField("signs", 0, 28)
_TOP_NIBBLE, _NIBBLES = BitField("signs", 28, 4), BitField("scales", 0, 4)

_IQ1_S = Grid(IQ1.tobytes(), 8, BitField("qh", 12, 3), 32, 1 / 8, BitField("qh", 0, 3), BitField("qh", 15, 1))
# IQ1_M has a sign for each point, which serves as the twelfth bit of its index.
_IQ1_M = Grid(
    np.append(IQ1, IQ1 | 0x8888_8888).tobytes(),
    8, BitField("scales", 0, 3), 16, 1 / 8, BitField("qh", 0, 4),
)  # fmt: skip
_IQ2_XXS = Grid(IQ2_XXS.tobytes(), 8, _TOP_NIBBLE, 32, 1 / 8, None, _EVEN_SIGNS)
_IQ2_XS = Grid(IQ2_XS.tobytes(), 8, _NIBBLES, 16, 1 / 8, BitField("signs", 28, 1), _EVEN_SIGNS)
_IQ2_S = Grid(IQ2_S.tobytes(), 8, _NIBBLES, 16, 1 / 8, BitField("qh", 0, 2), _ALL_SIGNS)
_IQ3_XXS = Grid(IQ3_XXS.tobytes(), 4, _TOP_NIBBLE, 32, 1 / 4, None, _EVEN_SIGNS)
_IQ3_S = Grid(IQ3_S.tobytes(), 4, _NIBBLES, 32, 1, BitField("qh", 0, 1), _ALL_SIGNS)

BLOCKS = {
    block.scheme.name: block
    for block in (
        GgmlType(QuantScheme("Q4_0", 4, _D, zero=8), 32, {"d": 2, "qs": 16}, _nibbles),
        GgmlType(QuantScheme("Q4_1", 4, _D, _M), 32, {"d": 2, "m": 2, "qs": 16}, _nibbles),
        GgmlType(QuantScheme("Q5_0", 5, _D, zero=16), 32, {"d": 2, "qh": 4, "qs": 16}, _five_bits),
        GgmlType(QuantScheme("Q5_1", 5, _D, _M), 32, {"d": 2, "m": 2, "qh": 4, "qs": 16}, _five_bits),
        GgmlType(QuantScheme("Q8_0", 8, _D, zero=128), 32, {"d": 2, "qs": 32}, _signed_bytes),
        GgmlType(
            QuantScheme("Q2_K", 2, _LOW, _HIGH), 256, {"scales": 16, "qs": 64, "d": 2, "dmin": 2}, _q2_k
        ),
        GgmlType(
            QuantScheme("Q3_K", 3, _PER_16, zero=4),
            256,
            {"hmask": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2},
            _q3_k,
        ),
        GgmlType(
            QuantScheme("Q4_K", 4, _PER_32, _MINS), 256, {"d": 2, "dmin": 2, "scales": 12, "qs": 128}, _q4_k
        ),
        GgmlType(
            QuantScheme("Q5_K", 5, _PER_32, _MINS),
            256,
            {"d": 2, "dmin": 2, "scales": 12, "qh": 32, "qs": 128},
            _q5_k,
        ),
        GgmlType(
            QuantScheme("Q6_K", 6, _PER_16, zero=32), 256, {"ql": 128, "qh": 64, "scales": 16, "d": 2}, _q6_k
        ),
        GgmlType(QuantScheme("IQ4_NL", 4, _D, codebook=_NON_LINEAR), 32, {"d": 2, "qs": 16}, _nibbles),
        GgmlType(
            QuantScheme("IQ4_XS", 4, _PER_32, codebook=_NON_LINEAR),
            256,
            {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128},
            _iq4_xs,
        ),
        GgmlType(QuantScheme("MXFP4", 4, _E, codebook=_TWICE_E2M1), 32, {"e": 1, "qs": 16}, _nibbles),
        GgmlType(
            QuantScheme("NVFP4", 4, (GroupFactor("d", "half e4m3", 16), _TENSOR_SCALE), codebook=_TWICE_E2M1),
            64,
            {"d": 4, "qs": 32},
            _nvfp4,
        ),
        GgmlType(QuantScheme("F8_E4M3", 8, (_TENSOR_SCALE,), is_fp8=True), 32, {"qs": 32}, _as_stored),
        GgmlType(
            QuantScheme("Q1_0", 1, (GroupFactor("d", "f16", 128),), codebook=(-1, 1, *[0] * 14)),
            128,
            {"d": 2, "qs": 16},
            _single_bits,
        ),
        GgmlType(
            QuantScheme("Q2_0", 2, (GroupFactor("d", "f16", 64),), zero=1), 64, {"d": 2, "qs": 16}, _crumbs(1)
        ),
        GgmlType(
            QuantScheme("TQ1_0", 2, (_SUPER_D,), zero=1),
            256,
            {"qs_a": 32, "qs_b": 16, "qh": 4, "d": 2},
            _tq1_0,
        ),
        GgmlType(QuantScheme("TQ2_0", 2, (_SUPER_D,), zero=1), 256, {"qs": 64, "d": 2}, _crumbs(32)),
        GgmlType(_iq("IQ1_S", _TERNARY, _IQ1_S, qh="u16"), 256, {"d": 2, "qs": 32, "qh": 16}, _as_stored),
        GgmlType(
            _iq("IQ1_M", _TERNARY, _IQ1_M, qh="u16", scales="u8"),
            256,
            {"qs": 32, "qh": 16, "scales": 8},
            _iq1_m,
        ),
        GgmlType(_iq("IQ2_XXS", _IQ2_LEVELS, _IQ2_XXS, signs="u32"), 256, {"d": 2, "qs": 64}, _iq2_xxs),
        GgmlType(
            _iq("IQ2_XS", _IQ2_LEVELS, _IQ2_XS, signs="u32", scales="u8"),
            256,
            {"d": 2, "qs": 64, "scales": 8},
            _iq2_xs,
        ),
        GgmlType(
            _iq("IQ2_S", _IQ2_LEVELS, _IQ2_S, signs="u32", qh="u8", scales="u8"),
            256,
            {"d": 2, "qs": 32, "signs": 32, "qh": 8, "scales": 8},
            _iq2_s,
        ),
        GgmlType(
            _iq("IQ3_XXS", _signed(4, 12, 20, 28, 36, 44, 52, 62), _IQ3_XXS, signs="u32"),
            256,
            {"d": 2, "qs": 64, "signs": 32},
            _iq3_xxs,
        ),
        GgmlType(
            _iq("IQ3_S", _signed(1, 3, 5, 7, 9, 11, 13, 15), _IQ3_S, signs="u32", qh="u8", scales="u8"),
            256,
            {"d": 2, "qs": 64, "qh": 8, "signs": 32, "scales": 4},
            _iq3_s,
        ),
    )
}
SCHEMES = {name: block.scheme for name, block in BLOCKS.items()}
