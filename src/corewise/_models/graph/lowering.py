"""Turns a graph's fused ops into kernel calls, over activation buffers that are allocated once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import BLOCK_ROWS, PackedInput
from corewise._kernels.formats import WeightFormat
from corewise._models.graph.batch import Batch, BatchArrays, BatchCapacity, RowArrays
from corewise._models.graph.fusion import Graph
from corewise._models.graph.kv_cache import KVCache
from corewise._models.graph.ops import FusedMoE, FusedOp, Tensor
from corewise._models.graph.ops.base import Buffer, KernelWork
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.sharding import all_reduce_widths
from corewise._models.graph.split import Crossing
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import PackedWeights
from corewise._runtime.jit import LANES, Call, Type, f32
from corewise._runtime.memory import ArraySpec, allocate, round_up
from corewise._runtime.team import Team


class LoweredGraph:
    """The kernel calls of one step. After `fill` and a run of `calls`, `logits` has the rows asked for.

    While it is being built, it is the context that each op's `emit` is given.
    """

    def __init__(
        self, graph: Graph, weights: PackedWeights, kv: KVCache, capacity: BatchCapacity, team: Team
    ) -> None:
        self.weights, self.kv, self.capacity, self.isa = weights, kv, capacity, team.isa
        self.batch = BatchArrays(
            capacity,
            vocab_size=graph.vocab_size,
            pages=kv.pages,
            windows=kv.layout.windows,
            rope_stages=len(graph.rope_thresholds) + 1,
            state_pages=kv.layout.state_pages,
        )
        self.count = self.batch.rows.count
        """`i64[1]`: the rows that the op being emitted has in a step."""
        self.buffers = BufferPool(team.size)
        self.split_kv_workspace = kernels.SplitKVWorkspace(**allocate(kernels.split_kv_layout(team.size)))
        self.routings: dict[FusedMoE, kernels.Routing[Buffer]] = {}
        """The experts that each MoE layer chose in the last step."""
        self.hidden_input: Buffer = np.empty((0, 0), np.float32)
        """`f32[token, width]`, if the graph has a `PreviousRow`. The caller fills it before each step."""
        self.hidden_output = self.hidden_input
        """The rows of the graph's `HiddenOutput`, if it has one."""
        self.crossing: Crossing | None = None
        """Set by the graph's `RemoteLayers`, if it has them."""
        self.on_fill: list[Callable[[], None]] = []
        """Called before each step, once `batch` holds it."""
        self.calls: list[Call] = []
        self.work: list[KernelWork] = []
        self._rope_thresholds = graph.rope_thresholds
        self._ropes: dict[tuple[Rope, int], RopeTable] = {}
        self._live: dict[Tensor, Buffer] = {}

        for op, dead in with_dead_inputs(graph.fused_ops, graph.outputs):
            out = self._live[op.output] = self.buffers.take(capacity.tokens, op.buffer_width)
            self._emit(op, out)
            for source in dead:
                self.buffers.give_back(self._live.pop(source))
            if op is graph.last_token_mixer:
                self._keep_only_logit_rows()
        self.logits = self._live[graph.logits]

    def fill(self, batch: Batch) -> None:
        self.batch.fill(batch)
        self.kv.claim(batch)
        reach = max(chunk.end for chunk in batch)
        for table in self._ropes.values():
            table.cover(reach)
        for hook in self.on_fill:
            hook()

    def __getitem__(self, tensor: Tensor) -> Buffer:
        """`f32[token, padded width]`"""
        return self._live[tensor]

    @property
    def rows(self) -> RowArrays:
        """The tokens, positions and block tables of the rows that the op being emitted has."""
        return self.batch.logit_rows if self.count is self.batch.logit_count else self.batch.rows

    def vector(self, weight: Weight) -> Buffer:
        return self.weights.vector(weight)

    def rope_table(self, rope: Rope, dim: int) -> RopeTable:
        if (rope, dim) not in self._ropes:
            self._ropes[rope, dim] = RopeTable(rope, dim, self.capacity.context, self._rope_thresholds)
        return self._ropes[rope, dim]

    def call(self, work: KernelWork, kernel: Any, *arguments: Any, **constants: Any) -> None:
        self.calls.append(kernel.bind(self.isa, *arguments, **constants))
        self.work.append(work._replace(logit_rows_only=self.count is self.batch.logit_count))

    def _emit(self, op: FusedOp, out: Buffer) -> None:
        op.emit(self, out)

    def _keep_only_logit_rows(self) -> None:
        self.count = self.batch.logit_count
        for tensor, whole in list(self._live.items()):
            kept = self._live[tensor] = self.buffers.take(*whole.shape)
            self.call(
                KernelWork("logit rows"), kernels.take, kept, whole, self.batch.logit_indices, self.count
            )
            self.buffers.give_back(whole)


def with_dead_inputs(
    ops: Sequence[FusedOp], outputs: Container[Tensor] = ()
) -> Iterator[tuple[FusedOp, list[Tensor]]]:
    """Each op, with the tensors of which it is the last reader. The `outputs` never die."""
    last_use = {source: op for op in ops for source in op.inputs}
    for op in ops:
        dead = (source for source in dict.fromkeys(op.inputs) if last_use[source] is op)
        yield op, [source for source in dead if source not in outputs]


class BufferPool:
    """Activation buffers, which are reused as tensors die."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._free: defaultdict[tuple[int, ...], list[Buffer]] = defaultdict(list)
        self._packed_inputs: dict[tuple[Type, int, int], PackedInput[Buffer]] = {}

    def take(self, rows: int, width: int) -> Buffer:
        if self._free[rows, width]:
            return self._free[rows, width].pop()
        # An extra cache line in each row spreads a column over the cache's sets.
        return ArraySpec(f32, (rows, width + LANES)).allocate()[:, :width]

    def give_back(self, buffer: Buffer) -> None:
        self._free[buffer.shape].append(buffer)

    @contextmanager
    def borrowed(self, rows: int, width: int) -> Iterator[Buffer]:
        buffer = self.take(rows, width)
        yield buffer
        self.give_back(buffer)

    def packed_input(self, format: WeightFormat, rows: int, width: int) -> PackedInput[Buffer]:
        """Only matmuls of equal width share one, so that its padding stays zero."""
        if (key := (format.input_type, rows, width)) not in self._packed_inputs:
            layout = kernels.packed_input_layout(format, width, tokens=rows, threads=self._threads)
            self._packed_inputs[key] = PackedInput(**allocate(layout))
        return self._packed_inputs[key]


def all_reduce_shape(ranks: int, tokens: int, width: int) -> tuple[int, int, int]:
    """`[slot, token, channel]`: a slot for each rank's partial sum, and one for the total."""
    return ranks + 1, tokens, width + LANES


def buffer_bytes(graph: Graph, tokens: int, ranks: int = 1) -> int:
    """An upper bound on one rank's buffers in a full step. Logits are left out, as few rows are touched."""
    body = graph.fused_ops[:-1]
    counts = Counter(dict.fromkeys({op.buffer_width for op in body} | {op.scratch_width for op in body}, 2))
    counts[round_up(graph.head.matrix.width, BLOCK_ROWS)] += 3  # with the twos, room for packed inputs
    size = 4 * tokens * sum(width * count for width, count in (counts | most_live(graph, body)).items())
    size += sum(op.private_bytes(tokens) for op in body)
    if ranks > 1:  # two sets of slots, which ranks on one machine share only if its shared memory has room
        widths = {round_up(width, BLOCK_ROWS) for width in all_reduce_widths(graph)}
        size += sum(2 * ArraySpec(f32, all_reduce_shape(ranks, tokens, width)).nbytes for width in widths)
    return size


def most_live(graph: Graph, ops: list[FusedOp]) -> Counter[int]:
    """For each width, the most buffers of `ops` in use at once, and one more for `_keep_only_logit_rows`."""
    live: dict[Tensor, int] = {}
    most: Counter[int] = Counter()
    counted = set(ops)
    for op, dead in with_dead_inputs(graph.fused_ops, graph.outputs):
        if op in counted:
            width = live[op.output] = op.buffer_width
            most[width] = max(most[width], 1 + sum(each == width for each in live.values()))
        for source in dead:
            del live[source]
    return most
