"""Opening a model by name: small files first, and the weights only when they are asked for."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from corewise._checkpoints import gguf
from corewise._checkpoints.config import Config
from corewise._checkpoints.container import Container, checksum, is_container
from corewise._checkpoints.fields import Fields, quote
from corewise._checkpoints.folder import Folder
from corewise._checkpoints.generation import GenerationConfig
from corewise._checkpoints.hub import Snapshot, is_repo_id
from corewise._checkpoints.tensors import Tensors
from corewise._checkpoints.weight_files import WeightFiles
from corewise._errors import CorewiseError
from corewise._files import is_file, parse_json, read_json

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_TOKENIZER = "tokenizer.json"
_OLDER_TOKENIZER = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TEXT_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"

TOKENIZER_TENSOR = _TOKENIZER
RANDOM_WEIGHTS = "corewise-random-weights.json"

Source = Folder | Snapshot


class Checkpoint(ABC):
    """A supported model."""

    config: Config
    generation: GenerationConfig
    location: Path
    """The model's folder, its first GGUF file, or the file that it was saved as."""
    text: Path | Mapping[str, Any]
    """Where the tokenizer and the chat template are: in a folder, or in what was read from a file."""
    keeps_formats: bool
    """Whether `auto` runs the tensors as they are stored: those of a GGUF or of a quantized model."""
    fingerprint: str
    """Changes whenever the config or the weights can have changed, and costs no read of them."""

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.folder = source.folder
        self._source = source

    @property
    def origin(self) -> dict[str, str | None]:
        """Where it came from, in words that say nothing of this machine."""
        if isinstance(self._source, Snapshot):
            return {"source": self._source.repo_id, "revision": self._source.commit}
        return {"source": self.location.resolve().name, "revision": None}

    def text_fingerprint(self) -> str:
        """Covers a tokenizer and templates that are files of their own, which `fingerprint` does not."""
        return ""

    @abstractmethod
    def tensors(self) -> Tensors:
        """The weights, downloaded if need be, with their headers checked."""

    @contextmanager
    def _offering_to_discard(self) -> Iterator[None]:
        """The hub's client never fetches a file again that it already has, however damaged."""
        try:
            yield
        except CorewiseError as error:
            if isinstance(self._source, Folder):
                raise
            raise CorewiseError(
                f"{error} `hf cache rm model/{self._source.repo_id}` discards this copy."
            ) from None


class TransformersCheckpoint(Checkpoint):
    def __init__(self, name: str, source: Source, families: Collection[str]) -> None:
        super().__init__(name, source)
        self.location = self.text = source.folder
        self._tensors: Tensors | None = None

        if not source.has(_CONFIG):
            raise CorewiseError(
                f"{name} has no {_CONFIG}. Name a model in the transformers format, or a GGUF or saved file "
                f"as {name}:FILE; adapters are not supported."
            )
        config = self._read_fields(_CONFIG)
        self.config, self.config_json = Config.parse(config, families), config.members
        self._files = WeightFiles(name, source, config)
        self.keeps_formats = self._files.is_quantized
        generation = self._read_fields(_GENERATION) if source.has(_GENERATION) else Fields({}, name)
        self.generation = GenerationConfig.parse(generation, config, self.config.vocab_size)
        tokenizer = (_TOKENIZER,) if source.has(_TOKENIZER) else _OLDER_TOKENIZER
        self._text_files = [file for file in (*tokenizer, *_TEXT_FILES) if source.has(file)]
        source.fetch(self._text_files)
        self.fingerprint = _digest(config.members, self._files.identify())

    def text_fingerprint(self) -> str:
        templates = sorted(self.folder.glob(_MORE_TEMPLATES))
        paths = [*(self.folder / file for file in self._text_files), *templates]
        return _digest([(path.name, checksum(path.read_bytes())) for path in paths if is_file(path)])

    def tensors(self) -> Tensors:
        if self._tensors is None:
            self._source.fetch(self._files.names)
            with self._offering_to_discard():
                self._tensors = self._files.open()
        return self._tensors

    def _read_fields(self, file: str) -> Fields:
        self._source.fetch([file])
        return Fields(read_json(self.folder / file), f"{self.name.rstrip('/')}/{file}")


class _GgufCheckpoint(Checkpoint):
    """Its config is inside it, so it is downloaded at once."""

    def __init__(self, name: str, source: Source, file: str, families: Collection[str]) -> None:
        super().__init__(name, source)
        parts = gguf.parts_of(file)
        self.fingerprint = _digest(parts, source.identify(parts))
        with self._offering_to_discard():
            self._model = model = gguf.Gguf(name, [source.folder / part for part in parts])
        self.location, self.text, self.keeps_formats = source.folder / parts[0], model.metadata, True
        self.config = Config.parse(model.config, families)
        self.generation = GenerationConfig.parse(model.generation, model.config, self.config.vocab_size)

    def tensors(self) -> Tensors:
        return self._model.tensors


class SavedCheckpoint(Checkpoint):
    """A file from `corewise quantize`. Its weights are packed already, and `container` holds them."""

    def __init__(self, name: str, source: Source, file: str, families: Collection[str]) -> None:
        super().__init__(name, source)
        self.location, self.keeps_formats = source.folder / file, True
        self._sections: dict[str, Fields] = {}
        with self._offering_to_discard():
            self.container = Container(self.location)
            self.text = {
                "name": name,
                "settings": self.fields("text").members,
                "tokenizer": self._tokenizer(),
            }
        config = self.fields("config")
        self.config = Config.parse(config, families)
        self.generation = GenerationConfig.parse(
            self.fields("generation_config"), config, self.config.vocab_size
        )
        self.recipe = self.fields("origin").text("recipe")
        self.fingerprint = self.container.identity

    def fields(self, section: str) -> Fields:
        """One of the JSON objects in its metadata."""
        if section not in self._sections:
            if (text := self.container.metadata.get(section)) is None:
                raise CorewiseError(
                    f"{self.name} has no {section}, so it is not a whole model. "
                    "Name a file that `corewise quantize` wrote."
                )
            where = f"The {section} of {self.name}"
            self._sections[section] = Fields(parse_json(text, where), where)
        return self._sections[section]

    def tensors(self) -> Tensors:
        raise CorewiseError(
            f"{self.name} holds only converted weights. Name the model that it was made from."
        )

    def _tokenizer(self) -> bytes:
        if TOKENIZER_TENSOR not in self.container.tensors:
            raise self.container.damaged("it has no tokenizer")
        data = self.container.read_bytes(TOKENIZER_TENSOR)
        if checksum(data) != self.fields("text").get("tokenizer_checksum"):
            raise self.container.damaged("its tokenizer does not match its checksum")
        return data


class RandomCheckpoint(Checkpoint):
    """A folder that `corewise bench` made, with a tokenizer and a config. Its weights are made up."""

    def __init__(self, name: str, source: Folder, families: Collection[str]) -> None:
        config = Fields(read_json(source.folder / RANDOM_WEIGHTS), name)
        super().__init__(name, source)
        self.location = self.text = source.folder
        self.config = Config.parse(config, tuple(families))  # its members have their standard names already
        self.generation = GenerationConfig(frozenset(), {})
        self.keeps_formats, self.fingerprint = False, _digest(config.members)

    def tensors(self) -> Tensors:
        raise CorewiseError(f"{self.name} has random weights, which are only for timing.")


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, families: Collection[str]
) -> Checkpoint:
    """Opens a folder, a hub id, a GGUF or a saved file, whose `model_type` must be one of `families`.

    `PLACE:CHOICE` picks a saved file or one of the GGUFs in a folder or on the hub. What is on disk wins over
    a hub id of the same name, and a path object is never a hub id.
    """
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise CorewiseError(
            f"The model must be a folder, or a hub id in the form owner/name, or a file, not {name!r}."
        )
    source, file = _locate(name, revision, may_be_hub_id=isinstance(model, str))
    if revision is not None and isinstance(source, Folder):
        raise CorewiseError(f"{name} is on disk, and only hub models have revisions. Leave out the revision.")
    if file:
        source.fetch(gguf.parts_of(file))
        if is_container(source.folder / file):
            return SavedCheckpoint(name, source, file, families)
        if not gguf.is_gguf(source.folder / file):
            raise CorewiseError(
                f"{name} is neither a GGUF nor an intact file from `corewise quantize`. "
                "For a model in the transformers format, leave out the file's name."
            )
        return _GgufCheckpoint(name, source, file, families)
    if isinstance(source, Folder) and source.has(RANDOM_WEIGHTS):
        return RandomCheckpoint(name, source, families)
    try:
        return TransformersCheckpoint(name, source, families)
    except CorewiseError:
        if not (models := _only_ggufs(source)):
            raise
    raise CorewiseError(f"{name} has its weights only as GGUF files. {gguf.offer(name, models)}")


def _locate(name: str, revision: str | None, *, may_be_hub_id: bool) -> tuple[Source, str | None]:
    """Where a model is, and its file there if it is a GGUF or a saved one."""
    path = _expanded(name)
    if _is_folder(path):
        return Folder(path), None
    place, _, choice = name.rpartition(":")
    if place and not is_file(path):
        if _is_folder(_expanded(place)):
            folder = Folder(_expanded(place))
            return folder, _choose(place, folder.files(), choice)
        if may_be_hub_id and "/" in place and is_repo_id(place):
            snapshot = Snapshot(place, revision)
            fetched = snapshot.fetched_files()  # which needs no network
            is_fetched = choice in fetched or len(gguf.matching(fetched, choice)) == 1
            return snapshot, _choose(place, fetched if is_fetched else snapshot.files(), choice)
    if is_container(path) or gguf.is_gguf(path):
        if not is_file(path):
            raise CorewiseError(f"There is no file {path}. Name a GGUF by its path, or as owner/name:FILE.")
        return Folder(path.parent), path.name
    if may_be_hub_id and not is_file(path) and path.suffix != ".safetensors" and is_repo_id(name):
        return Snapshot(name, revision), None
    return Folder(path), None


def _choose(place: str, files: list[str], choice: str) -> str:
    """A saved file goes by its whole name. It may have any suffix, so no list of them can be offered."""
    if choice in files and not gguf.matching(files, choice):
        return choice
    if not gguf.models_among(files):
        raise CorewiseError(
            f"{place} has no GGUF files, and no file {quote(choice)}. Correct that or leave it out."
        )
    return gguf.choose(place, files, choice)


def _only_ggufs(source: Source) -> list[str]:
    """The GGUF models of a place that has no other weights. Many such repositories keep a config.json."""
    with suppress(CorewiseError):
        files = source.files()
        if not any(file.endswith((".safetensors", ".bin")) for file in files):
            return gguf.models_among(files)
    return []


# Unlike pathlib's, these two do not raise on an unknown user or an over-long name.
def _expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
