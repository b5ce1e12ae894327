"""What an op must supply, and what it may.

A model is a graph of `Tensor`s, each the result of one op and of shape `[tokens, width]`. Calling an op
computes nothing: it records a node. A node lowers to `FusedOp`s, and those call kernels.

    Tensor     infer_width, reference, lower       optional: gradient
    FusedOp    emit                                optional: shard, cost, and the kv or state that it caches

Without an optional method a model still runs, and the one feature that needs it is refused.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._kernels import BLOCK_ROWS, WIDTH_MULTIPLE, ColumnSlice, Heads, KVFormat
from corewise._kernels.formats import PANEL
from corewise._models.graph.views import Weight
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec, round_up

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard

T = TypeVar("T")

Floats: TypeAlias = NDArray[np.float32]
Buffer: TypeAlias = NDArray[Any]
Role: TypeAlias = Literal["layer", "vocabulary", "exact"]

_serials = count()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def op(cls: type[T]) -> type[T]:
    """Makes a `Tensor` or `FusedOp` a frozen dataclass that compares by identity."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


class LinearWeights(NamedTuple):
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Matrix:
    """Weights that share an input, and so are stored, scaled and multiplied as one."""

    parts: tuple[LinearWeights, ...]
    role: Role = "layer"
    """Routers and position tables are `exact`, so never quantized: they are small and sensitive."""
    gated: bool = False
    """Whether the two parts, gate and up, alternate panel by panel. Otherwise parts follow one another."""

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
        """Only a rank's columns of a wider matrix have one."""
        return None

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def padded_shape(self) -> tuple[int, int]:
        rows = 2 * round_up(self.outputs, PANEL) if self.gated else self.outputs
        return round_up(rows, BLOCK_ROWS), round_up(self.width, WIDTH_MULTIPLE)

    @property
    def buffer_width(self) -> int:
        """Columns that the matmul may write. Parts of different formats each write their own padding."""
        return round_up(self.outputs, BLOCK_ROWS) + BLOCK_ROWS * (len(self.parts) > 1 and not self.gated)

    def only(self, parts: slice) -> Self:
        return replace(self, parts=self.parts[parts], gated=self.gated and len(self.parts[parts]) == 2)


Stack: TypeAlias = tuple[Matrix, ...]
"""Matrices of one shape, stored one after another: a layer's experts, or a single matrix."""


@op
class Tensor(ABC):
    """A recorded op, which stands for its result. Its inputs and weights are found among its fields."""

    serial: int = field(default_factory=lambda: next(_serials), init=False)
    """Nodes are numbered as they are recorded, which is a topological order."""
    width: int = field(init=False)

    operators: ClassVar[dict[str, Callable[..., "Tensor"]]] = {}
    """The ops that `+` and `*` record. `elementwise` defines and registers them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self.infer_width())

    @abstractmethod
    def infer_width(self) -> int:
        """Also asserts that the inputs' widths fit, since kernels trust them."""

    @abstractmethod
    def reference(self, ctx: "NumpyReference") -> Floats:
        """The op's meaning in NumPy, where `ctx[x]` is the value of an input."""

    def lower(self) -> list["FusedOp"]:
        """The op on its own, unfused. The last of the result has this node as its output."""
        raise self.missing("lowering to kernels", "it cannot be loaded")

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        """From the gradient of the output, that of each of `inputs`."""
        raise NotImplementedError

    def require_gradient(self) -> None:
        if type(self).gradient is Tensor.gradient:
            raise self.missing("gradient", "it cannot be quantized to a budget", " Choose --weights instead.")

    def missing(self, what: str, consequence: str, advice: str = "") -> CorewiseError:
        name = type(self).__name__
        return CorewiseError(f"The model's {name} op has no {what}, so {consequence}.{advice}")

    @property
    def inputs(self) -> list["Tensor"]:
        return list(_instances(Tensor, tuple(getattr(self, each.name) for each in fields(self))))

    @property
    def operands(self) -> list["Tensor"]:
        """The `inputs` that its kernels read from buffers: all but those that they find in a cache."""
        return self.inputs

    @property
    def weights(self) -> list[Weight]:
        return list(_instances(Weight, tuple(getattr(self, each.name) for each in fields(self))))

    def __add__(self, other: "Tensor") -> "Tensor":
        return self.operators["+"](self, other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return self.operators["*"](self, other)


def _instances(kind: type[Any], members: tuple[object, ...]) -> Iterator[Any]:
    for member in members:
        if isinstance(member, kind):
            yield member
        elif isinstance(member, tuple):
            yield from _instances(kind, member)


def nodes_of(*outputs: Tensor) -> list[Tensor]:
    """All nodes that the outputs depend on, in topological order."""
    found, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(pending.pop().inputs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


class KernelWork(NamedTuple):
    """What one kernel call does, for the profiler."""

    name: str
    weight_bytes: int = 0
    """Read once per step. For an MoE layer, the bytes of one token's experts."""
    operations: int = 0
    """Per token. For attention, per token and key."""
    key_bytes: int = 0
    """KV cache bytes read per key of each sequence."""
    logit_rows_only: bool = False
    window: int | None = None
    """For attention, the most keys that a query reads."""
    state_bytes: int = 0
    """Of each sequence's recurrent state, which a step reads and writes."""


class OpCost(NamedTuple):
    """What the planner counts for an op, beyond the fixed overhead that covers a pass over activations."""

    matmuls: Sequence[Stack] = ()
    active_share: float = 1
    """The share of each stack's matrices that one token is multiplied by."""
    attention: tuple[Heads, int | None] | None = None
    """The heads and sliding window with which the op reads the KV cache."""
    recurrence: tuple[int, int] | None = None
    """The bytes of one sequence's recurrent state, and the float operations per token."""


class KVSpec(NamedTuple):
    """What a layer keeps for each token, in pages."""

    window: int | None
    heads: int
    layout: Callable[[KVFormat], dict[str, ArraySpec]]
    """One head's part of a page."""
    channels: int
    """The numbers per token of the unsharded layer. Layers are grouped by this, so that all ranks agree."""


class StateSpec(NamedTuple):
    """What a recurrent layer keeps for each sequence: tiles of floats, none of which spans two pages."""

    tiles: int
    tile_floats: int

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_floats * f32.size


@op
class FusedOp(ABC):
    """One or more recorded ops, as kernels compute them. The defaults suit a single op with no matrix."""

    output: Tensor

    mixes_tokens: ClassVar[bool] = True
    """False if each output row depends on no other row of the inputs, and the op caches nothing. After the
    last op that mixes tokens, only the rows that need logits are computed. So a wrong True costs time, and a
    wrong False gives wrong logits."""

    @abstractmethod
    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        """Appends kernel calls that fill `out`, where `ctx[x]` is the buffer of an input."""

    def shard(self, ctx: "Shard") -> list["FusedOp"]:
        """One rank's part. `ctx.replicate(self)` has every rank compute it all."""
        raise self.output.missing("sharding rule", "it cannot be split between ranks", " Use one rank.")

    def wanted_split(self, ctx: "Shard", source: Tensor) -> tuple[range, ...] | None:
        """The channels of an input that suffice on this rank: a range for each part, if it has several."""
        return None

    def cost(self) -> OpCost:
        raise self.output.missing("cost model", "it cannot be planned", " Measure it with corewise bench.")

    @property
    def inputs(self) -> list[Tensor]:
        return self.output.inputs

    @property
    def vectors(self) -> list[Weight]:
        """The weights that its kernels read as plain floats, from `ctx.vector`."""
        return self.output.weights

    @property
    def kv(self) -> KVSpec | None:
        """The pages that it writes, which `ctx.kv.layer(self.output)` gives."""
        return None

    @property
    def state(self) -> StateSpec | None:
        """Its recurrent state, which `ctx.kv.state(self.output)` locates."""
        return None

    @property
    def matmuls(self) -> list[Stack]:
        """The packed matrices that it multiplies by."""
        return []

    @property
    def tables(self) -> list[Matrix]:
        """The packed matrices of which it only looks up rows."""
        return []

    @property
    def stacks(self) -> list[Stack]:
        return [*((table,) for table in self.tables), *self.matmuls]

    @property
    def buffer_width(self) -> int:
        """Columns of `out`. Those past the output's width are padding, and may hold anything."""
        return round_up(self.output.width, BLOCK_ROWS)

    @property
    def scratch_width(self) -> int:
        """Floats per token that `emit` borrows from the shared buffers."""
        return 0

    def private_bytes(self, tokens: int) -> int:
        """Memory that `emit` allocates for this op alone."""
        return 0
