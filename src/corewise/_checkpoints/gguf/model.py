"""A GGUF model: the config and the tensors that its files hold."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import companions
from corewise._checkpoints.config import unsupported_architecture
from corewise._checkpoints.gguf.architectures import ARCHITECTURES, encoders
from corewise._checkpoints.gguf.header import read_header
from corewise._checkpoints.gguf.hparams import GgufHparams, plain
from corewise._checkpoints.gguf.tensors import GgufTensors
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat, Tensors
from corewise._checks import ConfigReader

_NOT_MODELS = {"imatrix": companions.IMATRIX, "mmproj": companions.PROJECTOR, "adapter": companions.ADAPTER}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class Gguf:
    """`config` and `generation` stand for config.json and generation_config.json."""

    def __init__(self, name: str, files: Sequence[Path | RemoteFile]) -> None:
        header = read_header(files)
        self.metadata: Mapping[str, Any] = header.metadata
        general = ConfigReader({key: plain(value) for key, value in header.metadata.items()}, name)
        architecture = _architecture(general, header.tensors)
        hparams = GgufHparams.of(header, f"{architecture}.", name)
        mapping = (ARCHITECTURES | encoders.ENCODERS)[architecture](hparams)
        mapping = mapping if architecture in encoders.ENCODERS else encoders.pooled(hparams, mapping)
        self.tensors = GgufTensors(hparams, mapping)
        hparams.refuse_unread()
        self.config = ConfigReader(mapping.config, name)
        self.generation = ConfigReader(_generation(general, header.metadata), name)


class RemoteTensors(Tensors):
    """Those of a GGUF that is still on the hub. The first read downloads it."""

    def __init__(self, headers: Tensors, download: Callable[[], Gguf]) -> None:
        super().__init__(headers.model, headers)
        self._headers, self._download = headers, download

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._download().tensors.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._headers.storage(name)


def _generation(general: ConfigReader, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The converter keeps only some end tokens. The tokenizer finds a model's others by their text."""
    sampling = {theirs: general.get(f"general.sampling.{ours}") for theirs, ours in _SAMPLING.items()}
    ends = [general.get(f"tokenizer.ggml.{kind}_token_id", -1) for kind in ("eos", "eot")]
    suppressed = np.asarray(metadata.get("tokenizer.ggml.suppress_tokens", [])).tolist()
    return sampling | {"eos_token_id": ends, "suppress_tokens": suppressed}


def _architecture(general: ConfigReader, tensors: Collection[str]) -> str:
    if kind := _companion(general, tensors):
        raise companions.not_a_model(general.source, kind)
    general.require("general.type", "model", "files that are not whole models")
    if (architecture := general.text("general.architecture")) not in (
        known := ARCHITECTURES | encoders.ENCODERS
    ):
        raise unsupported_architecture(general.source, architecture, known)
    return architecture


def _companion(general: ConfigReader, tensors: Collection[str]) -> str | None:
    """What the file is, if it only accompanies a model. An MTP head has its model's architecture."""
    architecture = general.text("general.architecture", "")
    if architecture == "clip":
        return companions.PROJECTOR
    if any("nextn." in name for name in tensors) and not any(name.startswith("blk.0.") for name in tensors):
        return companions.DRAFT_HEAD
    return _NOT_MODELS.get(general.text("general.type", "")) or companions.by_architecture([architecture])
