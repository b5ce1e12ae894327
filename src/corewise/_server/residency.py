"""Decides which models are in memory, within a budget. It knows them only by their names and sizes.

A model is never unloaded while a request holds it. Models get room in the order in which they were asked for.
The first in line takes it from idle models, the least recently used first. If those are too few, busy ones
are *drained*: their new requests wait, so that they fall idle. Those requests then join the line themselves.
"""

import asyncio
import gc
import logging
import math
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from corewise._engine.memory import MemoryShortage
from corewise._errors import EngineError, format_bytes
from corewise._runtime import system

PATIENCE_S = 5.0
"""How long the first in line waits for models to fall idle by themselves. It bounds the rate of swaps."""

_log = logging.getLogger("corewise")


class Closable(Protocol):
    def check(self) -> None:
        """Raises an `EngineError` once it is of no more use."""

    def close(self) -> None: ...


M = TypeVar("M", bound=Closable)
T = TypeVar("T")


class Loadable(NamedTuple, Generic[M]):
    resident_bytes: int
    loading_bytes: int
    load: Callable[[], M]


@dataclass(eq=False)
class Resident(Generic[M]):
    name: str
    model: M
    size_bytes: int
    keep_alive_s: float
    requests: int = 0
    used_at: float = field(default_factory=time.monotonic)
    retired_for: str | None = None
    """Why it takes no new requests, and goes once it is idle."""

    @property
    def expires_at(self) -> float:
        """On the monotonic clock."""
        return math.inf if self.requests else self.used_at + self.keep_alive_s

    @property
    def has_failed(self) -> bool:
        try:
            self.model.check()
        except EngineError:
            return True
        return False


class Residency(Generic[M]):
    """Only the event loop calls it. Every change ends in `_settle`, which does whatever is then due."""

    def __init__(
        self,
        capacity_bytes: int,
        keep_alive_s: float,
        prepare: Callable[[str], Loadable[M]],
        on_failure: Callable[[str, Exception], Exception],
        log: Callable[[str], None],
    ) -> None:
        """`prepare` sizes the model of a name. It and the load run on a thread, and may raise anything.

        `on_failure` gets that once, even if nobody waits any more, and returns what waiters are to raise.
        """
        self.capacity_bytes, self._keep_alive_s = capacity_bytes, keep_alive_s
        self._prepare, self._on_failure, self._log = prepare, on_failure, log
        self.residents: dict[str, Resident[M]] = {}
        self.waiting: dict[str, list[asyncio.Future[Resident[M]]]] = {}
        self.loading: set[str] = set()
        """From being sized, through the line, until loaded."""
        self._loading_bytes = self._closing_bytes = 0
        self._draining: Collection[Resident[M]] = ()
        self._line, self._changed = asyncio.Lock(), asyncio.Event()  # the lock is fair
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def used_bytes(self) -> int:
        resident_bytes = sum(each.size_bytes for each in self.residents.values())
        return resident_bytes + self._loading_bytes + self._closing_bytes

    @property
    def is_converting(self) -> bool:
        """Whether a load is under way, which may keep the thread team from the others."""
        return self._loading_bytes > 0

    @asynccontextmanager
    async def holding(self, name: str, keep_alive_s: float | None = None) -> AsyncIterator[M]:
        """A `keep_alive_s` stands until another, or until an unload."""
        granted: asyncio.Future[Resident[M]] = asyncio.get_running_loop().create_future()
        self.waiting.setdefault(name, []).append(granted)
        self._settle()
        try:
            resident = await granted
            if keep_alive_s is not None:
                resident.keep_alive_s = keep_alive_s
            yield resident.model
        finally:  # a task may be cancelled just after the grant
            if not granted.cancel() and not granted.cancelled() and not granted.exception():
                granted.result().requests -= 1
                granted.result().used_at = time.monotonic()
            self._settle()

    def expire(self, name: str) -> None:
        """As soon as it is idle."""
        if resident := self.residents.get(name):
            resident.keep_alive_s = 0
            self._settle()

    def retire(self, name: str, reason: str) -> None:
        """Its requests run to their end. New ones wait for that, and for a fresh load."""
        if resident := self.residents.get(name):
            resident.retired_for = reason
            self._settle()

    def close(self) -> None:
        """Once the event loop has ended."""
        while self.residents:
            self.residents.popitem()[1].model.close()

    def _settle(self) -> None:
        waiting = {name: [each for each in queue if not each.done()] for name, queue in self.waiting.items()}
        self.waiting = {name: queue for name, queue in waiting.items() if queue}
        for resident in list(self.residents.values()):
            if resident.has_failed:
                resident.retired_for = "its engine has failed"
            if not resident.retired_for and resident not in self._draining:
                for granted in self.waiting.pop(resident.name, ()):
                    resident.requests += 1
                    granted.set_result(resident)
            if resident.retired_for and not resident.requests:
                self._unload(resident, resident.retired_for)
            elif resident.expires_at <= time.monotonic():
                self._unload(resident, "it was idle")
        for name in self.waiting:
            if name not in self.residents and name not in self.loading:
                self.loading.add(name)
                self._start(self._bring_in(name))
        if self._timer:
            self._timer.cancel()
        if (due := min((each.expires_at for each in self.residents.values()), default=math.inf)) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._settle)
        self._changed.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _bring_in(self, name: str) -> None:
        try:
            await self._load(name, await in_background(partial(self._prepare, name)))
        except Exception as error:
            refusal = self._on_failure(name, error)
            for granted in self.waiting.pop(name, ()):
                if not granted.done():
                    granted.set_exception(refusal)
        self.loading.remove(name)
        self._settle()

    async def _load(self, name: str, loadable: Loadable[M]) -> None:
        """Other programs may have taken the budget's memory. Then one more model goes, for each attempt."""
        needed_bytes, limit_bytes = loadable.loading_bytes, self.capacity_bytes
        assert needed_bytes <= limit_bytes
        while await self._reserve(name, needed_bytes, limit_bytes):
            began, others_bytes = time.monotonic(), self.used_bytes - needed_bytes
            try:
                model = await in_background(partial(_load_tidily, loadable))
            except MemoryShortage:
                if not others_bytes:
                    raise
                limit_bytes = needed_bytes + others_bytes - 1
                continue
            finally:
                self._loading_bytes -= needed_bytes
                self._changed.set()
            self.residents[name] = Resident(name, model, loadable.resident_bytes, self._keep_alive_s)
            size = format_bytes(loadable.resident_bytes)
            self._log(f"Loaded {name} in {time.monotonic() - began:.1f} s. It may take up to {size}.")
            return

    async def _reserve(self, name: str, needed_bytes: int, limit_bytes: int) -> bool:
        """Waits for its turn, and then for room. False if all who wanted the model have left."""
        async with self._line:
            drains_at = time.monotonic() + PATIENCE_S
            try:
                while name in self.waiting:
                    if (lacking_bytes := self.used_bytes + needed_bytes - limit_bytes) <= 0:
                        self._loading_bytes += needed_bytes
                        return True
                    patience_s = drains_at - time.monotonic()
                    self._make_room(name, lacking_bytes - self._closing_bytes, may_drain=patience_s <= 0)
                    self._changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(patience_s if patience_s > 0 else None):
                            await self._changed.wait()
                return False
            finally:
                self._drain(())

    def _make_room(self, name: str, lacking_bytes: int, *, may_drain: bool) -> None:
        residents = sorted(self.residents.values(), key=lambda each: each.used_at)
        idle = (each for each in residents if not each.requests)
        if lacking_bytes <= 0:  # those that are closing will do
            self._drain(())
        elif victims := _fewest_of(idle, lacking_bytes):
            for victim in victims:
                self._unload(victim, f"{name} needs its memory")
            self._drain(())
        elif may_drain:
            # Of those that would do alone, the first to fall idle goes.
            alone = [each for each in residents if each.size_bytes >= lacking_bytes]
            largest_first = sorted(residents, key=lambda each: (-each.size_bytes, each.name))
            self._drain(alone or _fewest_of(largest_first, lacking_bytes))

    def _drain(self, residents: Collection[Resident[M]]) -> None:
        if set(residents) != set(self._draining):
            self._draining = residents
            asyncio.get_running_loop().call_soon(self._settle)

    def _unload(self, resident: Resident[M], reason: str) -> None:
        del self.residents[resident.name]
        self._closing_bytes += resident.size_bytes

        async def close() -> None:
            try:
                await in_background(partial(_free, resident))
            except Exception:
                _log.exception(f"{resident.name} did not close.")
            self._closing_bytes -= resident.size_bytes
            self._log(f"Unloaded {resident.name}, since {reason}.")
            self._settle()

        self._start(close())


def _fewest_of(candidates: Iterable[Resident[M]], lacking_bytes: int) -> list[Resident[M]]:
    """The first that together free enough, less any that the later ones make needless. None if all do not."""
    chosen = []
    for candidate in candidates:
        chosen.append(candidate)
        if (lacking_bytes := lacking_bytes - candidate.size_bytes) <= 0:
            for each in chosen[-2::-1]:
                if lacking_bytes + each.size_bytes <= 0:
                    chosen.remove(each)
                    lacking_bytes += each.size_bytes
            return chosen
    return []


def _load_tidily(loadable: Loadable[M]) -> M:
    """Gives back what a load took beyond its model, since the budget counts that as free afterwards."""
    try:
        return loadable.load()
    except Exception as error:
        cause: BaseException | None = error
        while cause:  # their frames hold the weights that were read so far
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        gc.collect()
        raise
    finally:
        system.release_free_memory()


def _free(resident: Resident[M]) -> None:
    resident.model.close()
    del resident.model
    gc.collect()  # a cycle that reaches the weights would keep them mapped
    system.release_free_memory()


async def in_background(work: Callable[[], T]) -> T:
    """On a thread of its own, which may run for hours, and which an exiting process does not wait for."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in a native library is no `Exception`
            outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, name="model-pool", daemon=True).start()
    return await asyncio.wrap_future(outcome)
