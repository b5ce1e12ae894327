"""One commit of a model on the Hugging Face hub, kept in the cache that all hub clients share.

Only huggingface-hub writes that cache. It is slow to import, so a cached model is found by the layout alone:

    refs/<revision>            the commit that a branch or tag pointed to when it was last fetched
    snapshots/<commit>/<file>  the files fetched so far, by any client; each appears only once whole
    trees/<commit>.json        the commit's listing, which shows whether a file is missing or unpublished
"""

import logging
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path

from corewise._checkpoints import hub_client
from corewise._checkpoints.companions import is_apple_double
from corewise._checkpoints.hub_client import Published
from corewise._checkpoints.remote import RemoteFile
from corewise._errors import CorewiseError, format_bytes
from corewise._files import is_file, open_regular, read_json, read_text

_log = logging.getLogger("corewise")

_DEADLINE_S = 3.0
"""For a request that a start can do without."""
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?!.*(?:--|\.\.))(?:{_WORD}/)?{_WORD}", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)[^\s/\\:\0]+(?:/[^\s/\\:\0]+)*")  # becomes a path under refs/
_PATH = re.compile(r"\w[^/\\:\0]*(?:/\w[^/\\:\0]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repo_id(name: str) -> bool:
    return _REPO_ID.fullmatch(name) is not None


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and _COMMIT.fullmatch(revision) is not None


def cached_listing(root: Path, commit: str) -> Collection[str]:
    """The files of a commit, if the repository's folder in the cache has a record of them."""
    with suppress(CorewiseError):
        match read_json(root / "trees" / f"{commit}.json"):
            case {"format_version": 1, "files": dict(files)}:
                return files
    return ()


class Snapshot:
    """With no revision, a cached model stays at its commit. A named branch or tag is looked up on the hub."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import constants

        self._revision = "main" if revision is None else revision
        if not isinstance(self._revision, str) or not _REVISION.fullmatch(self._revision):
            raise CorewiseError(f"The revision {revision!r} is not the name of a branch, tag or commit.")
        self.repo_id = repo_id
        self._cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._root = self._cache / f"models--{repo_id.replace('/', '--')}"
        self._published: dict[str, Published] | None = None  # once the hub has answered
        self._is_unreachable = False
        self._has_offered_listing = False
        self._cached = self._read_ref()
        if self._cached is None:
            self.commit = self._ask(self._revision)
        elif revision in (None, self._cached):
            self.commit = self._cached
        else:
            self.commit = self._ask_briefly(self._revision) or self._cached
        self.folder = self._root / "snapshots" / self.commit

    def latest_commit(self) -> str:
        """Of its branch or tag. Here a hub that cannot be reached is an error, whatever is cached."""
        with self._explaining_failures():
            return _list_files(self.repo_id, self._revision, reconnects=True)[0]

    def has(self, name: str) -> bool:
        """Whether the commit has this file, fetched or not."""
        return is_file(self.folder / name) or name in self._listing

    def find(self, pattern: str) -> list[str]:
        """The files of which `has` is true, but for any whose path would lead out of the snapshot."""
        return [name for name in self._listing if fnmatchcase(name, pattern) and _PATH.fullmatch(name)]

    def files(self) -> list[str]:
        """As `find`, but an error where the cache cannot show that these are all."""
        return [name for name in self._cached_tree() or self._require_published() if _PATH.fullmatch(name)]

    def local_files(self) -> list[str]:
        """Those that have been fetched."""
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if is_file(path))
        return [name for name in names if not is_apple_double(name)]

    def peek(self, name: str) -> Path | RemoteFile:
        """A file to read a header from: the cached copy, or else range requests if the hub serves them."""
        if not is_file(self.folder / name) and (size := self._size_of(name)):
            return RemoteFile(Path(self.repo_id, name), size, partial(self._read_range, name))
        self.fetch([name])
        return self.folder / name

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads whichever of these files the folder lacks."""
        # Asking first also fails in seconds with no network, where a download would retry for half a minute.
        if wanted := {name: self._describe(name) for name in names if not is_file(self.folder / name)}:
            with self._explaining_failures():
                self._require_space(wanted.values())
                for name in wanted:
                    hub_client.download(self.repo_id, name, self.commit, self._cache)
        if self._cached is None:
            self.adopt()
        self._offer_listing()

    def adopt(self) -> None:
        """Points the cached ref at this commit. An update does so last, so a failed one loses nothing."""
        if self._cached == self.commit or (name := self._smallest_fetched()) is None:
            return
        # The library writes the ref as it looks a file up, but takes the old commit's file if the hub fails.
        for wait_s in (0, *hub_client.WAITS_S):
            if self._read_ref() == self._cached:
                time.sleep(wait_s)
                with self._explaining_failures():
                    hub_client.download(self.repo_id, name, self._revision, self._cache)
        self._cached = self.commit

    def identify(self, names: Sequence[str]) -> str:
        """Text that changes whenever these files can have changed."""
        return f"{self.repo_id}@{self.commit}"

    @cached_property
    def _listing(self) -> Collection[str]:
        """With no record of it and no hub, a snapshot that has weights is taken as it is, like a folder."""
        if known := self._published or self._cached_tree():
            return known
        fetched = self.local_files()
        if not any(name.endswith(_WEIGHT_SUFFIXES) for name in fetched):
            return self._require_published()
        if not self._is_unreachable:
            self._ask_briefly(self.commit)
        return self._published or fetched

    def _read_ref(self) -> str | None:
        commit = self._revision
        if not is_commit(commit):
            with suppress(CorewiseError):
                commit = read_text(self._root / "refs" / commit, 100).strip()
        return commit if is_commit(commit) else None

    def _cached_tree(self) -> Collection[str]:
        return cached_listing(self._root, self.commit)

    def _offer_listing(self) -> None:
        """Has the library store the listing. Without it, the next start only asks the hub again."""
        if self._has_offered_listing or self._published is None or self._cached_tree():
            return
        if os.access(self._root, os.W_OK) and (name := self._smallest_fetched()):
            self._has_offered_listing = True
            store = partial(hub_client.cache_listing, self.repo_id, name, self.commit, self._cache)
            with suppress(Exception):
                hub_client.within(_DEADLINE_S, store)

    def _smallest_fetched(self) -> str | None:
        return min(self.local_files(), key=lambda name: (self.folder / name).stat().st_size, default=None)

    def _describe(self, name: str) -> Published:
        if name not in (published := self._require_published()):
            raise CorewiseError(f"{self.repo_id} is published without {name}. Choose another model.")
        return published[name]

    def _size_of(self, name: str) -> int:
        """A mirror's listing may have no sizes, but its reply to a range request has one."""
        file = self._describe(name)
        if not file.size and (part := hub_client.read_range(self.repo_id, name, self.commit, 0, 1)):
            file = self._require_published()[name] = file._replace(size=part.file_size)
        return file.size

    def _require_published(self) -> dict[str, Published]:
        if self._published is None:
            self._ask(self.commit)
        assert self._published is not None
        return self._published

    def _ask(self, revision: str) -> str:
        """Lists a revision on the hub, and returns its commit."""
        with self._explaining_failures():
            commit, self._published = _list_files(self.repo_id, revision, reconnects=True)
        return commit

    def _ask_briefly(self, revision: str) -> str | None:
        """As `_ask`, with a short deadline. None if the hub is unreachable, and the cache must do."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            return None
        try:
            request = partial(_list_files, self.repo_id, revision, reconnects=False)
            commit, self._published = hub_client.within(_DEADLINE_S, request)
        except Exception as error:
            self._is_unreachable, reason = True, hub_client.summary(error)
            _log.warning(
                f"Cannot check {self.repo_id} against the hub ({reason}), so the cached files are used."
            )
            return None
        return commit

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if not is_file(self.folder / name):
            if part := hub_client.read_range(self.repo_id, name, self.commit, start, stop):
                return part.data
            self.fetch([name])
        with self._explaining_failures(), open_regular(self.folder / name) as file:
            file.seek(start)
            return file.read(stop - start)

    def _require_space(self, files: Collection[Published]) -> None:
        needed_bytes = sum(file.size for file in files if not is_file(self._root / "blobs" / file.blob))
        existing = next(folder for folder in self.folder.absolute().parents if folder.exists())
        if needed_bytes > (free_bytes := shutil.disk_usage(existing).free):
            raise CorewiseError(
                f"Downloading {self.repo_id} needs {format_bytes(needed_bytes)}, but the disk of "
                f"{self._cache} has {format_bytes(free_bytes)} free. Make room, or set HF_HOME elsewhere."
            )

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except CorewiseError:
            raise
        except Exception as error:  # the client lets through the errors of its HTTP and Xet libraries
            is_cached = self._cached is not None and (self._root / "snapshots" / self._cached).exists()
            raise CorewiseError(
                hub_client.explain(
                    error, self.repo_id, self._revision, self._cache, is_partly_cached=is_cached
                )
            ) from error


def _list_files(repo_id: str, revision: str, *, reconnects: bool) -> tuple[str, dict[str, Published]]:
    commit, files = hub_client.list_files(repo_id, revision, reconnects=reconnects)
    if not is_commit(commit):  # which becomes a path
        raise ValueError("the reply names no commit")
    return commit, files
