"""A model that runs on ranks, as the engine sees it."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from corewise._engine import ModelRunner
from corewise._engine.sampling import SampleRequest, SamplingArrays, max_sample_requests
from corewise._graph import Batch, Graph, KernelWork
from corewise._graph.shard_lowering import CommOptions
from corewise._jit import f32
from corewise._kernels import NO_TOKEN, Roofline
from corewise._kernels.shortlist import MAX_TOP_K, SPARE_ENTRIES
from corewise._ranks.driver import Driver
from corewise._ranks.rank import ModelSpec
from corewise._ranks.wire import StepMessage
from corewise._runtime import ArraySpec


class RemoteRunner(ModelRunner):
    """`work` and times are rank 0's. Of `logits`, only the rows that will be read are fetched."""

    def __init__(
        self,
        graph: Graph,
        wanted: ModelSpec,
        work: list[KernelWork],
        driver: Driver,
        model: int,
        savings: CommOptions,
        banned: Sequence[int],
    ) -> None:
        super().__init__(graph, wanted.pages, capacity := wanted.capacity, work)
        self.driver, self._model, self._savings = driver, model, savings
        self._draws = SamplingArrays(capacity.tokens, graph.vocab_size, max_sample_requests(capacity), banned)
        self.logits = ArraySpec(f32, (capacity.tokens, graph.vocab_size)).allocate()

    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        self._draws.fill(draws)
        rows = range(sum(span.logit_rows for span in batch))
        shortlists = shortlists_for(draws) if self._savings.top_k else []
        listed = {draws[draw].row for draw, _, _ in shortlists}
        unread = {draw.row for draw in draws if not draw.reads_logits}
        whole, wanted = ([row for row in rows if row not in spared] for spared in (listed, unread))
        order = StepMessage(self._model, timed, batch, self.pool.take_copies(), shortlists, whole, wanted)
        tokens = self._run(order)
        if NO_TOKEN in tokens:
            # A shortlist had too many ties, or the caller will look for the fault. A step can be repeated.
            tokens = self._run(order._replace(copies=[], shortlists=[], whole_rows=rows, wanted_rows=rows))
        return tokens

    def measure_roofline(self) -> Roofline:
        return Roofline(*self.driver.ask("ceilings", model=self._model)[0])

    def lead(self) -> None:
        """The ranks pin their own threads."""

    def close(self) -> None:
        self.driver.close()

    def _run(self, order: StepMessage) -> list[int]:
        start = perf_counter()
        rows = [self.logits[row] for row in order.wanted_rows]
        tokens, *times = self.driver.step([order.encode(), *self._draws.used()], rows)
        self.native_s += perf_counter() - start
        if order.timed:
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
