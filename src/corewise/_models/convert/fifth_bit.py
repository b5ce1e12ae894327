"""Which matrices the `int4` recipe gives a fifth bit.

It follows the pattern that measured sensitivities show: the MLPs nearest either end matter most, their down
matrix more than gate and up, and the last MLP most of all. Attention and recurrent layers come last.
"""

import math
from collections.abc import Iterator

from corewise._models.graph import Graph, Matrix
from corewise._models.graph.ops import Stack
from corewise._models.graph.ops.base import FusedOp, Tensor, nodes_of
from corewise._models.graph.ops.elementwise import Add
from corewise._models.graph.ops.streams import AddToStreams

_UP_PENALTY = 0.25
"""Gate and up have the priority of a down matrix that is this fraction of the model's depth further in."""
_MIXER_PENALTY = 1.0


def five_bit_matrices(graph: Graph, weights: float) -> set[Matrix]:
    """The matrices of highest priority that together have at most `weights` parameters."""
    chosen: set[Matrix] = set()
    priorities = dict(reversed(_priorities(graph).items()))  # the later layer wins a tie
    for stack in sorted(priorities, key=priorities.__getitem__):
        if (size := len(stack) * math.prod(stack[0].padded_shape)) <= weights:
            chosen |= set(stack)
            weights -= size
    return chosen


def _priorities(graph: Graph) -> dict[Stack, float]:
    """The lower, the more sensitive."""
    adds = (node for node in nodes_of(graph.logits) if isinstance(node, Add | AddToStreams))
    stream = {tensor for add in adds for tensor in (add, *add.inputs)}
    # Attention over an earlier layer's cache needs no other row, and a lookup only needs every token's id.
    mixers = {op for op in graph.fused_ops if op.mixes_tokens and not op.tables} | set(graph.attentions)
    layers = dict(_layers(graph.fused_ops, mixers, stream))
    last, in_mixers = max(layers.values()), _branches_of(graph.fused_ops, mixers, stream)
    expert_downs = {op.downs for op in graph.moes}
    projected: set[Tensor] = set()
    priorities: dict[Stack, float] = {}
    for op, layer in layers.items():
        depth = max(0, min(layer, last - layer)) / max(1, last + 1)
        for stack in (stack for stack in op.matmuls if stack[0].role == "layer"):
            is_down = stack in expert_downs or (op.inputs[0] in projected and not stack[0].gated)
            mlp_penalty = _UP_PENALTY * (not is_down and layer < last)
            priorities[stack] = depth + (_MIXER_PENALTY if op in in_mixers else mlp_penalty)
        if op.output not in stream and (op.matmuls or projected.intersection(op.inputs)):
            projected.add(op.output)
    return priorities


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
