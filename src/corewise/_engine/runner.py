"""Model runners: a lowered graph, its KV cache and its sampler, ready to take steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from corewise._engine.pages import PagePool, PagingSpec
from corewise._engine.sampling import Sampler, SampleRequest, max_sample_requests
from corewise._engine.state_pool import StatePool
from corewise._kernels import Roofline, measure_roofline
from corewise._models.graph import (
    Batch,
    BatchCapacity,
    CacheLayout,
    Graph,
    KernelWork,
    KVCache,
    LoweredGraph,
    PackedWeights,
)
from corewise._runtime.team import Program, Team

_ATTENTION_SLOWNESS = 2.5
"""How much longer attention takes than a matmul over as many multiplications."""

_BRIEF_TOKENS = 64
"""Up to this many tokens, a step's kernels are shorter than a time slice."""


class ModelRunner(ABC):
    """All that the engine knows of a model, wherever its kernels run."""

    logits: NDArray[np.float32]
    """The rows that the last step asked for come first. The next step overwrites them."""

    def __init__(
        self, graph: Graph, layout: CacheLayout, pages: int, capacity: BatchCapacity, work: list[KernelWork]
    ) -> None:
        self.capacity, self.vocab_size, self.work = capacity, graph.vocab_size, work
        self.paging = PagingSpec.of(layout, capacity.tokens)
        self.pool = (StatePool if layout.state_pages else PagePool)(pages, self.paging, graph.rope_thresholds)
        self.native_s = 0.0
        """Time spent in kernels."""
        self.times: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
        """If the last step was timed: each kernel's seconds, and its seconds at barriers."""

        matmuls = sum(each.operations for each in self.work if not (each.key_bytes or each.logit_rows_only))
        per_key = sum(each.operations for each in self.work if each.key_bytes and not each.logit_rows_only)
        self.attention_breakeven_len = matmuls / per_key / _ATTENTION_SLOWNESS if per_key else math.inf
        """How many keys in each layer make a prompt token's attention take as long as its matmuls."""

    @abstractmethod
    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        """Returns a token for each draw."""

    @abstractmethod
    def measure_roofline(self) -> Roofline:
        """Bandwidth is measured on the weights, so a model that fits in L3 is compared with L3's."""

    @abstractmethod
    def lead(self) -> None:
        """Called first by the thread that will take the steps."""


class LocalRunner(ModelRunner):
    """Runs kernels on this process's thread team. A step is one native call."""

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        banned: Sequence[int],
    ) -> None:
        """`banned` are the ids that are never drawn."""
        self.team, self._kv, self._weights = team, kv, weights
        self._model = LoweredGraph(graph, weights, kv, capacity, team)
        self._sampler = Sampler(
            self._model.logits, graph.vocab_size, max_sample_requests(capacity), team.isa, banned
        )
        self._program = Program([*self._model.calls, self._sampler.call])
        self.logits, self.routings = self._model.logits[:, : graph.vocab_size], self._model.routings
        self.hidden_input, self.hidden_output = self._model.hidden_input, self._model.hidden_output
        self.post_step_hooks: list[Callable[[], None]] = []
        """Called after each step."""
        super().__init__(graph, kv.layout, kv.pages, capacity, [*self._model.work, KernelWork("sampling")])

    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        for source, destination in self.pool.take_copies():
            self._kv.copy(source, destination)
        self._model.fill(batch)
        self._sampler.fill(draws)
        start = perf_counter()
        if timed:
            self.times = self.team.run_timed(self._program)
        else:
            self.team.run(self._program, is_brief=sum(len(chunk.tokens) for chunk in batch) <= _BRIEF_TOKENS)
        self.native_s += perf_counter() - start
        for hook in self.post_step_hooks:
            hook()
        return self._sampler.tokens()

    def measure_roofline(self) -> Roofline:
        return measure_roofline(self.team, self._weights.block)

    def lead(self) -> None:
        self.team.pin_leader()
