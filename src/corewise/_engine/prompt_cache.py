"""The prompt cache: a `PageStore` on disk, in which long prefixes survive a restart.

Each full block has a key: a hash of its tokens and of the key before it. The chain starts from its namespace
and from all else that decides its bits. So a match ends only at a block's end, where a guarded one may.

A thread writes pages out while the engine goes on. It holds none, so it never makes a sequence wait or be
preempted. Instead it checks afterwards that the pool has not reused the page.
"""

import hashlib
import logging
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._cache import source_digest
from corewise._engine.config import EngineConfig
from corewise._engine.page_files import KEY_BYTES, Buffers, PageFiles, private_folder
from corewise._engine.pages import LEAST_STORED_BLOCKS, PagePool, SequenceBlocks, Slot
from corewise._engine.tiering import ResidentModel
from corewise._kernels import PAGE_TOKENS
from corewise._models.graph import KVCache, PackedWeights
from corewise._runtime.jit import Isa

T = TypeVar("T")

_log = logging.getLogger("corewise")

_MOST_READERS = 16
_BLOCK_AGE_NS = 1000
"""Each block counts as used this much earlier than the one before it, so a prefix is evicted from its end."""


@contextmanager
def prompt_cache(
    config: EngineConfig, residents: Sequence[ResidentModel], digest: str, isa: Isa
) -> Iterator[None]:
    """Backs the pools of the target and of any draft model. Leaving waits for what is still to be written."""
    assert config.prompt_cache is not None
    files = PageFiles(private_folder(Path(config.prompt_cache)), int(config.prompt_cache_size))
    readers = _Threads(min(residents[0].runner.team.size, _MOST_READERS))
    with closing(readers), closing(_Threads(1)) as writer:
        writer.submit(files.trim)
        for index, (_, weights, kv, runner) in enumerate(residents):
            layout = kv.format.name, kv.layout.page_bytes, kv.layout.windows, kv.layout.state_pages
            model = digest, index, _weights_digest(weights, readers), layout, isa, _code_version()
            runner.pool.store = DiskStore(repr(model), kv, runner.pool, files, readers, writer)
        yield


def _weights_digest(weights: PackedWeights, threads: "_Threads") -> bytes:
    """Of the weights as kernels read them. Calibration can give others from the same checkpoint."""

    def digest(values: NDArray[Any]) -> bytes:
        hasher = xxhash.xxh3_128()
        hasher.update(values.reshape(-1).view(np.uint8).data)
        return hasher.digest()

    # What lies outside `block` is a `RowTable` in its file, which is converted without calibration.
    resident = [each for each in weights.arrays.values() if np.may_share_memory(each, weights.block)]
    return _hash(b"".join(threads.map(digest, resident)))


def _code_version() -> tuple[object, ...]:
    """LLVM compiles the kernels, and NumPy computes RoPE's tables with the system's math library."""
    from importlib.metadata import version  # slow to import

    system = platform.libc_ver(), platform.mac_ver()[0]
    return source_digest("**/*.py"), version("llvmlite"), np.__version__, system


def _hash(data: bytes) -> bytes:
    """Cryptographic, or a caller could make up tokens whose key is that of another's."""
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


@dataclass
class _Chain:
    """A sequence's keys in one RoPE stage."""

    rope_stage: int
    keys: list[bytes]
    """The root's, and then one for each block."""
    used_ns: int = field(default_factory=time.time_ns)
    unreadable: set[Slot] = field(default_factory=set)


class _Write(NamedTuple):
    chain: _Chain
    slot: Slot
    pages: Sequence[int]
    generations: list[int]
    """Of the pages, when they were offered."""


class DiskStore:
    """Has a file for each slot."""

    def __init__(
        self,
        model: str,
        kv: KVCache,
        pool: PagePool,
        files: PageFiles,
        readers: "_Threads",
        writer: "_Threads",
    ) -> None:
        """`model` names all that decides a page's bits, other than the tokens and the RoPE stage."""
        self._model, self._kv, self._generations = model, kv, pool.generations
        self._files, self._readers, self._writer = files, readers, writer
        self._chains = WeakKeyDictionary[SequenceBlocks, _Chain]()
        layout = kv.layout
        self._slot_bytes: dict[int | None, int] = {None: layout.state_pages * layout.page_bytes}
        for index, group in enumerate(layout.groups):
            self._slot_bytes[index] = sum(spec.heads * layout.head_bytes(spec) for spec in group.values())

    def has(self, sequence: SequenceBlocks, slot: Slot) -> bool:
        chain = self._chain(sequence, slot.block)
        return slot not in chain.unreadable and self._is_saved(chain, slot)

    def load(
        self, sequence: SequenceBlocks, pages: Mapping[Slot, Sequence[int]], copies: Iterable[tuple[int, int]]
    ) -> bool:
        for source, destination in copies:
            self._kv.copy(source, destination)
        chain = self._chain(sequence, max(slot.block for slot in pages))

        def read(slot: Slot) -> bool:
            for page in pages[slot]:
                self._kv.relabel(page, slot.group)
            return self._files.read(_key(chain, slot), self._buffers(slot, pages[slot]))

        results = zip(pages, self._readers.map(read, pages), strict=True)
        unreadable = {slot for slot, is_intact in results if not is_intact}
        chain.unreadable |= unreadable
        return not unreadable

    def save(self, sequence: SequenceBlocks, pages: Mapping[Slot, Sequence[int]]) -> None:
        chain = self._chain(sequence, max(slot.block for slot in pages))
        writes = [
            _Write(chain, slot, each, [self._generations[page] for page in each])
            for slot, each in pages.items()
        ]
        self._writer.submit(partial(self._write_all, writes)).add_done_callback(_log_failure)

    def _write_all(self, writes: list[_Write]) -> None:
        """All that exists is marked as used first, so that making room for the rest does not delete it."""
        for chain, slot, _, _ in writes:
            self._files.touch(_key(chain, slot), _used_ns(chain, slot))
            if self._kv.layout.state_pages and slot.group == 0:
                self._files.touch(_key(chain, slot._replace(group=None)), _used_ns(chain, slot))
        for write in writes:
            chain, slot, pages, _ = write
            is_unchanged = partial(self._is_unchanged, write)
            if pages and is_unchanged() and self._is_wanted(chain, slot):
                buffers = self._buffers(slot, pages)
                if not self._files.write(_key(chain, slot), buffers, _used_ns(chain, slot), is_unchanged):
                    return

    def _is_unchanged(self, write: _Write) -> bool:
        return [self._generations[page] for page in write.pages] == write.generations

    def _is_wanted(self, chain: _Chain, slot: Slot) -> bool:
        """A snapshot is as large as many blocks, so one that closely follows another is left out."""
        nearby = range(LEAST_STORED_BLOCKS if slot.group is None else 1)
        return not any(self._is_saved(chain, slot._replace(block=slot.block - back)) for back in nearby)

    def _is_saved(self, chain: _Chain, slot: Slot) -> bool:
        return self._files.has(_key(chain, slot), self._slot_bytes[slot.group])

    def _buffers(self, slot: Slot, pages: Sequence[int]) -> Buffers:
        return [self._kv.memory[page, : self._slot_bytes[slot.group]] for page in pages]

    def _chain(self, sequence: SequenceBlocks, last_block: int) -> _Chain:
        chain = self._chains.get(sequence)
        if chain is None or chain.rope_stage != sequence.rope_stage:
            root = _hash(repr((self._model, sequence.namespace.name, sequence.rope_stage)).encode())
            chain = self._chains[sequence] = _Chain(sequence.rope_stage, [root])
        for block in range(len(chain.keys) - 1, last_block + 1):
            tokens = sequence.block_tokens(block, len(sequence.tokens))
            assert len(tokens) == PAGE_TOKENS
            chain.keys.append(_hash(chain.keys[-1] + repr(tokens).encode()))
        return chain


def _key(chain: _Chain, slot: Slot) -> bytes:
    return _hash(chain.keys[slot.block + 1] + repr(slot.group).encode())


def _used_ns(chain: _Chain, slot: Slot) -> int:
    return chain.used_ns - slot.block * _BLOCK_AGE_NS


def _log_failure(result: Future[None]) -> None:
    if error := result.exception():
        _log.error("The prompt cache has failed to save a prefix.", exc_info=error)


class _Threads:
    """Unlike an executor's, these start at once, and so do not inherit the engine thread's single core.

    They also go on working after the main thread has ended, as the engine does.
    """

    def __init__(self, count: int) -> None:
        self._jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._threads = [
            threading.Thread(target=self._run, name="corewise-prompt-cache", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        result = Future[T]()
        self._jobs.put((job, result))
        return result

    def map(self, function: Callable[[Any], T], items: Iterable[object]) -> list[T]:
        results = [self.submit(partial(function, item)) for item in items]
        return [result.result() for result in results]

    def close(self) -> None:
        """Waits for the jobs that have been submitted."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        for job, result in iter(self._jobs.get, None):
            try:
                result.set_result(job())
            except Exception as error:
                result.set_exception(error)
