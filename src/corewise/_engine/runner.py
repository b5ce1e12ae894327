"""Model runners: a lowered graph, its KV cache and its sampler, ready to take steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from corewise._engine.pages import PagePool, PagingSpec
from corewise._engine.sampling import Distribution, Sampler, SampleRequest, max_sample_requests
from corewise._engine.state_pool import StatePool
from corewise._kernels import Roofline, measure_roofline
from corewise._models.graph import (
    Batch,
    BatchCapacity,
    CacheLayout,
    Graph,
    KernelWork,
    KVCache,
    PackedWeights,
)
from corewise._models.graph.images import ImageInputs, lower_decoder
from corewise._runtime.team import Program, Team
from corewise._runtime.thread_tuner import ThreadTuner

_ATTENTION_SLOWNESS = 2.5
"""How much longer attention takes than a matmul over as many multiplications."""

_BRIEF_TOKENS = 64
"""Up to this many tokens, a step's kernels are shorter than a time slice."""

_DECODE_TOKENS = 8

SHORT_VOCAB = 49_152
"""The rows of a draft's short head. BPE numbers its tokens roughly from the commonest down."""
_RECENT_TOKENS, _MOST_RARE_TOKENS = 32, 4
_LEAST_SAVING = 0.4
"""The share of a draft's step that a short head must save, to make up for the tokens that it cannot give."""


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

    def top_tokens(self, draw: int) -> Distribution:
        """The likeliest tokens of one of the last step's draws, or none if they are not at hand."""
        return {}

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
        images: ImageInputs | None = None,
    ) -> None:
        """`banned` are the ids that are never drawn."""
        self.team, self._kv, self._weights = team, kv, weights
        self._model = lower_decoder(graph, weights, kv, capacity, team, images)
        self._sampler = Sampler(
            self._model.logits, graph.vocab_size, max_sample_requests(capacity), team, banned
        )
        self._program = Program([*self._model.calls, self._sampler.call])
        self.logits, self.routings = self._model.logits[:, : graph.vocab_size], self._model.routings
        self.hidden_input, self.hidden_output = self._model.hidden_input, self._model.hidden_output
        self._tuners = ThreadTuner.for_decode(team), ThreadTuner.for_prefill(team)
        self.post_step_hooks: list[Callable[[], None]] = []
        """Called after each step."""
        super().__init__(graph, kv.layout, kv.pages, capacity, [*self._model.work, KernelWork("sampling")])

    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        for source, destination in (copies := self.pool.take_copies()):
            self._kv.copy(source, destination)
        self._sampler.fill(draws)
        tokens = sum(len(chunk.tokens) for chunk in batch)
        tuner, threads, seconds = self._tuners[tokens > _DECODE_TOKENS], 0, 0.0
        self.times = (np.zeros(len(self.work)), np.zeros(len(self.work))) if timed else None
        for first_kernel, program in self._programs(batch, copies):
            start = perf_counter()
            if self.times:
                for totals, own in zip(self.times, self.team.run_timed(program), strict=True):
                    totals[first_kernel:][: len(own)] += own
            else:
                threads = self.team.run(program, is_brief=tokens <= _BRIEF_TOKENS, threads=tuner.threads)
            seconds += perf_counter() - start
        tuner.observe(threads, tokens, seconds)
        self.native_s += seconds
        for hook in self.post_step_hooks:
            hook()
        return self._sampler.tokens()

    def top_tokens(self, draw: int) -> Distribution:
        return self._sampler.top_tokens(draw)

    def measure_roofline(self) -> Roofline:
        return measure_roofline(self.team, self._weights.block)

    def lead(self) -> None:
        self.team.pin_leader()

    def _programs(self, batch: Batch, copies: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Program]]:
        """What the team runs for a step, each with the place of its first kernel in `work`."""
        self._model.fill(batch)
        yield 0, self._program


class DraftRunner(LocalRunner):
    """For a draft model or an MTP head, whose step may be mostly the product with a large vocabulary.

    While the text keeps to common tokens, it computes only their logits (as in FR-Spec).
    """

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        banned: Sequence[int],
    ) -> None:
        super().__init__(graph, weights, kv, capacity, team, banned)
        self._whole = self._short = self._sampler, self._program
        sizes = [each.weight_bytes for each in self._model.work]
        if sizes[-1] * (1 - SHORT_VOCAB / graph.vocab_size) >= _LEAST_SAVING * sum(sizes):
            *body, head = self._model.calls
            (piece,) = weights.pieces((graph.head.matrix,))
            words = head.words.copy()  # a matmul takes its number of rows from the lengths of its weights
            for index, array in enumerate(head.arrays):
                if any(array is each for each in piece.arrays.values()):
                    words[index, 1] = len(array) * SHORT_VOCAB // graph.head.matrix.padded_shape[0]
            rows, banned = max_sample_requests(capacity), [token for token in banned if token < SHORT_VOCAB]
            sampler = Sampler(self._model.logits, SHORT_VOCAB, rows, team, banned)
            self._short = sampler, Program([*body, replace(head, words=words), sampler.call])

    def choose_head(self, texts: Iterable[Sequence[int]]) -> None:
        """For the steps that will continue these texts."""
        is_short = self._short is not self._whole and all(
            sum(token >= SHORT_VOCAB for token in text[-_RECENT_TOKENS:]) <= _MOST_RARE_TOKENS
            for text in texts
        )
        self._sampler, self._program = self._short if is_short else self._whole
