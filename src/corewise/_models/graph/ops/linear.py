"""Ops on one packed matrix: the product with it, and the lookup of its rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from corewise import _kernels as kernels
from corewise._kernels import Epilogue
from corewise._kernels.formats import TableFormat
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    LinearWeights,
    Matrix,
    OpCost,
    Role,
    Stack,
    Tensor,
    op,
)
from corewise._models.graph.ops.elementwise import ResidualBranch
from corewise._models.graph.views import Weight

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard
    from corewise._models.graph.weights import PackedStack


@op
class Linear(Tensor):
    """`x @ weight.T + bias`"""

    x: Tensor
    weight: Weight
    bias: Weight | None = None

    role: ClassVar[Role] = "layer"

    def infer_width(self) -> int:
        outputs, inputs = self.weight.shape
        assert inputs == self.x.width
        return outputs

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx.linear(ctx[self.x], self.weight, self.bias)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return [ctx.multiply_back(grad, ctx[self.x], self.weight)]

    def lower(self) -> list[FusedOp]:
        return [
            FusedLinear(
                self, self.x, None, Matrix((LinearWeights(self.weight, self.bias),), self.role), Epilogue()
            )
        ]


@op
class ExactLinear(Linear):
    """One whose matrix is never quantized."""

    role = "exact"


@op
class FusedLinear(ResidualBranch):
    """`output = epilogue(matrix @ norm(x) + bias) + residual`. A matrix of several parts has no residual."""

    matrix: Matrix
    epilogue: Epilogue

    @property
    def matmuls(self) -> list[Stack]:
        return [(self.matrix,)]

    @property
    def buffer_width(self) -> int:
        return self.matrix.buffer_width

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        """One call for each format among the matrix's parts."""
        (source, norm_spec), width = self.normed_input(ctx), self.matrix.width
        calls = piece_calls(ctx.weights.pieces((self.matrix,)), out, self.epilogue, self.residual_buffer(ctx))
        for piece, target, epilogue, operand in calls:
            format, rows = piece.format.on(ctx.isa), piece.stack[0].rows
            size = sum(array.nbytes for array in piece.arrays.values())
            channels, order = (None if each is None else each[0] for each in (piece.channels, piece.order))
            ctx.call(
                KernelWork(f"matmul {rows}×{width} {piece.format.name}", size, 2 * rows * width),
                kernels.matmul,
                target,
                source._replace(channels=channels, order=order),
                ctx.buffers.packed_input(format, len(out), width),
                *(ctx.count, piece.arrays, piece.bias, operand),
                format=format,
                width=width,
                norm_spec=norm_spec,
                epilogue=epilogue,
                column_slice=self.matrix.column_slice,
            )

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        """By input channels if `x` is split, else by output channels if the reader can take those."""
        if self.x in ctx.splits and self._can_split_inputs:
            (matrix,) = ctx.columns((self.matrix,), *ctx.splits[self.x])
            return ctx.all_reduce(replace(self, matrix=matrix, epilogue=Epilogue()), self.epilogue.unary_ops)
        ctx.require_whole(self)
        own = None if self.residual else ctx.wanted_by_reader(self.output)
        if own is None or len(own) != len(self.matrix.parts) - self.matrix.gated:
            return [replace(self, matrix=ctx.rows(self.matrix))]
        ctx.splits[self.output] = own
        return [replace(self, matrix=ctx.rows(self.matrix, own * 2 if self.matrix.gated else own))]

    def wanted_split(self, ctx: "Shard", source: Tensor) -> tuple[range, ...] | None:
        return (ctx.own_channels(source.width),) if source is self.x and self._can_split_inputs else None

    def cost(self) -> OpCost:
        return OpCost(self.matmuls)

    @property
    def _can_split_inputs(self) -> bool:
        return not self.norm and len(self.matrix.parts) == 1 and self.matrix.role != "vocabulary"


def piece_calls(
    pieces: list["PackedStack"], out: Buffer, epilogue: Epilogue, residual: Buffer | None
) -> Iterator[tuple["PackedStack", Buffer, Epilogue, Buffer | None]]:
    """Each piece of a matrix with its output buffer, epilogue and residual."""
    assert residual is None or len(pieces) == 1
    for piece, (start, own) in zip(pieces, piece_epilogues(pieces, epilogue), strict=True):
        yield piece, out[:, start:] if start else out, own, out if own.multiplies and pieces[1:] else residual


def piece_epilogues(pieces: list["PackedStack"], epilogue: Epilogue) -> list[tuple[int, Epilogue]]:
    """Each piece's first output column and its epilogue. In order, each overwrites the last one's padding."""
    if pieces[1:] and epilogue.gate is not None:
        return [(0, Epilogue(epilogue.gate)), (0, Epilogue(epilogue.unary_ops, multiplies=True))]
    starts = accumulate((piece.stack[0].outputs for piece in pieces[:-1]), initial=0)
    return [(start, epilogue) for start in starts]


@op
class Embed(Tensor):
    """The table's row for each token's id."""

    table: Weight

    def infer_width(self) -> int:
        return self.table.shape[1]

    def reference(self, ctx: "NumpyReference") -> Floats:
        return self.table.read(ctx.read)[ctx.tokens].astype(np.float32)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        ctx.embed_back(grad, self.table)
        return []

    def lower(self) -> list[FusedOp]:
        return [EmbeddingLookup(self, Matrix((LinearWeights(self.table),), "vocabulary"))]


@op
class EmbedPositions(Tensor):
    """The table's row for each token's position."""

    table: Weight

    def infer_width(self) -> int:
        return self.table.shape[1]

    def reference(self, ctx: "NumpyReference") -> Floats:
        return self.table.read(ctx.read)[ctx.positions].astype(np.float32)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        return []

    def lower(self) -> list[FusedOp]:
        return [EmbeddingLookup(self, Matrix((LinearWeights(self.table),), "exact"), by_position=True)]


@op
class EmbeddingLookup(FusedOp):
    matrix: Matrix
    by_position: bool = False

    mixes_tokens = True  # it reads the batch's ids, which are not among the rows that can be dropped

    @property
    def vectors(self) -> list[Weight]:
        return []

    @property
    def tables(self) -> list[Matrix]:
        return [self.matrix]

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        ((_, format, table, channels, order, _),) = ctx.weights.pieces((self.matrix,))
        assert isinstance(format, TableFormat)
        assert order is None
        assert not self.by_position or ctx.capacity.context <= self.matrix.rows
        ids = ctx.rows.positions if self.by_position else ctx.rows.tokens
        arguments = out, ids, ctx.count, table, None if channels is None else channels[0]
        ctx.call(KernelWork("embedding"), kernels.embed, *arguments, format=format, width=self.matrix.width)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        return ctx.replicate(self)

    def cost(self) -> OpCost:
        return OpCost()
