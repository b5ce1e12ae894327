"""GPTQ, AWQ and MXFP4 checkpoints, under the names and shapes of the unquantized model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import (
    GroupFactor,
    QuantizedTensor,
    QuantScheme,
    Shaped,
    StoredFormat,
    Tensors,
)
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

GPTQ_BITS = (2, 3, 4, 8)

_BLOCK_BYTES = 1 << 18
_TILE = 64

_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)[:, None]
"""Where each of eight outputs is in its word: the even ones come first."""

_SCHEME = SCHEMES["MXFP4"]  # GGUF packs them otherwise, but its codes and scales mean the same
_MAX_EXPONENT = 252  # with any more, the largest code overflows a float; 255 means NaN


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`. Its repr is in the fingerprint that batch results store."""

    method: Literal["gptq", "gptq_v2", "awq", "mxfp4"]
    bits: int = 4
    group_size: int = 32
    """-1 means a whole row."""
    is_symmetric: bool = False
    is_act_order: bool = False
    is_mixed: bool = False
    """Whether a module may have bits and a group size of its own."""


def declared_quantization(config: ConfigReader) -> Quantization | None:
    """The quantization that config.json declares, if any."""
    for key in ("compression_config", "quantization", "quantization_bit"):  # the last two: MLX's, ChatGLM's
        if config.get(key):
            raise _unsupported(config, key)
    if not config.get("quantization_config"):
        return None
    settings = ConfigReader(config.table("quantization_config"), f"{config.source}'s quantization_config")
    if "quant_method" not in settings:
        raise _unsupported(settings, "quant_method")
    return parse_quantization(settings)


def parse_quantization(settings: ConfigReader) -> Quantization:
    """From `quantization_config`, or from the file in which AutoGPTQ and AutoAWQ kept it, with no method."""
    key = _first_key(settings, "quant_method", "method")
    match settings.text(key, "awq" if "zero_point" in settings or "version" in settings else "gptq").lower():
        case "gptq":
            return _gptq(settings)
        case "awq":
            return _awq(settings)
        case "mxfp4":
            return Quantization("mxfp4")
    raise _unsupported(settings, key)


def _gptq(settings: ConfigReader) -> Quantization:
    packing = _packing(settings, ("gptq", "gptq_v2"), "checkpoint_format", "format")
    for key in ("is_marlin_format", "adapter"):
        if settings.get(key):
            raise _unsupported(settings, key)
    return Quantization(
        "gptq" if packing == "gptq" else "gptq_v2",
        _bits(settings, GPTQ_BITS),
        _group_size(settings, default=-1),
        is_symmetric=settings.flag("sym", True),
        is_act_order=settings.flag("desc_act", False) and not settings.flag("static_groups", False),
        is_mixed=bool(settings.table("dynamic")),
    )


def _awq(settings: ConfigReader) -> Quantization:
    _packing(settings, ("gemm",), "version", "checkpoint_format", "format")
    if settings.get("backend") == "llm-awq":
        raise _unsupported(settings, "backend")
    if not settings.flag("zero_point", True):
        raise _unsupported(settings, "zero_point")
    return Quantization("awq", _bits(settings, (4,)), _group_size(settings, default=128))


def _packing(settings: ConfigReader, supported: tuple[str, ...], *keys: str) -> str:
    if settings.text("pack_dtype", "int32").removeprefix("torch.") != "int32":
        raise _unsupported(settings, "pack_dtype")
    key = _first_key(settings, *keys)
    if (packing := settings.text(key, supported[0]).lower()) not in supported:
        raise _unsupported(settings, key)
    return packing


def _bits(settings: ConfigReader, supported: tuple[int, ...]) -> int:
    key = _first_key(settings, "bits", "w_bit", "wbits")
    if (bits := settings.integer(key, high=32)) not in supported:
        raise _unsupported(settings, key)
    return bits


def _group_size(settings: ConfigReader, default: int) -> int:
    key = _first_key(settings, "group_size", "q_group_size")
    if (size := settings.integer(key, default, low=-1, high=1 << 20)) != -1 and (size == 0 or size % 32):
        raise settings.invalid(key, "-1 or a multiple of 32")
    return size


def _first_key(settings: ConfigReader, *keys: str) -> str:
    return next((key for key in keys if key in settings), keys[0])


def _unsupported(settings: ConfigReader, key: str) -> CorewiseError:
    found = quote(settings.get(key)) if key in settings else "missing"
    return CorewiseError(
        f"{settings.source}: {key} is {found}, and corewise does not support that quantization. It reads "
        "GPTQ (2, 3, 4 or 8 bits), AWQ (4 bits, GEMM), gpt-oss's MXFP4 and GGUF. Use one of those, or the "
        "model's unquantized weights."
    )


def unpack(packed: NDArray[Any], bits: int, order: NDArray[np.int32] | None = None) -> NDArray[np.uint8]:
    """One code to a byte. Each row is a little-endian bit stream, and `order` permutes the columns."""
    stream = packed.view(np.uint8)
    codes = np.empty((len(stream), stream.shape[1] * 8 // bits), np.uint8)
    for rows in row_blocks(codes):
        if order is None:
            codes[rows] = _spread(stream[rows], bits)
        else:
            _spread(stream[rows], bits).take(order, axis=1, out=codes[rows], mode="clip")  # "raise" buffers
    return codes


def row_blocks(matrix: NDArray[Any]) -> Iterator[slice]:
    """Slices of rows that each fit in the L2 cache."""
    step = max(1, _BLOCK_BYTES * len(matrix) // max(1, matrix.nbytes))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """As `matrix.T.copy()`, which would miss the cache at every item."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    # With rows of a power of two, a whole column falls in one cache set. Padded rows spread it out.
    padded = np.empty((_TILE, matrix.shape[1] + 16), matrix.dtype)[:, :-16]
    for row in range(0, len(matrix), _TILE):
        tile = padded[: len(matrix) - row]
        tile[:] = matrix[row : row + _TILE]
        result[:, row : row + _TILE] = tile.T
    return result


def _spread(stream: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """SWAR unpacking: widens a few codes to a word with a byte for each, then moves them apart by halves."""
    if bits == 8:
        return stream
    words: NDArray[Any]
    if bits == 3:
        words = np.zeros((len(stream), stream.shape[1] // 3), np.uint64)
        for byte in range(3):
            words.view(np.uint8)[:, byte::8] = stream[:, byte::3]
    else:
        words = stream.astype(f"u{8 // bits}")
    count = words.itemsize
    while count := count // 2:
        words |= words << count * (8 - bits)
        words &= sum((2 ** (count * bits) - 1) << 8 * byte for byte in range(0, words.itemsize, count))
    return words.view(np.uint8)


class GroupedMatrix(ABC):
    """One module's weight in GPTQ or AWQ: `scale × (code - zero point)`, by groups of inputs.

                 GPTQ                            AWQ
        qweight  [inputs × bits / 32, outputs]   [inputs, outputs / 8]   32-bit words of codes
        qzeros   [groups, outputs × bits / 32]   [groups, outputs / 8]   32-bit words of zero points
        scales   [groups, outputs]               [groups, outputs]
        g_idx    [inputs]                                                the group of each input

    A Conv1D's weight is packed like any other, but stands for its transpose.
    """

    def __init__(self, shards: Shards, module: str, settings: Quantization, *, is_conv1d: bool) -> None:
        self._shards, self._module, self._settings, self._is_conv1d = shards, module, settings, is_conv1d
        names = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx"))
        self.parts = [name for name in names if name in shards]
        words = shards.require(f"{module}.qweight", ["I32"], (None, None))
        zeros = shards.require(f"{module}.qzeros", ["I32"], (None, None))
        groups, outputs = shards.require(f"{module}.scales", ["F16", "BF16", "F32"], (zeros[0], None))

        self._bits = 32 * zeros[1] // outputs if settings.is_mixed else settings.bits
        inputs = self._inputs(words, outputs) if self._bits in GPTQ_BITS else 0
        self._span = inputs if settings.group_size == -1 else settings.group_size
        if inputs and settings.is_mixed and -(-inputs // self._span) != groups:
            self._span = inputs // groups
        if not inputs or 32 * zeros[1] != outputs * self._bits or not self._has_groups(inputs, groups):
            raise shards.inconsistent(
                f"the tensors of {quote(module)} do not have the shapes of {settings.method} with "
                f"{settings.bits} bits and a group size of {settings.group_size}"
            )
        self._width = inputs
        self.shape = (inputs, outputs) if is_conv1d else (outputs, inputs)

    @cached_property
    def storage(self) -> StoredFormat:
        order = self._order
        return StoredFormat(self._scheme, None if order is None else order.tobytes())

    def read(self, rows: slice) -> QuantizedTensor:
        scheme = self._scheme
        factors = {"scales": self._read("scales").T.astype(scheme.scale[0].dtype, order="C")}
        if not np.isfinite(factors["scales"]).all():
            raise self._shards.not_finite(f"{self._module}.scales")
        if scheme.offset:
            factors["zeros"] = -self._zero_points().astype(scheme.offset[1].dtype, order="C")
        whole = QuantizedTensor(scheme, self._codes(), factors, self.storage.order, self._is_conv1d)
        return whole if rows.indices(self.shape[0]) == (0, self.shape[0], 1) else whole[rows]

    @cached_property
    def _scheme(self) -> QuantScheme:
        bits, middle = cast("Literal[2, 3, 4, 8]", self._bits), 2 ** (self._bits - 1)
        name = f"{self._settings.method.removesuffix('_v2')}{bits}"
        is_half = self._shards[f"{self._module}.scales"].code == "F16"
        scale = GroupFactor("scales", "f16" if is_half else "f32", self._span)
        # The reference implementations use the stored zero points, even if the config says symmetric.
        if self._settings.is_symmetric and (self._zero_points() == middle).all():
            return QuantScheme(name, bits, (scale,), zero=middle)
        return QuantScheme(
            name, bits, (scale,), (scale, GroupFactor("zeros", "i16" if bits == 8 else "i8", self._span))
        )

    @cached_property
    def _order(self) -> NDArray[np.int32] | None:
        """The act-order permutation that sorts inputs by group. None if they are sorted already."""
        name, regular = f"{self._module}.g_idx", np.arange(self._width) // self._span
        is_act_order = self._settings.is_act_order and self._span < self._width
        if name not in self._shards and not is_act_order:
            return None
        self._shards.require(name, ["I32", "I64"], (self._width,))
        groups = self._read("g_idx")
        # Some packers leave it blank when they have not reordered anything.
        if np.array_equal(groups, regular) or not (groups.any() or is_act_order):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], regular):
            raise self._shards.inconsistent(f"{quote(name)} does not make groups of {self._span} inputs")
        return order

    def _has_groups(self, inputs: int, groups: int) -> bool:
        return self._span > 0 and inputs % 32 == self._span % 32 == 0 and -(-inputs // self._span) == groups

    def _read(self, part: str) -> NDArray[Any]:
        return self._shards.read(f"{self._module}.{part}")

    @abstractmethod
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        """The width that a `qweight` of this shape has, or 0 if it cannot be one."""

    @abstractmethod
    def _codes(self) -> NDArray[np.uint8]:
        """`[output, input]`, with the inputs in `_order`."""

    @abstractmethod
    def _zero_points(self) -> NDArray[np.uint8]:
        """`[output, group]`"""


class GptqMatrix(GroupedMatrix):
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        return 32 * words[0] // self._bits if words[1] == outputs and words[0] % self._bits == 0 else 0

    def _codes(self) -> NDArray[np.uint8]:
        return unpack(transposed(self._read("qweight")), self._bits, self._order)

    def _zero_points(self) -> NDArray[np.uint8]:
        words, bits = self._read("qzeros").view(np.uint32), self._bits
        if self._settings.method == "gptq_v2":
            return unpack(words, bits).T
        # GPTQ v1 stores zero points minus 1. GPTQModel subtracts that from whole words, so that a
        # zero point of 0 borrows from its neighbour, except at 3 bits, where codes straddle the words.
        if bits == 3:
            return ((unpack(words, bits) + np.uint8(1)) & np.uint8(7)).T
        return unpack(words + np.uint32(0xFFFF_FFFF // (2**bits - 1)), bits).T


class AwqMatrix(GroupedMatrix):
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        return words[0] if 8 * words[1] == outputs else 0

    def _codes(self) -> NDArray[np.uint8]:
        words = self._read("qweight")
        return _unpack_awq(words if self._order is None else words[self._order])

    def _zero_points(self) -> NDArray[np.uint8]:
        return _unpack_awq(self._read("qzeros"))


def _unpack_awq(packed: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From `[n, outputs / 8]` to `[outputs, n]`."""
    words = transposed(packed).view(np.uint32)
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for rows in row_blocks(codes):
        np.right_shift(words[rows, None], _AWQ_SHIFTS, out=codes[rows], casting="unsafe")
        codes[rows] &= 15
    return codes.reshape(-1, words.shape[1])


class Mxfp4Stack:
    """gpt-oss's experts: 4-bit floats, two to a byte, with a power-of-two scale for every 32.

        NAME_blocks  [experts, outputs, inputs / 32, 16]
        NAME_scales  [experts, outputs, inputs / 32]      each 2^(byte - 127)

    Its shape is `[experts, inputs, outputs]`, as in the unquantized model.
    """

    storage = StoredFormat(_SCHEME)

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards = shards
        self.parts = [f"{name}_blocks", f"{name}_scales"]
        experts, outputs, groups, _ = shards.require(self.parts[0], ["U8"], (None, None, None, 16))
        shards.require(self.parts[1], ["U8"], (experts, outputs, groups))
        self.shape = (experts, 32 * groups, outputs)

    def read(self, rows: slice) -> QuantizedTensor:
        blocks, scales = (self._shards.read(part, rows) for part in self.parts)
        if scales.max(initial=0) > _MAX_EXPONENT:
            raise self._shards.not_finite(self.parts[1])
        _, inputs, outputs = self.shape
        codes = unpack(blocks.reshape(-1, inputs // 2), 4).reshape(-1, outputs, inputs)
        return QuantizedTensor(_SCHEME, codes, dict.fromkeys(_SCHEME.arrays, scales), is_transposed=True)


_Packed: TypeAlias = GroupedMatrix | Mxfp4Stack


class PackedTensors(Tensors):
    """A quantized checkpoint's tensors. Modules that have no packed parts pass through."""

    def __init__(self, shards: Shards, settings: Quantization, *, has_conv1d: bool) -> None:
        """`has_conv1d` says that every matrix but the head is `[inputs, outputs]`, as in GPT-2."""
        self._shards = shards
        self._packed = dict(_find_packed(shards, settings, has_conv1d))
        if twice := [name for name in self._packed if name in shards]:
            raise shards.inconsistent(f"it holds {quote(twice[0])} both quantized and not")
        parts = {part for packed in self._packed.values() for part in packed.parts}
        plain: dict[str, Shaped] = {name: shards[name] for name in shards if name not in parts}
        super().__init__(shards.model, {**plain, **self._packed})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._packed[name].read(rows) if name in self._packed else self._shards.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._packed[name].storage if name in self._packed else self._shards.storage(name)

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        super().check(expected, ignorable=lambda name: ignorable(name) or self._is_zero_bias(name))

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros if it had none."""
        module, _, part = name.rpartition(".")
        is_bias = part == "bias" and f"{module}.weight" in self._packed and name in self._shards
        return is_bias and not self._shards.read(name).any()


def _find_packed(shards: Shards, settings: Quantization, has_conv1d: bool) -> Iterator[tuple[str, _Packed]]:
    matrix = AwqMatrix if settings.method == "awq" else GptqMatrix
    for name in shards:
        if settings.method == "mxfp4":
            if (stack := name.removesuffix("_blocks")) != name:
                yield stack, Mxfp4Stack(shards, stack)
        elif (module := name.removesuffix(".qweight")) != name:
            is_conv1d = has_conv1d and module != "lm_head"
            yield f"{module}.weight", matrix(shards, module, settings, is_conv1d=is_conv1d)
