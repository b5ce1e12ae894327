"""The jobs of `pull`, `list` and `rm`: each model on this machine, with its downloads and its conversions."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from corewise._checkpoints.cached_models import known_name
from corewise._checkpoints.downloads import CachedRepo
from corewise._checkpoints.hub import Snapshot
from corewise._checkpoints.kinds import ModelKind
from corewise._checkpoints.locate import hub_link
from corewise._engine.api.kinds import open_model, opener_of
from corewise._engine.api.on_disk import ModelOnDisk, models_on_disk
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._files import expand_user
from corewise._measure.cache_inventory import CacheEntry, delete_entries, find_entries


@dataclass
class StoredModel:
    name: str
    on_disk: ModelOnDisk | None = None
    """None where only conversions or part of a download are left."""
    repo: CachedRepo | None = None
    conversions: list[CacheEntry] = field(default_factory=list)

    @property
    def source(self) -> str:
        return self.on_disk.source if self.on_disk else "hub" if self.repo else "missing"

    @property
    def downloads(self) -> list[Path]:
        return self.repo.files_of(self.on_disk.files if self.on_disk else None) if self.repo else []

    @property
    def file_bytes(self) -> int:
        """A download counts at every commit that has been fetched."""
        if self.repo and (downloads := self.downloads):
            return self.repo.size_bytes(downloads)
        return self.on_disk.files.size_bytes if self.on_disk else 0

    @property
    def converted_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.conversions)

    @property
    def modified_at(self) -> float:
        """Loading converted weights counts too."""
        times = [entry.last_used for entry in self.conversions]
        with suppress(OSError):
            if path := self.on_disk.files.path if self.on_disk else self.repo and self.repo.root:
                times.append(path.stat().st_mtime)
        return max(times, default=0.0)

    def kind(self) -> ModelKind | None:
        """None for what corewise cannot run. Other programs use the hub's cache too."""
        with suppress(Exception):  # whatever damage makes a parser raise
            return open_model(self.on_disk.open, EngineConfig(self.name)).kind if self.on_disk else None
        return None


def stored_models() -> dict[str, StoredModel]:
    repos = {repo.repo_id: repo for repo in CachedRepo.all()}
    models = {
        each.name: StoredModel(each.name, each, repos.get(each.files.repo_id or ""))
        for each in models_on_disk()
    }
    with_models = {model.repo for model in models.values()}
    models |= {name: StoredModel(name, repo=repo) for name, repo in repos.items() if repo not in with_models}
    for entry in find_entries("weights"):
        if entry.model is not None:
            name = known_name(entry.model, models) or entry.model
            models.setdefault(name, StoredModel(name)).conversions.append(entry)
    return dict(sorted(models.items()))


@dataclass(frozen=True)
class Removal:
    name: str
    download_bytes: int
    converted_bytes: int
    kept: list[Path]
    """Files of the model, or in its folder of the hub's cache, that are their user's own."""


def remove_model(asked: str) -> Removal:
    """Deletes only what can be had again: downloads in the hub's cache, and conversions."""
    model = _find(asked)
    downloads = model.downloads
    if not (downloads or model.conversions) and model.on_disk:
        advice = "`ollama rm` does." if model.source == "ollama" else "Delete it yourself."
        raise CorewiseError(f"corewise did not download {model.name}, so it will not delete it. {advice}")
    download_bytes = model.repo.size_bytes(downloads) if model.repo else 0
    kept = model.repo.delete(downloads) if model.repo else []
    delete_entries(model.conversions)
    if model.on_disk and not model.repo:
        kept.append(model.on_disk.files.path)
    return Removal(model.name, download_bytes, model.converted_bytes, kept)


def _find(asked: str) -> StoredModel:
    """As everywhere, what is on disk wins over a hub id of the same spelling."""
    models = stored_models()
    if os.path.lexists(path := expand_user(asked)):
        if model := models.get(os.path.realpath(path)):
            return model
        raise CorewiseError(
            f"{asked} is your own, and corewise has no conversion of it. Nothing was deleted."
        )
    if name := known_name(asked, models):
        return models[name]
    if files := [name for name in models if name.startswith(f"{asked.partition(':')[0]}:")]:
        raise CorewiseError(f"Name one of {', '.join(files)}.")
    raise CorewiseError(f"There is no model {asked} on this machine. `corewise list` shows what there is.")


@dataclass(frozen=True)
class Pulled:
    name: str
    commit: str | None
    """None for a model that is not from the hub."""
    is_new: bool
    """Whether it has been downloaded or updated now."""
    format: str
    weight_bytes: int


def pull_model(config: EngineConfig) -> Pulled:
    """Brings a model to its branch's latest commit, and converts it, so that its next load needs neither."""
    name, latest, before = os.fspath(config.model), None, {each.files.path for each in models_on_disk()}
    if link := hub_link(name):
        revision = link.revision_with(config.revision)
        latest = Snapshot(link.repo_id, revision).latest_commit()
        config = replace(config, revision=revision or "main")
    opened = open_model(opener_of(config), config)
    if opened.checkpoint.origin["revision"] != latest:
        raise CorewiseError(f"The hub did not answer in time, so {name} was not updated. Try again.")
    facts = opened.facts()  # refuses a format that the model cannot have
    opened.download()
    opened.convert()
    is_new = latest is not None and opened.checkpoint.location.absolute() not in before
    return Pulled(name, latest, is_new, facts.format, facts.weight_bytes)
