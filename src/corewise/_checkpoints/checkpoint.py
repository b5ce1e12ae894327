"""Opening a model by name: small files first, and the weights only when they are asked for."""

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from corewise._checkpoints.config import Config
from corewise._checkpoints.fields import Fields
from corewise._checkpoints.folder import Folder
from corewise._checkpoints.generation import GenerationConfig
from corewise._checkpoints.hub import Snapshot, is_repo_id
from corewise._checkpoints.tensors import Tensors, read_index
from corewise._errors import CorewiseError
from corewise._files import is_file, read_json

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

Source = Folder | Snapshot


class Checkpoint:
    """A supported model whose small files are in `folder`.

    `fingerprint` changes whenever the config or the weights can have changed, and costs no read of them.
    """

    def __init__(self, name: str, source: Source, families: Collection[str]) -> None:
        self.name = name
        self.folder = source.folder
        self.text = source.folder
        """Where the tokenizer and the chat template are."""
        self.keeps_formats = False
        """Whether `auto` runs the tensors as they are stored: those of a GGUF or of a quantized model."""
        self._source = source
        self._tensors: Tensors | None = None

        if not source.has(_CONFIG):
            raise CorewiseError(
                f"{name} has no {_CONFIG}. Name a model in the transformers format, with safetensors "
                "weights; GGUF files and adapters are not supported yet."
            )
        config = self._read_fields(_CONFIG)
        self.config = Config.parse(config, families)
        self._index = self._find_weights()
        self._shards = sorted(set(self._index.values())) if self._index else [_WEIGHTS]
        generation = self._read_fields(_GENERATION) if source.has(_GENERATION) else Fields({}, name)
        self.generation = GenerationConfig.parse(generation, config, self.config.vocab_size)
        source.fetch([file for file in _TEXT_FILES if source.has(file)])
        identity = json.dumps([config.members, source.identify(self._shards)], sort_keys=True)
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def tensors(self) -> Tensors:
        """The weights, downloaded if need be, with their headers checked."""
        if self._tensors is None:
            self._source.fetch(self._shards)
            try:
                self._tensors = Tensors(self.name, [self.folder / file for file in self._shards], self._index)
            except CorewiseError as error:
                if isinstance(self._source, Folder):
                    raise
                raise CorewiseError(f"{error} `hf cache rm model/{self.name}` discards this copy.") from None
        return self._tensors

    def _read_fields(self, file: str) -> Fields:
        self._source.fetch([file])
        return Fields(read_json(self.folder / file), f"{self.name.rstrip('/')}/{file}")

    def _find_weights(self) -> dict[str, str] | None:
        """The shard index, or None for a single file, which wins if there are both, as in transformers."""
        if self._source.has(_WEIGHTS):
            return None
        if self._source.has(_INDEX):
            self._source.fetch([_INDEX])
            return read_index(self.folder / _INDEX)
        if self._source.has("pytorch_model.bin") or self._source.has("pytorch_model.bin.index.json"):
            raise CorewiseError(
                f"{self.name} has its weights only as pytorch_model.bin, which is not supported yet. "
                "Use a safetensors copy; transformers' `save_pretrained` writes one."
            )
        raise CorewiseError(f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Fetch its weights.")


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, families: Collection[str]
) -> Checkpoint:
    """Opens a folder or a hub id, and refuses it unless its `model_type` is one of `families`.

    A folder wins over a hub id of the same name, and a path object is never a hub id.
    """
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise CorewiseError(f"The model must be a folder, or a hub id in the form owner/name, not {name!r}.")
    # Unlike pathlib's, these two functions do not raise on an unknown user or an over-long name.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112

    if not is_folder and path.suffix.lower() == ".gguf":
        raise CorewiseError(
            f"{name}: GGUF files are not supported yet. Use the model's safetensors original."
        )
    is_path = is_folder or is_file(path) or not isinstance(model, str) or path.suffix == ".safetensors"
    if not is_path and is_repo_id(name):
        return Checkpoint(name, Snapshot(name, revision), families)
    folder = Folder(path)
    if revision is not None:
        raise CorewiseError(
            f"{name} is a folder, and only hub models have revisions. Leave out the revision."
        )
    return Checkpoint(name, folder, families)
