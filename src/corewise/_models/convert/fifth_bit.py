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
    adds = (node for node in nodes_of(graph.logits) if isinstance(node, Add))
    stream = {tensor for add in adds for tensor in (add, *add.inputs)}
    layers = dict(_layers(graph.fused_ops, stream))
    last, in_mixers = max(layers.values()), _mixer_ops(graph.fused_ops, stream)
    expert_downs = {op.downs for op in graph.moes}
    projected: set[Tensor] = set()
    priorities: dict[Stack, float] = {}
    for op, layer in layers.items():
        depth = max(0, min(layer, last - layer)) / max(1, last + 1)
        for stack in (stack for stack in op.matmuls if stack[0].role == "layer"):
            is_down = stack in expert_downs or op.inputs[0] in projected
            mlp_penalty = _UP_PENALTY * (not is_down and layer < last)
            priorities[stack] = depth + (_MIXER_PENALTY if op in in_mixers else mlp_penalty)
        if op.output not in stream and (op.matmuls or projected.intersection(op.inputs)):
            projected.add(op.output)
    return priorities


def _layers(ops: list[FusedOp], stream: set[Tensor]) -> Iterator[tuple[FusedOp, int]]:
    """Each op's layer. One begins at the first op that mixes tokens since the residual stream was written."""
    layer, is_counted = -1, False
    for op in ops:
        layer += _mixes(op) and not is_counted
        is_counted = (is_counted or _mixes(op)) and op.output not in stream
        yield op, layer


def _mixer_ops(ops: list[FusedOp], stream: set[Tensor]) -> set[FusedOp]:
    """The residual branches that mix tokens: what follows a mixing op, and whatever feeds any of that."""
    found: set[FusedOp] = set()
    inside: set[Tensor] = set()
    for op in ops:
        if _mixes(op) or inside.intersection(op.inputs):
            found.add(op)
            inside |= {op.output} - stream
    for op in reversed(ops):
        if op in found or op.output in inside:
            found.add(op)
            inside |= set(op.inputs) - stream
    return found


def _mixes(op: FusedOp) -> bool:
    """Attention or a recurrence. A lookup counts as mixing only because it needs every token's id."""
    return op.mixes_tokens and not op.tables
