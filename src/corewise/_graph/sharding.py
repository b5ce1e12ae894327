"""Tensor parallelism, as a transform of a model's steps.

A rank takes some rows of the first matrix of attention or of an MLP, and the matching columns of the second.
What it then has is a term of the block's output, and the ranks' terms are summed. All else is repeated on
every rank, but for the head, of which each has a stretch of the vocabulary.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from corewise._graph.cuts import MatrixShard, column_unit, copy_cut
from corewise._graph.fusion import Graph
from corewise._graph.ops import LinearWeights, Tensor
from corewise._graph.partition import scaled, split_heads, split_rows
from corewise._graph.steps import (
    Elementwise,
    EmbeddingLookup,
    FusedLinear,
    FusedMoE,
    FusedOp,
    Matrix,
    PagedAttention,
    Stack,
)
from corewise._graph.views import Weight
from corewise._graph.weights import PackedStack, PackedWeights, QuantSpec, QuantSpecs, stack_bytes
from corewise._kernels import Epilogue, Heads


@dataclass(frozen=True)
class AllReduce(Elementwise):
    """`output = effects(Σ x) + residual`, over the ranks in order."""


class Shard(Graph):
    """One rank's steps. `shares` are the relative sizes of all the ranks."""

    def __init__(self, whole: Graph, quant_specs: QuantSpecs, shares: Sequence[float], rank: int) -> None:
        self.logits, self._whole, self._whole_forms = whole.logits, whole, quant_specs
        self._shares, self._rank = shares, rank
        self.vocab_ranges = tuple(split_rows(whole.vocab_size, shares))
        """Each rank's tokens."""
        self._readers: defaultdict[Tensor, list[FusedOp]] = defaultdict(list)
        for step in whole.fused_ops:
            for source in step.inputs:
                self._readers[source].append(step)
        self._held: dict[Tensor, range] = {}
        """Of the tensors that are divided, this rank's channels."""
        self.head = replace(whole.head, matrix=MatrixShard.of(whole.head.matrix, (self.vocab_ranges[rank],)))
        self.fused_ops = [*(own for step in whole.fused_ops[:-1] for own in self._divided(step)), self.head]

    @property
    def vocab_size(self) -> int:
        return self._whole.vocab_size

    @cached_property
    def stacks(self) -> list[Stack]:
        """Without the tables of lookups, which stay whole."""
        return [
            stack for step in self.fused_ops if not isinstance(step, EmbeddingLookup) for stack in step.stacks
        ]

    @cached_property
    def tables(self) -> list[Stack]:
        """Every rank looks tokens and positions up for itself, so it holds these whole."""
        return _tables(self)

    def quant_specs(self, matrix: Matrix, weight: Weight) -> QuantSpec:
        assert isinstance(matrix, MatrixShard)
        return self._whole_forms(matrix.whole, weight)

    def _divided(self, step: FusedOp) -> list[FusedOp]:
        match step:
            case PagedAttention():
                queries, keys = split_heads(step.heads, self._shares)[self._rank]
                self._held[step.output] = scaled(queries, step.heads.head_dim)
                heads = Heads(len(queries), len(keys), step.heads.head_dim)
                return [replace(step, heads=heads, first_head=queries.start, first_kv_head=keys.start)]
            case FusedLinear() if step.x in self._held:
                (matrix,) = self._columns((step.matrix,), self._held[step.x])
                return _summed(replace(step, matrix=matrix, epilogue=Epilogue()), step.epilogue)
            case FusedLinear():
                return [replace(step, matrix=MatrixShard.of(step.matrix, self._rows(step)))]
            case FusedMoE():
                own = split_rows(step.ups[0].outputs, self._shares)[self._rank]
                ups = tuple(MatrixShard.of(up, (own, own)) for up in step.ups)
                return _summed(replace(step, ups=ups, downs=self._columns(step.downs, own)), Epilogue())
        assert self._held.keys().isdisjoint(step.inputs)
        return [step]

    def _rows(self, step: FusedLinear) -> tuple[range, ...] | None:
        """This rank's rows of each part, if the product opens a block."""
        match self._readers[step.output]:
            case [PagedAttention(heads=heads)]:
                queries, keys = split_heads(heads, self._shares)[self._rank]
                return tuple(scaled(own, heads.head_dim) for own in (queries, keys, keys))
            case [FusedLinear(norm=None, epilogue=Epilogue(gate=None)) as reader] if (
                reader.x is step.output and reader is not self._whole.head and not step.residual
            ):
                own = self._held[step.output] = split_rows(step.matrix.outputs, self._shares)[self._rank]
                return (own,) * len(step.matrix.parts)
        return None

    def _columns(self, stack: Stack, inputs: range) -> Stack:
        """Only the first rank adds the bias."""
        quant_specs = {self._whole_forms(matrix, matrix.parts[0].weight) for matrix in stack}
        unit = math.lcm(*(column_unit(form, stack[0].padded_shape[1]) for form in quant_specs))
        cuts = [MatrixShard.of(matrix).meeting(inputs, unit) for matrix in stack]
        return tuple(
            replace(cut, parts=(LinearWeights(cut.parts[0].weight),)) if self._rank else cut for cut in cuts
        )


def _summed(step: FusedLinear | FusedMoE, epilogue: Epilogue) -> list[FusedOp]:
    assert epilogue.gate is None
    term = replace(step, output=replace(step.output), residual=None)
    return [term, AllReduce(step.output, term.output, None, epilogue.unary_ops, residual=step.residual)]


def table_bytes(whole: Graph, quant_specs: QuantSpecs) -> int:
    """What every rank holds beside its share of the matrices."""
    return sum(stack_bytes(stack, quant_specs) for stack in _tables(whole))


def staging_bytes(whole: Graph, quant_specs: QuantSpecs) -> int:
    """What a rank needs while it loads: each stack is read whole, and its part is copied out."""
    return max(stack_bytes(stack, quant_specs) for stack in whole.stacks)


def _tables(graph: Graph) -> list[Stack]:
    return [stack for step in graph.fused_ops if isinstance(step, EmbeddingLookup) for stack in step.stacks]


class WeightSource(Protocol):
    """A whole model's weights, of which only the part that is asked for need be in memory."""

    def vector(self, weight: Weight) -> NDArray[Any]: ...
    def pieces(self, stack: Stack) -> list[PackedStack]: ...


class ShardWeights(PackedWeights):
    """A rank's own copy of its part, made by the calling thread so that it lies in that thread's memory."""

    def __init__(self, shard: Shard, whole: WeightSource) -> None:
        super().__init__(shard, shard.quant_specs)
        for vector in shard.vectors:
            self.vector(vector)[:] = whole.vector(vector)
        self._tables = {
            stack: [piece.map(np.copy) for piece in whole.pieces(stack)] for stack in shard.tables
        }
        for stack in shard.stacks:
            self._copy(stack, whole.pieces(_whole_stack(stack)))

    def pieces(self, stack: Stack) -> list[PackedStack]:
        return self._tables.get(stack) or super().pieces(stack)

    def _copy(self, stack: Stack, sources: list[PackedStack]) -> None:
        for own, source in zip(super().pieces(stack), sources, strict=True):
            for index in range(len(stack)):
                copy_cut(own.at(index), source.at(index))


def _whole_stack(stack: Stack) -> Stack:
    return tuple(cut.whole for cut in stack if isinstance(cut, MatrixShard))
