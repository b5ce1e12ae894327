"""Plain arrays by name, from safetensors or PyTorch files: one, or shards."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from corewise._checkpoints import remote
from corewise._checkpoints.pytorch import read_state_dict
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.safetensors import read_header
from corewise._checkpoints.tensors import StampedFile, StoredFormat, TensorInfo, Tensors, consecutive, extent
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError
from corewise._files import read_json

_FLOATS = {"F32": StoredFormat("F32"), "F16": StoredFormat("F16"), "BF16": StoredFormat("BF16")}
FILE_NAME = re.compile(r"\w[\w.+ -]{0,200}")  # no separator or drive: it stays in the folder


def read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded checkpoint."""
    index = ConfigReader(read_json(path, unique_keys=True), str(path))
    if not (shards := index.table("weight_map")):
        raise index.invalid("weight_map", "a table from tensor names to files")
    suffix = Path(path.name.removesuffix(".index.json")).suffix
    for shard in shards.values():
        if not isinstance(shard, str) or not FILE_NAME.fullmatch(shard) or not shard.endswith(suffix):
            raise CorewiseError(
                f"{path} names the shard {quote(shard)}, but shards must be {suffix} files beside it."
            )
    return shards


class Shards(Tensors):
    def __init__(
        self, model: str, files: Sequence[Path | RemoteFile], index: Mapping[str, str] | None = None
    ) -> None:
        self._infos: dict[str, TensorInfo] = {}
        self._files: dict[str, StampedFile | RemoteFile] = {}
        super().__init__(model, self._infos)
        for file in [StampedFile(file) if isinstance(file, Path) else file for file in files]:
            for name, info in self._list_tensors(file).items():
                if other := self._files.get(name):
                    raise self.inconsistent(f"{quote(name)} is in {other.path.name} and {file.path.name}")
                self._infos[name], self._files[name] = info, file
        # A tensor that the index omits is left to `check`, like any other that nobody asked for.
        for name, shard in (index or {}).items():
            if name not in self._files or self._files[name].path.name != shard:
                raise self.inconsistent(f"its index puts {quote(name)} in {shard}, which does not hold it")

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def storage(self, name: str) -> StoredFormat:
        if (code := self[name].code) not in _FLOATS:
            raise CorewiseError(
                f"{self.model} stores {quote(name)} as {code}, not as one of {', '.join(_FLOATS)}. "
                "Use the model's original, unquantized weights."
            )
        return _FLOATS[code]

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        info, file = self[name], self._files[name]
        if not info.shape:
            return file.read(info.offset, (), info.dtype)
        span = consecutive(rows, info.shape[0])
        shape = (len(span), *info.shape[1:])
        if info.strides is None:
            return file.read(
                info.offset + span.start * info.nbytes // (info.shape[0] or 1), shape, info.dtype
            )
        strides = [stride * info.dtype.itemsize for stride in info.strides]
        items = file.read(info.offset + span.start * strides[0], [extent(shape, info.strides)], info.dtype)
        bits = items.view(f"u{items.itemsize}")  # `as_strided` knows only NumPy's own types
        return as_strided(bits, shape, strides).copy().view(info.dtype)

    def require(self, name: str, codes: Sequence[str], shape: Sequence[int | None]) -> tuple[int, ...]:
        """The shape of a tensor that must be of such a type and shape. None stands for any length but 0."""
        if name not in self:
            raise self.inconsistent(f"it lacks the tensor {quote(name)}")
        info = self[name]
        fits = len(info.shape) == len(shape) and all(
            length and wanted in (None, length) for length, wanted in zip(info.shape, shape, strict=True)
        )
        if info.code not in codes or not fits:
            lengths = ", ".join(str(length or "any") for length in shape)
            raise self.inconsistent(
                f"{quote(name)} is {info.code} {list(info.shape)}, not {' or '.join(codes)} [{lengths}]"
            )
        return info.shape

    def not_finite(self, name: str) -> CorewiseError:
        return CorewiseError(
            f"{self.model} is damaged: {quote(name)} holds NaN or infinite values. Fetch it again."
        )

    def _list_tensors(self, file: StampedFile | RemoteFile) -> Mapping[str, TensorInfo]:
        return read_state_dict(file.path) if file.path.suffix == ".bin" else read_header(file.path).tensors


class RemoteShards(Shards):
    """Some are still on the hub, and only their headers are known. The first read downloads them."""

    def __init__(
        self,
        model: str,
        files: Sequence[Path | RemoteFile],
        index: Mapping[str, str] | None,
        download: Callable[[], Shards],
    ) -> None:
        self._download = download
        super().__init__(model, files, index)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._download().read(name, rows)

    def _list_tensors(self, file: StampedFile | RemoteFile) -> Mapping[str, TensorInfo]:
        if isinstance(file, StampedFile):
            return super()._list_tensors(file)
        if file.path.suffix != ".bin":
            return remote.read_header(file).tensors
        if (infos := remote.read_state_dict(file)) is not None:
            return infos
        whole = self._download()
        return {name: whole[name] for name in whole if whole._files[name].path.name == file.path.name}
