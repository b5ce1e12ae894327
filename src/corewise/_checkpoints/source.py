"""Where a model's files are, in a local folder or on the hub, and the download of its weights."""

import glob
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from corewise._checkpoints.companions import is_apple_double
from corewise._checkpoints.hub import Snapshot
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.tensors import stat_weights
from corewise._errors import CorewiseError
from corewise._files import is_file, is_folder

_Opened = TypeVar("_Opened")


class LocalFolder:
    """A model in a local folder, with the interface of `hub.Snapshot`."""

    def __init__(self, path: Path) -> None:
        try:
            self.folder = path.absolute()
            self._names = {entry.name for entry in path.iterdir()}
        except FileNotFoundError:
            raise CorewiseError(
                f"There is no folder or file {path}. Name a model's, or a hub id in the form owner/name."
            ) from None
        except NotADirectoryError:
            raise CorewiseError(
                f"{path} is not a folder, a GGUF or an intact file from `corewise quantize`. "
                "Name one of those, such as the folder that holds config.json."
            ) from None
        except OSError as error:
            raise CorewiseError(f"Cannot open the folder {path}: {error.strerror}.") from None

    def has(self, name: str) -> bool:
        """A broken link counts, so that reading it fails and it is not taken for an unpublished file."""
        return name in self._names

    def local_files(self) -> list[str]:
        return sorted(name for name in self._names if not is_folder(self.folder / name))

    def files(self) -> list[str]:
        """With those of its subfolders, in which repositories keep the parts of split GGUFs."""
        return self.local_files() + self.find("*/*")

    def find(self, pattern: str) -> list[str]:
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))
        return sorted(name for name in names if not is_apple_double(name))

    def peek(self, name: str) -> Path:
        return self.folder / name

    def fetch(self, names: Sequence[str]) -> None:
        """There is nothing to download."""

    def adopt(self) -> None:
        """There is no revision to move."""

    def identify(self, names: Sequence[str]) -> str:
        """Text that changes whenever these files can have changed. Stored batch results depend on it."""
        return f"[{', '.join(_version(stat_weights(self.folder / name)) for name in names)}]"


def _version(status: os.stat_result) -> str:
    """A copy can restore the modification time of the file that it overwrites, but not the change time."""
    stamp = f"Stamp(size={status.st_size}, modified_ns={status.st_mtime_ns}, inode={status.st_ino})"
    return f"({stamp}, {status.st_ctime_ns})"


class HubFolder:
    """A subfolder of a repository, with the interface of `hub.Snapshot`."""

    def __init__(self, snapshot: Snapshot, path: str) -> None:
        self._snapshot, self._prefix = snapshot, f"{path}/"
        self.repo_id, self.commit, self.folder = snapshot.repo_id, snapshot.commit, snapshot.folder / path

    def has(self, name: str) -> bool:
        return self._snapshot.has(self._prefix + name)

    def local_files(self) -> list[str]:
        return self._inside(self._snapshot.local_files())

    def files(self) -> list[str]:
        return self._inside(self._snapshot.files())

    def find(self, pattern: str) -> list[str]:
        return self._inside(self._snapshot.find(glob.escape(self._prefix) + pattern))

    def peek(self, name: str) -> Path | RemoteFile:
        return self._snapshot.peek(self._prefix + name)

    def fetch(self, names: Sequence[str]) -> None:
        self._snapshot.fetch([self._prefix + name for name in names])

    def adopt(self) -> None:
        self._snapshot.adopt()

    def identify(self, names: Sequence[str]) -> str:
        return f"{self._snapshot.identify(names)}/{self._prefix}"

    def _inside(self, names: list[str]) -> list[str]:
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]


Source: TypeAlias = LocalFolder | Snapshot | HubFolder


class Download(Generic[_Opened]):
    """Lazily fetched weight files: the first call downloads and opens them. Thread-safe."""

    def __init__(self, source: Source, names: Sequence[str], opener: Callable[[list[Path]], _Opened]) -> None:
        self._source, self._names, self._opener = source, names, opener
        self._lock = threading.Lock()
        self._opened: _Opened | None = None

    @property
    def is_pending(self) -> bool:
        is_on_hub = not isinstance(self._source, LocalFolder)
        return is_on_hub and not all(is_file(self._source.folder / name) for name in self._names)

    def peek(self) -> list[Path | RemoteFile]:
        return [self._source.peek(name) for name in self._names]

    def __call__(self) -> _Opened:
        with self._lock:
            if self._opened is None:
                self._source.fetch(self._names)
                with offering_to_discard(self._source):
                    self._opened = self._opener([self._source.folder / name for name in self._names])
                self._source.adopt()
            return self._opened


@contextmanager
def offering_to_discard(source: Source) -> Iterator[None]:
    """Adds to an error how to delete the cached copy: huggingface-hub never refetches a damaged file."""
    try:
        yield
    except CorewiseError as error:
        if isinstance(source, LocalFolder):
            raise
        raise CorewiseError(f"{error} `hf cache rm model/{source.repo_id}` discards this copy.") from None
