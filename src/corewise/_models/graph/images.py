"""How images enter a decoder. Its graph stays as it is, and so do its weights and the bits of any text."""

from typing import Literal, NamedTuple

import numpy as np

from corewise._checkpoints import Rope
from corewise._kernels.image_rows import put_rows
from corewise._models.graph.batch import Batch, BatchCapacity, ImageRows, RowArrays, SequenceChunk
from corewise._models.graph.fusion import Graph
from corewise._models.graph.kv_cache import KVCache
from corewise._models.graph.lowering import LoweredGraph
from corewise._models.graph.ops import FusedOp, Tensor
from corewise._models.graph.ops.base import Buffer, KernelWork
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.weights import PackedWeights
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec
from corewise._runtime.team import Team


class ImageInputs(NamedTuple):
    targets: tuple[Tensor, ...]
    """A tower gives each token a row for each. The first replaces its target's, and the others are added."""
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens all see each other. Then no chunk may end inside an image."""
    mrope_pairs: tuple[int, int] | None = None
    """M-RoPE: how many of RoPE's pairs turn with a token's row in its image, and how many with its column.
    They are the second and the third of every three pairs."""
    token_id: int | None = None
    """The id of an image's tokens, if not that of the template's marker."""


class LoweredImageDecoder(LoweredGraph):
    """A decoder whose chunks may have `images`."""

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        inputs: ImageInputs,
    ) -> None:
        shape = capacity.tokens, len(inputs.targets), inputs.targets[0].width
        self._inputs, self._image_rows = inputs, ArraySpec(f32, shape).allocate()
        self._places, self._image_tokens = np.zeros(capacity.tokens, np.int64), np.zeros(1, np.int64)
        """The step's rows that `_image_rows` go to, and their number."""
        self._rope_rows = np.zeros(capacity.tokens, np.int64) if inputs.mrope_pairs else None
        self._last_keys: dict[RowArrays, Buffer] = {}
        assert {op.output for op in graph.fused_ops}.issuperset(inputs.targets), "fusion has hidden a target"
        super().__init__(graph, weights, kv, capacity, team)

    @property
    def rows(self) -> RowArrays:
        rows, both_ways = super().rows, self._inputs.bidirectional
        if rows not in self._last_keys:
            assert self._rope_rows is None or rows is self.batch.rows
            last_keys = self._last_keys[rows] = np.zeros(self.capacity.tokens, np.int64)
            for group, window in enumerate(self.kv.layout.windows):
                sees_ahead = both_ways == "all" or (both_ways == "sliding" and window)
                rows.metadata[group] = rows.metadata[group]._replace(
                    rope_rows=self._rope_rows, last_keys=last_keys if sees_ahead else None
                )
        return rows

    def rope_table(self, rope: Rope, dim: int) -> RopeTable:
        """After the context's positions come a row of angles for each of a step's image tokens."""
        if self._rope_rows is not None and (rope, dim) not in self._ropes:
            length = self.capacity.context + self.capacity.tokens
            self._ropes[rope, dim] = RopeTable(rope, dim, length, self._rope_thresholds)
        return super().rope_table(rope, dim)

    def fill(self, batch: Batch) -> None:
        super().fill(batch)
        first_row = count = 0
        for chunk in batch:
            for image in chunk.images:
                own = _overlap(image, chunk)
                placed = slice(count, count := count + len(own))
                self._image_rows[placed] = image.rows[own - image.position]
                self._places[placed] = own - chunk.position + first_row
            if self._rope_rows is not None:
                self._rope_rows[first_row:][: len(chunk.tokens)] = self._mrope_rows(chunk, first_row)
            first_row += len(chunk.tokens)
        self._image_tokens[0] = count
        for rows, last_keys in self._last_keys.items() if self._inputs.bidirectional else ():
            last_keys[: rows.count[0]] = [key for chunk in rows.chunks for key in _last_keys(chunk)]

    def _mrope_rows(self, chunk: SequenceChunk, first_row: int) -> Buffer:
        """Each token's row of RoPE's table. Those of an image's tokens are put together here."""
        assert self._inputs.mrope_pairs
        rows, savings = np.arange(chunk.position, chunk.end) - chunk.rope_savings, chunk.rope_savings
        for image in chunk.images:
            own, origin = _overlap(image, chunk), image.position - savings
            places = own - chunk.position
            positions = origin + np.stack(
                [0 * own, *np.divmod(own - image.position, image.grid.width)], axis=1
            )
            rows[places] = self.capacity.context + first_row + places
            for table in self._ropes.values():
                pairs = np.arange(table.angles.shape[-1])
                axes = np.where(pairs // 3 < np.take((0, *self._inputs.mrope_pairs), pairs % 3), pairs % 3, 0)
                # The indexed axes come first: `[token, pair, stage, cosine or sine]`.
                table.angles[rows[places]] = np.moveaxis(table.angles[positions[:, axes], ..., pairs], 1, -1)
            rows[places[-1] + 1 :] -= image.grid.rope_savings
            savings += image.grid.rope_savings
        if chunk.rope_savings < 0 or rows.min() < 0:
            raise AssertionError("a RoPE position is out of range")
        return rows

    def _emit(self, op: FusedOp, out: Buffer) -> None:
        super()._emit(op, out)
        if op.output in self._inputs.targets:
            assert self.count is self.batch.rows.count
            index = self._inputs.targets.index(op.output)
            arguments = out, self._image_rows[:, index], self._places, self._image_tokens
            self.call(KernelWork("image rows"), put_rows, *arguments, adds=index > 0)


def lower_decoder(
    graph: Graph,
    weights: PackedWeights,
    kv: KVCache,
    capacity: BatchCapacity,
    team: Team,
    images: ImageInputs | None,
) -> LoweredGraph:
    if images:
        return LoweredImageDecoder(graph, weights, kv, capacity, team, images)
    return LoweredGraph(graph, weights, kv, capacity, team)


def _overlap(image: ImageRows, chunk: SequenceChunk) -> Buffer:
    """The positions that both have."""
    return np.arange(max(image.position, chunk.position), min(image.position + image.grid.tokens, chunk.end))


def _last_keys(chunk: SequenceChunk) -> list[int]:
    keys = list(range(chunk.position, chunk.end))
    for image in chunk.images:
        if (end := image.position + image.grid.tokens) > chunk.end:
            raise AssertionError("a chunk ends inside an image")
        for position in range(max(image.position, chunk.position), end):
            keys[position - chunk.position] = end - 1
    return keys
