"""Which matrices of an `int4` model get a fifth bit, judged from the graph alone.

Measured sensitivities follow one pattern: the MLPs nearest either end matter most, their second matrix more
than their first, and the last MLP most of all. Following it needs no measurement at load.
"""

import math

from corewise._graph import Graph, Matrix
from corewise._graph.steps import FusedLinear, FusedMoE, PagedAttention, Stack

_FIRST_MATRIX = 0.25
"""An MLP's first matrix ranks with a second that lies this share of the depth further in."""
_ATTENTION = 1.0


def five_bit_matrices(graph: Graph, weights: float) -> set[Matrix]:
    """The best that have at most so many weights together."""
    chosen: set[Matrix] = set()
    ranks = dict(reversed(_ranks(graph).items()))  # of two that tie, the later is the better
    for stack in sorted(ranks, key=ranks.__getitem__):
        if (size := len(stack) * math.prod(stack[0].padded_shape)) <= weights:
            chosen |= set(stack)
            weights -= size
    return chosen


def _ranks(graph: Graph) -> dict[Stack, float]:
    """The lower, the more sensitive."""
    last = len(graph.attentions) - 1
    of_attention = {tensor for step in graph.attentions for tensor in (step.qkv, step.output)}
    ranks: dict[Stack, float] = {}
    layer = -1
    for step in graph.fused_ops:
        layer += isinstance(step, PagedAttention)
        depth = max(0, min(layer, last - layer)) / (last + 1)
        first = depth + _FIRST_MATRIX * (layer < last)
        if isinstance(step, FusedMoE):
            ranks |= {step.ups: first, step.downs: depth}
        elif isinstance(step, FusedLinear) and step.matrix.role == "layer":
            if of_attention & {step.x, step.output}:
                ranks[step.matrix,] = depth + _ATTENTION
            else:
                ranks[step.matrix,] = depth if step.matrix.outputs < step.matrix.width else first
    return ranks
