"""Which matrices the `int3` and `int4` recipes give one more bit.

The two orders follow measured sensitivities. In each, the lower a priority, the more sensitive the matrix.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from corewise._models.graph import Graph, Matrix
from corewise._models.graph.ops import Stack
from corewise._models.graph.ops.base import FusedOp, Tensor, nodes_of
from corewise._models.graph.ops.elementwise import Add
from corewise._models.graph.ops.hidden import HiddenOutput
from corewise._models.graph.ops.streams import AddToStreams


class Position(NamedTuple):
    """Where a matrix is in its model."""

    layer: int
    layers: int
    is_down: bool
    """Whether it projects back to the residual stream, as an MLP's down matrix or attention's output does."""
    in_mixer: bool
    """Whether it belongs to attention or a recurrent layer."""


def outermost_mlps(at: Position) -> float:
    """For a few matrices: the MLPs nearest either end, down before gate and up, and the last most of all."""
    depth = max(0, min(at.layer, at.layers - 1 - at.layer)) / max(1, at.layers)
    return depth + (1.0 if at.in_mixer else 0.25 * (not at.is_down and at.layer < at.layers - 1))


def downs_and_last_layers(at: Position) -> float:
    """For nearly half of the weights. By then the first MLPs' gate and up are no better than average."""
    return -at.layer / max(1, at.layers) + (0 if at.is_down else 0.9 if at.in_mixer else 0.65)


def extra_bit_matrices(graph: Graph, weights: float, priority: Callable[[Position], float]) -> set[Matrix]:
    """The most sensitive matrices that together have at most `weights` parameters."""
    chosen: set[Matrix] = set()
    priorities = {stack: priority(at) for stack, at in reversed(_positions(graph).items())}
    for stack in sorted(priorities, key=priorities.__getitem__):  # the later layer wins a tie
        if (size := len(stack) * math.prod(stack[0].padded_shape)) <= weights:
            chosen |= set(stack)
            weights -= size
    return chosen


def _positions(graph: Graph) -> dict[Stack, Position]:
    adds = (node for node in nodes_of(graph.logits) if isinstance(node, Add | AddToStreams))
    stream = {tensor for add in adds for tensor in (add, *add.inputs)}
    # The rows that an MTP head reads are no layer: speculation must not change a weight.
    ops = [op for op in graph.fused_ops if not isinstance(op.output, HiddenOutput)]
    # Attention over an earlier layer's cache needs no other row, and a lookup only needs every token's id.
    mixers = {op for op in ops if op.mixes_tokens and not op.tables} | set(graph.attentions)
    layers = dict(_layers(ops, mixers, stream))
    last, in_mixers = max(layers.values()), _branches_of(ops, mixers, stream)
    expert_downs = {op.downs for op in graph.moes}
    projected: set[Tensor] = set()
    positions: dict[Stack, Position] = {}
    for op, layer in layers.items():
        for stack in (stack for stack in op.matmuls if stack[0].role == "layer"):
            is_down = stack in expert_downs or (op.inputs[0] in projected and not stack[0].gated)
            positions[stack] = Position(layer, last + 1, is_down, op in in_mixers)
        if op.output not in stream and (op.matmuls or projected.intersection(op.inputs)):
            projected.add(op.output)
    return positions


def _layers(ops: list[FusedOp], mixers: set[FusedOp], stream: set[Tensor]) -> Iterator[tuple[FusedOp, int]]:
    """Each op's layer. One begins at the first mixer since the residual stream was written."""
    layer, is_counted = -1, False
    for op in ops:
        layer += op in mixers and not is_counted
        is_counted = (is_counted or op in mixers) and op.output not in stream
        yield op, layer


def _branches_of(ops: list[FusedOp], mixers: set[FusedOp], stream: set[Tensor]) -> set[FusedOp]:
    """The mixers' residual branches: what follows a mixer, and whatever feeds any of that."""
    found: set[FusedOp] = set()
    inside: set[Tensor] = set()
    for op in ops:
        if op in mixers or inside.intersection(op.inputs):
            found.add(op)
            inside |= {op.output} - stream
    for op in reversed(ops):
        if op in found or op.output in inside:
            found.add(op)
            inside |= set(op.inputs) - stream
    return found
