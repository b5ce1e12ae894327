"""The models on this machine: downloads, Ollama's store, and the folders that the weight cache knows."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from corewise._cache import weights_folder
from corewise._checkpoints import Checkpoint
from corewise._checkpoints.cached_models import CachedModel, models_in
from corewise._checkpoints.downloads import CachedRepo
from corewise._checkpoints.kinds import CHAT, ModelKind
from corewise._checkpoints.ollama_store import ollama_models
from corewise._files import is_file
from corewise._models.convert import SUFFIX, read_label


class ModelOnDisk(NamedTuple):
    """Known by the names and sizes of its files alone, so it may not open."""

    name: str
    """As commands take it."""
    source: Literal["hub", "ollama", "local"]
    files: CachedModel
    caveat: str | None = None

    def open(self, families: Collection[str], kinds: Collection[ModelKind] = CHAT) -> Checkpoint:
        """Neither this nor a load asks the hub for anything."""
        checkpoint = self.files.open(families, kinds)
        checkpoint.name = self.name
        return checkpoint


def models_on_disk() -> list[ModelOnDisk]:
    """By name."""
    models = [ModelOnDisk(each.name, "hub", each) for repo in CachedRepo.all() for each in repo.models()]
    for each in ollama_models():
        with suppress(OSError):
            files = CachedModel(each.path, each.path.stat().st_size)
            models.append(ModelOnDisk(each.name, "ollama", files, each.caveat))
    models += [ModelOnDisk(each.name, "local", each) for each in _converted_models()]
    return sorted({model.name: model for model in reversed(models)}.values(), key=lambda model: model.name)


def _converted_models() -> list[CachedModel]:
    models = []
    with suppress(OSError):
        labels = filter(None, map(read_label, weights_folder().glob(f"*{SUFFIX}")))
        for path in {Path(label.model) for label in labels}:
            if path.is_absolute():  # else it is a hub id
                models += [
                    each for each in models_in(path.parent if is_file(path) else path) if each.path == path
                ]
    return models
