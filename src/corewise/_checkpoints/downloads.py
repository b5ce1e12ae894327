"""What the hub's cache holds of each repository, at any commit, and how to delete it.

People and their tools also write into snapshots, and link their own files there. Those are no downloads.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from corewise._checkpoints import gguf
from corewise._checkpoints.cached_models import CachedModel, models_in
from corewise._checkpoints.hub import cached_listing, is_commit
from corewise._errors import CorewiseError
from corewise._files import is_file, read_text


class CachedRepo(NamedTuple):
    root: Path

    @classmethod
    def all(cls) -> list[Self]:
        from huggingface_hub import constants

        with suppress(OSError):
            return sorted(map(cls, Path(constants.HF_HUB_CACHE).expanduser().absolute().glob("models--*")))
        return []

    @property
    def repo_id(self) -> str:
        return self.root.name.removeprefix("models--").replace("--", "/")

    def models(self) -> list[CachedModel]:
        """Those that have weights, each at main's commit, or else at the latest that was fetched."""
        found: dict[str, CachedModel] = {}
        with suppress(OSError):
            for snapshot in self._snapshots():
                nested = (model for folder in snapshot.iterdir() for model in models_in(folder, self.repo_id))
                for model in (*models_in(snapshot, self.repo_id), *filter(_is_gguf, nested)):
                    if model.size_bytes:
                        found.setdefault(model.name, model)
        return list(found.values())

    def files_of(self, model: CachedModel | None) -> list[Path]:
        """Its downloads in every snapshot. A repository's only model, or None, has all of them."""
        others = [each for each in self.models() if model and each.name != model.name]
        downloads = self._downloads()
        if model is None or not others:
            return downloads
        if not model.path.is_dir():
            return [path for path in downloads if path.name in gguf.parts_of(model.path.name)]
        return [path for path in downloads if path.suffix.lower() != ".gguf"]

    def size_bytes(self, files: Collection[Path]) -> int:
        """Snapshots share the blobs of files that have not changed."""
        return sum(
            blob.stat().st_size for blob in {self._blob(path) or path for path in files} if is_file(blob)
        )

    def delete(self, files: Collection[Path]) -> list[Path]:
        """Returns the files that are no downloads, if they alone keep the repository's folder in place."""
        from huggingface_hub import scan_cache_dir

        if any((self.root / name).is_symlink() for name in ("", "blobs", "snapshots")):
            raise CorewiseError(f"{self.root} is, or has, a link to another folder. Delete that yourself.")
        try:
            remaining = set(self._downloads()).difference(files)
            blobs = set(map(self._blob, files)) - set(map(self._blob, remaining))
            if not remaining:  # with what an interrupted download has left
                blobs.update(self.root.glob("blobs/*.incomplete"))
            for path in files:
                path.unlink(missing_ok=True)
            # The library's plan also frees a blob's bytes where repositories share them.
            plan = scan_cache_dir(self.root.parent).delete_revisions()
            replace(plan, blobs=frozenset(filter(None, blobs))).execute()
            if stuck := [blob for blob in blobs if blob and os.path.lexists(blob)]:
                raise CorewiseError(f"Cannot delete {stuck[0]}. Check who may write in its folder.")
            return [] if remaining else self._remove_root()
        except OSError as error:
            raise CorewiseError(f"Cannot delete {error.filename}: {error.strerror}.") from None

    def _remove_root(self) -> list[Path]:
        own = {"blobs", "refs", "snapshots", "trees", ".no_exist"}
        others = [path for path in self.root.iterdir() if path.name not in own]
        others += [
            path for path in self.root.glob("snapshots/**/*") if path.is_symlink() or not path.is_dir()
        ]
        if not others:
            shutil.rmtree(self.root)
        return others

    def _snapshots(self) -> list[Path]:
        main = None
        with suppress(CorewiseError):
            main = read_text(self.root / "refs" / "main", 100).strip()
        snapshots = (path for path in self.root.glob("snapshots/*") if is_commit(path.name) and path.is_dir())
        return sorted(snapshots, key=lambda path: (path.name != main, -path.stat().st_mtime))

    def _downloads(self) -> list[Path]:
        """Links to blobs, or where links are not to be had, files that the commit's listing names."""
        downloads = []
        for snapshot in (each for each in self._snapshots() if not each.is_symlink()):
            listing = cached_listing(self.root, snapshot.name)
            for folder, _, names in os.walk(snapshot):
                for path in (Path(folder, name) for name in names):
                    is_listed = not path.is_symlink() and path.relative_to(snapshot).as_posix() in listing
                    if is_listed or self._blob(path):
                        downloads.append(path)
        return downloads

    def _blob(self, path: Path) -> Path | None:
        if not path.is_symlink():
            return None
        target = Path(os.path.normpath(path.parent / path.readlink()))
        return target if target.parent == Path(os.path.normpath(self.root / "blobs")) else None


def _is_gguf(model: CachedModel) -> bool:
    return model.path.suffix.lower() == ".gguf"
