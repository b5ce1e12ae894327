"""Gets a model's weights into memory: from the cache if they are there, and by conversion if not."""

import glob
import hashlib
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from corewise._cache import PARTIAL_SUFFIX, source_digest, weights_folder
from corewise._checkpoints import Checkpoint
from corewise._convert import store
from corewise._convert.conversion import convert
from corewise._convert.forms import KEPT, choose_forms
from corewise._convert.inventory import checked_tensors
from corewise._graph import Graph, Weights
from corewise._runtime import Team
from corewise._text import Tokenizer

_log = logging.getLogger("corewise")

_RECIPE_SOURCES = (
    "_convert/*.*",
    "_quant/*.py",
    "_models/*.py",
    *(f"_graph/{name}.py" for name in ("fusion", "steps", "views", "weights")),
    *(f"_kernels/{name}.py" for name in ("pack", "rows")),
)


def load_weights(
    checkpoint: Checkpoint, graph: Graph, name: str, tokenizer: Tokenizer, team: Team
) -> Weights:
    """`name` is `auto` or one of `WEIGHTS`."""
    name, forms = choose_forms(checkpoint, graph, name)
    weights = Weights(graph, forms)
    if name == KEPT:  # this only moves bits about, which is not worth a second copy on disk
        read = checked_tensors(checkpoint, graph).read
        convert(checkpoint, read, graph, weights, tokenizer, team, f"Loading {checkpoint.name}")
        return weights
    path = _cache_path(checkpoint, name)
    key = f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}"
    if store.load(path, weights.block, key=key, threads=team.size):
        return weights
    read = checked_tensors(checkpoint, graph).read
    with _exclusive(path):
        if store.load(path, weights.block, key=key, threads=team.size):  # another process has just made it
            return weights
        weights = Weights(graph, forms)
        convert(checkpoint, read, graph, weights, tokenizer, team, f"Converting {checkpoint.name} to {name}")
        try:
            store.save(
                path, weights.block, model=_label(checkpoint), weights=name, key=key, threads=team.size
            )
        except OSError as error:
            _log.warning(
                f"Cannot keep the converted weights in {path.parent} ({error.strerror}), so every load will "
                "convert them again. Set COREWISE_CACHE to a writable folder with room."
            )
    return weights


def weights_bytes(checkpoint: Checkpoint, graph: Graph, name: str) -> int:
    return Weights.size(graph, choose_forms(checkpoint, graph, name)[1])


def conversion_bytes(graph: Graph) -> int:
    """The most that conversion needs beside its result: two copies of a matrix, in the widest type."""
    return 2 * 4 * max(math.prod(matrix.padded_shape) for matrix in graph.matrices)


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
