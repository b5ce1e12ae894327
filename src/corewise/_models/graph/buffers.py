"""The memory that a step's activations pass through. It is allocated once, and reused as tensors die."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from corewise._kernels import BLOCK_ROWS, PackedInput, packed_input_layout, routing_layout
from corewise._kernels.formats import WeightFormat
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops import FusedLinear, FusedMoE, FusedOp, Matrix, Term
from corewise._runtime.jit import LANES, Type, f32
from corewise._runtime.memory import ArraySpec, allocate, packed_size, round_up


class Buffers:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._spare: defaultdict[tuple[int, ...], list[NDArray[Any]]] = defaultdict(list)
        self._inputs: dict[tuple[Type, int, int], PackedInput[NDArray[Any]]] = {}

    def take(self, rows: int, width: int) -> NDArray[Any]:
        if self._spare[rows, width]:
            return self._spare[rows, width].pop()
        # The extra line keeps the rows of a column out of each other's cache sets.
        return ArraySpec(f32, (rows, width + LANES)).allocate()[:, :width]

    def give_back(self, buffer: NDArray[Any]) -> None:
        self._spare[buffer.shape].append(buffer)

    @contextmanager
    def borrowed(self, rows: int, width: int) -> Iterator[NDArray[Any]]:
        buffer = self.take(rows, width)
        yield buffer
        self.give_back(buffer)

    def prepared(self, format: WeightFormat, rows: int, width: int) -> PackedInput[NDArray[Any]]:
        """Shared only between equal widths, so that the padding stays zero."""
        if (key := (format.input_type, rows, width)) not in self._inputs:
            layout = packed_input_layout(format, width, tokens=rows, threads=self._threads)
            self._inputs[key] = PackedInput(**allocate(layout))
        return self._inputs[key]


def product_width(matrix: Matrix) -> int:
    """Columns that a matmul may write. A part that is multiplied on its own brings its own padding."""
    return round_up(matrix.outputs, BLOCK_ROWS) + BLOCK_ROWS * (len(matrix.parts) > 1 and not matrix.gated)


def step_width(step: FusedOp) -> int:
    return (
        product_width(step.matrix)
        if isinstance(step, FusedLinear)
        else round_up(step.output.width, BLOCK_ROWS)
    )


def sum_shape(ranks: int, tokens: int, width: int) -> tuple[int, int, int]:
    """Of the slots through which ranks add up their terms: one for each, and one for the total."""
    return ranks + 1, tokens, width + LANES


def buffer_bytes(graph: Graph, tokens: int, ranks: int = 1) -> int:
    """An upper bound on one rank's buffers in a full step, but for logits, of which few rows are touched."""
    mixes = [step for step in graph.fused_ops if isinstance(step, FusedMoE)]
    widths = {step_width(step) for step in graph.fused_ops[:-1]}
    widths |= {step.moe.top_k * (product_width(step.ups[0]) + product_width(step.downs[0])) for step in mixes}
    activations = 4 * tokens * (3 * round_up(graph.head.matrix.width, BLOCK_ROWS) + 2 * sum(widths))
    routings = sum(packed_size(routing_layout(tokens, step.moe.top_k)) for step in mixes)
    return activations + routings + (_exchange_bytes(graph, tokens, ranks) if ranks > 1 else 0)


def _exchange_bytes(graph: Graph, tokens: int, ranks: int) -> int:
    """Two sets of slots. Ranks on one machine share theirs, but only if its shared memory has room."""
    stream = max(step.output.width for step in graph.fused_ops if isinstance(step, Term) and step.residual)
    return 2 * ArraySpec(f32, sum_shape(ranks, tokens, round_up(stream, BLOCK_ROWS))).nbytes
