"""Which of a model's layers a GPU can run, and how many of them fit its memory beside their KV cache."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from corewise._gpu.lowering import OPS, WorkspaceSizes, kv_slots
from corewise._kernels import KV_FORMATS, KVFormat
from corewise._kernels.formats import INT4, INT5, INT6, INT8
from corewise._models.graph import CacheLayout, Graph, QuantSpecs
from corewise._models.graph.ops import FusedOp, PagedAttention, Tensor
from corewise._models.graph.split import SplitGraph, layers_of
from corewise._models.graph.weights import stack_bytes

_FORMATS = (INT4, INT5, INT6, INT8)
_MOST_HEAD_DIM = 1024


class Candidates(NamedTuple):
    """The longest run of layers that a GPU can take. It must be one run, since rows cross only once."""

    layers: list[list[FusedOp]]
    first: int
    total: int
    """How many layers the model has."""
    obstacles: dict[str, list[int]]
    """The other layers, by why they stay on the CPU."""


def find_candidates(
    graph: Graph, specs: QuantSpecs, kv: KVFormat, image_targets: Collection[Tensor]
) -> Candidates:
    layers = layers_of(graph)
    shared = {op.output.kv_source for op in graph.attentions if isinstance(op, PagedAttention)}

    def obstacle(op: FusedOp) -> str | None:
        if type(op) not in OPS:
            return f"the GPU has no kernel for {type(op).__name__}"
        if op.output in shared:
            return "later layers read their KV cache"
        if op.output in image_targets:
            return "images are added to their output"
        if op.kv and kv is not KV_FORMATS["int8"]:
            return f"the GPU's KV cache is int8, not {kv.name}"
        if isinstance(op, PagedAttention) and op.heads.padded_dim > _MOST_HEAD_DIM:
            return f"their heads are wider than {_MOST_HEAD_DIM:,}"
        formats = (specs(matrix, part.weight).format for (matrix,) in op.matmuls for part in matrix.parts)
        return next(
            (
                f"the GPU runs int4 and int8 weights, not {each.name}"
                for each in formats
                if each not in _FORMATS
            ),
            None,
        )

    def first_obstacle(layer: list[FusedOp]) -> str | None:
        """A missing kernel is the most telling."""
        return next(filter(None, map(obstacle, sorted(layer, key=lambda op: type(op) in OPS))), None)

    reasons = [first_obstacle(layer) for layer in layers]
    runs = [list(run) for reason, run in groupby(range(len(layers)), reasons.__getitem__) if not reason]
    best = max(runs, key=len, default=[])
    obstacles = defaultdict(list)
    for index, reason in enumerate(reasons):
        if index not in best:
            obstacles[reason or "the GPU takes only consecutive layers"].append(index)
    return Candidates([layers[index] for index in best], best[0] if best else 0, len(layers), dict(obstacles))


class GpuShare(NamedTuple):
    """What some layers take of a GPU, in bytes."""

    graph: SplitGraph
    layout: CacheLayout
    operations: int
    """Of their matmuls, for one token."""
    weights: int
    workspace: int
    slots: list[int]
    """Of one page, in each of the KV cache's buffers."""

    @classmethod
    def of(
        cls, whole: Graph, layers: Sequence[list[FusedOp]], specs: QuantSpecs, kv: KVFormat, step_tokens: int
    ) -> "GpuShare":
        ops = [op for layer in layers for op in layer]
        layout = CacheLayout(whole, kv, remote={op.output for op in ops})
        weights = sum(stack_bytes(stack, specs) for op in ops for stack in op.matmuls)
        operations = sum(2 * matrix.rows * matrix.width for op in ops for (matrix,) in op.matmuls)
        workspace = WorkspaceSizes.of(ops, step_tokens).total
        return cls(SplitGraph(whole, ops), layout, operations, weights, workspace, kv_slots(layout))

    def nbytes(self, pages: int) -> int:
        return self.weights + self.workspace + pages * sum(self.slots)

    def most_pages(self, room_bytes: int, binding_bytes: int) -> int:
        return max(0, min((room_bytes - self.nbytes(0)) // sum(self.slots), binding_bytes // max(self.slots)))
