"""Gets a model's weights into memory: from the cache if they are there, and by conversion if not."""

import glob
import hashlib
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from corewise._cache import PARTIAL_SUFFIX, source_digest, weights_folder
from corewise._checkpoints import Checkpoint, Tensors
from corewise._convert import store
from corewise._convert.calibration import calibration_sequences, input_energies
from corewise._convert.inventory import checked_tensors
from corewise._convert.matrices import convert_matrix, read_vector
from corewise._errors import CorewiseError
from corewise._graph import Graph, Weights
from corewise._progress import progress
from corewise._quant import WEIGHTS
from corewise._runtime import Team
from corewise._text import ChatTemplate, Tokenizer

_log = logging.getLogger("corewise")

_CALIBRATION_COST = 3
"""About how much longer a weight takes to calibrate than to pack, which keeps the progress bar even."""

_RECIPE_SOURCES = (
    "_convert/*.*",
    "_quant/*.py",
    "_models/*.py",
    "_graph/fusion.py",
    "_graph/weights.py",
    "_kernels/pack.py",
    "_kernels/rows.py",
)


def load_weights(
    checkpoint: Checkpoint, graph: Graph, name: str, tokenizer: Tokenizer, team: Team
) -> Weights:
    """`name` is `auto` or one of `WEIGHTS`."""
    name = "int4" if name == "auto" else name
    weights = Weights(graph, WEIGHTS[name])
    path = _cache_path(checkpoint, name)
    key = f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}"
    if store.load(path, weights.block, key=key, threads=team.size):
        return weights
    tensors = checked_tensors(checkpoint, graph)
    with _exclusive(path):
        if store.load(path, weights.block, key=key, threads=team.size):  # another process has just made it
            return weights
        weights = Weights(graph, WEIGHTS[name])
        _convert(
            checkpoint, tensors, graph, weights, tokenizer, team, f"Converting {checkpoint.name} to {name}"
        )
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
    return Weights.size(graph, WEIGHTS["int4" if name == "auto" else name])


def conversion_bytes(graph: Graph) -> int:
    """The most that conversion needs beside its result: two copies of a matrix, in the widest type."""
    return 2 * 4 * max(math.prod(matrix.padded_shape) for matrix in graph.matrices)


def _label(checkpoint: Checkpoint) -> str:
    """A name that means the same from any working directory."""
    is_folder = checkpoint.folder.resolve() == Path(checkpoint.name).expanduser().resolve()
    return str(checkpoint.folder.resolve()) if is_folder else checkpoint.name


def _cache_path(checkpoint: Checkpoint, name: str) -> Path:
    """One file per folder and format, so that a changed model or recipe replaces what it outdates."""
    place = hashlib.sha256(bytes(checkpoint.folder.resolve())).hexdigest()[:16]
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


def _convert(
    checkpoint: Checkpoint,
    tensors: Tensors,
    graph: Graph,
    out: Weights,
    tokenizer: Tokenizer,
    team: Team,
    title: str,
) -> None:
    calibrates = out.recipe.layers.is_quantized
    sizes = {matrix: math.prod(matrix.padded_shape) for matrix in graph.matrices}
    layer_weights = sum(size for matrix, size in sizes.items() if not matrix.is_vocabulary)
    with progress(title, sum(sizes.values()) + calibrates * _CALIBRATION_COST * layer_weights) as advance:
        for gain in graph.gains:
            out.gain(gain)[:] = read_vector(tensors.read, gain.name)
        energies = {}
        if calibrates:
            sequences = _sequences(checkpoint, tokenizer)
            energies = input_energies(
                graph, tensors.read, sequences, team, lambda done: advance(_CALIBRATION_COST * done)
            )
        # In order of use, so that a damaged matrix is named before those whose inputs it has spoilt.
        for matrix, size in sorted(
            sizes.items(), key=lambda item: item[0].input.serial if item[0].input else 0
        ):
            convert_matrix(matrix, out.matrix(matrix), tensors.read, energies.get(matrix), team)
            advance(size)


def _sequences(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[list[int]]:
    """With the model's own template, whichever the user chose, since the cached result serves them all."""
    template = None
    with suppress(CorewiseError):
        template = ChatTemplate.load(checkpoint.text)
    sequences = calibration_sequences(tokenizer, template, checkpoint.config.max_positions)
    if (largest := max(map(max, sequences))) >= checkpoint.config.vocab_size:
        raise CorewiseError(
            f"{checkpoint.name} is inconsistent: its tokenizer gives the id {largest:,}, but the model has "
            f"only {checkpoint.config.vocab_size:,} tokens. Check that all of its files come from one model."
        )
    return sequences
