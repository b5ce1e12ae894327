"""Finds the weights of a model in the transformers format, and how they are quantized, before any download.

Making a `WeightFiles` fetches only small files, and refuses what cannot run. `open` adds the headers.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from corewise._checkpoints.packed import (
    PackedTensors,
    Quantization,
    declared_quantization,
    parse_quantization,
)
from corewise._checkpoints.shards import FILE_NAME, RemoteShards, Shards, read_index
from corewise._checkpoints.source import Download, Source
from corewise._checkpoints.tensors import Tensors
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._files import read_json

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal|connector)\w*\.")
_INDEX = ".index.json"
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
"""AutoGPTQ's, AutoAWQ's and ModelOpt's."""


class WeightFiles:
    def __init__(self, model: str, source: Source, config: ConfigReader, *, for_tower: bool = False) -> None:
        """`config` is the whole of config.json. Of several shards, it takes the decoder's or the tower's."""
        self._model, self._source = model, source
        self._has_conv1d = config.get("model_type") == "gpt2"
        self.quantization = declared_quantization(config)
        entry = self._first_of(_USUAL_NAMES)
        if entry is None or self.quantization is None:
            settings = self._read_settings()
            if settings is not None:
                self.quantization = self.quantization or parse_quantization(settings)
            if self.quantization:
                entry = entry or self._first_of(_autogptq_names(self.quantization, settings))
        if entry is None:
            raise CorewiseError(f"{model} has neither {' nor '.join(_USUAL_NAMES)}. Fetch its weights.")
        self.index = read_index(self._fetched(entry)) if entry.endswith(_INDEX) else None
        if self.index and "text_config" in config:
            self.index = _shards_of(self.index, for_tower)
        self.names = sorted(set(self.index.values())) if self.index else [entry]
        self.download = Download(source, self.names, lambda paths: Shards(model, paths, self.index))

    def identify(self) -> str:
        """Text that changes whenever the weights can have changed, or what they mean."""
        return f"{self._source.identify(self.names)} {self.quantization}"

    def open(self) -> Tensors:
        """Reads and checks the headers. Files on the hub are downloaded when a value is first read."""
        shards: Shards
        if self.download.is_pending:
            shards = RemoteShards(self._model, self.download.peek(), self.index, self.download)
        else:
            shards = self.download()
        if self.quantization:
            return PackedTensors(shards, self.quantization, has_conv1d=self._has_conv1d)
        if any(name.endswith(".qweight") for name in shards):
            raise CorewiseError(
                f"{self._model} has quantized weights, but neither a quantization_config in its config.json "
                f"nor a {' or '.join(_SETTINGS_FILES)} that says how. Fetch all of its files."
            )
        return shards

    def _first_of(self, names: Iterable[str]) -> str | None:
        """A single file wins over an index of shards, as in transformers."""
        candidates = (name + suffix for name in names for suffix in ("", _INDEX))
        return next(filter(self._source.has, candidates), None)

    def _read_settings(self) -> ConfigReader | None:
        for name in _SETTINGS_FILES:
            if self._source.has(name):
                return ConfigReader(read_json(self._fetched(name)), f"{self._model.rstrip('/')}/{name}")
        return None

    def _fetched(self, name: str) -> Path:
        self._source.fetch([name])
        return self._source.folder / name


def _shards_of(index: dict[str, str], tower: bool) -> dict[str, str]:
    """Leaves out the shards that hold nothing of a multimodal model's towers, or nothing else."""
    needed = {shard for name, shard in index.items() if bool(_TOWER.match(name)) == tower}
    return {name: shard for name, shard in index.items() if shard in needed} or index


def _autogptq_names(quantization: Quantization, settings: ConfigReader | None) -> Iterator[str]:
    stems = [f"gptq_model-{quantization.bits}bit{end}" for end in (f"-{quantization.group_size}g", "")]
    if settings is not None and (stem := settings.text("model_file_base_name", "")):
        if not FILE_NAME.fullmatch(stem):
            raise settings.invalid("model_file_base_name", "the name of a file beside it")
        stems.insert(0, stem)
    return (stem + suffix for suffix in (".safetensors", ".bin") for stem in stems)
