"""The engine's side of the ranks: their driver, and a model runner that sends them its steps."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._engine.parallel.launch import SpawnedRanks, joined
from corewise._engine.parallel.protocol import Bytes, Channel, StepMessage, pack, unpack, wait_for_hangup
from corewise._engine.parallel.worker import STEP, ModelSpec, RankInfo, code_digest
from corewise._engine.rank_layout import RankLayout
from corewise._engine.runner import ModelRunner
from corewise._engine.sampling import SampleRequest, SamplingArrays, max_sample_requests
from corewise._errors import CorewiseError, EngineError
from corewise._kernels import NO_TOKEN, Roofline
from corewise._kernels.sampling import MAX_TOP_K, SPARE_ENTRIES
from corewise._models.graph import Batch, CacheLayout, Graph, KernelWork
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec


class Driver:
    """For one thread at a time. Its ranks end when it is closed, and when this process does."""

    def __init__(self, layout: RankLayout, *, cores: object, numa: object, threads: int | None) -> None:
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
        """Starts a thread that reports a rank's death, so that an idle engine learns of it too."""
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
        for rank, info in enumerate(self.rank_infos):
            if info.code_digest != code_digest():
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


class RemoteRunner(ModelRunner):
    """`work` and times are rank 0's. Of `logits`, only the rows that will be read are fetched."""

    def __init__(
        self,
        graph: Graph,
        layout: CacheLayout,
        spec: ModelSpec,
        work: list[KernelWork],
        driver: Driver,
        model: int,
        banned: Sequence[int],
    ) -> None:
        super().__init__(graph, layout, spec.pages, capacity := spec.capacity, work)
        self.driver, self._model = driver, model
        self._draws = SamplingArrays(capacity.tokens, graph.vocab_size, max_sample_requests(capacity), banned)
        self.logits = ArraySpec(f32, (capacity.tokens, graph.vocab_size)).allocate()

    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        self._draws.fill(draws)
        rows = range(sum(chunk.logit_rows for chunk in batch))
        shortlists = shortlists_for(draws)
        listed = {draws[draw].row for draw, _, _ in shortlists}
        unread = {draw.row for draw in draws if not draw.reads_logits}
        whole, wanted = ([row for row in rows if row not in spared] for spared in (listed, unread))
        message = StepMessage(self._model, timed, batch, self.pool.take_copies(), shortlists, whole, wanted)
        tokens = self._run(message)
        if NO_TOKEN in tokens:
            # A shortlist had too many ties, or the caller will look for the fault. A step can be repeated.
            tokens = self._run(message._replace(copies=[], shortlists=[], whole_rows=rows, wanted_rows=rows))
        return tokens

    def measure_roofline(self) -> Roofline:
        return Roofline(*self.driver.ask("roofline", model=self._model)[0])

    def lead(self) -> None:
        """The ranks pin their own threads."""

    def _run(self, message: StepMessage) -> list[int]:
        start = perf_counter()
        rows = [self.logits[row] for row in message.wanted_rows]
        tokens, *times = self.driver.step([message.encode(), *self._draws.used()], rows)
        self.native_s += perf_counter() - start
        if message.timed:
            self.times = times[0].view(np.float64), times[1].view(np.float64)
        drawn: list[int] = tokens.view(np.int64).tolist()
        return drawn


def shortlists_for(draws: Sequence[SampleRequest]) -> list[tuple[int, int, int]]:
    """As in `StepMessage`: for the draws whose token is sure to be among the best few."""
    lists, end = [], 0
    for index, draw in enumerate(draws):
        sampling = draw.sampler_state.sampling
        top_k = sampling.top_k if sampling.temperature else 1
        if 0 < top_k <= MAX_TOP_K and not draw.reads_logits:
            lists.append((index, end, end := end + top_k + SPARE_ENTRIES))
    return lists
