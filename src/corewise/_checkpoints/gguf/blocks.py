"""ggml's quantized blocks, unpacked into codes and factors with their values unchanged.

NumPy pays for every short inner loop, so a block's fields move as single opaque items, and bits are shifted
only in long contiguous arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.tensors import GroupFactor, QuantizedTensor, QuantScheme

_CHUNK_WEIGHTS = 2**19  # few enough that a chunk's temporaries stay in the cache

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

    def decode(self, data: Bytes) -> QuantizedTensor:
        """`data` is `[..., row, bytes of a row]`."""
        blocks = data.reshape(-1).view([(name, f"V{size}") for name, size in self.field_bytes.items()])
        arrays = {"codes": np.empty((len(blocks), self.weights), np.uint8)}
        for name, factor in self.scheme.arrays.items():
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
    )
}
SCHEMES = {name: block.scheme for name, block in BLOCKS.items()}
