"""Lists the models in the hub's cache, and opens them with no request to the hub."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from corewise._checkpoints import gguf
from corewise._checkpoints.checkpoint import Checkpoint, TransformersCheckpoint, open_checkpoint
from corewise._checkpoints.hub import cached_listing, is_commit
from corewise._checkpoints.kinds import CHAT, MODULES, SETTINGS, TRANSFORMER_SETTINGS, ModelKind
from corewise._checkpoints.links import HubLink, parse_link
from corewise._checkpoints.source import LocalFolder
from corewise._errors import CorewiseError
from corewise._files import is_file, read_text

_MAX_ALIAS = 400


class _CachedSnapshot(LocalFolder):
    """It identifies its files as `hub.Snapshot` does, so that both find the same converted weights."""

    def __init__(self, folder: Path, repo_id: str) -> None:
        super().__init__(folder)
        self._repo_id = repo_id

    def identify(self, names: Sequence[str]) -> str:
        return f"{self._repo_id}@{self.folder.name}"

    def require_pipeline_files(self, kind: ModelKind) -> None:
        """transformers downloads a model without them, and its vectors would then be pooled wrongly."""
        if listing := cached_listing(self.folder.parents[1], self.folder.name):
            expected = [file for file in (MODULES, SETTINGS, TRANSFORMER_SETTINGS) if file in listing]
        else:
            expected = [MODULES] if kind == "embedding" else []
        if missing := [file for file in expected if not self.has(file)]:
            raise CorewiseError(
                f"The download of {self._repo_id} has no {missing[0]}. Run `corewise pull` to complete it."
            )


class CachedModel(NamedTuple):
    path: Path
    """A folder in the transformers format, a GGUF or a saved file."""
    size_bytes: int
    repo_id: str | None = None

    @property
    def name(self) -> str:
        if self.repo_id is None:
            return str(self.path)
        return self.repo_id if self.path.is_dir() else f"{self.repo_id}:{self.path.name}"

    def open(self, families: Collection[str], kinds: Collection[ModelKind] = CHAT) -> Checkpoint:
        if not (self.repo_id and self.path.is_dir()):
            return open_checkpoint(self.path, families=families, kinds=kinds)
        snapshot = _CachedSnapshot(self.path, self.repo_id)
        checkpoint = TransformersCheckpoint(self.repo_id, snapshot, families, kinds)
        snapshot.require_pipeline_files(checkpoint.kind)
        return checkpoint


def models_in(folder: Path, repo_id: str | None = None) -> list[CachedModel]:
    """By the names and sizes of files alone, so some may not open. None, if the folder cannot be read."""
    with suppress(OSError):
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if is_file(path)}
        weights = [name for name in sizes if name.endswith(".safetensors")]
        if "config.json" in sizes:
            whole = sum(sizes[name] for name in weights) or sum(
                size for name, size in sizes.items() if fnmatch(name, "pytorch_model*.bin")
            )
            models, files = [CachedModel(folder, whole, repo_id)], gguf.models_among(sizes)
        else:
            models, files = [], gguf.models_among(sizes) + weights
        return models + [CachedModel(folder / name, sizes.get(name, 0), repo_id) for name in files]
    return []


def hub_models() -> Iterator[CachedModel]:
    """Each repository's, at the commit that its main branch had when it was fetched."""
    from huggingface_hub import constants

    with suppress(OSError):
        for root in Path(constants.HF_HUB_CACHE).expanduser().glob("models--*"):
            with suppress(CorewiseError):
                if is_commit(commit := read_text(root / "refs" / "main", 100).strip()):
                    repo_id = root.name.removeprefix("models--").replace("--", "/")
                    yield from models_in(root / "snapshots" / commit, repo_id)


def known_name(asked: str, names: Collection[str]) -> str | None:
    """The one of `names` that `asked` is another spelling of: with `:latest`, as a link, or by a GGUF's tag.

    Nothing is opened.
    """
    for spelling in (asked, asked.removesuffix(":latest"), f"{asked}:latest"):
        if spelling in names:
            return spelling
    if len(asked) > _MAX_ALIAS:
        return None
    with suppress(CorewiseError):
        repo, _, tag = asked.partition(":")
        link = parse_link(asked) or HubLink(repo, choice=tag)
        if link.revision not in (None, "main") or link.folder:
            return None
        repo, choice = link.repo_id, (link.file or link.choice or "latest").rpartition("/")[2]
        if (exact := repo if choice == "latest" else f"{repo}:{choice}") in names:
            return exact
        files = [name.removeprefix(f"{repo}:") for name in names if name.startswith(f"{repo}:")]
        if choice == "latest":
            return f"{repo}:{gguf.choose_default(repo, gguf.models_among(files))}"
        return f"{repo}:{gguf.choose(repo, files, choice)}"
    return None
