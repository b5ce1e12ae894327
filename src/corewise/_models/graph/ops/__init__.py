"""The operations that a model is written in. Calling one computes nothing: it records a node.

Every tensor is `[tokens, width]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar, dataclass_transform

from corewise._checkpoints import Rope
from corewise._kernels import BLOCK_ROWS, WIDTH_MULTIPLE, ColumnSlice, Epilogue, Heads, UnaryOps
from corewise._kernels.formats import PANEL
from corewise._models.graph.views import Weight
from corewise._runtime.memory import round_up

T = TypeVar("T")

_serials = count()


@dataclass_transform(frozen_default=True, eq_default=False)
def _node(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    """Nodes are numbered as they are made, so every node comes after its inputs."""

    def __add__(self, other: "Tensor") -> "Tensor":
        return Add(self, other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return Multiply(self, other) if isinstance(other, Tensor) else Scale(self, other)

    @property
    def inputs(self) -> list["Tensor"]:
        return list(_each(Tensor, tuple(getattr(self, each.name) for each in fields(self))))

    @property
    def width(self) -> int:
        node = self
        while not isinstance(node, Embed | EmbedPositions | Linear):
            node = node.inputs[0]
        return node.weight.shape[0] if isinstance(node, Linear) else node.table.shape[1]

    @property
    def weights(self) -> list[Weight]:
        return list(_each(Weight, tuple(getattr(self, each.name) for each in fields(self))))


def _each(kind: type[T], members: tuple[object, ...]) -> Iterator[T]:
    for member in members:
        if isinstance(member, kind):
            yield member
        elif isinstance(member, tuple):
            yield from _each(kind, member)


class LinearWeights(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class NormWeights(NamedTuple):
    """RMSNorm, or LayerNorm if it `subtract_mean`."""

    weight: Weight
    eps: float
    subtract_mean: bool = False
    bias: Weight | None = None


@_node
class Embed(Tensor):
    """The table's row for each of the step's tokens."""

    table: Weight


@_node
class EmbedPositions(Tensor):
    """The table's row for each token's position."""

    table: Weight


@_node
class Norm(Tensor):
    x: Tensor
    by: NormWeights


@_node
class Linear(Tensor):
    x: Tensor
    weight: Weight
    bias: Weight | None = None


@_node
class Activation(Tensor):
    """`function` is one of `reference.ACTIVATIONS`."""

    x: Tensor
    function: str


@_node
class SoftCap(Tensor):
    """`cap * tanh(x / cap)`"""

    x: Tensor
    cap: float


@_node
class Clamp(Tensor):
    """To within `±limit`."""

    x: Tensor
    limit: float


@_node
class Scale(Tensor):
    x: Tensor
    factor: float


@_node
class Add(Tensor):
    a: Tensor
    b: Tensor


@_node
class Multiply(Tensor):
    a: Tensor
    b: Tensor


@_node
class Attention(Tensor):
    """Causal attention. Query heads share key heads in equal groups."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    head_dim: int
    scale: float
    rope: Rope | None
    rotary_dim: int | None = None
    """RoPE turns only so many of a head's channels: channel `i` with `i + rotary_dim / 2`."""
    window: int | None = None
    """The most keys that a query sees, its own included."""
    slopes: tuple[float, ...] | None = None
    """ALiBi: what each head takes off a scaled score for every position between query and key."""
    soft_cap: float | None = None
    """On scaled scores."""
    sinks: Weight | None = None
    """For each head, the score of one more key, whose value is zero."""
    query_norm: NormWeights | None = None
    """An RMSNorm of each head, before RoPE."""
    key_norm: NormWeights | None = None


class MLPWeights(NamedTuple):
    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights


@_node
class MoE(Tensor):
    """Each token goes through the gated MLPs of the `top_k` experts with its greatest `scores`.

    Their outputs are weighted by a softmax of the scores: of the chosen if it `renormalize`, else of all.
    """

    x: Tensor
    scores: Tensor
    experts: tuple[MLPWeights, ...]
    top_k: int
    renormalize: bool
    function: str
    limit: float | None = None
    """The gate is held below this before its activation, and the value within ± this."""
    value_addend: float = 0.0
    """Added to the value after that."""


def nodes_of(*outputs: Tensor) -> list[Tensor]:
    """All that the outputs depend on, in an order in which it can be computed."""
    found, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True)
class Matrix:
    """Weights that share an input, and so are stored, scaled and multiplied as one."""

    parts: tuple[LinearWeights, ...]
    role: Literal["layer", "vocabulary", "exact"] = "layer"
    """Routers and position tables are `exact`: they are small, and rounding them costs much."""
    gated: bool = False
    """The two parts alternate panel by panel, where otherwise parts follow one another."""

    @property
    def width(self) -> int:
        return self.parts[0].weight.shape[1]

    @property
    def heights(self) -> list[int]:
        return [part.weight.shape[0] for part in self.parts]

    @property
    def rows(self) -> int:
        return sum(self.heights)

    @property
    def column_slice(self) -> ColumnSlice | None:
        """Only a cut from a wider matrix has one."""
        return None

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def padded_shape(self) -> tuple[int, int]:
        rows = 2 * round_up(self.outputs, PANEL) if self.gated else self.outputs
        return round_up(rows, BLOCK_ROWS), round_up(self.width, WIDTH_MULTIPLE)

    def only(self, parts: slice) -> Self:
        return replace(self, parts=self.parts[parts], gated=self.gated and len(self.parts[parts]) == 2)


Stack: TypeAlias = tuple[Matrix, ...]
"""Matrices of one shape, stored one after another: a layer's experts, or a matrix on its own."""


@dataclass(frozen=True)
class EmbeddingLookup:
    output: Embed | EmbedPositions
    matrix: Matrix

    @property
    def inputs(self) -> list[Tensor]:
        return []

    @property
    def stacks(self) -> list[Stack]:
        return [(self.matrix,)]


@dataclass(frozen=True)
class Term:
    """`output = f(norm(x)) + residual`"""

    output: Tensor
    x: Tensor
    norm: NormWeights | None
    residual: Tensor | None = field(default=None, kw_only=True)

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, self.residual] if self.residual else [self.x]

    @property
    def stacks(self) -> list[Stack]:
        return []


@dataclass(frozen=True)
class Elementwise(Term):
    """A norm, effects or a sum, where there is no matmul to fuse them into."""

    unary_ops: UnaryOps


@dataclass(frozen=True)
class FusedLinear(Term):
    matrix: Matrix
    epilogue: Epilogue

    @property
    def stacks(self) -> list[Stack]:
        return [(self.matrix,)]


@dataclass(frozen=True)
class FusedMoE(Term):
    moe: MoE
    ups: Stack
    epilogue: Epilogue
    downs: Stack

    @property
    def inputs(self) -> list[Tensor]:
        return [*super().inputs, self.moe.scores]

    @property
    def stacks(self) -> list[Stack]:
        return [self.ups, self.downs]


@dataclass(frozen=True)
class PagedAttention:
    """`qkv` stands for the joint product of the queries, keys and values."""

    output: Attention
    qkv: Tensor
    heads: Heads
    key_bias: Weight | None
    first_head: int = 0
    """Where `heads` are only some of the layer's."""
    first_kv_head: int = 0

    @property
    def inputs(self) -> list[Tensor]:
        return [self.qkv]

    @property
    def stacks(self) -> list[Stack]:
        return []


FusedOp: TypeAlias = EmbeddingLookup | Elementwise | FusedLinear | FusedMoE | PagedAttention
