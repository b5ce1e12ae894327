"""Where a model's files are, in a folder or on the hub, and the download of its weights."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from corewise._checkpoints.folder import LocalFolder
from corewise._checkpoints.hub import Snapshot
from corewise._checkpoints.remote import RemoteFile
from corewise._errors import CorewiseError
from corewise._files import is_file

Source: TypeAlias = LocalFolder | Snapshot

_Opened = TypeVar("_Opened")


class Download(Generic[_Opened]):
    """Files of weights, which the first call fetches and opens. Threads that read may call it at once."""

    def __init__(self, source: Source, names: Sequence[str], opener: Callable[[list[Path]], _Opened]) -> None:
        self._source, self._names, self._opener = source, names, opener
        self._lock = threading.Lock()
        self._opened: _Opened | None = None

    @property
    def is_pending(self) -> bool:
        source = self._source
        return isinstance(source, Snapshot) and not all(is_file(source.folder / name) for name in self._names)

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
    """The hub's client never fetches a file again that it already has, however damaged."""
    try:
        yield
    except CorewiseError as error:
        if isinstance(source, LocalFolder):
            raise
        raise CorewiseError(f"{error} `hf cache rm model/{source.repo_id}` discards this copy.") from None
