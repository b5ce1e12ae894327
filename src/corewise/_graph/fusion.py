"""Groups a recorded model's operations into the few steps that kernels carry out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from corewise._errors import CorewiseError
from corewise._graph import ops
from corewise._graph.ops import Tensor
from corewise._graph.views import Weight
from corewise._kernels import ACTIVATIONS, BLOCK_ROWS, WIDTH_MULTIPLE, Heads
from corewise._quant import PANEL
from corewise._runtime import round_up


@dataclass(frozen=True)
class Matrix:
    """Weights that share an input, and so are stored, scaled and multiplied as one."""

    parts: tuple[Weight, ...]
    biases: tuple[Weight | None, ...]
    input: Tensor | None
    """What calibration measures. A table that is only looked up has none."""
    gated: bool = False
    """The two parts alternate panel by panel, where otherwise parts follow one another."""
    is_vocabulary: bool = False

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def width(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.parts[0].shape[0] if self.gated else sum(part.shape[0] for part in self.parts)

    @property
    def padded_shape(self) -> tuple[int, int]:
        rows = 2 * round_up(self.outputs, PANEL) if self.gated else self.outputs
        return round_up(rows, BLOCK_ROWS), round_up(self.width, WIDTH_MULTIPLE)


@dataclass(frozen=True)
class Lookup:
    output: Tensor
    matrix: Matrix

    @property
    def inputs(self) -> list[Tensor]:
        return []


@dataclass(frozen=True)
class Project:
    """`output = matrix @ norm(x)`, gated if the matrix is, plus `residual`."""

    output: Tensor
    x: Tensor
    norm: ops.Norm | None
    matrix: Matrix
    gate: str | None = None
    residual: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, self.residual] if self.residual else [self.x]


@dataclass(frozen=True)
class Attend:
    """`qkv` stands for the joint product of the queries, keys and values."""

    output: ops.Attention
    qkv: Tensor
    heads: Heads

    @property
    def inputs(self) -> list[Tensor]:
        return [self.qkv]


Step: TypeAlias = Lookup | Project | Attend


class Graph:
    """A model: the node of its logits, and the steps that compute it."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        made: dict[Tensor, Step] = {}
        pending = [logits]
        while pending:
            if (node := pending.pop()) not in made:
                steps = _steps_for(node)
                made |= {step.output: step for step in steps}
                pending += [source for step in steps for source in step.inputs]
        *body, head = sorted(made.values(), key=lambda step: step.output.serial)
        assert isinstance(head, Project)
        self.head = replace(head, matrix=replace(head.matrix, is_vocabulary=True))
        self.steps = [self._tied(step) for step in [*body, self.head]]

    def _tied(self, step: Step) -> Step:
        """A tied embedding is read back from the head, not stored twice."""
        if isinstance(step, Lookup) and step.matrix.parts == self.head.matrix.parts:
            return replace(step, matrix=self.head.matrix)
        return step

    @property
    def vocab_size(self) -> int:
        return self.head.matrix.outputs

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in ops.nodes_of(self.logits) for weight in node.weights))

    @cached_property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys(step.matrix for step in self.steps if not isinstance(step, Attend)))

    @cached_property
    def gains(self) -> list[Weight]:
        return [step.norm.by.gain for step in self.steps if isinstance(step, Project) and step.norm]

    @cached_property
    def attentions(self) -> list[Attend]:
        return [step for step in self.steps if isinstance(step, Attend)]


def _steps_for(node: Tensor) -> list[Step]:
    match node:
        case ops.Embed(table=table):
            return [Lookup(node, Matrix((table,), (None,), None, is_vocabulary=True))]
        case ops.Linear():
            return [_project(node, node)]
        case ops.Add(a=residual, b=ops.Linear() as linear):
            return [replace(_project(node, linear), residual=residual)]
        case ops.Multiply(a=ops.Activate(x=ops.Linear() as gate, function=function), b=ops.Linear() as value):
            if function not in ACTIVATIONS:
                raise CorewiseError(
                    f"The activation {function!r:.80} is not supported. Choose a model with one of: "
                    f"{', '.join(ACTIVATIONS)}."
                )
            return [_project(node, gate, value, gate=function)]
        case ops.Attention(queries=ops.Linear() as q, keys=ops.Linear() as k, values=ops.Linear() as v):
            heads = Heads(
                q.weight.shape[0] // node.head_dim, k.weight.shape[0] // node.head_dim, node.head_dim
            )
            return [_project(q, q, k, v), Attend(node, q, heads)]
    raise AssertionError(f"no kernel computes this use of {type(node).__name__}")


def _project(output: Tensor, *linears: ops.Linear, gate: str | None = None) -> Project:
    (source,) = {linear.x for linear in linears}
    weights, biases = zip(*((linear.weight, linear.bias) for linear in linears), strict=True)
    matrix = Matrix(weights, biases, source, gated=gate is not None)
    if isinstance(source, ops.Norm):
        return Project(output, source.x, source, matrix, gate)
    return Project(output, source, None, matrix, gate)
