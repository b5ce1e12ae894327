"""Encoders: graphs that take whole sequences in one step, remember nothing, and give hidden rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from corewise._kernels import KV_FORMATS, Heads
from corewise._kernels.packed_attention import BLOCK, PackedBlocks, packed_kv_layout
from corewise._models.graph.batch import BatchCapacity
from corewise._models.graph.fusion import Graph, count_uses, fuse
from corewise._models.graph.kv_cache import CacheLayout, KVCache
from corewise._models.graph.lowering import LoweredGraph, most_live
from corewise._models.graph.ops import Embed, FusedOp, Tensor, nodes_of
from corewise._models.graph.ops.base import Buffer, Floats
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention
from corewise._models.graph.weights import PackedWeights
from corewise._runtime.jit import f32
from corewise._runtime.memory import allocate, packed_size
from corewise._runtime.team import Team


class EncoderGraph(Graph):
    """It starts from token ids, from `InputRows` or from both. It has no head, and no op with a cache."""

    def __init__(self, *outputs: Tensor) -> None:
        self.logits, self.head_node, self._outputs = outputs[0], None, list(outputs)
        uses = count_uses(*outputs)
        uses.update(outputs)
        self.fused_ops = fuse(outputs, uses)
        assert not any(op.kv or op.state for op in self.fused_ops)

    @property
    def outputs(self) -> list[Tensor]:
        return self._outputs

    @cached_property
    def inputs(self) -> list[InputRows]:
        return [node for node in nodes_of(*self.outputs) if isinstance(node, InputRows)]

    @cached_property
    def vocab_size(self) -> int:
        embeddings = (node for node in nodes_of(*self.outputs) if isinstance(node, Embed))
        return min((node.table.shape[0] for node in embeddings), default=1)

    @cached_property
    def last_token_mixer(self) -> None:
        return None


class LoweredEncoder(LoweredGraph):
    """After `fill_packed` and a run of `calls`, `results` has the outputs."""

    def __init__(
        self, graph: EncoderGraph, weights: PackedWeights, capacity: BatchCapacity, team: Team
    ) -> None:
        self.blocks = PackedBlocks(np.zeros((_most_blocks(capacity), 3), np.int64), np.zeros(1, np.int64))
        self.spans, self.sequence_count = np.zeros((capacity.sequences, 2), np.int64), np.zeros(1, np.int64)
        """`[sequence, (first row, rows)]`, and how many a step has."""
        self.inputs: dict[Tensor, Buffer] = {}
        """Where the caller's rows go, for each `InputRows`."""
        stacks = (stack for op in graph.fused_ops for stack in op.matmuls)
        formats = {piece.format.on(team.isa) for stack in stacks for piece in weights.pieces(stack)}
        self.attends_in_bf16 = team.isa.has_tiles and any(each.input_type != f32 for each in formats)
        """Attention rounds its operands only in a model whose matmuls round theirs."""
        self._graph = graph
        self._counts: dict[Tensor, Buffer] = {}
        self._packed_kv: dict[Heads, dict[str, Buffer]] = {}
        super().__init__(graph, weights, KVCache(CacheLayout(graph, KV_FORMATS["fp32"]), 1), capacity, team)

    def packed_kv(self, heads: Heads) -> dict[str, Buffer]:
        if heads not in self._packed_kv:
            layout = packed_kv_layout(heads, len(self.blocks.sequences), in_bf16=self.attends_in_bf16)
            self._packed_kv[heads] = allocate(layout)
        return self._packed_kv[heads]

    def fill_packed(
        self,
        lengths: Sequence[int],
        tokens: NDArray[np.int64] | None = None,
        inputs: Mapping[Tensor, Floats] = MappingProxyType({}),
    ) -> None:
        """`tokens` and each of `inputs` hold the rows of all the sequences, one after another."""
        rows, capacity, total = self.batch.rows, self.capacity, sum(lengths)
        if not 0 < len(lengths) <= capacity.sequences or total > capacity.tokens:
            raise AssertionError(f"{len(lengths)} sequences with {total} rows do not fit in a step")
        if min(lengths) < 1 or max(lengths) > capacity.context:
            raise AssertionError("a sequence is empty, or longer than the context")
        if tokens is not None and (tokens.min() < 0 or tokens.max() >= self._graph.vocab_size):
            raise AssertionError("a token is out of range")
        sizes = np.array(lengths, np.int64)
        starts, block_counts = sizes.cumsum() - sizes, -(-sizes // BLOCK)
        blocks = np.array([starts, sizes, block_counts.cumsum() - block_counts]).T.repeat(
            block_counts, axis=0
        )
        rows.count[0], self.sequence_count[0], self.blocks.size[0] = total, len(sizes), len(blocks)
        self.blocks.sequences[: len(blocks)] = blocks
        self.spans[: len(sizes), 0], self.spans[: len(sizes), 1] = starts, sizes
        rows.tokens[:total] = 0 if tokens is None else tokens
        rows.positions[:total] = np.arange(total) - starts.repeat(sizes)
        for node, buffer in self.inputs.items():
            buffer[:total] = inputs[node]
        for hook in self.on_fill:
            hook()

    def results(self) -> list[Floats]:
        """Views, which the next step overwrites."""
        return [self[node][: self._counts[node][0], : node.width] for node in self._graph.outputs]

    def _emit(self, op: FusedOp, out: Buffer) -> None:
        """An op has as many rows as its inputs. One that pools or merges rows sets a new `count`."""
        counts = [self._counts[source] for source in op.inputs] or [self.batch.rows.count]
        assert all(each is counts[0] for each in counts), "its inputs have different rows"
        self.count = counts[0]
        op.emit(self, out)
        self._counts[op.output] = self.count


def _most_blocks(capacity: BatchCapacity) -> int:
    return capacity.tokens // BLOCK + capacity.sequences


def encoder_buffer_bytes(graph: EncoderGraph, capacity: BatchCapacity) -> int:
    """An upper bound on what a full step touches, besides the weights."""
    packed_inputs = {matrix.padded_shape[1] for matrix in graph.matrices}
    floats = sum(width * count for width, count in most_live(graph, graph.fused_ops).items()) + sum(
        packed_inputs
    )
    heads = {node.heads for node in nodes_of(*graph.outputs) if isinstance(node, PackedAttention)}
    workspaces = (packed_kv_layout(each, _most_blocks(capacity), in_bf16=False) for each in heads)
    private = sum(op.private_bytes(capacity.tokens) for op in graph.fused_ops)
    return f32.size * capacity.tokens * floats + sum(map(packed_size, workspaces)) + private
