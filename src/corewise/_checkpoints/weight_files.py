"""Finds the weights of a model in the transformers format, and how they are quantized, before any download.

    files = WeightFiles(name, source, config)  # fetches small files only; refuses what cannot run
    files.is_quantized                         # whether `auto` should keep the stored formats
    files.identify()                           # for the fingerprint, beside the config
    source.fetch(files.names)
    tensors = files.open()
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from corewise._checkpoints.fields import Fields
from corewise._checkpoints.shards import Shards, read_index
from corewise._checkpoints.tensors import Tensors
from corewise._errors import CorewiseError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Source(Protocol):
    folder: Path

    def has(self, name: str) -> bool: ...
    def fetch(self, names: Sequence[str]) -> None: ...
    def identify(self, names: Sequence[str]) -> str: ...


class WeightFiles:
    def __init__(self, model: str, source: Source, config: Fields) -> None:
        """`config` is the whole of config.json."""
        self._model, self._source = model, source
        for key in ("quantization_config", "compression_config", "quantization"):
            if config.get(key):
                raise config.unsupported(key, "this quantization")
        self.is_quantized = False
        self._index = self._find()
        self.names = sorted(set(self._index.values())) if self._index else [_WEIGHTS]

    def identify(self) -> str:
        """Text that changes whenever the weights can have changed."""
        return self._source.identify(self.names)

    def open(self) -> Tensors:
        """Reads and checks the headers, once `names` have been fetched."""
        return Shards(self._model, [self._source.folder / name for name in self.names], self._index)

    def _find(self) -> dict[str, str] | None:
        if self._source.has(_WEIGHTS):
            return None
        if self._source.has(_INDEX):
            self._source.fetch([_INDEX])
            return read_index(self._source.folder / _INDEX)
        if self._source.has("pytorch_model.bin"):
            raise CorewiseError(f"{self._model} has its weights only as pytorch_model.bin.")
        raise CorewiseError(f"{self._model} has neither {_WEIGHTS} nor {_INDEX}. Fetch its weights.")
