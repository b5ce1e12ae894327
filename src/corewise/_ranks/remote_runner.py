"""A model that runs on ranks, as the engine sees it."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from corewise._engine import BaseRunner
from corewise._engine.sampling import Draw, DrawArrays, most_draws
from corewise._graph import Batch, Graph, Work
from corewise._graph.shard_lowering import Savings
from corewise._jit import f32
from corewise._kernels import NO_TOKEN, Ceilings
from corewise._kernels.shortlist import MAX_TOP_K, SPARE_ENTRIES
from corewise._ranks.driver import Driver
from corewise._ranks.rank import Wanted
from corewise._ranks.wire import Order
from corewise._runtime import Spec


class RemoteRunner(BaseRunner):
    """`work` and times are rank 0's. Of `logits`, only the rows that will be read are fetched."""

    def __init__(
        self,
        graph: Graph,
        wanted: Wanted,
        work: list[Work],
        driver: Driver,
        model: int,
        savings: Savings,
        banned: Sequence[int],
    ) -> None:
        super().__init__(graph, wanted.pages, capacity := wanted.capacity, work)
        self.driver, self._model, self._savings = driver, model, savings
        self._draws = DrawArrays(capacity.tokens, graph.vocab_size, most_draws(capacity), banned)
        self.logits = Spec(f32, (capacity.tokens, graph.vocab_size)).allocate()

    def step(self, batch: Batch, draws: Sequence[Draw], *, timed: bool = False) -> list[int]:
        self._draws.fill(draws)
        rows = range(sum(span.logit_rows for span in batch))
        shortlists = shortlists_for(draws) if self._savings.top_k else []
        listed = {draws[draw].row for draw, _, _ in shortlists}
        unread = {draw.row for draw in draws if not draw.reads_logits}
        whole, wanted = ([row for row in rows if row not in spared] for spared in (listed, unread))
        order = Order(self._model, timed, batch, self.pool.take_copies(), shortlists, whole, wanted)
        tokens = self._run(order)
        if NO_TOKEN in tokens:
            # A shortlist had too many ties, or the caller will look for the fault. A step can be repeated.
            tokens = self._run(order._replace(copies=[], shortlists=[], whole_rows=rows, wanted_rows=rows))
        return tokens

    def measure_ceilings(self) -> Ceilings:
        return Ceilings(*self.driver.ask("ceilings", model=self._model)[0])

    def lead(self) -> None:
        """The ranks pin their own threads."""

    def close(self) -> None:
        self.driver.close()

    def _run(self, order: Order) -> list[int]:
        start = perf_counter()
        rows = [self.logits[row] for row in order.wanted_rows]
        tokens, *times = self.driver.step([order.encode(), *self._draws.used()], rows)
        self.native_s += perf_counter() - start
        if order.timed:
            self.times = times[0].view(np.float64), times[1].view(np.float64)
        drawn: list[int] = tokens.view(np.int64).tolist()
        return drawn


def shortlists_for(draws: Sequence[Draw]) -> list[tuple[int, int, int]]:
    """As in `Order`: for the draws whose token is sure to be among the best few."""
    lists, end = [], 0
    for index, draw in enumerate(draws):
        sampling = draw.chooser.sampling
        top_k = sampling.top_k if sampling.temperature else 1
        if 0 < top_k <= MAX_TOP_K and not draw.reads_logits:
            lists.append((index, end, end := end + top_k + SPARE_ENTRIES))
    return lists
