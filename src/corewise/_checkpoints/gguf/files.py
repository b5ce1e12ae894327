"""GGUF files by name: the parts of a split model, and the model that a tag such as `Q4_K_M` picks."""

import re
from collections.abc import Iterable
from pathlib import Path

from corewise._checkpoints import companions
from corewise._checkpoints.gguf.header import MAGIC
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import open_regular

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
_MAX_LISTED = 40
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
"""llama.cpp's order. Ollama's also starts with Q4_K_M."""
_MAYBE_A_HEAD = re.compile(r"(?<![a-z])(mtp|draft)(?![a-z])", re.IGNORECASE)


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
    """The first file of each model."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({_part(file, 1) for file in ggufs if not companions.by_name(file)})


def matching(files: Iterable[str], choice: str) -> list[str]:
    """The models that a file's name picks, or a whole tag: `Q4_0` is neither `Q4_0_4_4` nor `UD-Q4_0`."""
    models = models_among(files)
    if _part(choice, 1) in models:
        return [_part(choice, 1)]
    tag = re.compile(rf"(?<![^-._/])(?<!\bUD-){re.escape(_part(choice, 1))}(?![^-./])", re.IGNORECASE)
    return [model for model in models if choice and tag.search(model)]


def is_decisive(files: Iterable[str], choice: str) -> bool:
    """Whether some of a repository's files, such as the cached ones, suffice to choose from."""
    return len(matches := matching(files, choice)) == 1 and not _MAYBE_A_HEAD.search(matches[0])


def choose(repo: str, files: Iterable[str], choice: str) -> str:
    """The first file of the one model that `choice` picks in a repository or a folder."""
    models = models_among(files)
    if len(matches := _best_matches(models, choice)) != 1:
        found = "several GGUF files that match" if matches else "no GGUF file that matches"
        raise CorewiseError(f"{repo} has {found} {quote(choice)}. {_offer(repo, matches or models)}")
    return matches[0]


def choose_default(repo: str, models: list[str]) -> str:
    """The model for a name with no tag. Where peers would take whichever file comes first, this asks."""
    matches = next(filter(None, (_best_matches(models, tag) for tag in _DEFAULT_TAGS)), models)
    if len(matches) != 1:
        raise CorewiseError(f"{repo} has several GGUF models. {_offer(repo, models)}")
    return matches[0]


def _best_matches(models: list[str], choice: str) -> list[str]:
    """`Q4_K_XL` also finds `UD-Q4_K_XL`. Of `X-Q8_0` and `X-Q8_0-MTP`, only the first is surely whole."""
    matches = matching(models, choice) or matching(models, f"UD-{choice}")
    return [model for model in matches if not _MAYBE_A_HEAD.search(model)] or matches


def _offer(repo: str, models: list[str]) -> str:
    """The end of an error message, listing the models to choose from."""
    rest = f" and {len(models) - _MAX_LISTED:,} more" if len(models) > _MAX_LISTED else ""
    return f"Name one of these, as {repo}:FILE: {', '.join(map(quote, models[:_MAX_LISTED]))}{rest}."


def _part(file: str, number: int) -> str:
    split = _PART.fullmatch(file)
    return f"{split[1]}-{number:05}-of-{split[2]}{split[3]}" if split else file
