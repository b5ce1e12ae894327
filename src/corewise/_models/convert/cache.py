"""The weight cache: one file for each model and recipe.

Every load checks every byte against the file's checksums, so damage can only ever cost a new conversion.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from corewise._cache import source_digest, weights_folder
from corewise._checkpoints import Checkpoint
from corewise._checkpoints.container import Container, checksum
from corewise._errors import CorewiseError
from corewise._models.convert import store
from corewise._models.graph import Graph, PackedWeights, QuantSpecs
from corewise._runtime.atomic import readers_mask, write_atomically

_log = logging.getLogger("corewise")

T = TypeVar("T")

SUFFIX = ".weights"

_SOURCE_CHECKSUM = "source_checksum"
_SOURCE_SUFFIXES = (".safetensors", ".bin")

_RECIPE_SOURCES = (
    "_checkpoints/**/*.py",
    "_models/**/*.py",
    "_models/convert/*.txt",
    "_kernels/formats/*.py",
    "_kernels/pack.py",
    "_kernels/rows.py",
)


class CacheLabel(NamedTuple):
    model: str
    weights: str
    key: str
    """Covers everything that the weights were made from."""


class Converted(NamedTuple, Generic[T]):
    weights: T
    source_checksum: str
    """Of the values that conversion read. Unlike the result, it is the same on every instruction set."""


def read_label(path: Path) -> CacheLabel | None:
    with suppress(CorewiseError, KeyError):
        return _label_of(Container(path))
    return None


class WeightCacheEntry:
    """One model's place in the cache. A changed model or recipe replaces what it outdates."""

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph, name: str, quant_specs: QuantSpecs, threads: int
    ) -> None:
        self._graph, self._forms, self._threads = graph, quant_specs, threads
        self._location = location = checkpoint.location.resolve()
        self._path = weights_folder() / f"{hashlib.sha256(bytes(location)).hexdigest()[:16]}-{name}{SUFFIX}"
        is_path = location == Path(checkpoint.name).expanduser().resolve()
        model = str(location) if is_path else checkpoint.name  # the same from any working directory
        self._label = CacheLabel(
            model, name, f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}"
        )

    def load(self, read: Callable[[store.StoredWeights, int], T]) -> Converted[T] | None:
        """`read` is `StoredWeights.load` or `StoredWeights.view`."""
        with suppress(CorewiseError, KeyError):
            if _label_of(container := Container(self._path)).key == self._label.key:
                weights = read(store.StoredWeights(container, self._graph, self._forms), self._threads)
                with suppress(OSError):
                    os.utime(self._path)  # `corewise cache` goes by the last use
                return Converted(weights, container.metadata[_SOURCE_CHECKSUM])
        return None

    def save(self, fill: Callable[[PackedWeights], str]) -> None:
        """`fill` returns the source's checksum. A cache that cannot be written costs only time."""
        metadata = self._label._asdict() | {_SOURCE_CHECKSUM: checksum(b"")}

        def fill_and_record(out: PackedWeights) -> None:
            metadata[_SOURCE_CHECKSUM] = fill(out)

        try:
            with write_atomically(self._path, mask=readers_mask(self._source_files())) as file:
                store.write(
                    file, self._graph, self._forms, fill_and_record, metadata=metadata, threads=self._threads
                )
        except OSError as error:
            _log.warning(
                f"Cannot keep the converted weights in {self._path.parent} ({error.strerror}), so every load "
                "will convert them again. Set COREWISE_CACHE to a writable folder with room."
            )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Saves a second process the work of converting. Without a lock, both convert, correctly."""
        from filelock import FileLock, Timeout

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self._path.with_suffix(".lock"))
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    _log.warning("Waiting for another process that is converting this model.")
                    stack.enter_context(lock.acquire())
            yield

    def _source_files(self) -> list[Path]:
        if not self._location.is_dir():
            return [self._location]
        return [
            path for path in self._location.iterdir() if path.suffix in _SOURCE_SUFFIXES and path.exists()
        ]


def _label_of(container: Container) -> CacheLabel:
    return CacheLabel(*(container.metadata[field] for field in CacheLabel._fields))
