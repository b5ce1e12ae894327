"""The operations that a model is written in. Calling one computes nothing: it records a node.

Every tensor is `[tokens, width]`.
"""

from dataclasses import dataclass, field, fields
from itertools import count

from corewise._checkpoints import Rope

_serials = count()


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint. A matrix is `[outputs, inputs]`."""

    name: str
    shape: tuple[int, ...]
    copies: tuple[str, ...] = ()
    """Other names under which a checkpoint may repeat it."""


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    serial: int = field(default_factory=lambda: next(_serials), init=False)
    """Nodes are numbered as they are made, so every node comes after its inputs."""

    def __add__(self, other: "Tensor") -> "Tensor":
        return Add(self, other)

    def __mul__(self, other: "Tensor") -> "Tensor":
        return Multiply(self, other)

    @property
    def inputs(self) -> list["Tensor"]:
        return [value for each in fields(self) if isinstance(value := getattr(self, each.name), Tensor)]

    @property
    def weights(self) -> list[Weight]:
        return [value for each in fields(self) if isinstance(value := getattr(self, each.name), Weight)]


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Tensor):
    """The table's row for each of the step's tokens."""

    table: Weight


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Tensor):
    x: Tensor
    gain: Weight
    eps: float


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Tensor):
    x: Tensor
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Activate(Tensor):
    x: Tensor
    function: str


@dataclass(frozen=True, eq=False, repr=False)
class Add(Tensor):
    a: Tensor
    b: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Tensor):
    a: Tensor
    b: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Tensor):
    """Causal attention, with RoPE on queries and keys. Query heads share key heads in equal groups."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    head_dim: int
    scale: float
    rope: Rope


def nodes_of(*outputs: Tensor) -> list[Tensor]:
    """All that the outputs depend on, in an order in which it can be computed."""
    found, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)
