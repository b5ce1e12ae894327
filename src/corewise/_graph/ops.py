"""The operations that a model is written in. Calling one computes nothing: it records a node.

Every tensor is `[tokens, width]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import count
from typing import NamedTuple, TypeVar, dataclass_transform

from corewise._checkpoints import Rope
from corewise._graph.views import Weight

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
