"""Turns a recorded model into fused ops. A node that no pattern matches is lowered on its own.

Fusion decides which weights share a matrix, and so is part of the saved file's format. A new pattern must
leave the matrices of existing families as they are.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from corewise._errors import CorewiseError
from corewise._kernels import Epilogue, UnaryOps
from corewise._models.graph.ops.attention import Attention, PagedAttention
from corewise._models.graph.ops.base import FusedOp, LinearWeights, Matrix, Role, Stack, Tensor, nodes_of
from corewise._models.graph.ops.elementwise import (
    Add,
    Concat,
    Elementwise,
    Multiply,
    Norm,
    NormWeights,
    ResidualBranch,
    Unary,
)
from corewise._models.graph.ops.hidden import HiddenOutput, PreviousRow
from corewise._models.graph.ops.latent_attention import PagedLatentAttention
from corewise._models.graph.ops.linear import EmbeddingLookup, FusedLinear, Linear
from corewise._models.graph.ops.moe import FusedMoE, MoE
from corewise._models.graph.ops.packed_attention import FusedPackedAttention, PackedAttention
from corewise._models.graph.ops.recurrent import CausalConv, FusedConv, LinearAttention
from corewise._models.graph.views import Weight


class Graph:
    """A model: the node of its logits, and the fused ops that compute it, in the order in which they run."""

    mtp: "Graph | None" = None
    """The model's head for multi-token prediction. Its weights count as the model's, and its ops do not."""
    head_node: Linear | None
    """An encoder has none."""

    def __init__(self, logits: Tensor, *hidden: HiddenOutput, mtp: "Graph | None" = None) -> None:
        uses = count_uses(logits, *hidden)
        if not (found := _linear_under(logits, uses)):
            raise CorewiseError("The model's logits do not come from a linear head, so it cannot be loaded.")
        self.logits, self.head_node, self.mtp = logits, found[0], mtp
        self.head = _with_role(_fused_linear(logits, [found[0]], Epilogue(found[1])), "vocabulary")
        self.fused_ops = [*map(self._tied, fuse([self.head.x, *hidden], uses)), self.head]

    def feeding_mtp(self) -> "Graph":
        """The same model, which also outputs the hidden rows that its MTP head reads."""
        assert self.mtp
        (reader,) = (op.output for op in self.mtp.fused_ops if isinstance(op.output, PreviousRow))
        return Graph(self.logits, HiddenOutput(reader.source, every_row=True), mtp=self.mtp)

    def _tied(self, op: FusedOp) -> FusedOp:
        """A tied embedding is read from the head's matrix, so that it is stored once."""
        if isinstance(op, EmbeddingLookup) and op.matrix.parts[0].weight == self.head.matrix.parts[0].weight:
            return replace(op, matrix=self.head.matrix)
        return op

    @property
    def outputs(self) -> list[Tensor]:
        """The nodes whose buffers the caller reads."""
        return [self.logits]

    @property
    def vocab_size(self) -> int:
        return self.logits.width

    @property
    def with_mtp(self) -> list["Graph"]:
        return [self, self.mtp] if self.mtp else [self]

    @cached_property
    def weights(self) -> list[Weight]:
        nodes = nodes_of(*(node for graph in self.with_mtp for node in graph.outputs))
        return list(dict.fromkeys(weight for node in nodes for weight in node.weights))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @cached_property
    def stacks(self) -> list[Stack]:
        """All packed weights, in order of their last use, so a tied embedding comes as the head."""
        uses = [stack for graph in self.with_mtp for op in graph.fused_ops for stack in op.stacks]
        return list(reversed(dict.fromkeys(reversed(uses))))

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for stack in self.stacks for matrix in stack]

    @cached_property
    def tables(self) -> list[Matrix]:
        """The matrices whose rows are looked up. With tied embeddings, the head is one."""
        return [table for op in self.fused_ops for table in op.tables]

    @cached_property
    def vectors(self) -> list[Weight]:
        """The weights that kernels read as plain floats."""
        ops = (op for graph in self.with_mtp for op in graph.fused_ops)
        return list(dict.fromkeys(weight for op in ops for weight in op.vectors))

    @cached_property
    def attentions(self) -> list[PagedAttention | PagedLatentAttention]:
        return [op for op in self.fused_ops if isinstance(op, PagedAttention | PagedLatentAttention)]

    @cached_property
    def moes(self) -> list[FusedMoE]:
        return [op for op in self.fused_ops if isinstance(op, FusedMoE)]

    @cached_property
    def last_token_mixer(self) -> FusedOp | None:
        """The ops after this one are computed only for the rows that need logits."""
        return next(op for op in reversed(self.fused_ops) if op.mixes_tokens)

    @cached_property
    def rope_thresholds(self) -> tuple[int, ...]:
        """The sequence lengths past which any layer's RoPE changes its frequencies, in rising order."""
        ropes = {layer.output.rope for layer in self.attentions if layer.output.rope}
        return tuple(sorted({threshold for rope in ropes for threshold in rope.thresholds}))


Uses: TypeAlias = Counter[Tensor]
"""How many times each node is read. A pattern absorbs only nodes that are read once, and norms."""

Pattern: TypeAlias = Callable[[Tensor, Uses], Sequence[FusedOp]]
"""Gives fused ops of which the last computes the node, or none if the node does not match."""


def count_uses(*outputs: Tensor) -> Uses:
    return Counter(source for node in nodes_of(*outputs) for source in node.operands)


def fuse(outputs: Sequence[Tensor], uses: Uses) -> list[FusedOp]:
    groups: dict[Tensor, Sequence[FusedOp]] = {}
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) not in groups:
            group = groups[node] = _first_match(_PATTERNS, node, uses) or node.lower()
            pending += {source for op in group for source in op.inputs} - {op.output for op in group}
    return [op for node in sorted(groups, key=lambda node: node.serial) for op in groups[node]]


def _first_match(patterns: Sequence[Pattern], node: Tensor, uses: Uses) -> Sequence[FusedOp]:
    return next(filter(None, (pattern(node, uses) for pattern in patterns)), [])


def _linear(node: Tensor, uses: Uses) -> list[FusedLinear]:
    """`unary_ops(linear(norm(x)))`"""
    found = _linear_under(node, uses)
    return [_fused_linear(node, [found[0]], Epilogue(found[1]))] if found else []


def _gated_linear(node: Tensor, uses: Uses) -> list[FusedLinear]:
    """`f(gate(x)) * g(up(x))`, as one matrix."""
    if not isinstance(node, Multiply) or not (siblings := _sibling_linears(node.inputs, uses)):
        return []
    (gate, gate_ops), (up, up_ops) = siblings
    return [_fused_linear(node, [gate, up], Epilogue(up_ops, gate_ops))]


def _concatenated_linears(node: Tensor, uses: Uses) -> list[FusedLinear]:
    """`concat(f(a(x)), f(b(x)), ...)`, as one matrix."""
    siblings = _sibling_linears(node.inputs, uses) if isinstance(node, Concat) else []
    if len({unary_ops for _, unary_ops in siblings}) != 1:
        return []
    return [_fused_linear(node, [linear for linear, _ in siblings], Epilogue(siblings[0][1]))]


def _attention(node: Tensor, uses: Uses) -> list[FusedOp]:
    """Q, K and V as one matrix, which then writes them side by side with no copy."""
    if not isinstance(node, Attention) or node.kv_source:
        return []
    concat, attention = node.lower()
    (qkv,) = _first_match([_concatenated_linears], concat.output, uses) or [concat]
    return [qkv, attention]


def _packed_attention(node: Tensor, uses: Uses) -> list[FusedOp]:
    """The same for an encoder, whose kernel can also read them from three buffers."""
    if not isinstance(node, PackedAttention) or not (qkv := _concatenated_linears(Concat(node.qkv), uses)):
        return []
    return [*qkv, FusedPackedAttention(node, qkv[0].output)]


def _conv(node: Tensor, uses: Uses) -> list[FusedOp]:
    """`unary_ops(conv(x))`"""
    source, unary_ops = _peel(node, uses)
    is_private = source is node or uses[source] == 1
    return [FusedConv(node, source, unary_ops)] if isinstance(source, CausalConv) and is_private else []


def _linear_attention(node: Tensor, uses: Uses) -> list[FusedOp]:
    """With gates that are never quantized: they are few, and a decay's error compounds along the sequence."""
    if not isinstance(node, LinearAttention):
        return []
    gates = uses[node.gates] == 1 and (_linear(node.gates, uses) or _concatenated_linears(node.gates, uses))
    return [*(_with_role(each, "exact") for each in gates or ()), *node.lower()]


def _moe(node: Tensor, uses: Uses) -> list[FusedOp]:
    """`moe(norm(x))`, with a router that is never quantized."""
    if not isinstance(node, MoE):
        return []
    routers = _linear(node.scores, uses) if uses[node.scores] == 1 else []
    return [*(_with_role(router, "exact") for router in routers), node.fused(*_without_norm(node.x))]


def _elementwise(node: Tensor, uses: Uses) -> list[Elementwise]:
    """`unary_ops(norm(x))`, with either left out."""
    source, unary_ops = _peel(node, uses)
    if isinstance(source, Norm):
        return [Elementwise(node, source.x, source.by, unary_ops)]
    return [Elementwise(node, source, None, unary_ops)] if unary_ops else []


def _residual_add(node: Tensor, uses: Uses) -> list[FusedOp]:
    """`residual + branch`, in the branch's last kernel."""
    if not isinstance(node, Add):
        return []
    residual, branch = node.residual_and_branch
    if uses[branch] > 1 or not (ops := _first_match((_linear, _moe, _elementwise), branch, uses)):
        return []
    *before, last = ops
    assert isinstance(last, ResidualBranch)
    return [*before, replace(last, output=node, residual=residual)]


_PATTERNS: Sequence[Pattern] = (
    _residual_add, _linear, _gated_linear, _concatenated_linears, _attention, _packed_attention, _conv,
    _linear_attention, _moe, _elementwise,
)  # fmt: skip


def _peel(node: Tensor, uses: Uses) -> tuple[Tensor, UnaryOps]:
    """The node as `unary_ops(source)`."""
    source: Tensor = node
    unary_ops: UnaryOps = ()
    while isinstance(source, Unary) and (source is node or uses[source] == 1):
        unary_ops, source = source.unary_ops + unary_ops, source.x
    return source, unary_ops


def _linear_under(node: Tensor, uses: Uses) -> tuple[Linear, UnaryOps] | None:
    source, unary_ops = _peel(node, uses)
    is_private = source is node or uses[source] == 1
    return (source, unary_ops) if isinstance(source, Linear) and is_private else None


def _sibling_linears(nodes: list[Tensor], uses: Uses) -> list[tuple[Linear, UnaryOps]]:
    """The linear under each node, if all of them have one input and nothing else reads them."""
    found = [each for node in nodes if uses[node] == 1 and (each := _linear_under(node, uses))]
    return found if len(found) == len(nodes) and len({linear.x for linear, _ in found}) == 1 else []


def _without_norm(node: Tensor) -> tuple[Tensor, NormWeights | None]:
    """A matmul norms whole rows as it packs them. That is cheap, so each of several readers repeats it."""
    return (node.x, node.by) if isinstance(node, Norm) and node.by.width == node.width else (node, None)


def _fused_linear(output: Tensor, linears: list[Linear], epilogue: Epilogue) -> FusedLinear:
    parts = tuple(LinearWeights(linear.weight, linear.bias) for linear in linears)
    matrix = Matrix(parts, linears[0].role, gated=epilogue.gate is not None)
    return FusedLinear(output, *_without_norm(linears[0].x), matrix, epilogue)


def _with_role(op: FusedLinear, role: Role) -> FusedLinear:
    return replace(op, matrix=replace(op.matrix, role=role))
