"""A GGUF model: the files that a name selects, and their config and tensors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from corewise._checkpoints.gguf.architectures import ARCHITECTURES
from corewise._checkpoints.gguf.header import MAGIC, read_header
from corewise._checkpoints.gguf.hparams import GgufHparams, plain
from corewise._checkpoints.gguf.tensors import GgufTensors
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.tensors import QuantizedTensor, StoredFormat, Tensors
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError
from corewise._files import open_regular

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
_MAX_LISTED = 40

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def is_gguf(path: Path) -> bool:
    """By its suffix or, as Ollama's files have none, by its first bytes."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with open_regular(path) as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def parts_of(file: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    count = int(split[2]) if (split := _PART.fullmatch(file)) else 1
    return [_part(file, number) for number in range(1, count + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model. Vision projectors and importance matrices are left out."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({_part(file, 1) for file in ggufs if not re.search(r"mmproj|(^|\.)imatrix\.", file)})


def matching(files: Iterable[str], choice: str) -> list[str]:
    """The models that a file's name picks, or a tag: `Q4_0` picks `a.q4_0.gguf`, not `a-Q4_0_4_4.gguf`."""
    models = models_among(files)
    if _part(choice, 1) in models:
        return [_part(choice, 1)]
    tag = re.compile(rf"(?<![^-._/]){re.escape(_part(choice, 1))}(?![^-./])", re.IGNORECASE)
    return [model for model in models if choice and tag.search(model)]


def choose(repo: str, files: Iterable[str], choice: str) -> str:
    """The first file of the one model that `choice` picks in a repository or a folder."""
    models = models_among(files)
    if len(matches := matching(models, choice)) != 1:
        found = "several GGUF files that match" if matches else "no GGUF file that matches"
        raise CorewiseError(f"{repo} has {found} {quote(choice)}. {offer(repo, matches or models)}")
    return matches[0]


def offer(repo: str, models: list[str]) -> str:
    """The end of an error message, listing the models to choose from."""
    rest = f" and {len(models) - _MAX_LISTED:,} more" if len(models) > _MAX_LISTED else ""
    return f"Name one of these, as {repo}:FILE: {', '.join(map(quote, models[:_MAX_LISTED]))}{rest}."


def _part(file: str, number: int) -> str:
    split = _PART.fullmatch(file)
    return f"{split[1]}-{number:05}-of-{split[2]}{split[3]}" if split else file


class Gguf:
    """`config` and `generation` stand for config.json and generation_config.json."""

    def __init__(self, name: str, files: Sequence[Path | RemoteFile]) -> None:
        header = read_header(files)
        self.metadata: Mapping[str, Any] = header.metadata
        general = ConfigReader({key: plain(value) for key, value in header.metadata.items()}, name)
        architecture = _architecture(general)
        hparams = GgufHparams.of(header, f"{architecture}.", name)
        mapping = ARCHITECTURES[architecture](hparams)
        self.tensors = GgufTensors(hparams, mapping)
        hparams.refuse_unread()
        self.config = ConfigReader(mapping.config, name)
        generation = {theirs: general.get(f"general.sampling.{ours}") for theirs, ours in _SAMPLING.items()}
        # The converter keeps only these end tokens. The tokenizer finds a model's others by their text.
        ends = [general.get(f"tokenizer.ggml.{kind}_token_id", -1) for kind in ("eos", "eot", "eom")]
        self.generation = ConfigReader(generation | {"eos_token_id": ends}, name)


class RemoteTensors(Tensors):
    """Those of a GGUF that is still on the hub. The first read downloads it."""

    def __init__(self, headers: Tensors, download: Callable[[], Gguf]) -> None:
        super().__init__(headers.model, headers)
        self._headers, self._download = headers, download

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._download().tensors.read(name, rows)

    def storage(self, name: str) -> StoredFormat:
        return self._headers.storage(name)


def _architecture(general: ConfigReader) -> str:
    if general.text("general.type", "model") != "model":
        raise general.unsupported("general.type", "files that are not whole models")
    if (architecture := general.text("general.architecture")) not in ARCHITECTURES:
        raise CorewiseError(
            f"{general.source}: the GGUF architecture {quote(architecture)} is not supported. "
            f"Choose a model of one of these: {', '.join(sorted(ARCHITECTURES))}."
        )
    return architecture
