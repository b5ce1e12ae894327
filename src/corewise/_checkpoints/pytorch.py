"""Reads pytorch_model.bin without torch, and without running its pickle.

Since PyTorch 1.6 the file is an uncompressed zip of `data.pkl` and a member for each storage. Before that it
was five pickles (magic number, version, system, state dict, keys), then each storage after its length.

Nothing is imported or called: a pickled name becomes an inert `Global`, and a call is a pattern to match.
Python's own unpickler would not do even with an allow-list, since a few bytes can make it allocate gigabytes
or hash for ever. Here every opcode takes bounded time, as only short strings are ever hashed or compared.
"""

import io
import math
import os
import pickletools
import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from corewise._checkpoints.tensors import MAX_DIMENSIONS, TYPES, CorruptFileError, TensorInfo, extent
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular, unreadable

MAX_STEPS = 500_000  # a tensor takes about 40
MAX_TEXT = 1000

_STORAGE_TYPES = {
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.DoubleStorage": "F64",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}
_TABLE = "collections.OrderedDict"
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_ALLOWED = {*_STORAGE_TYPES, _TABLE, _TENSOR, *_PARAMETERS}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

MAX_TABLE_BYTES = 4_000_000  # of the pickle, and of the zip's directory; a tensor takes about 200

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # the magic, then the lengths of the name and of the padding

_ByteRanges = dict[str, range]
"""Each storage's byte range in the file, by its key."""


@dataclass(frozen=True, eq=False)
class Global:
    name: str


@dataclass(frozen=True)
class PickledStorage:
    """A `torch.Storage`: `length` elements of the type `code`, stored under `key`."""

    key: str
    code: str
    length: int


@dataclass(frozen=True, eq=False)
class PickledTensor:
    """A tensor as the pickle describes it, unchecked. `start` and `strides` count elements."""

    storage: PickledStorage
    start: int
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def read_state_dict(path: Path) -> dict[str, TensorInfo]:
    """A file's tensors, each known to lie inside it. They may overlap, as tied weights do."""
    try:
        with open_regular(path) as raw:
            file = _BoundedFile(raw)
            head = file.read(32)
            if head.startswith(_ZIP_MAGIC):
                views, ranges = _read_zip(file)
            elif _LEGACY_MAGIC.to_bytes(10, "little") in head:
                views, ranges = _read_legacy(file)
            elif head.startswith(b"version "):
                raise CorruptFileError(
                    "it is a Git LFS pointer, which `git lfs pull` replaces with the weights"
                )
            else:
                raise CorruptFileError("it is truncated or of another format")
        return {name: _locate(name, view, ranges) for name, view in views.items()}
    except CorruptFileError as error:
        raise CorewiseError(
            f"{path} cannot be read as PyTorch weights: {error}. Fetch it again, or use a safetensors copy."
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None


class _BoundedFile(io.BufferedReader):
    """Refuses a long read, which is how `zipfile` would swallow a directory of any size."""

    def __init__(self, raw: io.FileIO) -> None:
        super().__init__(raw)
        self.size = os.fstat(raw.fileno()).st_size

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_TABLE_BYTES:
            raise CorruptFileError(
                f"its table of tensors has {size:,} bytes, over the limit of {MAX_TABLE_BYTES:,}"
            )
        return super().read(size)

    def byte_range(self, start: int, length: int) -> range:
        if start < 0 or start + length > self.size:
            raise CorruptFileError(
                f"it is truncated, with {self.size:,} of at least {start + length:,} bytes"
            )
        return range(start, start + length)

    def bytes_at(self, byte_range: range) -> bytes:
        self.seek(byte_range.start)
        if len(data := self.read(len(byte_range))) < len(byte_range):
            raise CorruptFileError("it was truncated while it was being read")
        return data


def _read_zip(file: _BoundedFile) -> tuple[dict[str, PickledTensor], _ByteRanges]:
    try:
        with zipfile.ZipFile(file) as archive:
            # Every member is in one folder, named after the file as it was first saved.
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise CorruptFileError("it is truncated, or its zip directory is damaged") from None

    def byte_range(name: str) -> range:
        if name not in members:
            raise CorruptFileError(f"its archive lacks {quote(name)}")
        return _member_range(file, members[name])

    if "byteorder" in members and file.bytes_at(byte_range("byteorder")) != b"little":
        raise CorruptFileError("it is not little-endian")
    views = views_of(unpickle(io.BytesIO(file.bytes_at(byte_range("data.pkl")))))
    return views, {key: byte_range(f"data/{key}") for key in _storages(views.values())}


def _member_range(file: _BoundedFile, member: zipfile.ZipInfo) -> range:
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        raise CorruptFileError(
            f"{quote(member.filename)} is compressed or encrypted, which torch.save never does"
        )
    header = file.byte_range(member.header_offset, _MEMBER_HEADER.size)
    magic, name_bytes, padding_bytes = _MEMBER_HEADER.unpack(file.bytes_at(header))
    # The member's own header is all that places its values, so check what can be checked of it.
    name = file.bytes_at(file.byte_range(header.stop, name_bytes))
    if magic != _ZIP_MAGIC or name.decode("utf-8" if member.flag_bits & 0x800 else "cp437", "replace") != (
        member.orig_filename
    ):
        raise CorruptFileError(f"{quote(member.filename)} is not where its zip directory says")
    return file.byte_range(header.stop + name_bytes + padding_bytes, member.file_size)


def _read_legacy(file: _BoundedFile) -> tuple[dict[str, PickledTensor], _ByteRanges]:
    head = io.BytesIO(file.bytes_at(range(min(file.size, MAX_TABLE_BYTES))))
    match unpickle(head), unpickle(head), unpickle(head):
        case magic, version, {"little_endian": True} if (magic, version) == (_LEGACY_MAGIC, _LEGACY_VERSION):
            views, keys = views_of(unpickle(head)), unpickle(head)
        case _:
            raise CorruptFileError("it is of an unknown version, or not little-endian")
    storages, ranges, end = _storages(views.values()), {}, head.tell()
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise CorruptFileError("it lacks its list of storages")
    if len(keys) != len(storages) or set(keys) != set(storages):
        raise CorruptFileError("its list of storages is not that of its tensors")
    for storage in map(storages.__getitem__, keys):
        if int.from_bytes(file.bytes_at(file.byte_range(end, 8)), "little") != storage.length:
            raise CorruptFileError(f"storage {quote(storage.key)} is not as long as its tensors say")
        ranges[storage.key] = file.byte_range(end + 8, storage.length * TYPES[storage.code][1])
        end = ranges[storage.key].stop
    return views, ranges


def views_of(table: object) -> dict[str, PickledTensor]:
    if not isinstance(table, dict):
        raise CorruptFileError("it does not hold a table of tensors")
    for name, value in table.items():
        if not isinstance(value, PickledTensor):
            raise CorruptFileError(
                f"{quote(name)} is not a tensor, so it holds more than a model's `state_dict()`"
            )
    return table


def _storages(views: Iterable[PickledTensor]) -> dict[str, PickledStorage]:
    storages: dict[str, PickledStorage] = {}
    for view in views:
        if storages.setdefault(view.storage.key, view.storage) != view.storage:
            raise CorruptFileError(f"its tensors disagree about storage {quote(view.storage.key)}")
    return storages


def _locate(name: str, view: PickledTensor, ranges: _ByteRanges) -> TensorInfo:
    storage, shape, strides = view.storage, view.shape, view.strides
    byte_range, (_, item_bytes) = ranges[storage.key], TYPES[storage.code]
    if len(byte_range) != storage.length * item_bytes:
        raise CorruptFileError(f"storage {quote(storage.key)} is not as long as its tensors say")
    if (
        not len(shape) == len(strides) <= MAX_DIMENSIONS
        or not all(type(count) is int and 0 <= count < 2**56 for count in (view.start, *shape, *strides))
        or math.prod(filter(None, shape)) >= 2**56  # NumPy cannot represent that, even when it is empty
    ):
        raise CorruptFileError(f"tensor {quote(name)} has an impossible shape, offset or stride")
    # The second limit keeps a stride of 0 from making a small file ask for any amount of memory.
    if view.start + extent(shape, strides) > storage.length or (count := math.prod(shape)) > storage.length:
        raise CorruptFileError(f"tensor {quote(name)} does not fit in its storage")
    is_row_major = count == 0 or strides == tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    offset = byte_range.start + view.start * item_bytes
    return TensorInfo(shape, storage.code, offset, count * item_bytes, None if is_row_major else strides)


def unpickle(stream: BinaryIO) -> object:
    """The next pickle, made of dicts, lists, tuples, plain values and the classes above."""
    unpickler = _Unpickler()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == MAX_STEPS:
                raise CorruptFileError(f"its pickle has over {MAX_STEPS:,} instructions, the limit")
            unpickler.step(opcode.name, argument)
        (result,) = unpickler.stack
    except (ValueError, LookupError, OverflowError, DeprecationWarning):  # the last is for a bad escape
        raise CorruptFileError("its pickle is truncated or malformed") from None
    return result


class _Unpickler:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        if isinstance(argument, str) and len(argument) > MAX_TEXT:
            raise CorruptFileError(f"its pickle has a name of over {MAX_TEXT:,} characters, the limit")
        match opcode:
            case "BINPUT" | "LONG_BINPUT" if argument < MAX_STEPS:
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._marked.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self._top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                if not all(isinstance(key, str) for key in items[::2]):
                    raise CorruptFileError("its pickle has a table whose keys are not names")
                self._top(dict).update(zip(items[::2], items[1::2], strict=True))
            case "BUILD":  # a state dict's `_metadata`, the versions of its modules
                self._pop(1)
                self._top(dict)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._make(opcode, argument)  # which may bring back an outer stack
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> object:
        match opcode:
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "BINUNICODE" | "SHORT_BINUNICODE":
                return argument
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "GLOBAL":
                return _global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "BINPERSID":
                return _storage(*self._pop(1))
            case "REDUCE":
                return _call(*self._pop(2))
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
        raise CorruptFileError(
            f"its pickle has an instruction ({opcode}) that a table of tensors does not need"
        )

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items

    def _top(self, kind: type) -> Any:
        if not isinstance(self.stack[-1], kind):
            raise ValueError
        return self.stack[-1]


def _global(module: object, name: object) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError
    if (path := f"{module}.{name}") not in _ALLOWED:
        raise CorruptFileError(
            f"it needs {quote(path)}, but only plain tensors are read, and no file's code is run"
        )
    return Global(path)


def _storage(identity: object) -> PickledStorage:
    match identity:
        # The fourth member is a device. Only the legacy format has a sixth.
        case ("storage", Global(kind), str(key), _, int(length)) | (
            "storage", Global(kind), str(key), _, int(length), None,
        ) if kind in _STORAGE_TYPES and 0 <= length < 2**63:  # fmt: skip
            return PickledStorage(key, _STORAGE_TYPES[kind], length)
    raise CorruptFileError("its pickle refers to something other than a tensor's storage")


def _call(function: object, arguments: object) -> object:
    name = function.name if isinstance(function, Global) else None
    match arguments:
        case () if name == _TABLE:
            return {}
        # The last two concern gradients. A seventh would flag the values as negated or conjugated.
        case (PickledStorage() as storage, int(start), tuple(shape), tuple(strides), _, _) if name == _TENSOR:
            return PickledTensor(storage, start, shape, strides)
        case (PickledTensor() as view, *_) if name in _PARAMETERS:
            return view
    raise CorruptFileError("its pickle makes something other than a plain tensor")
