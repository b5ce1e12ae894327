"""A checkpoint's tensors by name, from one safetensors file or from shards."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.fields import Fields, quote
from corewise._checkpoints.safetensors import TensorInfo, read_header
from corewise._errors import CorewiseError
from corewise._files import open_regular, read_json

_WEIGHT_TYPES = ("F32", "F16", "BF16")
_SHARD_NAME = re.compile(r"\w[\w.+ -]{0,200}\.safetensors")  # no separator or drive: it stays in the folder


def read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded checkpoint."""
    index = Fields(read_json(path, unique_keys=True), str(path))
    if not (shards := index.table("weight_map")):
        raise index.invalid("weight_map", "a table from tensor names to files")
    for shard in shards.values():
        if not isinstance(shard, str) or not _SHARD_NAME.fullmatch(shard):
            raise CorewiseError(
                f"{path} names the shard {quote(shard)}, but shards must be .safetensors files beside it."
            )
    return shards


@dataclass(frozen=True)
class Stamp:
    """What changes when a file is rewritten or replaced."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


class Tensors(Mapping[str, TensorInfo]):
    """Headers are read at once, values on request. No file stays open, and any thread may read."""

    def __init__(self, name: str, paths: Sequence[Path], index: Mapping[str, str] | None = None) -> None:
        self._name = name
        self._infos: dict[str, TensorInfo] = {}
        self._paths: dict[str, Path] = {}
        self._stamps = {path: Stamp.of(stat_weights(path)) for path in paths}
        for path in paths:
            for key, info in read_header(path).tensors.items():
                if key in self._infos:
                    raise self._inconsistent(f"{quote(key)} is in {self._paths[key].name} and {path.name}")
                self._infos[key], self._paths[key] = info, path
        # A tensor that the index omits is left to `check`, like any other that nobody asked for.
        for key, shard in (index or {}).items():
            if key not in self._paths or self._paths[key].name != shard:
                raise self._inconsistent(f"its index puts {quote(key)} in {shard}, which does not hold it")

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def check(self, expected: Mapping[str, tuple[int, ...]], *, ignorable: Callable[[str], bool]) -> None:
        """Raises unless these are float tensors of the `expected` shapes, and ignorable ones besides."""
        if missing := [name for name in expected if name not in self]:
            raise self._inconsistent(f"it lacks {_some(missing)}")
        for name, shape in expected.items():
            info = self[name]
            if info.code not in _WEIGHT_TYPES:
                raise CorewiseError(
                    f"{self._name} stores {quote(name)} as {info.code}, not as one of "
                    f"{', '.join(_WEIGHT_TYPES)}. Use the model's original, unquantized weights."
                )
            if info.shape != shape:
                raise self._inconsistent(
                    f"{quote(name)} has the shape {list(info.shape)}, but its config implies {list(shape)}"
                )
        if unexplained := [name for name in self if name not in expected and not ignorable(name)]:
            raise self._inconsistent(f"its config has no place for {_some(unexplained)}")

    def read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        """A tensor, or consecutive rows of it, as a new C-contiguous array of the stored type.

        A copy rather than a memory map: converted layers do not stay resident, and a file that is cut
        meanwhile is an error instead of SIGBUS.
        """
        info, path = self._infos[name], self._paths[name]
        shape, offset = info.shape, info.offset
        if rows is not None:
            span = range(shape[0])[rows]
            assert span.step == 1, "rows must be consecutive"
            offset += span.start * info.nbytes // max(shape[0], 1)
            shape = (len(span), *shape[1:])
        array = np.empty(shape, info.dtype)
        unfilled = array.reshape(-1).view(np.uint8).data
        try:
            with open_regular(path) as file:
                file.seek(offset)
                while unfilled and (count := file.readinto(unfilled)):  # one call returns at most 2 GB
                    unfilled = unfilled[count:]
                stamp = Stamp.of(os.fstat(file.fileno()))
        except OSError as error:
            raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None
        if unfilled or stamp != self._stamps[path]:
            raise CorewiseError(f"{path} changed while it was being read. Load the model again.")
        return array

    def _inconsistent(self, reason: str) -> CorewiseError:
        return CorewiseError(
            f"{self._name} is inconsistent: {reason}. Check that all of its files come from one model."
        )


def stat_weights(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise CorewiseError(
            f"Cannot read the weights in {path}: {error.strerror}. Fetch them again."
        ) from None


def _some(names: Sequence[str]) -> str:
    return f"the tensor {quote(names[0])}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
