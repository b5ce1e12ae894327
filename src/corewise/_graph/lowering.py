"""Turns a graph's steps into kernel calls over buffers that are allocated once."""

from collections import defaultdict
from typing import Any, NamedTuple

from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._graph.batch import Batch, BatchArrays, Capacity
from corewise._graph.fusion import Attend, Graph, Lookup, Project, Step
from corewise._graph.kv_cache import KVCache
from corewise._graph.ops import Tensor
from corewise._graph.rope import RopeTable
from corewise._graph.weights import Weights
from corewise._jit import LANES, Call, Type, f32
from corewise._quant import TableFormat, WeightFormat
from corewise._runtime import Spec, Team, allocate, round_up


class Work(NamedTuple):
    """What a call does, for the profiler."""

    name: str
    weight_bytes: int = 0
    """Read once in any step in which the call has a token."""
    operations: int = 0
    """For each token. Attention's are for each token and key."""
    key_bytes: int = 0
    """Read for each key of each sequence."""
    logit_rows_only: bool = False


class Lowered:
    """The calls of one step. After `fill` and a run of `calls`, `logits` has the rows asked for."""

    def __init__(self, graph: Graph, weights: Weights, kv: KVCache, capacity: Capacity, team: Team) -> None:
        self._weights, self._kv, self._capacity, self._team = weights, kv, capacity, team
        block_tokens = min(kernels.block_tokens(layer.heads) for layer in graph.attentions)
        self._batch = BatchArrays(
            capacity,
            vocab_size=graph.vocab_size,
            pages=kv.pages,
            block_tokens=block_tokens,
            windows=kv.windows,
        )
        self._ropes = {
            key: RopeTable(*key, capacity.context)
            for key in {(layer.output.rope, layer.heads.head_dim) for layer in graph.attentions}
        }
        self._inputs: dict[tuple[Type, int], kernels.Prepared[NDArray[Any]]] = {}
        self._live: dict[Tensor, NDArray[Any]] = {}
        self._spare: defaultdict[int, list[NDArray[Any]]] = defaultdict(list)
        self._count = self._batch.token_count
        self._meeting = kernels.Meeting(**allocate(kernels.meeting_layout(team.size)))
        self.calls: list[Call] = []
        self.work: list[Work] = []

        last_use = {source: step for step in graph.steps for source in step.inputs}
        for step in graph.steps:
            self._lower(step)
            for source in step.inputs:
                if last_use[source] is step:
                    self._release(source)
            if step is graph.attentions[-1]:
                self._keep_only_logit_rows()
        self.logits = self._live[graph.logits]

    def fill(self, batch: Batch) -> None:
        self._batch.fill(batch)
        reach = max(span.position + len(span.tokens) for span in batch)
        for table in self._ropes.values():
            table.cover(reach)

    def _lower(self, step: Step) -> None:
        out = self._live[step.output] = self._buffer(step_width(step))
        match step:
            case Lookup():
                self._lookup(step, out)
            case Project():
                self._project(step, out)
            case Attend():
                self._attend(step, out)

    def _lookup(self, step: Lookup, out: NDArray[Any]) -> None:
        format, table, channels, _ = self._weights.matrix(step.matrix)
        assert isinstance(format, TableFormat)
        arguments = out, self._batch.tokens, self._count, table, channels
        self._call(Work("embedding"), kernels.embed, *arguments, format=format, width=step.matrix.width)

    def _project(self, step: Project, out: NDArray[Any]) -> None:
        stored_as, arrays, channels, bias = self._weights.matrix(step.matrix)
        format, width = stored_as.on(self._team.isa), step.matrix.width
        gain, eps = (self._weights.gain(step.norm.by.gain), step.norm.by.eps) if step.norm else (None, 0.0)
        source = kernels.Source(self._live[step.x], gain, channels)
        residual = self._live[step.residual] if step.residual else None
        rows = sum(part.shape[0] for part in step.matrix.parts)
        size = sum(array.nbytes for array in arrays.values())
        work = Work(f"matmul {rows}×{width} {stored_as.name}", size, operations=2 * rows * width)
        arguments = out, source, self._prepared(format, width), self._count, arrays, bias, residual
        self._call(work, kernels.matmul, *arguments, format=format, width=width, eps=eps, gate=step.gate)

    def _attend(self, step: Attend, out: NDArray[Any]) -> None:
        batch, pages, heads = self._batch, self._kv.layer(step), step.heads
        angles = self._ropes[step.output.rope, heads.head_dim].angles
        key_bytes = sum(array[0].nbytes for array in pages.values()) // kernels.PAGE_TOKENS
        work = Work("attention", operations=4 * heads.num_heads * heads.head_dim, key_bytes=key_bytes)
        arguments = (
            out,
            self._live[step.qkv],
            self._count,
            pages,
            batch.placements[self._kv.group(step)],
            angles,
            batch.blocks,
            self._meeting,
        )
        self._call(
            work, kernels.attend, *arguments, heads=heads, format=self._kv.format, scale=step.output.scale
        )

    def _keep_only_logit_rows(self) -> None:
        """Past the last attention no token affects another, so the rest are dropped there."""
        self._count = self._batch.logit_count
        for tensor, whole in list(self._live.items()):
            kept = self._buffer(whole.shape[1])
            self._call(Work("logit rows"), kernels.take, kept, whole, self._batch.logit_rows, self._count)
            self._release(tensor)
            self._live[tensor] = kept

    def _call(self, work: Work, kernel: Any, *arguments: Any, **constants: Any) -> None:
        self.calls.append(kernel.bind(self._team.isa, *arguments, **constants))
        self.work.append(work._replace(logit_rows_only=self._count is self._batch.logit_count))

    def _buffer(self, width: int) -> NDArray[Any]:
        if self._spare[width]:
            return self._spare[width].pop()
        # The extra line keeps the rows of a column out of each other's cache sets.
        return Spec(f32, (self._capacity.tokens, width + LANES)).allocate()[:, :width]

    def _release(self, tensor: Tensor) -> None:
        buffer = self._live.pop(tensor)
        self._spare[buffer.shape[1]].append(buffer)

    def _prepared(self, format: WeightFormat, width: int) -> kernels.Prepared[NDArray[Any]]:
        """Shared only between equal widths, so that the padding stays zero."""
        if (key := (format.input_type, width)) not in self._inputs:
            layout = kernels.prepared_layout(
                format, width, tokens=self._capacity.tokens, threads=self._team.size
            )
            self._inputs[key] = kernels.Prepared(**allocate(layout))
        return self._inputs[key]


def step_width(step: Step) -> int:
    """Columns that a step's kernel writes, padding included."""
    match step:
        case Lookup():
            return round_up(step.matrix.width, kernels.BLOCK_ROWS)
        case Project():
            return step.matrix.padded_shape[0] // (2 if step.gate else 1)
        case Attend():
            return round_up(step.heads.num_heads * step.heads.head_dim, kernels.BLOCK_ROWS)


def buffer_bytes(graph: Graph, tokens: int) -> int:
    """An upper bound on the activations of a full step, but for logits, of which few rows are touched."""
    widths = {step_width(step) for step in graph.steps[:-1]}
    return 4 * tokens * (3 * min(widths) + 2 * sum(widths))
