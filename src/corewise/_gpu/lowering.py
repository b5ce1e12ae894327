"""Turns fused ops into a GPU's dispatches, and a step's batch into a job."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._gpu.kernels import (
    MOST_TILE_TOKENS,
    SEGMENT_KEYS,
    TILE_TOKENS,
    AttentionBuffers,
    AttentionWorkspace,
    Buffer,
    Columns,
    Kernels,
    MatrixBuffers,
    NormBuffers,
    QuantizedRows,
    softmax_state_floats,
)
from corewise._gpu.protocol import Dispatch, Job, ProgramId
from corewise._kernels import BLOCK_ROWS, PAGE_TOKENS, Epilogue, NormSpec
from corewise._kernels.formats import PANEL, TwoLevelFormat
from corewise._models.graph import CacheLayout, LoweredGraph, PackedStack
from corewise._models.graph.lowering import with_dead_inputs
from corewise._models.graph.ops import FusedOp, PagedAttention, Tensor
from corewise._models.graph.ops.elementwise import CopyColumns, Elementwise, NormWeights
from corewise._models.graph.ops.linear import FusedLinear, piece_epilogues
from corewise._models.graph.ops.tempered_attention import QueryScale, TemperedPagedAttention
from corewise._models.graph.rope import RopeTable
from corewise._runtime.memory import discard, round_up

OPS = (FusedLinear, Elementwise, CopyColumns, PagedAttention, TemperedPagedAttention)
"""The kinds of fused op that a GPU runs. Their other subclasses do more."""

_STATE_FLOATS = 1 << 24
_MOST_BUFFER_BYTES = 256 << 20
"""Of weights. An upload needs as much again for staging."""
_COPIES = 256
"""The most page copies in one job."""


class StepShape(NamedTuple):
    """Upper bounds, which are powers of two so that few programs serve all steps."""

    tokens: int
    segments: int


Launcher: TypeAlias = Callable[[StepShape], Iterable[Dispatch]]


def kv_slots(layout: CacheLayout) -> list[int]:
    """The bytes of a page in each of the KV cache's buffers.

    A page belongs to one KV group at a time, so the groups' first layers share one buffer, and so on.
    """
    sizes = ([kv.heads * layout.head_bytes(kv) for kv in group.values()] for group in layout.remote_groups)
    return [max(slot) for slot in zip_longest(*sizes, fillvalue=0)]


class WorkspaceSizes(NamedTuple):
    """The bytes of each buffer that all the layers share."""

    quantized: tuple[int, int, int]
    attention: tuple[int, int, int, int, int]
    activations: int
    """An upper bound on all of them together."""

    @classmethod
    def of(cls, ops: Sequence[FusedOp], tokens: int) -> "WorkspaceSizes":
        tokens = max(MOST_TILE_TOKENS, _power_of_two(tokens))
        inputs = tokens * max(op.matrix.padded_shape[1] for op in ops if isinstance(op, FusedLinear))
        every = [op.heads for op in ops if isinstance(op, PagedAttention)]
        queries = tokens * max(heads.num_heads * heads.padded_dim for heads in every)
        states = tokens * max(map(softmax_state_floats, every))
        return cls(
            (inputs, 4 * tokens, 4 * inputs),
            (queries, queries // 4, 4 * queries, 4 * max(states, _STATE_FLOATS), 8 * states),
            4 * tokens * 4 * sum({op.output.width for op in ops}),
        )

    @property
    def total(self) -> int:
        return sum(self.quantized) + sum(self.attention) + self.activations


class GpuLayers:
    """The `RemoteLayers` of a lowered graph. Making it moves their weights out of the host's memory."""

    def __init__(self, kernels: Kernels, model: LoweredGraph) -> None:
        assert model.crossing
        self._kernels, self._model, self._crossing = kernels, model, model.crossing
        ops, x, tokens = model.crossing.ops, model.crossing.x, model.capacity.tokens
        sizes = WorkspaceSizes.of(ops, tokens)
        self._quantized = QuantizedRows(*map(kernels.allocate, sizes.quantized))
        queries, query_scales, float_queries, states, running = map(kernels.allocate, sizes.attention)
        self._workspace = AttentionWorkspace(
            queries, query_scales, float_queries, states, running, sizes.attention[3] // 4
        )
        self._slots = [(kernels.allocate(model.kv.pages * size), size) for size in kv_slots(model.kv.layout)]
        self._block_table = kernels.allocate(4 * len(self._crossing.rows.metadata[0].block_table))
        self._places: dict[int, Buffer] = {}
        self._angles: dict[RopeTable, Buffer] = {}
        self._temperatures: dict[QueryScale, Buffer] = {}

        self.launchers: list[tuple[FusedOp, Launcher]] = []
        self._input = kernels.allocate(4 * tokens * x.width)
        self._live: dict[Tensor, Buffer] = {x: self._input}
        free: defaultdict[int, list[Buffer]] = defaultdict(list)
        for op, dead in with_dead_inputs(ops):
            width = op.output.width
            out = self._live[op.output] = (
                free[width].pop() if free[width] else kernels.allocate(4 * tokens * width)
            )
            self.launchers += ((op, launcher) for launcher in self._lower(op, out))
            for source in dead:
                free[source.width].append(self._live.pop(source))
        self._output, self._output_width = out, width

        self._program = cache(self._compile)
        for count in TILE_TOKENS:  # so that no request waits for a kernel to compile
            self._program(StepShape(count, 1))
        self._copies = kernels.allocate(8 * _COPIES)
        self._copy_program = kernels.gpu.compile(
            [launch for slot in self._slots for launch in kernels.copy_pages(*slot, self._copies)]
        )

    def job(self) -> Job:
        """For the batch that the model holds, once the CPU has run the kernels before the crossing."""
        rows, layout = self._crossing.rows, self._model.kv.layout
        count, shared = int(rows.count[0]), rows.metadata[0]
        positions, stages = shared.positions[:count], shared.rope_stages[:count]
        writes = [
            self._kernels.batch_size(count),
            (self._input.id, self._crossing.sent[:count, : self._crossing.x.width].copy()),
            (self._block_table.id, shared.block_table[: rows.table_length].astype(np.uint32)),
        ]
        segments = 1
        for group, buffer in self._places.items():
            metadata, window = rows.metadata[group], layout.windows[group]
            first = np.maximum(positions - window + 1, 0) if window else 0 * positions
            last = positions if metadata.last_keys is None else metadata.last_keys[:count]
            places = np.stack([positions, first, last, metadata.table_starts[:count], stages], axis=1)
            writes.append((buffer.id, places.astype(np.int32)))
            segments = max(segments, int((last // SEGMENT_KEYS - first // SEGMENT_KEYS).max()) + 1)
        rope_rows = positions if shared.rope_rows is None else shared.rope_rows[:count]
        for table, buffer in self._angles.items():
            writes.append((buffer.id, table.angles[rope_rows, stages % table.angles.shape[1]]))
        writes += ((buffer.id, scale.at(positions)) for scale, buffer in self._temperatures.items())
        program = self._program(StepShape(_power_of_two(count), _power_of_two(segments)))
        return Job(writes, program, self._output.id, 4 * count * self._output_width)

    def copy_jobs(self, copies: Sequence[tuple[int, int]]) -> Iterator[Job]:
        """Their outputs mean nothing."""
        for first in range(0, len(copies), _COPIES):
            some = np.array(copies[first : first + _COPIES], np.uint32)
            writes = self._kernels.batch_size(len(some)), (self._copies.id, some)
            yield Job(writes, self._copy_program, self._copies.id, 4)

    def _compile(self, shape: StepShape) -> ProgramId:
        return self._kernels.gpu.compile([each for _, launcher in self.launchers for each in launcher(shape)])

    def _lower(self, op: FusedOp, out: Buffer) -> Iterator[Launcher]:
        if isinstance(op, FusedLinear):
            yield from self._linear(op, out)
        elif isinstance(op, PagedAttention):
            arguments = out, self._live[op.qkv], self._attention_buffers(op), self._workspace
            yield lambda shape: self._kernels.attention(shape.tokens, shape.segments, *arguments)
        elif isinstance(op, Elementwise):
            yield _by_tokens(
                self._kernels.elementwise,
                *(Columns(out, op.output.width), Columns(self._live[op.x], op.x.width), op.output.width),
                *(self._norm(op.norm), op.unary_ops, op.residual and self._live[op.residual]),
                multiplies=op.multiplies,
                norm_width=op.norm and op.norm.width,
                shares_weight=not op.norm or op.norm.shares_weight,
            )
        else:
            assert isinstance(op, CopyColumns)
            start = 0
            for source, own in zip(op.sources, op.columns, strict=True):
                x = Columns(self._live[source], source.width, own.start)
                yield _by_tokens(self._kernels.elementwise, Columns(out, op.output.width, start), x, len(own))
                start += len(own)

    def _linear(self, op: FusedLinear, out: Buffer) -> Iterator[Launcher]:
        pieces, norm = self._model.weights.pieces((op.matrix,)), self._norm(op.norm)
        residual = op.residual and self._live[op.residual]
        for piece, (start, epilogue) in zip(pieces, piece_epilogues(pieces, op.epilogue), strict=True):
            assert piece.channels is not None
            x, channels = self._live[op.x], self._kernels.upload(piece.channels)
            yield _by_tokens(self._kernels.quantize, self._quantized, x, op.matrix.width, norm, channels)
            for matrix in self._upload_matrix(piece, epilogue):
                columns = Columns(out, op.output.width, start)
                yield _by_tokens(self._kernels.matmul, columns, self._quantized, matrix, epilogue, residual)
                start += matrix.outputs

    def _upload_matrix(self, piece: PackedStack, epilogue: Epilogue) -> Iterator[MatrixBuffers]:
        """In as many runs of rows as the GPU's buffers need."""
        (matrix,), codes, block = piece.stack, piece.arrays["codes"], BLOCK_ROWS // PANEL
        arrays = piece.arrays | ({} if piece.bias is None else {"bias": piece.bias.reshape(-1, PANEL)})
        bits = piece.format.bits if isinstance(piece.format, TwoLevelFormat) else 8
        most_bytes = min(self._kernels.gpu.adapter.binding_bytes, _MOST_BUFFER_BYTES)
        most = max(1, most_bytes // codes[:block].nbytes) * block
        panel_outputs = PANEL // epilogue.panels
        for first in range(0, len(codes), most):
            own = {name: self._kernels.upload(array[first : first + most]) for name, array in arrays.items()}
            panels = min(most, len(codes) - first)
            outputs = min(panels * panel_outputs, matrix.outputs - first * panel_outputs)
            yield MatrixBuffers(bits, panels, matrix.width, outputs, **own)
        for array in piece.arrays.values():
            discard(array)

    def _norm(self, norm: NormWeights | None) -> NormBuffers:
        if norm is None:
            return NormBuffers()
        weight, bias = (
            self._upload(self._model.vector(each)) if each else None for each in (norm.weight, norm.bias)
        )
        return NormBuffers(NormSpec(norm.eps, norm.subtract_mean), weight, bias)

    def _attention_buffers(self, op: PagedAttention) -> AttentionBuffers:
        node, model, tokens = op.output, self._model, self._model.capacity.tokens
        group, slot = next(
            (index, list(group).index(node))
            for index, group in enumerate(model.kv.layout.remote_groups)
            if node in group
        )
        rope = model.rope_table(node.rope, node.rotary_dim or node.head_dim) if node.rope else None
        own = op.kernel_weights(model.weights, rope, model.kv.format)._replace(angles=None)
        (cache, page_bytes), places = self._slots[slot], self._step_buffer(self._places, group, 20 * tokens)
        weights: dict[str, Any] = {name: self._upload(array) for name, array in own._asdict().items()}
        result = AttentionBuffers(
            op.heads, op.params, page_bytes, cache, places, self._block_table, **weights
        )
        if isinstance(op, TemperedPagedAttention):
            scales = self._step_buffer(self._temperatures, op.output.query_scale, 4 * tokens)
            result = result._replace(temperatures=scales)
        if not rope:
            return result
        _, stages, _, pairs = rope.angles.shape
        if result.bias_pages:
            rope.cover(round_up(model.capacity.context, PAGE_TOKENS) - PAGE_TOKENS + 1)
            result = result._replace(page_angles=self._upload(rope.angles[::PAGE_TOKENS]))
        angles = self._step_buffer(self._angles, rope, 8 * pairs * tokens)
        return result._replace(angles=angles, rope_pairs=pairs, rope_stages=stages)

    def _step_buffer(self, buffers: dict[Any, Buffer], key: object, size: int) -> Buffer:
        """One that every job fills, and that layers with the same `key` share."""
        if key not in buffers:
            buffers[key] = self._kernels.allocate(size)
        return buffers[key]

    def _upload(self, array: NDArray[Any] | None) -> Buffer | None:
        return None if array is None else self._kernels.upload(array)


def _by_tokens(kernel: Callable[..., Iterable[Dispatch]], *arguments: Any, **constants: Any) -> Launcher:
    return lambda shape: kernel(shape.tokens, *arguments, **constants)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
