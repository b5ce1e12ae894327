"""Gets a model's weights into memory: from the cache if they are there, and by conversion if not."""

import glob
import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from corewise._cache import PARTIAL_SUFFIX, source_digest, weights_folder
from corewise._checkpoints import Checkpoint, Tensors
from corewise._convert import store
from corewise._convert.conversion import convert, working_bytes
from corewise._convert.forms import KEPT, choose_forms
from corewise._convert.inventory import checked_tensors
from corewise._graph import Graph, Weights
from corewise._runtime import Team
from corewise._text import Tokenizer

_log = logging.getLogger("corewise")

_RECIPE_SOURCES = (
    "_convert/*.*",
    "_quant/*.py",
    "_models/**/*.py",
    "_checkpoints/**/*.py",
    *(f"_graph/{name}.py" for name in ("fusion", "ops", "reference", "steps", "views", "weights")),
    *(f"_kernels/{name}.py" for name in ("pack", "rows")),
)


class Loader:
    """One model's weights, as `auto` or one of `WEIGHTS`. Until `load`, no value of theirs is read."""

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str) -> None:
        self._checkpoint, self._graph = checkpoint, graph
        self._name, self._forms = choose_forms(
            name, graph, self._tensors if checkpoint.keeps_formats else None
        )
        self.weight_bytes = Weights.size(graph, self._forms)

    @property
    def working_bytes(self) -> int:
        return working_bytes(self._graph, self._forms, keeps_formats=self._name == KEPT)

    def load(self, tokenizer: Tokenizer, team: Team) -> Weights:
        checkpoint, name = self._checkpoint, self._name
        if name == KEPT:  # this only moves bits about, which is not worth a second copy on disk
            return self._convert(tokenizer, team, f"Loading {checkpoint.name}")
        path = _cache_path(checkpoint, name)
        key = f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}"
        if weights := self._cached(path, key, team):
            return weights
        _ = self._tensors  # a faulty checkpoint is refused before any wait for the lock
        with _exclusive(path):
            if weights := self._cached(path, key, team):  # another process has just made it
                return weights
            weights = self._convert(tokenizer, team, f"Converting {checkpoint.name} to {name}")
            try:
                store.save(
                    path, weights.block, model=_label(checkpoint), weights=name, key=key, threads=team.size
                )
            except OSError as error:
                _log.warning(
                    f"Cannot keep the converted weights in {path.parent} ({error.strerror}), so every load "
                    "will convert them again. Set COREWISE_CACHE to a writable folder with room."
                )
        return weights

    @cached_property
    def _tensors(self) -> Tensors:
        return checked_tensors(self._checkpoint, self._graph)

    def _cached(self, path: Path, key: str, team: Team) -> Weights | None:
        weights = Weights(self._graph, self._forms)
        return weights if store.load(path, weights.block, key=key, threads=team.size) else None

    def _convert(self, tokenizer: Tokenizer, team: Team, title: str) -> Weights:
        weights = Weights(self._graph, self._forms)
        convert(self._checkpoint, self._tensors.read, self._graph, weights, tokenizer, team, title)
        return weights


def _label(checkpoint: Checkpoint) -> str:
    """A name that means the same from any working directory."""
    is_path = checkpoint.location.resolve() == Path(checkpoint.name).expanduser().resolve()
    return str(checkpoint.location.resolve()) if is_path else checkpoint.name


def _cache_path(checkpoint: Checkpoint, name: str) -> Path:
    """One file per model and format, so that a changed model or recipe replaces what it outdates."""
    place = hashlib.sha256(bytes(checkpoint.location.resolve())).hexdigest()[:16]
    return weights_folder() / f"{place}-{name}{store.SUFFIX}"


@contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Saves a second process the work of converting. Where there can be no lock, both convert, correctly."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"))
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                _log.warning("Waiting for another process that is converting this model.")
                stack.enter_context(lock.acquire())
            for abandoned in path.parent.glob(f"{glob.escape(path.name)}.*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
        yield
