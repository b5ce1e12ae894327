"""The GGUF container: typed metadata, a list of tensors, padding, then the tensors' bytes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.blocks import BLOCKS
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.tensors import CorruptFileError, StampedFile
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular, reject_duplicate_keys, unreadable

MAGIC = b"GGUF"
# Several times what any published model needs, yet little enough to parse in a second or two.
MAX_HEADER_BYTES = 100_000_000
MAX_STRINGS = 3_000_000
MAX_ENTRIES = 2**16

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
_NUMBER_TYPES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_RUN_BYTES, _RUN_STRINGS = 2**16, 1024


@dataclass(frozen=True)
class GgufTensorInfo:
    """A tensor in its file. `shape` is row-major, the reverse of ggml's, and `kind` is such as `Q4_K`."""

    file: StampedFile | RemoteFile
    offset: int
    shape: tuple[int, ...]
    kind: str

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        block = BLOCKS.get(self.kind)
        return count // block.weights * block.nbytes if block else count * FLOAT_BYTES[self.kind]

    def at(self, index: int) -> Self:
        """The matrix at `index` in a stack of experts."""
        return replace(self, offset=self.offset + index * self.nbytes // self.shape[0], shape=self.shape[1:])

    def read(self, rows: range) -> NDArray[Any]:
        """A run of the first axis: floats as such, and blocks as `[..., row, bytes of a row]`."""
        offset, shape = self.at(rows.start).offset, (len(rows), *self.shape[1:])
        if block := BLOCKS.get(self.kind):
            return self.file.read(offset, (*shape[:-1], shape[-1] // block.weights * block.nbytes), np.uint8)
        if self.kind == "BF16":
            from ml_dtypes import bfloat16

            return self.file.read(offset, shape, bfloat16)
        return self.file.read(offset, shape, f"f{FLOAT_BYTES[self.kind]}")


class GgufHeader(NamedTuple):
    """A checked header: each tensor lies inside its file, and none overlaps another."""

    metadata: dict[str, Any]
    """Numbers, strings, lists of strings and NumPy arrays."""
    tensors: dict[str, GgufTensorInfo]


def read_header(files: Sequence[Path | RemoteFile]) -> GgufHeader:
    """Of one file, or of all the parts of a split one, whose first has the metadata."""
    whole = GgufHeader({}, {})
    for index, file in enumerate(files):
        path = file if isinstance(file, Path) else file.path
        try:
            metadata, tensors = _read_part(StampedFile(file) if isinstance(file, Path) else file)
            _check_split(metadata, index, len(files))
            if repeated := tensors.keys() & whole.tensors.keys():
                raise CorruptFileError(f"its tensor {quote(min(repeated))} is in an earlier part too")
        except CorruptFileError as error:
            raise CorewiseError(f"{path} is not a valid GGUF file: {error}. Fetch it again.") from None
        except OSError as error:
            raise unreadable(path, error) from None
        whole = GgufHeader(whole.metadata or metadata, whole.tensors | tensors)
    return whole


def _check_split(metadata: dict[str, Any], index: int, count: int) -> None:
    number, parts = metadata.get("split.no", 0), metadata.get("split.count", 1)
    if type(number) is not int or type(parts) is not int:
        raise CorruptFileError("its split.no or split.count is no whole number")
    if (number, max(parts, 1)) != (index, count):  # a merged file has a count of 0
        raise CorruptFileError(
            f"it is part {number + 1} of {max(parts, 1)}, but is named as part {index + 1} of {count}, "
            "and parts are found by names such as model-00001-of-00002.gguf"
        )


class _Cursor:
    """Reads forward, never past the file's end or the limits, whatever sizes are claimed."""

    def __init__(self, stream: BinaryIO, file_bytes: int) -> None:
        self.position = 0
        self._stream, self._file_bytes = stream, file_bytes
        self._data = b""
        self._strings_left = MAX_STRINGS

    def take(self, count: int) -> bytes:
        self._read_to(self.position + count)
        self.position += count
        return self._data[self.position - count : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def strings(self, count: int) -> list[str]:
        self._read_to(self.position + 8 * count)
        self._strings_left -= count
        if self._strings_left < 0:
            raise CorruptFileError(f"it has more than {MAX_STRINGS:,} strings")
        strings: list[str] = []
        while left := count - len(strings):
            run = self._short_strings(left) if left > _RUN_STRINGS else []
            if len(run) < min(left, _RUN_STRINGS):
                run += self._any_strings(min(left, _RUN_STRINGS) - len(run))
            strings += run
        return strings

    def _short_strings(self, most: int) -> list[str]:
        """Decodes at once a run of strings of 1 to 255 bytes, as nearly all of a vocabulary's are.

        Their lengths are a byte and seven zeros. Such places are guessed, and then must follow one another.
        """
        window = np.frombuffer(self._data[self.position : self.position + _RUN_BYTES], np.uint8).copy()
        words = np.ndarray(max(len(window) - 7, 0), "<u8", window.data, strides=(1,))
        starts = np.flatnonzero((words > 0) & (words < 256))[: most + 1]
        expected = np.append(0, starts + 8 + window[starts])[:-1]
        if (count := int(np.append(starts == expected, False).argmin()) - 1) < 1:
            return []
        window = window[: starts[count]]
        window[starts[:count]] = 0
        if len(window) - np.count_nonzero(window) != 8 * count:  # a string holds a NUL
            return []
        self.position += len(window)
        return window.tobytes().decode(errors="replace").split("\0" * 8)[1:]

    def _any_strings(self, count: int) -> list[str]:
        data, end, length_at, strings = self._data, self.position, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            if (start := end + 8) > len(data):
                data = self._read_to(start)
            if (end := start + length_at(data, end)[0]) > len(data):
                data = self._read_to(end)
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def _read_to(self, end: int) -> bytes:
        if MAX_HEADER_BYTES < end <= self._file_bytes:
            raise CorruptFileError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        while end > len(self._data):
            wanted = min(max(2 * end, 2**16), MAX_HEADER_BYTES) - len(self._data)
            if end > self._file_bytes or not (more := self._stream.read(wanted)):
                raise CorruptFileError(
                    f"it is truncated, as its header runs past its {self._file_bytes:,} bytes"
                )
            self._data += more
        return self._data


def _read_part(file: StampedFile | RemoteFile) -> GgufHeader:
    size = file.size if isinstance(file, RemoteFile) else file.stamp.size
    with file.open() if isinstance(file, RemoteFile) else open_regular(file.path) as stream:
        cursor = _Cursor(stream, size)
        _check_signature(cursor.take(8))
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise CorruptFileError(f"it claims more than {MAX_ENTRIES:,} tensors or keys")
        values = [(cursor.strings(1)[0], _read_value(cursor)) for _ in range(key_count)]
        entries = [_read_tensor(cursor, file) for _ in range(tensor_count)]
    try:
        metadata, tensors = reject_duplicate_keys(values), reject_duplicate_keys(entries)
    except ValueError as error:
        raise CorruptFileError(str(error)) from None
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise CorruptFileError("its alignment is no power of two")
    return GgufHeader(metadata, _with_file_offsets(tensors, cursor.position, alignment, size))


def _check_signature(signature: bytes) -> None:
    if signature == b"version ":
        raise CorruptFileError("it is a Git LFS pointer, which `git lfs pull` replaces with the weights")
    if not signature.startswith(MAGIC):
        raise CorruptFileError("it is of another format")
    if int.from_bytes(signature[4:], "big") in (2, 3):
        raise CorruptFileError("it is big-endian, and only the usual little-endian files are supported")
    if (version := int.from_bytes(signature[4:], "little")) not in (2, 3):
        raise CorruptFileError(f"it has version {version}, not 2 or 3")


def _read_value(cursor: _Cursor) -> Any:
    kind = cursor.number("I")
    is_array = kind == _ARRAY
    kind, count = (cursor.number("I"), cursor.number("Q")) if is_array else (kind, 1)
    if kind == _STRING:
        return cursor.strings(count) if is_array else cursor.strings(1)[0]
    if kind not in _NUMBER_TYPES:
        raise CorruptFileError(
            f"its metadata has a value of type {kind}, which is neither a number nor a string"
        )
    dtype = np.dtype(_NUMBER_TYPES[kind])
    numbers = np.frombuffer(cursor.take(count * dtype.itemsize), dtype)
    if is_array:
        return numbers
    return float(str(numbers[0])) if dtype.kind == "f" else numbers.item()  # 0.7 rather than 0.699999988


def _read_tensor(cursor: _Cursor, file: StampedFile | RemoteFile) -> tuple[str, GgufTensorInfo]:
    name = cursor.strings(1)[0]
    if not 1 <= (rank := cursor.number("I")) <= 4:
        raise CorruptFileError(f"tensor {quote(name)} has {rank:,} dimensions")
    shape = tuple(cursor.number("Q") for _ in range(rank))[::-1]
    number, offset = cursor.number("I"), cursor.number("Q")
    kind = _TENSOR_TYPES.get(number, f"type {number}")
    if kind not in FLOAT_BYTES and kind not in BLOCKS:
        raise CorewiseError(
            f"{file.path} stores {quote(name)} as {kind}, which is not supported. "
            f"Choose a file that has only these types: {', '.join([*FLOAT_BYTES, *BLOCKS])}."
        )
    if 0 in shape or (kind in BLOCKS and shape[-1] % BLOCKS[kind].weights):
        raise CorruptFileError(f"tensor {quote(name)} has the shape {list(shape)}, which {kind} cannot have")
    return name, GgufTensorInfo(file, offset, shape, kind)


def _with_file_offsets(
    tensors: dict[str, GgufTensorInfo], header_bytes: int, alignment: int, file_bytes: int
) -> dict[str, GgufTensorInfo]:
    """With offsets from the start of the file, instead of from the end of the header's padding."""
    start, end = header_bytes + -header_bytes % alignment, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        # ggml leaves no gaps either. One would mean that a type or a shape is not the one written.
        if tensor.offset != end + -end % alignment:
            raise CorruptFileError(f"tensor {quote(name)} does not begin where the one before it ends")
        end = tensor.offset + tensor.nbytes
    if tensors and start + end > file_bytes:
        raise CorruptFileError(f"it is truncated, with {file_bytes:,} of its {start + end:,} bytes")
    if start + end + -end % alignment < file_bytes:
        raise CorruptFileError(f"it has {file_bytes:,} bytes, but its header accounts for {start + end:,}")
    return {name: replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}
