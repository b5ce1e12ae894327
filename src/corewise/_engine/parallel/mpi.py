"""MPI: the world, its shared window, and waiting without spinning. The only importer of mpi4py."""

import ctypes
import json
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from time import perf_counter, sleep
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._kernels.collectives import FLAG_WORDS, CommField, CommHandle
from corewise._runtime import system
from corewise._runtime.jit import CACHE_LINE, Type, i64
from corewise._runtime.memory import ArraySpec

_EAGER_S = 0.002
"""Longer than Python takes between two steps."""
_LONGEST_NAP_S = 0.005

_BEAT_S = 1.0
SILENCE_S = 10.0


def wait(request: Any, patience_s: float = math.inf) -> bool:
    """Whether the request was done in time. Only naps count, so a job may be suspended as a whole."""
    start = perf_counter()
    while not request.Test():
        if (waited := perf_counter() - start) < _EAGER_S:
            os.sched_yield()
            continue
        sleep(nap := min(waited / 16, _LONGEST_NAP_S))
        if (patience_s := patience_s - nap) < 0:
            return False
    return True


class Heartbeat:
    """Each rank listens for the one before it, and ends the job if that falls silent.

    mpiexec notices a process that dies, but not one that hangs or a machine that has lost power.
    """

    def __init__(self, communicator: Any, on_silence: Callable[[str], None]) -> None:
        self._ring, self._on_silence, self._leaving = communicator, on_silence, threading.Event()
        self._thread = threading.Thread(target=self._beat, name="corewise-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._leaving.set()
        self._thread.join()

    def _beat(self) -> None:
        """A beat says whether it is the last, so that none is left unread."""
        ring, said, heard = self._ring, np.zeros(1, np.int8), np.zeros(1, np.int8)
        before, after = (ring.rank - 1) % ring.size, (ring.rank + 1) % ring.size
        while not (said[0] and heard[0]):
            if not said[0]:
                said[0] = self._leaving.wait(_BEAT_S)
                self._expect(ring.Isend(said, after), after)
            if not heard[0]:
                self._expect(ring.Irecv(heard, before), before)

    def _expect(self, request: Any, rank: int) -> None:
        if not wait(request, SILENCE_S):
            self._on_silence(
                f"Rank {rank} has not answered for {SILENCE_S:g} s, so all were ended. Check its machine."
            )


_MAX_THREADS = 4096
"""More than any team has. Only the counters that are used take memory."""
_RELAY_S = 0.2
"""For the launcher to pass on a rank's output before it kills the rank."""
_INSTALL = "Install it with `pip install '.[mpi]'` in a clone of corewise."


class Slots(NamedTuple):
    rows: NDArray[Any]
    """`[slot, row, ...]`. A rank writes the slot of its own number."""
    link: CommHandle[NDArray[Any]]


def require_mpi() -> None:
    """Imports nothing."""
    if not system.HAS_UNIX_SOCKETS:
        raise CorewiseError("Ranks do not run on Windows. Leave out ranks and nodes.")
    if not find_spec("mpi4py"):
        raise CorewiseError(f"Ranks need MPI. {_INSTALL}")


class World:
    """Every rank makes one, and calls its methods in the same order. Only buffers travel."""

    def __init__(self, last_words: TextIO) -> None:
        """`last_words` is where a rank says why it ends the job."""
        self._last_words = last_words
        self._mpi = mpi = _import_mpi()
        self._all = mpi.COMM_WORLD.Dup()
        self._all.Set_errhandler(mpi.ERRORS_ARE_FATAL)  # a kernel has nobody to report to
        self.rank: int = self._all.rank
        self.size: int = self._all.size
        self._host = self._all.Split_type(mpi.COMM_TYPE_SHARED)
        self.host: int = self._host.group.Translate_ranks([0], self._all.group)[0]
        """The first rank on this machine."""
        self.shares_memory: bool = self._host.size == self.size
        self._resources: list[Any] = []
        self._heartbeat = Heartbeat(self._all.Dup(), self.abort)

    def broadcast(self, data: Any = b"") -> NDArray[np.uint8]:
        """Rank 0's bytes. The others may wait for them for ever, asleep."""
        length = np.array([len(data)], np.int64)
        wait(self._all.Ibcast(length))
        message = np.empty(length[0], np.uint8) if self.rank else np.frombuffer(data, np.uint8)
        wait(self._all.Ibcast(message))
        return message

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON."""
        own, lengths = np.frombuffer(json.dumps(value).encode(), np.uint8), np.zeros(self.size, np.int64)
        wait(self._all.Iallgather(np.array([len(own)], np.int64), lengths))
        texts = np.empty(lengths.sum(), np.uint8)
        wait(self._all.Iallgatherv(own, (texts, lengths.tolist())))
        return [json.loads(text.tobytes()) for text in np.split(texts, lengths.cumsum()[:-1])]

    def slots(self, type: Type, shape: tuple[int, int, int], *, may_share: bool) -> Slots:
        """In a shared window, if all ranks are on one machine and it has room."""
        spec, flags = ArraySpec(type, shape), ArraySpec(i64, (self.size, FLAG_WORDS))
        words = self._words(row_bytes=type.size * shape[2])
        size = flags.nbytes + spec.nbytes + CACHE_LINE
        if not (may_share and self.shares_memory and all(self.exchange(size < _shared_room()))):
            return Slots(spec.allocate(), CommHandle(words))
        window = self._mpi.Win.Allocate_shared(0 if self.rank else size, comm=self._all)
        self._resources.append(window)
        block = np.frombuffer(window.Shared_query(0)[0], np.uint8)
        block = block[-block.ctypes.data % CACHE_LINE :]
        arrivals = block[: flags.nbytes].view(np.int64).reshape(flags.shape)
        rows = block[flags.nbytes :][: spec.nbytes].view(type.dtype).reshape(shape)
        arrivals[self.rank] = rows[self.rank] = 0  # which also puts each slot in its writer's NUMA node
        wait(self._all.Ibarrier())
        return Slots(rows, CommHandle(words, arrivals, ArraySpec(i64, (_MAX_THREADS, FLAG_WORDS)).allocate()))

    def free_slots(self) -> None:
        while self._resources:
            self._resources.pop().Free()

    def leave(self) -> None:
        """Before the process ends, which finalizes MPI."""
        self._heartbeat.stop()

    def abort(self, reason: str) -> None:
        """Ends every rank."""
        print(f"error: {reason}", file=self._last_words, flush=True)
        sleep(_RELAY_S)
        self._all.Abort(1)

    def _words(self, row_bytes: int) -> NDArray[np.int64]:
        row_type = self._mpi.BYTE.Create_contiguous(row_bytes).Commit()
        self._resources.append(row_type)
        library = ctypes.CDLL(self._mpi.__file__)  # it finds the symbols of the libraries that it links to

        def address(name: str) -> int:
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0

        words = {
            CommField.RANK: self.rank,
            CommField.SCHED_YIELD: address("sched_yield"),
            CommField.USLEEP: address("usleep"),
            CommField.IALLTOALLV: address("MPI_Ialltoallv"),
            CommField.TEST: address("MPI_Test"),
            CommField.COMMUNICATOR: self._all.handle,
            CommField.ROW_TYPE: row_type.handle,
        }
        return np.array([words[word] for word in CommField], np.uint64).view(np.int64)


def _import_mpi() -> Any:
    require_mpi()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CorewiseError(
            f"mpi4py finds no MPI library ({str(error).splitlines()[0]}). {_INSTALL}"
        ) from None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise CorewiseError(f"Ranks need an MPI with MPI_THREAD_MULTIPLE, such as MPICH. {_INSTALL}")
    return MPI


def _shared_room() -> float:
    """A container may have only 64 MB, and a write past that would be SIGBUS. Half is left to MPI itself."""
    with suppress(OSError):
        return shutil.disk_usage("/dev/shm").free / 2
    return math.inf
