"""Opening a model by name: small files and headers first, and the weights only when a value is read."""

import glob
import hashlib
import json
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from corewise._checkpoints import companions, gguf, remote
from corewise._checkpoints.adapter import Adapter
from corewise._checkpoints.config import GenerationConfig, PretrainedConfig, share_with_text_config
from corewise._checkpoints.container import VERSION, Container, checksum
from corewise._checkpoints.gguf.model import Gguf, RemoteTensors
from corewise._checkpoints.gguf.projector import open_projector
from corewise._checkpoints.kinds import CHAT, ModelKind, kind_of_folder, kind_of_gguf, require_kind
from corewise._checkpoints.locate import locate
from corewise._checkpoints.ollama_store import projector_blob
from corewise._checkpoints.packed import Quantization
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.safetensors import SafetensorsHeader
from corewise._checkpoints.source import Download, LocalFolder, Source, offering_to_discard
from corewise._checkpoints.tensors import Tensors, changed
from corewise._checkpoints.towers import TowerFiles, TowerTensors
from corewise._checkpoints.weight_files import WeightFiles
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError
from corewise._files import is_file, parse_json, read_json

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_TOKENIZER = "tokenizer.json"
_OLDER_TOKENIZER = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json")
_TEKKEN = "tekken.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR, _PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_PROCESSOR_TEMPLATES = ("chat_template.json", _PROCESSOR)
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"

TOKENIZER_TENSOR = _TOKENIZER
RANDOM_WEIGHTS = "corewise-random-weights.json"


class Checkpoint(ABC):
    """A supported model."""

    config: PretrainedConfig
    generation: GenerationConfig
    text: Path | Mapping[str, Any]
    """Where the tokenizer and the chat template are: in a folder, or in what was read from a file."""
    keeps_formats: bool
    """Whether `auto` runs the tensors as they are stored: those of a GGUF or of a quantized model."""
    kind: ModelKind = "chat"
    quantization: Quantization | None = None
    """What its config, or a file beside it, declares."""
    least_bits = 0
    """If the exact size of its weights depends on their values: the fewest bits that a weight can take."""
    fingerprint: str
    """Changes whenever the config or the weights can have changed, and costs no read of them."""
    gguf: Gguf | None = None
    adapter: Adapter | None = None
    """One that conversion merges in. `tensors` are still those of `base`, the same model without it."""
    base: "Checkpoint | None" = None

    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.folder = source.folder
        self.source = source

    @property
    def is_original(self) -> bool:
        """Whether it is unquantized or in FP8, and so may be quantized and be its own reference."""
        return self.quantization.is_fp8 if self.quantization else not self.keeps_formats

    @property
    def location(self) -> Path:
        """The model's folder, its first GGUF file, or the file that it was saved as."""
        return self.folder

    @property
    def origin(self) -> dict[str, str | None]:
        """The source and revision for a saved file's metadata, with no local path in them."""
        if not isinstance(self.source, LocalFolder):
            return {"source": self.source.repo_id, "revision": self.source.commit}
        return {"source": self.location.resolve().name, "revision": None}

    def text_fingerprint(self) -> str:
        """Covers a tokenizer and templates that are files of their own, which `fingerprint` does not."""
        return ""

    def tensor_names(self) -> Collection[str]:
        """The names of the stored tensors, from an index or from headers, with no download of weights."""
        return self.tensors()

    @property
    def has_tower(self) -> bool:
        """Whether it comes with a vision tower, by its config or the names of the files beside it."""
        return False

    def tower(self) -> TowerFiles:
        """Only if it `has_tower`. This reads small files and headers."""
        raise NotImplementedError

    @abstractmethod
    def tensors(self) -> Tensors:
        """The weights, with their headers checked. Reading a value downloads them if need be."""

    @abstractmethod
    def download(self) -> None:
        """Fetches the weights now."""


class TransformersCheckpoint(Checkpoint):
    def __init__(
        self, name: str, source: Source, families: Collection[str], kinds: Collection[ModelKind] = CHAT
    ) -> None:
        super().__init__(name, source)
        self.text = source.folder
        self._tensors: Tensors | None = None

        if not source.has(_CONFIG):
            raise CorewiseError(
                f"{name} has no {_CONFIG}. Name a model in the transformers format, or a GGUF or saved file "
                f"as {name}:FILE. An adapter goes beside its base model, as lora."
            )
        config = self._read_fields(_CONFIG)
        self.kind, self.config_json = kind_of_folder(name, source, config), config.members
        require_kind(name, self.kind, kinds)
        self.config = PretrainedConfig.parse(config, families, may_classify=self.kind != "chat")
        self._files = WeightFiles(name, source, share_with_text_config(config))
        self.quantization = quantization = self._files.quantization
        self.keeps_formats = quantization is not None
        if quantization:
            self.least_bits = quantization.least_bits
        generation = self._read_fields(_GENERATION) if source.has(_GENERATION) else ConfigReader({}, name)
        self.generation = GenerationConfig.parse(generation, config, self.config.vocab_size)
        self._text_files = self._fetch_text_files()
        self.fingerprint = _digest(config.members, self._files.identify())
        if not self._files.download.is_pending:  # converted weights may be cached, and these never opened
            source.adopt()

    def text_fingerprint(self) -> str:
        files = (file for file in self._text_files if is_file(self.folder / file))
        return _digest([(file, checksum((self.folder / file).read_bytes())) for file in files])

    def tensor_names(self) -> Collection[str]:
        return self._files.index or self.tensors()

    @property
    def has_tower(self) -> bool:
        return bool(self.config_json.get("vision_config")) and any(
            map(self.source.has, (_PROCESSOR, _PREPROCESSOR))
        )

    def tower(self) -> TowerFiles:
        config = ConfigReader(self.config_json, f"{self.name.rstrip('/')}/{_CONFIG}")
        files = WeightFiles(self.name, self.source, share_with_text_config(config), for_tower=True)
        # transformers 5 keeps the image processor's settings within the processor's.
        whole = self._read_fields(_PROCESSOR) if self.source.has(_PROCESSOR) else ConfigReader({}, self.name)
        if not (preprocessor := whole.section("image_processor")).members:
            if not self.source.has(_PREPROCESSOR):
                raise CorewiseError(f"{self.name} has no {_PREPROCESSOR}, which images need. Fetch it.")
            preprocessor = self._read_fields(_PREPROCESSOR)
        fingerprint = _digest(config.members, preprocessor.members, files.identify())
        return TowerFiles(
            config, preprocessor, fingerprint, lambda: TowerTensors.within(files.open()), files.download
        )

    def tensors(self) -> Tensors:
        if self._tensors is None:
            tensors = self._files.open()
            # From here on each read checks its file. New weights must not meet the old config or cache key.
            if _digest(self.config_json, self._files.identify()) != self.fingerprint:
                raise changed(self.name)
            self._tensors = tensors
        return self._tensors

    def download(self) -> None:
        self._files.download()

    def _fetch_text_files(self) -> list[str]:
        """Only what will be read: repositories often have the tokenizer and the template in several forms."""

        def published(*files: str) -> list[str]:
            return [file for file in files if self.source.has(file)]

        files = published(_TOKENIZER) or published(*_OLDER_TOKENIZER) or published(_TEKKEN)
        files += published(_TOKENIZER_CONFIG, "special_tokens_map.json", _TEMPLATE)
        files += self.source.find(_MORE_TEMPLATES)
        if (
            _TEMPLATE not in files
            and (fallbacks := published(*_PROCESSOR_TEMPLATES))
            and not (_TOKENIZER_CONFIG in files and self._read_fields(_TOKENIZER_CONFIG).get("chat_template"))
        ):
            files += fallbacks
        self.source.fetch(files)
        return files

    def _read_fields(self, file: str) -> ConfigReader:
        self.source.fetch([file])
        return ConfigReader(read_json(self.folder / file), f"{self.name.rstrip('/')}/{file}")


class _GgufCheckpoint(Checkpoint):
    def __init__(
        self,
        name: str,
        source: Source,
        file: str,
        families: Collection[str],
        kinds: Collection[ModelKind] = CHAT,
    ) -> None:
        super().__init__(name, source)
        self._parts = parts = gguf.parts_of(file)
        self.fingerprint = _digest(parts, source.identify(parts))
        self._download = Download(source, parts, partial(Gguf, name))
        self._tensors: Tensors
        if self._download.is_pending:
            model = Gguf(name, self._download.peek())
            self._tensors = RemoteTensors(model.tensors, self._download)
        else:
            model = self._download()
            self._tensors = model.tensors
        self.gguf, self.text, self.keeps_formats = model, model.metadata, True
        self.kind = kind_of_gguf(model.config)
        require_kind(name, self.kind, kinds)
        self.config = PretrainedConfig.parse(model.config, families, may_classify=self.kind != "chat")
        self.generation = GenerationConfig.parse(model.generation, model.config, self.config.vocab_size)

    @property
    def location(self) -> Path:
        """Downloads the file first, since callers resolve its symlink in the hub's cache."""
        self.download()
        return self.folder / self._parts[0]

    @property
    def has_tower(self) -> bool:
        return self._projector is not None

    def tower(self) -> TowerFiles:
        assert self._projector
        return open_projector(self.source, self._projector)

    @cached_property
    def _projector(self) -> str | None:
        source, folder = self.source, posixpath.dirname(self._parts[0])
        is_local = isinstance(source, LocalFolder)
        files = source.find("*") + (source.find(f"{glob.escape(folder)}/*") if folder else [])
        others = gguf.models_among(files) if is_local else []  # a repository holds one model
        projector = companions.projector_for(self._parts[0], files, others)
        return projector or projector_blob(source.folder / self._parts[0])

    def tensors(self) -> Tensors:
        return self._tensors

    def download(self) -> None:
        self._download()


class SavedCheckpoint(Checkpoint):
    """A file from `corewise quantize`. Its weights are packed already, and `container` holds them."""

    def __init__(self, name: str, source: Source, file: str, families: Collection[str]) -> None:
        super().__init__(name, source)
        self._file, self.keeps_formats = file, True
        self._sections: dict[str, ConfigReader] = {}
        self._download = Download(source, [file], lambda paths: Container(*paths))
        if isinstance(peeked := source.peek(file), RemoteFile):
            header = _saved_header(name, peeked)
            self._metadata, self.fingerprint = header.metadata, header.metadata.get("header_checksum", "")
            info = header.tensors.get(TOKENIZER_TENSOR)
            tokenizer = peeked.read_range(info.offset, info.offset + info.nbytes) if info else None
            self.text = self._text(tokenizer)
        else:
            container = self.container
            self._metadata, self.fingerprint = container.metadata, container.identity
            with offering_to_discard(source):
                has_tokenizer = TOKENIZER_TENSOR in container.tensors
                self.text = self._text(container.read_bytes(TOKENIZER_TENSOR) if has_tokenizer else None)
        config = self.fields("config")
        self.config = PretrainedConfig.parse(config, families)
        self.generation = GenerationConfig.parse(
            self.fields("generation_config"), config, self.config.vocab_size
        )
        self.recipe = self.fields("origin").text("recipe")

    @property
    def location(self) -> Path:
        return self.folder / self._file

    @property
    def container(self) -> Container:
        """Downloaded if need be."""
        return self._download()

    def download(self) -> None:
        self._download()

    def fields(self, section: str) -> ConfigReader:
        """One of the JSON objects in its metadata."""
        if section not in self._sections:
            if (text := self._metadata.get(section)) is None:
                raise CorewiseError(
                    f"{self.name} has no {section}, so it is not a whole model. "
                    "Name a file that `corewise quantize` wrote."
                )
            where = f"The {section} of {self.name}"
            self._sections[section] = ConfigReader(parse_json(text, where), where)
        return self._sections[section]

    def tensor_names(self) -> Collection[str]:
        """Only those of its vectors, such as norms, which every layer has."""
        vectors = self.fields("vectors")
        return {vectors.section(key).text("name") for key in vectors.members}

    def tensors(self) -> Tensors:
        raise CorewiseError(
            f"{self.name} holds only converted weights. Name the model that it was made from."
        )

    def _text(self, tokenizer: bytes | None) -> dict[str, Any]:
        settings = self.fields("text")
        if tokenizer is None or checksum(tokenizer) != settings.get("tokenizer_checksum"):
            reason = (
                "it has no tokenizer" if tokenizer is None else "its tokenizer does not match its checksum"
            )
            raise CorewiseError(
                f"{self.location} is damaged: {reason}. Fetch it again, or quantize the original model again."
            )
        return {"name": self.name, "settings": settings.members, "tokenizer": tokenizer}


def _saved_header(name: str, file: RemoteFile) -> SafetensorsHeader:
    header = remote.read_header(file)
    if (version := header.metadata.get("version", "")) not in map(str, range(1, VERSION + 1)):
        raise CorewiseError(
            f"{name} is in version {quote(version)} of corewise's file format, and this release reads up to "
            f"version {VERSION}. Upgrade corewise, or quantize the original model again."
        )
    return header


class RandomCheckpoint(Checkpoint):
    """A folder that `corewise bench` made, with a tokenizer and a config. Its weights are random."""

    def __init__(self, name: str, source: LocalFolder, families: Collection[str]) -> None:
        config = ConfigReader(read_json(source.folder / RANDOM_WEIGHTS), name)
        super().__init__(name, source)
        self.text = source.folder
        # The keys are standardized already, so only the families' names are passed.
        self.config = PretrainedConfig.parse(config, tuple(families))
        self.generation = GenerationConfig(frozenset(), {})
        self.keeps_formats, self.fingerprint = False, _digest(config.members)

    def tensor_names(self) -> Collection[str]:
        return ()

    def tensors(self) -> Tensors:
        raise CorewiseError(f"{self.name} has random weights, which are only for timing.")

    def download(self) -> None:
        """There is nothing to download."""


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    families: Collection[str],
    kinds: Collection[ModelKind] = CHAT,
) -> Checkpoint:
    """Opens a folder, a hub id or link, a GGUF or a saved file, whose `model_type` must be in `families`.

    `REPO:CHOICE` picks a saved file or one of the GGUFs in a folder or on the hub. A path object is never on
    the hub. A model of none of the `kinds` is refused before its tokenizer is fetched.
    """
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise CorewiseError(
            f"The model must be a folder, or a hub id in the form owner/name, or a file, not {name!r}."
        )
    source, format, file = locate(name, revision, may_be_on_hub=isinstance(model, str))
    if format == "saved":
        require_kind(name, "chat", kinds)
        return SavedCheckpoint(name, source, file, families)
    if format == "gguf":
        return _GgufCheckpoint(name, source, file, families, kinds)
    if isinstance(source, LocalFolder) and source.has(RANDOM_WEIGHTS):
        require_kind(name, "chat", kinds)
        return RandomCheckpoint(name, source, families)
    return TransformersCheckpoint(name, source, families, kinds)


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
