"""A checkpoint's tensors by name, plain or quantized, whatever kind of file holds them."""

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corewise._checkpoints.grid import Grid
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular, unreadable

MAX_DIMENSIONS = 8

# Safetensors' code for a type: NumPy's name for it, and its size in bytes.
TYPES = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor at `offset` bytes from the start of its file. `code` is its type, such as `BF16`."""

    shape: tuple[int, ...]
    code: str
    offset: int
    nbytes: int
    strides: tuple[int, ...] | None = None
    """In elements. None if it is row-major."""

    @property
    def dtype(self) -> np.dtype[Any]:
        name, _ = TYPES[self.code]
        if not hasattr(np, name):
            # Importing it teaches NumPy the name. That takes about half a second, so it waits until now.
            import ml_dtypes  # noqa: F401
        return np.dtype(name)


class CorruptFileError(Exception):
    """Raised within a reader with the reason alone, such as "it is truncated". The reader names the file."""


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements that a strided view spans, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _e4m3_values() -> NDArray[np.float32]:
    """An E4M3's bits, with a zero put after the sign, are the `float16` of a 256th of its value."""
    codes = np.arange(256, dtype=np.uint16)
    halves = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).view(np.float16)
    return np.where(codes & 0x7F == 0x7F, np.nan, halves * 256).astype(np.float32)


E4M3 = _e4m3_values()
"""The value of each byte as an 8-bit float."""

WHOLE_ROW = 1 << 30
"""The span of a factor that a row has only one of, whatever its width."""

FactorKind: TypeAlias = Literal[
    "f32", "f16", "bf16", "i16", "i8", "u16", "u32",
    "u8", "low nibble", "high nibble", "half e4m3", "e8m0", "exponent", "small exponent",
]  # fmt: skip
"""`bf16` is held as `u16`, and the second line as `u8`. NVFP4's levels are in halves, hence `half e4m3`."""

_FACTOR_TYPES = {"f32": "f4", "f16": "f2", "bf16": "u2", "i16": "i2", "i8": "i1", "u16": "u2", "u32": "u4"}
_EXPONENT_BIASES = {"e8m0": 127, "exponent": 128, "small exponent": 133}


class GroupFactor(NamedTuple):
    """One factor of a scale or an offset, stored once for each group of consecutive inputs."""

    array: str
    """Its key in `QuantizedTensor.factors`. Two factors may read one array."""
    kind: FactorKind
    span: int
    """The group size: 16, or a multiple of 32."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_FACTOR_TYPES.get(self.kind, "u1"))

    @property
    def bias(self) -> int | None:
        """If it stands for 2^(byte - bias): 127, or more for levels in halves (MXFP4) or 64ths (MXINT8)."""
        return _EXPONENT_BIASES.get(self.kind)

    def values(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.bias:
            return np.ldexp(np.float32(1), stored.astype(np.int32) - self.bias)
        if self.kind == "half e4m3":
            return (E4M3 / np.float32(2)).take(stored)
        if self.kind == "bf16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        if self.kind.endswith("nibble"):
            stored = stored & 15 if self.kind == "low nibble" else stored >> 4
        return stored.astype(np.float32)


@dataclass(frozen=True)
class QuantScheme:
    """The one description of every pre-quantized format, from GGUF or from safetensors.

        weight = scale × level(code) + offset

    The scale and the offset are each a product of `GroupFactor`s.
    """

    name: str
    bits: Literal[1, 2, 3, 4, 5, 6, 8]
    scale: tuple[GroupFactor, ...]
    offset: tuple[GroupFactor, ...] = ()
    """No factors means no offset."""
    zero: int = 0
    """A code's level is `code - zero`, which is at most 128..."""
    codebook: tuple[int, ...] | None = None
    """...or else its entry among these sixteen, each within ±127..."""
    is_fp8: bool = False
    """...or else its value as an E4M3 float."""
    grid: Grid | None = None
    """With one, codes are not stored but looked up, several at a time."""
    grid_fields: tuple[GroupFactor, ...] = ()
    """The arrays that hold the grid's bit fields."""

    @property
    def arrays(self) -> dict[str, GroupFactor]:
        return {factor.array: factor for factor in (*self.scale, *self.offset, *self.grid_fields)}

    @property
    def weights_per_code(self) -> int:
        """For each byte of `QuantizedTensor.codes`."""
        return self.grid.size if self.grid else 1

    @property
    def levels(self) -> NDArray[np.float32]:
        """By code."""
        return E4M3 if self.is_fp8 else np.array(self.codebook or range(-self.zero, 256 - self.zero), "f4")


class StoredFormat(NamedTuple):
    """How a checkpoint holds a tensor, which is known without reading it."""

    scheme: QuantScheme | Literal["F32", "F16", "BF16"]
    order: bytes | None = None
    """For act-order: `int32`s, the input that each column of the codes belongs to."""


@dataclass(frozen=True)
class QuantizedTensor:
    """An unpacked quantized matrix, or a stack of them, with the part of NumPy's interface that we need."""

    scheme: QuantScheme
    codes: NDArray[np.uint8]
    """`[..., row, input]`, one to a byte; or with a grid `[..., row, point]`, the low bytes of indices."""
    factors: Mapping[str, NDArray[Any]]
    """Each `[..., row, ceil(width / span)]`, of its factor's `dtype`."""
    order: bytes | None = None
    is_transposed: bool = False
    """Whether the tensor that this stands for is `[..., input, row]`, as GPT-2's matrices are."""

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, codes = self.codes.shape
        width = codes * self.scheme.weights_per_code
        return (*stack, width, rows) if self.is_transposed else (*stack, rows, width)

    def swapaxes(self, first: Literal[-1], second: Literal[-2]) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, index: int | slice | NDArray[np.integer[Any]]) -> Self:
        """Indexes the first axis, which must not be the input axis."""
        assert self.codes.ndim > 2 or not (self.is_transposed or isinstance(index, int))
        factors = {name: array[index] for name, array in self.factors.items()}
        return replace(self, codes=self.codes[index], factors=factors)

    def astype(self, dtype: type[np.float32]) -> NDArray[np.float32]:
        """Dequantizes."""
        scheme, codes = self.scheme, self.codes
        values = self._product(scheme.scale)
        if scheme.grid:
            codes, multipliers = scheme.grid.expand(codes, self.factors)
            values *= multipliers
        values *= scheme.levels[codes]
        if scheme.offset:
            values += self._product(scheme.offset)
        if self.order:
            values = values[..., np.argsort(np.frombuffer(self.order, np.int32))]
        return values.swapaxes(-1, -2) if self.is_transposed else values

    def _product(self, factors: tuple[GroupFactor, ...]) -> NDArray[np.float32]:
        width = self.codes.shape[-1] * self.scheme.weights_per_code
        spread = (
            np.repeat(f.values(self.factors[f.array]), min(f.span, width), axis=-1)[..., :width]
            for f in factors
        )
        return math.prod(spread, start=np.ones(1, np.float32))


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, however the values are packed."""


class Tensors(Mapping[str, Shaped]):
    """Headers are read at once, values on request. No file stays open, and any thread may read."""

    def __init__(self, model: str, entries: Mapping[str, Shaped]) -> None:
        self.model = model
        """The checkpoint's name, for messages."""
        self._entries = entries

    def __getitem__(self, name: str) -> Shaped:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @abstractmethod
    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        """A tensor, or a run of its first axis. An array is new, C-contiguous and of the stored type."""

    @abstractmethod
    def storage(self, name: str) -> StoredFormat:
        """Reads no weights. Raises `CorewiseError` if the tensor's type is none that weights can have."""

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        """Raises unless these are weights of the `expected` shapes, and ignorable tensors besides."""
        if missing := [name for name in expected if name not in self]:
            raise self.inconsistent(f"it lacks {_some(missing)}")
        for name, shape in expected.items():
            self.storage(name)
            if (found := self[name].shape) != shape:
                raise self.inconsistent(
                    f"{quote(name)} has the shape {list(found)}, but its config implies {list(shape)}"
                )
        if unexplained := [name for name in self if name not in expected and not ignorable(name)]:
            raise self.inconsistent(f"its config has no place for {_some(unexplained)}")

    def inconsistent(self, reason: str) -> CorewiseError:
        return CorewiseError(
            f"{self.model} is inconsistent: {reason}. Check that all of its files come from one model."
        )


@dataclass(frozen=True)
class FileStamp:
    """What changes when a file is rewritten or replaced."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class StampedFile:
    """A file that must stay as it is now. Make one before reading the header that gives the offsets."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = stat_weights(path)
        # A copy can restore the modification time of the file that it overwrites, but not the change time.
        self.stamp, self._changed_ns = FileStamp.of(status), status.st_ctime_ns

    def read(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """The array at `offset` bytes, which the caller has checked to lie within the file.

        A copy rather than a memory map: converted layers do not stay resident, and a file that is cut
        meanwhile is an error instead of SIGBUS.
        """
        array = np.empty(shape, dtype)
        try:
            with open_regular(self.path) as file:
                is_whole = read_into(file, offset, array.reshape(-1).view(np.uint8))
                status = os.fstat(file.fileno())
        except OSError as error:
            raise unreadable(self.path, error) from None
        if not is_whole or (FileStamp.of(status), status.st_ctime_ns) != (self.stamp, self._changed_ns):
            raise changed(self.path)
        return array


def read_into(file: BinaryIO, offset: int, out: NDArray[np.uint8]) -> bool:
    """Whether the file had enough bytes to fill `out`. One call to the system returns at most 2 GB."""
    unfilled = out.data
    file.seek(offset)
    while unfilled and (count := file.readinto(unfilled)):  # type: ignore[attr-defined]
        unfilled = unfilled[count:]
    return not unfilled


def changed(name: str | Path) -> CorewiseError:
    return CorewiseError(f"{name} changed while it was being read. Load the model again.")


def consecutive(rows: slice, length: int) -> range:
    """The indices that the slice `rows` selects on an axis of `length`."""
    span = range(length)[rows]
    assert span.step == 1, "rows must be consecutive"
    return range(span.start, span.start + len(span))


def stat_weights(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise CorewiseError(
            f"Cannot read the weights in {path}: {error.strerror}. Fetch them again."
        ) from None


def _some(names: Sequence[str]) -> str:
    return f"the tensor {quote(names[0])}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
