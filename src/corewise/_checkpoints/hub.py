"""One commit of a model on the Hugging Face hub, kept in the cache that all hub clients share.

Importing the client takes a fifth of a second, so a cached model is found by the cache's layout alone:

    refs/<revision>            the commit that a branch or tag pointed to when it was last fetched
    snapshots/<commit>/<file>  the files fetched so far, by any client; each appears only once whole
    .no_exist/<commit>/<file>  marks a file that the commit is known to lack
    trees/<commit>.json        the commit's files, as newer clients record them

A file that none of these accounts for may yet be published, so the hub is asked.
"""

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from corewise._errors import CorewiseError, format_bytes
from corewise._files import is_file, read_json, read_text

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?!.*(?:--|\.\.))(?:{_WORD}/)?{_WORD}", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)[^\s/\\:\0]+(?:/[^\s/\\:\0]+)*")  # becomes a path under refs/
_PATH = re.compile(r"\w[^/\\:\0]*(?:/\w[^/\\:\0]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repo_id(name: str) -> bool:
    return _REPO_ID.fullmatch(name) is not None


class Snapshot:
    """A revision that is in the cache stays at its cached commit; any other is resolved once, here."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import constants

        revision = "main" if revision is None else revision
        if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
            raise CorewiseError(f"The revision {revision!r} is not the name of a branch, tag or commit.")
        self.repo_id = repo_id
        self._cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._root = self._cache / f"models--{repo_id.replace('/', '--')}"
        self._sizes: dict[str, int] | None = None  # of every published file, once the hub has been asked
        self._revision = revision
        self.commit = self._cached_commit(revision) or self._resolve(revision)
        self.folder = self._root / "snapshots" / self.commit

    def has(self, name: str) -> bool:
        """Whether the commit has this file, fetched or not."""
        marker = self._root / ".no_exist" / self.commit / name
        if is_file(self.folder / name):
            return True
        if is_file(marker):
            return False
        if name in self._listing():
            return True
        _record(marker, "")
        return False

    def files(self) -> list[str]:
        """Every file of the commit, but for any whose path would lead out of the snapshot."""
        return [name for name in self._listing() if _PATH.fullmatch(name)]

    def fetched_files(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if is_file(path)]

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads whichever of these files the folder lacks."""
        if not (wanted := [name for name in names if not is_file(self.folder / name)]):
            return
        from huggingface_hub import hf_hub_download

        # Asking first also fails at once with no network, where a download would retry for half a minute.
        sizes = self._ask_sizes()
        if absent := [name for name in wanted if name not in sizes]:
            raise CorewiseError(f"{self.repo_id} is published without {absent[0]}. Choose another model.")
        with self._explaining_failures(self.commit):
            self._require_space(sum(sizes[name] for name in wanted))
            for name in wanted:
                hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=self._cache)

    def identify(self, names: Sequence[str]) -> str:
        """Text that changes whenever these files can have changed."""
        return f"{self.repo_id}@{self.commit}"

    def _listing(self) -> Collection[str]:
        return self._sizes or self._cached_tree() or self._ask_sizes()

    def _cached_commit(self, revision: str) -> str | None:
        if not _COMMIT.fullmatch(revision):
            with suppress(CorewiseError):
                revision = read_text(self._root / "refs" / revision, 100).strip()
        return revision if _COMMIT.fullmatch(revision) else None

    def _cached_tree(self) -> Collection[str]:
        with suppress(CorewiseError):
            match read_json(self._root / "trees" / f"{self.commit}.json"):
                case {"format_version": 1, "files": dict(files)}:
                    return files
        return ()

    def _resolve(self, revision: str) -> str:
        commit, self._sizes = self._ask(revision)
        with suppress(OSError):  # a ref with no snapshot would make other clients call the cache corrupt
            (self._root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
            _record(self._root / "refs" / revision, commit)
        return commit

    def _ask_sizes(self) -> dict[str, int]:
        if self._sizes is None:
            _, self._sizes = self._ask(self.commit)
        return self._sizes

    def _ask(self, revision: str) -> tuple[str, dict[str, int]]:
        """The revision's commit, and its files' sizes: 0 where a mirror does not give them."""
        from huggingface_hub import HfApi, constants

        with self._explaining_failures(revision):
            info = HfApi().model_info(
                self.repo_id, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
            if not info.sha or not _COMMIT.fullmatch(info.sha) or info.siblings is None:
                raise ValueError("the reply names no commit or no files")
            return info.sha, {file.rfilename: file.size or 0 for file in info.siblings}

    def _require_space(self, needed_bytes: int) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        if needed_bytes > (free_bytes := shutil.disk_usage(self._root).free):
            raise CorewiseError(
                f"Downloading {self.repo_id} needs {format_bytes(needed_bytes)}, but the disk of "
                f"{self._cache} has {format_bytes(free_bytes)} free. Make room, or set HF_HOME elsewhere."
            )

    @contextmanager
    def _explaining_failures(self, revision: str) -> Iterator[None]:
        try:
            yield
        except CorewiseError:
            raise
        except Exception as error:  # the client lets through the errors of its HTTP and Xet libraries
            raise CorewiseError(self._explain(error, revision)) from error

    def _explain(self, error: Exception, revision: str) -> str:
        from huggingface_hub import constants, errors

        name, hub = self.repo_id, constants.ENDPOINT
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        detail = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        code = getattr(error, "errno", None)

        if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            return f"The disk of {self._cache} filled up with {name}. Make room, or set HF_HOME elsewhere."
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return f"Cannot save {name} in {self._cache} ({detail}). Set HF_HOME to a writable folder."
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated. Ask for access at {hub}/{name}, then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError) and revision != self._revision:
            return f"The cached commit of {name} has left the hub. Update it with `hf download {name}`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {revision!r}. Name one of its branches, tags or commits."
        if status in (401, 403, 404):  # the hub does not tell a private model from a missing one
            at = "" if self._revision == "main" else f" at revision {self._revision!r}"
            return (
                f"{name} is neither a folder here nor a model that the hub offers{at} (HTTP {status}). "
                "Check the name; for a private model, run `hf auth login` or set a valid HF_TOKEN."
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            cause = "HF_HUB_OFFLINE is set. Unset it"
        else:
            cause = f"fetching it from {hub} failed ({detail}). Check the network and try again"
        if is_file((folder := self._root / "snapshots" / revision) / "config.json"):
            return f"{name} may be only partly in the cache, and {cause}, or use {folder} as it stands."
        return f"{name} is not in the cache, and {cause}, or name a local folder."


def _record(path: Path, text: str) -> None:
    """Leaves a note in the cache, whole or not at all. Without it, the next start just asks the hub again."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
