"""Groups a recorded model's operations into the few steps that kernels carry out."""

from dataclasses import replace
from functools import cached_property

from corewise._errors import CorewiseError
from corewise._kernels import ACTIVATIONS, Epilogue, Heads, UnaryOp, UnaryOps
from corewise._models.graph import ops
from corewise._models.graph.ops import (
    Elementwise,
    EmbeddingLookup,
    FusedLinear,
    FusedMoE,
    FusedOp,
    LinearWeights,
    Matrix,
    PagedAttention,
    Stack,
    Tensor,
    Term,
)
from corewise._models.graph.views import Weight


class Graph:
    """A model: the node of its logits, and the steps that compute it."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        made: dict[Tensor, FusedOp] = {}
        pending = [logits]
        while pending:
            if (node := pending.pop()) not in made:
                steps = _steps_for(node)
                made |= {step.output: step for step in steps}
                pending += [source for step in steps for source in step.inputs]
        *body, head = sorted(made.values(), key=lambda step: step.output.serial)
        assert isinstance(head, FusedLinear)
        self.head = replace(head, matrix=replace(head.matrix, role="vocabulary"))
        self.fused_ops = [self._tied(step) for step in [*body, self.head]]

    def _tied(self, step: FusedOp) -> FusedOp:
        """A tied embedding is read back from the head, not stored twice."""
        if isinstance(step, EmbeddingLookup) and step.output.table == self.head.matrix.parts[0].weight:
            return replace(step, matrix=self.head.matrix)
        return step

    @property
    def vocab_size(self) -> int:
        return self.head.matrix.outputs

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in ops.nodes_of(self.logits) for weight in node.weights))

    @cached_property
    def stacks(self) -> list[Stack]:
        """In order of their last use, so a tied embedding comes as the head."""
        backwards = dict.fromkeys(
            stack for step in reversed(self.fused_ops) for stack in reversed(step.stacks)
        )
        return list(reversed(backwards))

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [matrix for stack in self.stacks for matrix in stack]

    @cached_property
    def vectors(self) -> list[Weight]:
        """The weights that kernels read as plain floats."""
        nodes = [node for node in ops.nodes_of(self.logits) if isinstance(node, ops.Norm | ops.Attention)]
        key_biases = [layer.key_bias for layer in self.attentions if layer.key_bias]
        return list(dict.fromkeys([*(weight for node in nodes for weight in node.weights), *key_biases]))

    @cached_property
    def attentions(self) -> list[PagedAttention]:
        return [step for step in self.fused_ops if isinstance(step, PagedAttention)]

    @cached_property
    def rope_thresholds(self) -> tuple[int, ...]:
        """The sequence lengths past which any layer's RoPE changes its frequencies, in rising order."""
        ropes = {layer.output.rope for layer in self.attentions if layer.output.rope}
        return tuple(sorted({threshold for rope in ropes for threshold in rope.thresholds}))


def _steps_for(node: Tensor) -> list[FusedOp]:
    match node:
        case ops.Embed(table=table):
            return [EmbeddingLookup(node, Matrix((LinearWeights(table),), "vocabulary"))]
        case ops.EmbedPositions(table=table):
            return [EmbeddingLookup(node, Matrix((LinearWeights(table),), "exact"))]
        case ops.Attention():
            return _attend(node)
        case ops.Add(a=a, b=b):
            # The later term takes the sum in. The earlier is the residual stream, which others read too.
            residual, term = sorted((a, b), key=lambda each: each.serial)
            *before, last = _term(term)
            assert isinstance(last, Term)
            return [*before, replace(last, output=node, residual=residual)]
    return _term(node)


def _term(node: Tensor) -> list[FusedOp]:
    """Steps of which the last gives the node, and could add a residual to it."""
    source, unary_ops = _peel(node)
    match source:
        case ops.Linear():
            return [_project(node, [source], Epilogue(unary_ops))]
        case ops.Multiply(a=a, b=b) if not unary_ops:
            (gate, gate_effects), (value, value_effects) = _peel(a), _peel(b)
            return [_project(node, [gate, value], Epilogue(value_effects, gate_effects))]
        case ops.MoE() if not unary_ops:
            return _mix(source)
    return [Elementwise(node, *_unnormed(source), unary_ops)]


def _peel(node: Tensor) -> tuple[Tensor, UnaryOps]:
    """The node below any that work on each number alone, and what those do."""
    match node:
        case ops.Activation():
            unary_ops: UnaryOps = (_activation(node.function),)
        case ops.Scale():
            unary_ops = (UnaryOp("times", node.factor),)
        case ops.SoftCap():
            unary_ops = (UnaryOp("soft_cap", node.cap),)
        case ops.Clamp():
            unary_ops = _clamp(node.limit)
        case _:
            return node, ()
    source, earlier = _peel(node.x)
    return source, earlier + unary_ops


def _activation(function: str) -> UnaryOp:
    if function not in ACTIVATIONS:
        raise CorewiseError(
            f"The activation {function!r:.80} is not supported. Choose a model with one of: "
            f"{', '.join(ACTIVATIONS)}."
        )
    return UnaryOp(function)


def _clamp(limit: float | None) -> UnaryOps:
    return (UnaryOp("at_most", limit), UnaryOp("at_least", -limit)) if limit else ()


def _unnormed(node: Tensor) -> tuple[Tensor, ops.NormWeights | None]:
    return (node.x, node.by) if isinstance(node, ops.Norm) else (node, None)


def _project(output: Tensor, nodes: list[Tensor], epilogue: Epilogue) -> FusedLinear:
    linears = [node for node in nodes if isinstance(node, ops.Linear)]
    assert len(linears) == len(nodes), f"no kernel computes this use of {type(output).__name__}"
    (source,) = {linear.x for linear in linears}
    parts = tuple(LinearWeights(linear.weight, linear.bias) for linear in linears)
    return FusedLinear(output, *_unnormed(source), Matrix(parts, gated=epilogue.gate is not None), epilogue)


def _attend(node: ops.Attention) -> list[FusedOp]:
    linears, chains = zip(*map(_peel, (node.queries, node.keys, node.values)), strict=True)
    (unary_ops,) = set(chains)
    product = _project(node.queries, list(linears), Epilogue(unary_ops))
    heads = Heads(node.queries.width // node.head_dim, node.keys.width // node.head_dim, node.head_dim)
    return [
        product,
        PagedAttention(node, product.output, heads, None if node.key_norm else product.matrix.parts[1].bias),
    ]


def _mix(node: ops.MoE) -> list[FusedOp]:
    (router,) = _term(node.scores)
    assert isinstance(router, FusedLinear)
    value = _clamp(node.limit) + ((UnaryOp("plus", node.value_addend),) if node.value_addend else ())
    epilogue = Epilogue(value, gate=(*_clamp(node.limit)[:1], _activation(node.function)))
    ups = tuple(Matrix((expert.gate, expert.up), gated=True) for expert in node.experts)
    downs = tuple(Matrix((expert.down,)) for expert in node.experts)
    return [
        replace(router, matrix=replace(router.matrix, role="exact")),
        FusedMoE(node, *_unnormed(node.x), node, ups, epilogue, downs),
    ]
