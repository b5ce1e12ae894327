"""The models that a server offers. A request's name is looked up here, and never opened as a path."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from corewise._checkpoints import SavedCheckpoint
from corewise._checkpoints.cached_models import known_name
from corewise._checkpoints.hub import is_repo_id
from corewise._checkpoints.kinds import ModelKind
from corewise._engine.api.kinds import ChatModel, OpenedModel, Opener, open_model, opener_of
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.on_disk import ModelOnDisk, models_on_disk
from corewise._engine.config import EngineConfig
from corewise._engine.memory import MemoryShortage
from corewise._files import is_folder

_HUB_NAME = re.compile(
    r"(?:hf\.co/|huggingface\.co/)?(?P<repo>[^/:]+/[^/:]+)(?P<tag>:\w[\w.-]{0,200})?", re.ASCII
)

_log = logging.getLogger("corewise")


@dataclass(frozen=True)
class ServedModel:
    name: str
    """What clients call it."""
    config: EngineConfig
    """It may hold a path, which no client is shown."""
    opener: Opener
    kind: ModelKind
    capabilities: tuple[str, ...]
    family: str
    parameters: int
    format: str
    """Of its weights as they run, such as `int4`."""
    size_bytes: int
    """Of its weights in that format."""
    context: int
    """What it has in this server, which may be less than it was trained for."""
    modified_at: float
    digest: str
    """64 hexadecimal digits that change with its config or its weights."""

    @classmethod
    def describe(cls, name: str, opener: Opener, opened: OpenedModel, context: int) -> Self:
        facts, checkpoint, modified_at = opened.facts(), opened.checkpoint, time.time()
        with suppress(OSError):
            modified_at = checkpoint.location.stat().st_mtime
        return cls(
            name,
            opened.config,
            opener,
            opened.kind,
            facts.capabilities,
            facts.family,
            facts.parameters,
            facts.format,
            facts.weight_bytes,
            context,
            modified_at,
            hashlib.sha256(checkpoint.fingerprint.encode()).hexdigest(),
        )

    def reopen(self) -> OpenedModel:
        """It blocks, for up to seconds."""
        return open_model(self.opener, self.config)

    def open(self) -> ModelSource:
        """A chat model's tokenizer, template and config, without its weights. It blocks too."""
        opened = self.reopen()
        assert isinstance(opened, ChatModel)
        return opened.source


class Catalog:
    """The models that the operator has named or, if none, those on disk. Its blocking calls take turns."""

    def __init__(self, named: Mapping[str, str], config: EngineConfig, budget_bytes: int) -> None:
        """`named` maps served names to models, which are downloaded now. `config` stands for every model."""
        self._config, self._budget_bytes, self.is_fixed = config, budget_bytes, bool(named)
        self.too_large: Mapping[str, str] = {}
        """Why each model on disk that does not fit the budget is not served."""
        self._seen: dict[tuple[str, ModelOnDisk, object], ServedModel | str | None] = {}
        self.models: Mapping[str, ServedModel] = self._fetch_named(named)
        """Replaced, never changed, so any thread may read it."""
        self.scan()

    def find(self, asked: str) -> ServedModel | None:
        models = self.models
        return models.get(known_name(asked, models) or "")

    def scan(self) -> None:
        """Only a model whose files have changed is opened again."""
        if self.is_fixed:
            return
        keys = [(name, model, _stamp(model.files.path)) for name, model in _by_served_name().items()]
        self._seen = {key: self._seen[key] if key in self._seen else self._try(*key[:2]) for key in keys}
        self.models = {key[0]: each for key, each in self._seen.items() if isinstance(each, ServedModel)}
        self.too_large = {key[0]: each for key, each in self._seen.items() if isinstance(each, str)}

    def download(self, link: str) -> None:
        """Unless it would not fit. The next scan finds it."""
        config = replace(self._config, model=link)
        opened = open_model(opener_of(config), config, is_shared=True)
        opened.fit(link, self._budget_bytes)
        opened.download()

    def _fetch_named(self, named: Mapping[str, str]) -> dict[str, ServedModel]:
        """A mistake in any is refused before weights are downloaded. Each then stays at its commit."""
        configs = {name: replace(self._config, model=model) for name, model in named.items()}
        opened = {
            name: open_model(opener_of(each), each, is_shared=len(named) > 1)
            for name, each in configs.items()
        }
        for name, each in opened.items():
            each.fit(name, self._budget_bytes)
        models = {}
        for name, each in opened.items():
            each.download()
            pinned = replace(each.config, revision=each.checkpoint.origin["revision"])
            models[name] = self._describe(name, opener_of(pinned), each)
        return models

    def _try(self, name: str, model: ModelOnDisk) -> ServedModel | str | None:
        """The hub's cache is shared with other programs, so much of it may be no model of ours."""
        try:
            opened = open_model(model.open, replace(self._config, model=model.name), is_shared=True)
            if not isinstance(opened.checkpoint, SavedCheckpoint):
                opened.checkpoint.tensors()  # a download may be unfinished
            served = self._describe(name, model.open, opened)
        except MemoryShortage as error:
            _log.warning(str(error))
            return str(error)
        except Exception as error:  # whatever damage makes a parser raise
            _log.log(
                logging.DEBUG if model.source == "hub" else logging.WARNING, f"{name} is not served. {error}"
            )
            return None
        if model.caveat:
            _log.warning(model.caveat)
        return served

    def _describe(self, name: str, opener: Opener, opened: OpenedModel) -> ServedModel:
        return ServedModel.describe(name, opener, opened, opened.plan(name, self._budget_bytes).context)


def download_link(asked: str) -> str | None:
    """A client's name as a link to the hub. As a bare id, it could also be the path of a folder."""
    if (
        not (parts := _HUB_NAME.fullmatch(asked))
        or not is_repo_id(parts["repo"])
        or os.path.lexists("https:")
    ):
        return None
    return f"https://hf.co/{parts['repo']}{parts['tag'] or ''}"


def _by_served_name() -> dict[str, ModelOnDisk]:
    """A local model goes by the last part of its path. Where that is ambiguous, a hash follows."""
    models = models_on_disk()
    names = [model.files.path.name if model.source == "local" else model.name for model in models]
    served = {}
    for name, model in zip(names, models, strict=True):
        is_ambiguous = model.source == "local" and names.count(name) > 1
        suffix = f"-{hashlib.sha256(bytes(model.files.path)).hexdigest()[:6]}" * is_ambiguous
        served[name.encode(errors="replace").decode() + suffix] = model
    return served


def _stamp(path: Path) -> object:
    """Changes with a model's files. A folder's own time covers the arrival of the further parts of a GGUF."""
    with suppress(OSError):
        paths = sorted(path.iterdir()) if is_folder(path) else [path, path.parent]
        return tuple((status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths))
    return None
