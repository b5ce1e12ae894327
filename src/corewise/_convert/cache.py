"""The weight cache: one file for each model and recipe.

Every load checks every byte against the file's checksums, so damage can only ever cost a new conversion.
"""

import glob
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from corewise._cache import PARTIAL_SUFFIX, source_digest, weights_folder, write_atomically
from corewise._checkpoints import Checkpoint
from corewise._checkpoints.container import Container
from corewise._convert import store
from corewise._errors import CorewiseError
from corewise._graph import Forms, Graph, Weights

_log = logging.getLogger("corewise")

SUFFIX = ".weights"

_RECIPE_SOURCES = (
    "_convert/*.*",
    "_quant/*.py",
    "_models/**/*.py",
    "_checkpoints/**/*.py",
    *(f"_graph/{name}.py" for name in ("fusion", "ops", "reference", "steps", "views", "weights")),
    *(f"_kernels/{name}.py" for name in ("pack", "rows")),
)


class Label(NamedTuple):
    model: str
    weights: str
    key: str
    """Covers everything that the weights were made from."""


def read_label(path: Path) -> Label | None:
    with suppress(CorewiseError, KeyError):
        return _label_of(Container(path))
    return None


class Entry:
    """One model's place in the cache. A changed model or recipe replaces what it outdates."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str, forms: Forms, threads: int) -> None:
        self._graph, self._forms, self._threads = graph, forms, threads
        location = checkpoint.location.resolve()
        self._path = weights_folder() / f"{hashlib.sha256(bytes(location)).hexdigest()[:16]}-{name}{SUFFIX}"
        is_path = location == Path(checkpoint.name).expanduser().resolve()
        model = str(location) if is_path else checkpoint.name  # the same from any working directory
        self._label = Label(model, name, f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}")

    def load(self, holding: store.Holding) -> Weights | None:
        with suppress(CorewiseError, KeyError):
            if _label_of(container := Container(self._path)).key == self._label.key:
                weights = store.Stored(container, self._graph, self._forms).load(holding, self._threads)
                with suppress(OSError):
                    os.utime(self._path)  # `corewise cache` goes by the last use
                return weights
        return None

    def save(self, fill: Callable[[Weights], None]) -> None:
        """A cache that cannot be written costs only time."""
        try:
            with write_atomically(self._path) as file:
                store.write(
                    file,
                    self._graph,
                    self._forms,
                    fill,
                    metadata=self._label._asdict(),
                    threads=self._threads,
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
                for abandoned in self._path.parent.glob(f"{glob.escape(self._path.name)}.*{PARTIAL_SUFFIX}"):
                    abandoned.unlink()
            yield


def _label_of(container: Container) -> Label:
    return Label(*(container.metadata[field] for field in Label._fields))
