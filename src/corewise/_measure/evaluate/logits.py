"""Runs tokens through a loaded model for their logits, and keeps a reference's logits on disk."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from corewise._cache import cache_folder
from corewise._engine.api import Stream
from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._errors import CorewiseError, EngineError, format_bytes
from corewise._progress import progress


def run_passes(
    model: LoadedModel, passes: Sequence[ScoringPass], costs: Sequence[int], description: str
) -> int:
    """Returns how many tokens were computed. The bar advances by each pass's cost."""
    computed = 0
    with (
        progress(description, sum(costs)) as advance,
        Stream(model.prepare_passes(passes)) as stream,
    ):
        for _ in passes:
            place, piece = stream._receive()
            if piece.finish_reason == "cancelled" or not piece.stats:
                raise EngineError("The LLM was closed while it was being evaluated.")
            computed += piece.stats.prompt_tokens - piece.stats.cached_tokens
            advance(costs[place])
    return computed


class LogitsFile:
    """`[rows, width]` float32 on disk, since a thousand tokens' logits can be a gigabyte.

    It is read and written a row at a time. With mmap, a full disk would kill the process.
    """

    def __init__(
        self, file: IO[bytes], width: int, disk_faults: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._file, self._row_bytes, self._disk_faults = file, 4 * width, disk_faults

    def __setitem__(self, row: int, logits: NDArray[np.float32]) -> None:
        with self._disk_faults():
            self._file.seek(row * self._row_bytes)
            self._file.write(logits.tobytes())
            self._file.flush()

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        with self._disk_faults():
            self._file.seek(row * self._row_bytes)
            return np.frombuffer(self._file.read(self._row_bytes), np.float32)


@contextmanager
def open_logits_file(chunks: int, rows_per_chunk: int, width: int) -> Iterator[LogitsFile]:
    """The file has no name, so nothing is left of it however the process ends."""
    folder, chunk_bytes = _folder(), 4 * rows_per_chunk * width
    size, advice = format_bytes(chunk_bytes), "Set COREWISE_CACHE to a folder with more room."
    if chunks > 1:
        size += f" a chunk, or {format_bytes(chunks * chunk_bytes)} for {chunks:,}"
        advice = "Use fewer chunks with --limit, or set COREWISE_CACHE to a folder with more room."
    disk_faults = partial(_disk_faults, folder, advice)
    with disk_faults():
        if chunks * chunk_bytes > (free := shutil.disk_usage(folder).free):
            raise CorewiseError(
                f"The reference's logits take {size}, and {folder} has {format_bytes(free)} free. {advice}"
            )
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield LogitsFile(file, width, disk_faults)
    finally:
        with suppress(OSError):  # closing tries a failed write again
            file.close()


def _folder() -> Path:
    """The cache folder if it is writable, since the system's temporary folder is often in memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return cache_folder() if os.access(cache_folder(), os.W_OK) else Path(tempfile.gettempdir())


@contextmanager
def _disk_faults(folder: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CorewiseError(
            f"Cannot keep the reference's logits in {folder}: {error.strerror or error}. {advice}"
        ) from None
