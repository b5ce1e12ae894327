"""Gets a model's weights into memory: from a saved file or the weight cache, or else by conversion.

The weight cache has one file for each model and recipe. Every load verifies the file's checksums, so a
corrupt entry costs only a new conversion.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from corewise._cache import source_digest, weights_folder
from corewise._checkpoints import Checkpoint, RandomCheckpoint, SavedCheckpoint, Tensors
from corewise._checkpoints.container import Container, checksum
from corewise._checks import quote
from corewise._errors import CorewiseError
from corewise._models.convert import store
from corewise._models.convert.conversion import ChecksummedReads, checked_tensors, convert, working_bytes
from corewise._models.convert.mixed_precision import NATIVE, choose_quant_specs
from corewise._models.convert.random_weights import random_view, random_weights
from corewise._models.convert.saving import stored_quant_specs
from corewise._models.graph import Graph, PackedWeights, QuantSpecs
from corewise._models.graph.sharding import WeightSource
from corewise._models.graph.weights import row_tables
from corewise._runtime.atomic import readers_mask, write_atomically
from corewise._runtime.team import Team
from corewise._text import Tokenizer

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
"""The source that decides a conversion's result. Its digest is part of the cache key."""


class WeightLoader:
    """One model's weights, as `auto` or one of `WEIGHTS`.

    Constructing it reads no weights, except to compare a quantized checkpoint's two copies of a tied head.
    """

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str) -> None:
        self._config = checkpoint.config
        self._source: _SavedSource | _RandomSource | _ConvertedSource
        if isinstance(checkpoint, SavedCheckpoint):
            self._source = _SavedSource(checkpoint, graph, name)
        elif isinstance(checkpoint, RandomCheckpoint):
            self._source = _RandomSource(graph, name)
        else:
            self._source = _ConvertedSource(checkpoint, graph, name)
        self.name, self.quant_specs = self._source.name, self._source.quant_specs
        self.weight_bytes = PackedWeights.size(graph, self.quant_specs)

    @property
    def working_bytes(self) -> int:
        """The memory that a conversion needs besides the weights."""
        return self._source.working_bytes

    @property
    def is_converted(self) -> bool:
        """Whether `load` needs no calibration: the weights are quantized already, or in the cache."""
        return self._source.is_converted

    @property
    def digest(self) -> str:
        """Of the config and of every weight, the same on any machine. Known after `load` or `view`."""
        config = json.dumps(self._config.members, sort_keys=True)
        return hashlib.sha256(f"{config}{self._source.checksum}".encode()).hexdigest()

    def load(self, tokenizer: Tokenizer, team: Team) -> PackedWeights:
        """The weights in this process's own memory, where no change to a file can reach them.

        Only a `RowTable` stays in its file: see `RandomAccess`.
        """
        return self._source.load(tokenizer, team)

    def view(self, tokenizer: Tokenizer, team: Team) -> WeightSource:
        """For a tensor-parallel rank to copy its shard from, without the whole model being in memory."""
        return self._source.view(tokenizer, team)


class _SavedSource:
    working_bytes, is_converted = 0, True

    def __init__(self, checkpoint: SavedCheckpoint, graph: Graph, name: str) -> None:
        if name not in ("auto", checkpoint.recipe):
            raise CorewiseError(
                f"{checkpoint.name} was saved as {quote(checkpoint.recipe)}, so it cannot run as {name}. "
                "Leave weights at auto, or use the unquantized model."
            )
        self.name, self.quant_specs = checkpoint.recipe, stored_quant_specs(checkpoint, graph)
        self._checkpoint, self._graph, self.checksum = checkpoint, graph, checkpoint.fingerprint

    @cached_property
    def _stored(self) -> store.StoredWeights:
        """Only now is a file on the hub downloaded, so one that does not fit never is."""
        return store.StoredWeights(self._checkpoint.container, self._graph, self.quant_specs)

    def load(self, tokenizer: Tokenizer, team: Team) -> PackedWeights:
        return self._stored.load(team.size)

    def view(self, tokenizer: Tokenizer, team: Team) -> WeightSource:
        return self._stored.view(team.size)


class _RandomSource:
    working_bytes, is_converted, checksum = 0, True, "random"

    def __init__(self, graph: Graph, name: str) -> None:
        self._graph = graph
        self.name, self.quant_specs = choose_quant_specs(name, graph, None)

    def load(self, tokenizer: Tokenizer, team: Team) -> PackedWeights:
        return random_weights(self._graph, self.quant_specs, team)

    def view(self, tokenizer: Tokenizer, team: Team) -> WeightSource:
        return random_view(self._graph, self.quant_specs, team)


class CacheLabel(NamedTuple):
    """What a cache file holds, as its metadata says."""

    model: str
    weights: str
    key: str
    """The checkpoint's fingerprint, the recipe and the digest of `_RECIPE_SOURCES`."""


class _CacheHit(NamedTuple, Generic[T]):
    weights: T
    source_checksum: str
    """Of the values that conversion read. Unlike the result, it is the same on every instruction set."""


class CacheEntry:
    """The cache file for one model, adapter and recipe. A new key overwrites the old one's file."""

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph, name: str, quant_specs: QuantSpecs, threads: int
    ) -> None:
        self._graph, self._quant_specs, self._threads = graph, quant_specs, threads
        self._location = location = checkpoint.location.resolve()
        adapter = checkpoint.adapter
        self._adapter_files = [file.resolve() for file in adapter.files] if adapter else []
        place = hashlib.sha256(b"".join(map(bytes, [location, *self._adapter_files]))).hexdigest()[:16]
        self._path = weights_folder() / f"{place}-{name}{SUFFIX}"
        is_path = location == Path(checkpoint.name).expanduser().resolve()
        model = str(location) if is_path else checkpoint.name  # the same from any working directory
        key = f"{checkpoint.fingerprint}-{name}-{source_digest(*_RECIPE_SOURCES)}"
        self._label = CacheLabel(model, f"{name}+{adapter.name}" if adapter else name, key)

    def load(self, read: Callable[[store.StoredWeights, int], T]) -> _CacheHit[T] | None:
        """`read` is `StoredWeights.load` or `StoredWeights.view`."""
        with suppress(CorewiseError, KeyError):
            if _label_of(container := Container(self._path)).key == self._label.key:
                weights = read(store.StoredWeights(container, self._graph, self._quant_specs), self._threads)
                with suppress(OSError):
                    os.utime(self._path)  # `corewise cache` goes by the last use
                return _CacheHit(weights, container.metadata[_SOURCE_CHECKSUM])
        return None

    def save(self, fill: Callable[[PackedWeights], str]) -> None:
        """`fill` returns the source's checksum. A cache that cannot be written costs only time."""
        metadata = self._label._asdict() | {_SOURCE_CHECKSUM: checksum(b"")}

        def fill_and_record(out: PackedWeights) -> None:
            metadata[_SOURCE_CHECKSUM] = fill(out)

        try:
            mask = readers_mask([*self._source_files(), *self._adapter_files])
            with write_atomically(self._path, mask=mask) as file:
                store.write(
                    file,
                    self._graph,
                    self._quant_specs,
                    fill_and_record,
                    metadata=metadata,
                    threads=self._threads,
                )
        except OSError as error:
            _log.warning(
                f"Cannot keep the converted weights in {self._path.parent} ({error.strerror}), so every load "
                "will convert them again. Set COREWISE_CACHE to a writable folder with room."
            )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """A lock that spares a second process the conversion. If locking fails, both convert, correctly."""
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


class _ConvertedSource:
    """Converts through the weight cache. Of concurrent processes, one converts and the others wait.

    With no writable cache, each converts in memory, and keeps any `RowTable` there too.
    """

    checksum: str

    def __init__(self, checkpoint: Checkpoint, graph: Graph, name: str) -> None:
        self._checkpoint, self._graph = checkpoint, graph
        self.name, self.quant_specs = choose_quant_specs(
            name, graph, self._tensors if checkpoint.keeps_formats else None
        )
        self._is_lossless = self.name == NATIVE and not checkpoint.adapter

    @property
    def working_bytes(self) -> int:
        return working_bytes(self._graph, self.quant_specs, keeps_formats=self._is_lossless)

    @property
    def is_converted(self) -> bool:
        entry = CacheEntry(self._checkpoint, self._graph, self.name, self.quant_specs, threads=1)
        return self._is_lossless or entry.load(lambda *_: None) is not None

    def load(self, tokenizer: Tokenizer, team: Team) -> PackedWeights:
        if row_tables(self._graph):
            return self._from_file(tokenizer, team, store.StoredWeights.load)
        if self._is_lossless:  # repacking is too cheap to be worth a second copy on disk
            return self._in_memory(tokenizer, team)
        entry = self._entry(team)
        with self._cached(entry, store.StoredWeights.load) as cached:
            if cached:
                return self._adopt(cached)
            weights = self._in_memory(tokenizer, team)

            def copy(out: PackedWeights) -> str:
                weights.copy_to(out)
                return self.checksum

            entry.save(copy)
            return weights

    def view(self, tokenizer: Tokenizer, team: Team) -> WeightSource:
        return self._from_file(tokenizer, team, store.StoredWeights.view)

    def _from_file(
        self, tokenizer: Tokenizer, team: Team, read: Callable[[store.StoredWeights, int], T]
    ) -> T | PackedWeights:
        """On a miss, converts straight into the cache, with one matrix in memory at a time."""
        entry = self._entry(team)
        with self._cached(entry, read) as cached:
            if not cached:
                entry.save(partial(self._convert, tokenizer, team))
        cached = cached or entry.load(read)
        return self._adopt(cached) if cached else self._in_memory(tokenizer, team)

    @contextmanager
    def _cached(
        self, entry: CacheEntry, read: Callable[[store.StoredWeights, int], T]
    ) -> Iterator[_CacheHit[T] | None]:
        """Yields the entry's weights, or on a miss None, holding the lock while the block converts."""
        if cached := entry.load(read):
            yield cached
            return
        _ = self._tensors  # a faulty checkpoint is refused before any wait for the lock
        with entry.exclusive():
            yield entry.load(read)  # another process may just have made them

    def _adopt(self, cached: _CacheHit[T]) -> T:
        self.checksum = cached.source_checksum
        return cached.weights

    @cached_property
    def _tensors(self) -> Tensors:
        return checked_tensors(self._checkpoint, self._graph)

    def _entry(self, team: Team) -> CacheEntry:
        return CacheEntry(self._checkpoint, self._graph, self.name, self.quant_specs, team.size)

    def _in_memory(self, tokenizer: Tokenizer, team: Team) -> PackedWeights:
        weights = PackedWeights(self._graph, self.quant_specs)
        self.checksum = self._convert(tokenizer, team, weights)
        return weights

    def _convert(self, tokenizer: Tokenizer, team: Team, out: PackedWeights) -> str:
        """Returns the source's checksum."""
        model, reads = self._checkpoint.name, ChecksummedReads(self._tensors)
        title = f"Loading {model}" if self.name == NATIVE else f"Converting {model} to {self.name}"
        if adapter := self._checkpoint.adapter:
            title += f" with {adapter.name}"
        convert(self._checkpoint, reads.read, self._graph, out, tokenizer, team, title)
        return reads.checksum


def read_label(path: Path) -> CacheLabel | None:
    with suppress(CorewiseError, KeyError):
        return _label_of(Container(path))
    return None


def _label_of(container: Container) -> CacheLabel:
    return CacheLabel(*(container.metadata[field] for field in CacheLabel._fields))
