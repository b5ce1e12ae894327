"""From a model's name to its source, and to its file there if it is a GGUF or a saved one."""

import logging
import os
import posixpath
import re
from pathlib import Path
from typing import Literal, NamedTuple

from corewise._checkpoints import companions, gguf
from corewise._checkpoints.container import is_container
from corewise._checkpoints.gguf.header import MAGIC
from corewise._checkpoints.hub import Snapshot, is_repo_id
from corewise._checkpoints.links import HubLink, parse_link
from corewise._checkpoints.ollama_store import ollama_models
from corewise._checkpoints.source import HubFolder, LocalFolder, Source
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._files import expand_user, is_file, is_folder

_log = logging.getLogger("corewise")

_DEFAULT_TAG = "latest"
"""What Ollama calls a name with no tag."""
_TEXT_SUFFIXES = (".json", ".jinja", ".md", ".txt", ".model")
_TRANSFORMERS_WEIGHTS = re.compile(r"(pytorch_)?model((\.safetensors)?-\d+-of-\d+)?\.(safetensors|bin)")


class Location(NamedTuple):
    source: Source
    format: Literal["folder", "gguf", "saved"] = "folder"
    file: str = ""


def locate(name: str, revision: str | None, *, may_be_on_hub: bool) -> Location:
    """What is on disk wins over a hub id or link of the same spelling."""
    path = expand_user(name)
    repo, _, choice = name.rpartition(":")
    if not os.path.lexists(path):
        if repo and is_folder(expand_user(repo)):
            return _chosen(repo, _on_disk(name, expand_user(repo), revision), choice)
        if may_be_on_hub and (link := hub_link(name)):
            return _linked(link, name, revision)
        if may_be_on_hub and (model := next((each for each in ollama_models() if each.name == name), None)):
            if model.caveat:
                _log.warning(model.caveat)
            return _file(name, _on_disk(name, model.path.parent, revision), model.path.name)
        _explain_absence(name, path)
    if is_file(path) and (is_container(path) or gguf.is_gguf(path) or companions.by_name(path.name)):
        return _file(name, _on_disk(name, path.parent, revision), path.name)
    return _whole(name, _on_disk(name, path, revision))


def hub_link(name: str) -> HubLink | None:
    """What a name means on the hub. None if it is on disk, or could only be."""
    path = expand_user(name)
    repo, _, choice = name.rpartition(":")
    if os.path.lexists(path) or (repo and is_folder(expand_user(repo))):
        return None
    if link := parse_link(name):
        return link
    if is_repo_id(repo) and "/" in repo:
        return HubLink(repo, choice=choice)
    return (
        HubLink(name) if is_repo_id(name) and path.suffix.lower() not in (".gguf", ".safetensors") else None
    )


def _on_disk(name: str, path: Path, revision: str | None) -> LocalFolder:
    folder = LocalFolder(path)
    if revision is not None:
        raise CorewiseError(f"{name} is on disk, and only hub models have revisions. Leave out the revision.")
    return folder


def _explain_absence(name: str, path: Path) -> None:
    """Raises for the names that look like something other than a missing folder."""
    if tagged := re.fullmatch(r"(\w[\w.-]*):[\w.-]+", name):
        raise CorewiseError(
            f"There is no folder {tagged[1]}. If {name} is from Ollama's library, which corewise cannot "
            f"download from, look for {tagged[1]} on the hub and name it as owner/name or owner/name:Q4_K_M."
        )
    if (site := re.match(r"([\w-]+(?:\.[\w-]+)*\.[a-z]{2,})/[^/]+/.", name)) and not is_folder(site[1]):
        raise CorewiseError(
            f"{site[1]} is neither a folder here nor the hub. Download the model and name its path."
        )
    if path.suffix.lower() == ".gguf":
        raise CorewiseError(f"There is no file {path}. Name a GGUF by its path, or as owner/name:FILE.")


def _linked(link: HubLink, name: str, revision: str | None) -> Location:
    snapshot = Snapshot(link.repo_id, link.revision_with(revision))
    if link.file is None:
        source = _folder_in(snapshot, link.folder)
        return _whole(link.page, source) if link.choice is None else _chosen(link.page, source, link.choice)
    if not companions.is_apple_double(link.file) and not snapshot.has(link.file):
        raise CorewiseError(f"{link.repo_id} has no file {quote(link.file)} at that revision.")
    # A link to one of the files of a model in the transformers format stands for the model.
    folder, file = posixpath.split(link.file)
    is_part = file.endswith(_TEXT_SUFFIXES) and not companions.is_apple_double(file)
    if is_part or (_TRANSFORMERS_WEIGHTS.fullmatch(file) and _sniff(snapshot, link.file) is None):
        return _whole(link._replace(folder=folder).page, _folder_in(snapshot, folder))
    return _file(name, snapshot, link.file)


def _folder_in(snapshot: Snapshot, folder: str) -> Source:
    if not folder:
        return snapshot
    if not (source := HubFolder(snapshot, folder)).find("*"):
        raise CorewiseError(f"{snapshot.repo_id} has no folder {quote(folder)} at that revision.")
    return source


def _whole(name: str, source: Source) -> Location:
    """The model in the transformers format, or else the default GGUF. GGUF repositories may keep a config."""
    files = source.find("*")
    weights = (file for file in files if file.endswith((".safetensors", ".bin")))
    if source.has("config.json") and any(not companions.by_name(file) for file in weights):
        return Location(source)
    if models := gguf.models_among(files):
        return _default_gguf(name, source, models)
    if others := [file for file in files if file.lower().endswith(".gguf")]:
        raise CorewiseError(f"{name} has no model: {quote(others[0])} is {companions.by_name(others[0])}.")
    return Location(source)


def _default_gguf(name: str, source: Source, models: list[str]) -> Location:
    file = gguf.choose_default(name, models)
    _log.info(f"{name} stands for its {file}.")
    return Location(source, "gguf", file)


def _chosen(repo: str, source: Source, choice: str) -> Location:
    """The file that `choice` selects. A saved file needs its whole name, since it may have any suffix."""
    if companions.is_apple_double(choice):
        raise companions.not_a_model(f"{repo}:{choice}", companions.APPLE_DOUBLE)
    files = source.local_files()  # which needs no network
    if choice not in files and not gguf.is_decisive(files, choice):
        files = source.files()
    models, matches = gguf.models_among(files), gguf.matching(files, choice)
    if not matches and choice in files:
        return _file(f"{repo}:{choice}", source, choice)
    if not matches and choice.lower() == _DEFAULT_TAG:
        return _default_gguf(repo, source, models) if models else _whole(repo, source)
    if not models:
        raise CorewiseError(
            f"{repo} has no GGUF files, and no file {quote(choice)}. Correct that or leave it out."
        )
    return _file(f"{repo}:{choice}", source, gguf.choose(repo, files, choice))


def _file(name: str, source: Source, file: str) -> Location:
    """A GGUF's header says whether it is a model, whatever its name suggests."""
    if not companions.is_apple_double(file) and (format := _sniff(source, file)):
        return Location(source, format, file)
    if kind := companions.by_name(file):
        raise companions.not_a_model(name, kind)
    raise CorewiseError(
        f"{name} is neither a GGUF nor an intact file from `corewise quantize`. "
        "For a model in the transformers format, leave out the file's name."
    )


def _sniff(source: Source, file: str) -> Literal["gguf", "saved"] | None:
    if isinstance(peeked := source.peek(file), Path):
        is_saved, is_gguf = is_container(peeked), gguf.is_gguf(peeked)
    else:
        head = peeked.read_range(0, min(peeked.size, 64))
        is_saved = b'"format":"corewise"' in head
        is_gguf = head.startswith(MAGIC) or file.lower().endswith(".gguf")
    return "saved" if is_saved else "gguf" if is_gguf else None
