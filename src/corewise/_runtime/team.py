"""A persistent team of threads that runs a list of kernels in one native call."""

import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._runtime import jit, windows
from corewise._runtime.contention import Contention
from corewise._runtime.memory import reserve
from corewise._runtime.thread_context import STOP, SharedWord, ThreadWord, allocate_team_state, worker_loop
from corewise._runtime.topology import Topology

_SPINS = 1 << 15
"""About a millisecond: longer than Python takes between two steps, shorter than anyone notices."""

_OVERSUBSCRIBED_SPINS = 1 << 4
"""With more threads than CPUs, spinning only keeps the awaited thread from running."""

_GROUP_THREADS = 16
"""The most threads that share one counter of the barrier, and search each other's ranges for tasks."""

_MOST_CREWS = 4


class Program:
    """Kernels to run in order, with a barrier after each."""

    def __init__(self, calls: Iterable[jit.Call]) -> None:
        self.calls = list(calls)
        assert self.calls, "the barrier after the last kernel is what makes it safe to set the next program"
        self.scratch_bytes = max(call.code.scratch_bytes for call in self.calls)

    @cached_property
    def table(self) -> NDArray[np.uint64]:
        """`[kernel, (code address, arguments address)]`, which the worker loop reads."""
        return np.array([(call.code.address, call.words.ctypes.data) for call in self.calls], np.uint64)


class Team:
    """The thread that calls `run` leads, as thread 0. The workers stay in native code until `close`."""

    def __init__(self, isa: jit.Isa, topology: Topology, threads: int | None = None) -> None:
        """Without a number of `threads`, it may run a program on fewer: see `run`."""
        self.isa = replace(isa, l1_bytes=topology.l1_bytes, l2_bytes=topology.l2_bytes)
        self.size = threads or topology.threads
        # Pinning is safe only with one thread on every core that we may use. With fewer, two processes
        # would pick the same cores and leave the rest idle.
        self.pinned = topology.can_pin and 1 < self.size == topology.threads == len(topology.cores)
        self.is_elastic = threads is None and self.size > 1
        self.fast_cores = sum(core[0] not in topology.slow_cpus for core in topology.cores)
        self._topology, domains = topology, topology.cache_domains()
        self._cores, self._domains = [core for each in domains for core in each.cores], len(domains)
        self._contention = Contention(topology.cpus) if self.is_elastic else None
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._leader = threading.local()
        self._pid = os.getpid()

        self._worker_loop = jit.bind(worker_loop, isa)
        _ = self._worker_loop.code.address  # links it now, so a failure is raised here and not in a worker
        self._crews: dict[int, _Crew] = {}  # by size, the most recently used last
        self._finalizer = weakref.finalize(self, _stop, self._crews, self._lock, self._pid)  # also at exit
        self._hire(self.size)

    def pin_leader(self) -> None:
        """Pins the calling thread to the core that the workers leave free. Not for a user's thread."""
        if self.pinned:
            self._leader.cpus = self._cores[0]
            pin_thread(self._leader.cpus)

    def run(self, program: Program, *, is_brief: bool = False, threads: int | None = None) -> int:
        """Returns how many threads ran it: at most `threads`, and fewer on a busy machine if it `is_brief`.

        A program is brief if its kernels are shorter than the time slices of the system's scheduler. A signal
        that arrives meanwhile takes effect on return, so a program never stops halfway.
        """
        with self._turn():
            free = self._contention.free_cpus() if is_brief and self._contention else self.size
            self._crew(size := min(self.size, threads or self.size, free)).run(program)
        return size

    def run_timed(self, program: Program) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Runs a program. Returns each kernel's seconds, and the mean seconds of those spent at barriers."""
        clocks = np.zeros((self.size, len(program.calls) + 8, 2), np.int64)  # padded against false sharing
        with self._turn():
            crew = self._crew(self.size)
            crew.rows[:, ThreadWord.CLOCKS] = [rows.ctypes.data for rows in clocks]
            try:
                start = perf_counter()
                crew.run(program)
                seconds = perf_counter() - start
            finally:
                crew.rows[:, ThreadWord.CLOCKS] = 0
        ticks, waits = clocks[0, :-8, 0], clocks[:, :-8, 1].mean(axis=0)
        return ticks * (seconds / ticks.sum()), np.minimum(waits, ticks) * (seconds / ticks.sum())

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A fair lock: a waiting leader holds the turnstile, so the running one cannot go twice in a row."""
        with ExitStack() as held:
            with self._turnstile:
                held.enter_context(self._lock)
            yield

    def _crew(self, size: int) -> "_Crew":
        assert self._finalizer.alive, "the team is closed"
        assert os.getpid() == self._pid, "threads do not survive a fork"
        if (last := next(reversed(self._crews.values()))).size != size:
            last.rest()
            if size in self._crews:
                self._crews[size] = self._crews.pop(size)
            else:
                if len(self._crews) == _MOST_CREWS:
                    self._crews.pop(next(each for each in self._crews if each != self.size)).stop()
                self._hire(size)
        self._place_leader(size)
        return self._crews[size]

    def _hire(self, size: int) -> None:
        topology, is_pinned = self._topology, self.pinned and size == self.size
        spins = _SPINS if size <= min(len(topology.cpus), topology.quota or size) else _OVERSUBSCRIBED_SPINS
        domains = self._domains if is_pinned else 1
        groups = domains * math.ceil(size / domains / _GROUP_THREADS) if size > _GROUP_THREADS else 1
        self._place_leader(size)  # new threads inherit its affinity
        crew = self._crews[size] = _Crew(self._worker_loop, size, groups, spins)
        try:
            crew.start(self._cores if is_pinned else topology.spread(size))
        except BaseException:
            self._crews.pop(size).stop()
            raise

    def _place_leader(self, size: int) -> None:
        """A smaller crew is not pinned, so that the system can move it to the CPUs that are free, or fast."""
        cpus = self._cores[0] if size == self.size else tuple(self._topology.cpus)
        if getattr(self._leader, "cpus", cpus) != cpus:
            self._leader.cpus = cpus
            pin_thread(cpus)


def _stop(crews: dict[int, "_Crew"], lock: threading.Lock, pid: int) -> None:
    if os.getpid() == pid:
        with lock:
            for crew in crews.values():
                crew.stop()


class _Crew:
    """A fixed number of threads with their barrier. It does not hold its `Team`, so that can be collected."""

    def __init__(self, worker_loop: jit.Call, size: int, groups: int, spins: int) -> None:
        self.size, self.groups, self._worker_loop, self._spins = size, groups, worker_loop, spins
        self._shared, self.rows = allocate_team_state(size, groups)
        self._shared[SharedWord.ACQUIRE] = ctypes.cast(_lock_api("acquire"), ctypes.c_void_p).value or 0
        self._shared[SharedWord.RELEASE] = ctypes.cast(_lock_api("release"), ctypes.c_void_p).value or 0
        self._scratch: list[NDArray[np.uint8]] = []
        self._threads: list[threading.Thread] = []
        self._startup_over = threading.Event()
        self._all_started = False
        for row in self.rows:
            row[ThreadWord.LOCK] = _lock_api("allocate")()
            _lock_api("acquire")(int(row[ThreadWord.LOCK]), 1)

    def start(self, cores: Sequence[tuple[int, ...]]) -> None:
        """`cores` has each thread's CPUs, or is empty."""
        try:
            for index in range(1, self.size):
                arguments = (index, cores[index] if cores else None)
                thread = threading.Thread(
                    target=self._work, args=arguments, name=f"corewise-{index}", daemon=True
                )
                thread.start()
                self._threads.append(thread)
            self._all_started = True
        except RuntimeError as error:
            raise CorewiseError(
                f"The system refused to start {self.size} threads ({error}). Ask for fewer threads."
            ) from error
        finally:
            self._startup_over.set()

    def run(self, program: Program) -> None:
        if not self._scratch or len(self._scratch[0]) < program.scratch_bytes:
            scratch = [reserve(max(program.scratch_bytes, 1)) for _ in range(self.size)]
            self.rows[:, ThreadWord.SCRATCH] = [block.ctypes.data for block in scratch]
            self._scratch = scratch
        self._shared[SharedWord.SPINS] = self._spins
        self._shared[SharedWord.PROGRAM] = program.table.ctypes.data
        self._shared[SharedWord.PROGRAM_LENGTH] = len(program.table)
        self._worker_loop(context=self.rows.ctypes.data)

    def rest(self) -> None:
        """Sends its threads to sleep at once, since another crew needs their cores."""
        self._shared[SharedWord.SPINS] = 0

    def stop(self) -> None:
        if self._all_started:
            self._shared[SharedWord.PROGRAM_LENGTH] = STOP
            self._worker_loop(context=self.rows.ctypes.data)
        for thread in self._threads:
            thread.join()
        for lock in self.rows[:, ThreadWord.LOCK].tolist():
            _lock_api("release")(lock)
            _lock_api("free")(lock)

    def _work(self, index: int, cpus: tuple[int, ...] | None) -> None:
        self._startup_over.wait()
        if self._all_started:  # with a thread missing, the first barrier would deadlock
            if cpus:
                pin_thread(cpus)
            self._worker_loop(context=self.rows[index].ctypes.data)


def pin_thread(cpus: tuple[int, ...]) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # the mask has changed since it was read; unpinned is still correct
            os.sched_setaffinity(0, cpus)
    elif sys.platform == "win32":
        windows.set_thread_affinity(cpus)


@cache
def _lock_api(verb: str) -> Any:
    """`PyThread_<verb>_lock`, from CPython's stable ABI."""
    prototypes = {
        "allocate": ctypes.PYFUNCTYPE(ctypes.c_void_p),
        "acquire": ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int),
    }
    prototype = prototypes.get(verb, ctypes.PYFUNCTYPE(None, ctypes.c_void_p))
    return prototype((f"PyThread_{verb}_lock", ctypes.pythonapi))
