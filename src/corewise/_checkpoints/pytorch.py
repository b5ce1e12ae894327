"""pytorch_model.bin: a pickled table of views, and the buffers that they look into.

Since PyTorch 1.6 it is an uncompressed zip of `data.pkl` and a member for each buffer. Before that it was
five pickles (magic number, version, machine, table, order of buffers), then each buffer after its length.
"""

import io
import math
import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path

from corewise._checkpoints.arrays import MAX_DIMENSIONS, TYPES, CorruptFileError, TensorInfo, extent
from corewise._checkpoints.fields import quote
from corewise._checkpoints.pickles import PickledStorage, PickledTensor, unpickle
from corewise._errors import CorewiseError
from corewise._files import open_regular

MAX_TABLE_BYTES = 4_000_000  # of the pickle, and of the zip's directory; a tensor takes about 200

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # the magic, then the lengths of the name and of the padding

_Places = dict[str, range]
"""The bytes of the file that each buffer takes, by its key."""


def read_state_dict(path: Path) -> dict[str, TensorInfo]:
    """A file's tensors, each known to lie inside it. They may overlap, as tied weights do."""
    try:
        with open_regular(path) as raw:
            file = _File(raw)
            head = file.read(32)
            if head.startswith(_ZIP_MAGIC):
                views, places = _read_zip(file)
            elif _LEGACY_MAGIC.to_bytes(10, "little") in head:
                views, places = _read_legacy(file)
            elif head.startswith(b"version "):
                raise CorruptFileError(
                    "it is a Git LFS pointer, which `git lfs pull` replaces with the weights"
                )
            else:
                raise CorruptFileError("it is truncated or of another format")
        return {name: _locate(name, view, places) for name, view in views.items()}
    except CorruptFileError as damage:
        raise CorewiseError(
            f"{path} cannot be read as PyTorch weights: {damage}. Fetch it again, or use a safetensors copy."
        ) from None
    except OSError as error:
        raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None


class _File(io.BufferedReader):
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

    def place(self, start: int, length: int) -> range:
        if start < 0 or start + length > self.size:
            raise CorruptFileError(
                f"it is truncated, with {self.size:,} of at least {start + length:,} bytes"
            )
        return range(start, start + length)

    def bytes_at(self, place: range) -> bytes:
        self.seek(place.start)
        if len(data := self.read(len(place))) < len(place):
            raise CorruptFileError("it was truncated while it was being read")
        return data


def _read_zip(file: _File) -> tuple[dict[str, PickledTensor], _Places]:
    try:
        with zipfile.ZipFile(file) as archive:
            # Every member is in one folder, named after the file as it was first saved.
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise CorruptFileError("it is truncated, or its zip directory is damaged") from None

    def place(name: str) -> range:
        if name not in members:
            raise CorruptFileError(f"its archive lacks {quote(name)}")
        return _member_place(file, members[name])

    if "byteorder" in members and file.bytes_at(place("byteorder")) != b"little":
        raise CorruptFileError("it is not little-endian")
    views = views_of(unpickle(io.BytesIO(file.bytes_at(place("data.pkl")))))
    return views, {key: place(f"data/{key}") for key in _buffers(views.values())}


def _member_place(file: _File, member: zipfile.ZipInfo) -> range:
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        raise CorruptFileError(
            f"{quote(member.filename)} is compressed or encrypted, which torch.save never does"
        )
    header = file.place(member.header_offset, _MEMBER_HEADER.size)
    magic, name_bytes, padding_bytes = _MEMBER_HEADER.unpack(file.bytes_at(header))
    # The member's own header is all that places its values, so check what can be checked of it.
    name = file.bytes_at(file.place(header.stop, name_bytes))
    if magic != _ZIP_MAGIC or name.decode("utf-8" if member.flag_bits & 0x800 else "cp437", "replace") != (
        member.orig_filename
    ):
        raise CorruptFileError(f"{quote(member.filename)} is not where its zip directory says")
    return file.place(header.stop + name_bytes + padding_bytes, member.file_size)


def _read_legacy(file: _File) -> tuple[dict[str, PickledTensor], _Places]:
    head = io.BytesIO(file.bytes_at(range(min(file.size, MAX_TABLE_BYTES))))
    match unpickle(head), unpickle(head), unpickle(head):
        case magic, version, {"little_endian": True} if (magic, version) == (_LEGACY_MAGIC, _LEGACY_VERSION):
            views, keys = views_of(unpickle(head)), unpickle(head)
        case _:
            raise CorruptFileError("it is of an unknown version, or not little-endian")
    buffers, places, end = _buffers(views.values()), {}, head.tell()
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise CorruptFileError("it lacks its list of storages")
    if len(keys) != len(buffers) or set(keys) != set(buffers):
        raise CorruptFileError("its list of storages is not that of its tensors")
    for buffer in map(buffers.__getitem__, keys):
        if int.from_bytes(file.bytes_at(file.place(end, 8)), "little") != buffer.length:
            raise CorruptFileError(f"storage {quote(buffer.key)} is not as long as its tensors say")
        places[buffer.key] = file.place(end + 8, buffer.length * TYPES[buffer.code][1])
        end = places[buffer.key].stop
    return views, places


def views_of(table: object) -> dict[str, PickledTensor]:
    if not isinstance(table, dict):
        raise CorruptFileError("it does not hold a table of tensors")
    for name, value in table.items():
        if not isinstance(value, PickledTensor):
            raise CorruptFileError(
                f"{quote(name)} is not a tensor, so it holds more than a model's `state_dict()`"
            )
    return table


def _buffers(views: Iterable[PickledTensor]) -> dict[str, PickledStorage]:
    buffers: dict[str, PickledStorage] = {}
    for view in views:
        if buffers.setdefault(view.buffer.key, view.buffer) != view.buffer:
            raise CorruptFileError(f"its tensors disagree about storage {quote(view.buffer.key)}")
    return buffers


def _locate(name: str, view: PickledTensor, places: _Places) -> TensorInfo:
    buffer, shape, strides = view.buffer, view.shape, view.strides
    place, (_, item_bytes) = places[buffer.key], TYPES[buffer.code]
    if len(place) != buffer.length * item_bytes:
        raise CorruptFileError(f"storage {quote(buffer.key)} is not as long as its tensors say")
    if (
        not len(shape) == len(strides) <= MAX_DIMENSIONS
        or not all(type(count) is int and 0 <= count < 2**56 for count in (view.start, *shape, *strides))
        or math.prod(filter(None, shape)) >= 2**56  # NumPy cannot represent that, even when it is empty
    ):
        raise CorruptFileError(f"tensor {quote(name)} has an impossible shape, offset or stride")
    # The second limit keeps a stride of 0 from making a small file ask for any amount of memory.
    if view.start + extent(shape, strides) > buffer.length or (count := math.prod(shape)) > buffer.length:
        raise CorruptFileError(f"tensor {quote(name)} does not fit in its storage")
    is_row_major = count == 0 or strides == tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    offset = place.start + view.start * item_bytes
    return TensorInfo(shape, buffer.code, offset, count * item_bytes, None if is_row_major else strides)
