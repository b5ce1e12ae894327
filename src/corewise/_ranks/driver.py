"""The caller's side of the ranks."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from numpy.typing import NDArray

from corewise._errors import CorewiseError, EngineError
from corewise._ranks.joined import joined
from corewise._ranks.layout import RankLayout
from corewise._ranks.rank import RankInfo, code_digest
from corewise._ranks.service import STEP
from corewise._ranks.spawned import SpawnedRanks
from corewise._ranks.wire import Bytes, Channel, pack, unpack, wait_for_hangup


class Driver:
    """For one thread at a time. Its ranks end when it is closed, and when this process does."""

    def __init__(self, layout: RankLayout, *, cores: str | None, numa: str, threads: int | None) -> None:
        self._job = world.session() if (world := joined()) else SpawnedRanks(layout)
        self._channel, self._closing = Channel(self._job.connection), threading.Event()
        self._watcher: threading.Thread | None = None
        self.rank_infos: list[RankInfo] = []
        try:
            self.rank_infos = [
                RankInfo(*each) for each in self.ask("init_worker", cores=cores, numa=numa, threads=threads)
            ]
            self._check_code()
        except BaseException:
            self.close()
            raise

    def ask(self, call: str, **arguments: Any) -> list[Any]:
        """Calls a method of every `Rank`, and returns their results."""
        with self._explaining():
            self._channel.send(pack([call.encode(), json.dumps(arguments).encode()]))
            outcomes = json.loads(self._channel.receive().tobytes())
        for rank, outcome in enumerate(outcomes):
            if "refusal" in outcome:
                raise CorewiseError(f"{self.name(rank)}: {outcome['refusal']}")
        return [outcome["result"] for outcome in outcomes]

    def step(self, parts: Sequence[NDArray[Any]], rows: Sequence[NDArray[Any]]) -> list[Bytes]:
        """Returns the tokens and any times, and fills the `rows` with logits."""
        with self._explaining():
            self._channel.send(pack([STEP, *parts]))
            reply = unpack(self._channel.receive())
            for row in rows:
                self._channel.fill(row)
        return reply

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.rank_infos[rank].host}" if self.rank_infos else f"Rank {rank}"

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        """So that an idle engine learns of a death too."""
        self._watcher = threading.Thread(
            target=self._watch, args=[on_failure], name="corewise-ranks", daemon=True
        )
        self._watcher.start()

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            with suppress(OSError):
                self._job.connection.shutdown(socket.SHUT_RDWR)
            if self._watcher:
                self._watcher.join()
            self._job.connection.close()
            self._job.end()

    def _check_code(self) -> None:
        for rank, seat in enumerate(self.rank_infos):
            if seat.code_digest != code_digest():
                raise CorewiseError(
                    f"{self.name(rank)} has another version of corewise than this process. "
                    "Install the same for both."
                )

    def _watch(self, on_failure: Callable[[EngineError], None]) -> None:
        wait_for_hangup(self._job.connection)
        if not self._closing.is_set():
            on_failure(EngineError(self._job.explain()))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            raise EngineError(self._job.explain()) from None
