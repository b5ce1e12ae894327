"""The few kinds of step that kernels carry out. Each gives one tensor from its `inputs`."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeAlias

from corewise._graph import ops
from corewise._graph.ops import LinearWeights, Tensor
from corewise._graph.views import Weight
from corewise._kernels import BLOCK_ROWS, WIDTH_MULTIPLE, ColumnSlice, Epilogue, Heads, UnaryOps
from corewise._quant import PANEL
from corewise._runtime import round_up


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
    output: ops.Embed | ops.EmbedPositions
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
    norm: ops.NormWeights | None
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
    moe: ops.MoE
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

    output: ops.Attention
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
