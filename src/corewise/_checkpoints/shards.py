"""Plain arrays by name, from one file or from shards."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from corewise._checkpoints.fields import Fields, quote
from corewise._checkpoints.quantized import Storage
from corewise._checkpoints.safetensors import TensorInfo, read_header
from corewise._checkpoints.tensors import StampedFile, Tensors, consecutive
from corewise._errors import CorewiseError
from corewise._files import read_json

_FLOATS = {"F32": Storage("F32"), "F16": Storage("F16"), "BF16": Storage("BF16")}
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


class Shards(Tensors):
    def __init__(self, model: str, paths: Sequence[Path], index: Mapping[str, str] | None = None) -> None:
        self._infos: dict[str, TensorInfo] = {}
        self._files: dict[str, StampedFile] = {}
        super().__init__(model, self._infos)
        for file in [StampedFile(path) for path in paths]:
            for name, info in read_header(file.path).tensors.items():
                if other := self._files.get(name):
                    raise self.inconsistent(f"{quote(name)} is in {other.path.name} and {file.path.name}")
                self._infos[name], self._files[name] = info, file
        # A tensor that the index omits is left to `check`, like any other that nobody asked for.
        for name, shard in (index or {}).items():
            if name not in self._files or self._files[name].path.name != shard:
                raise self.inconsistent(f"its index puts {quote(name)} in {shard}, which does not hold it")

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def storage(self, name: str) -> Storage:
        if (code := self[name].code) not in _FLOATS:
            raise CorewiseError(
                f"{self.model} stores {quote(name)} as {code}, not as one of {', '.join(_FLOATS)}. "
                "Use the model's original, unquantized weights."
            )
        return _FLOATS[code]

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        info = self[name]
        shape, offset = info.shape, info.offset
        if shape:
            span = consecutive(rows, shape[0])
            offset += span.start * info.nbytes // max(shape[0], 1)
            shape = (len(span), *shape[1:])
        return self._files[name].read(offset, shape, info.dtype)
