"""Tensor parallelism, as a transform of a graph.

Nothing is quantized again, so the ranks together hold the very weights that one rank would. This relies on
what all layouts have in common: an array's first axis is the panel and its last holds the panel's rows in
turn, and if its size depends on the width, then its second axis runs along the inputs.

A rank takes some rows of the first matrix of attention or of an MLP, and the matching columns of the second.
What it then has is a term of the block's output, and the ranks' terms are summed. All else is repeated on
every rank, but for the head, of which each has a stretch of the vocabulary.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._kernels import WIDTH_MULTIPLE, ColumnSlice, Epilogue, Heads, rotation_block
from corewise._kernels.formats import PANEL, WeightFormat
from corewise._models.graph.fusion import Graph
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
)
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import PackedStack, PackedWeights, QuantSpec, QuantSpecs, stack_bytes
from corewise._runtime.memory import round_up


class HeadShare(NamedTuple):
    queries: range
    keys: range


def apportion(count: int, shares: Sequence[float]) -> list[range]:
    """`range(count)` in stretches of about these relative lengths, and none empty."""
    assert count >= len(shares)
    ends = [0]
    for done, so_far in enumerate(accumulate(shares), 1):
        nearest = math.floor(count * so_far / sum(shares) + 0.5)
        ends.append(min(max(nearest, ends[-1] + 1), count - (len(shares) - done)))
    return [range(*span) for span in pairwise(ends)]


def split_heads(heads: Heads, shares: Sequence[float]) -> list[HeadShare]:
    """Whole KV groups. Where ranks outnumber those, several hold one KV head and divide its query heads."""
    _refuse_excess(len(shares), heads.num_heads, f"{heads.num_heads} attention heads")
    if len(shares) <= heads.num_kv_heads:
        return [HeadShare(scaled(keys, heads.group), keys) for keys in apportion(heads.num_kv_heads, shares)]
    return [
        HeadShare(
            range(key * heads.group, (key + 1) * heads.group)[own.start : own.stop], range(key, key + 1)
        )
        for key, ranks in enumerate(apportion(len(shares), [1] * heads.num_kv_heads))
        for own in apportion(heads.group, shares[ranks.start : ranks.stop])
    ]


def split_rows(rows: int, shares: Sequence[float]) -> list[range]:
    """Of a matrix, in whole panels."""
    panels = -(-rows // PANEL)
    _refuse_excess(len(shares), panels, f"a matrix of only {rows} rows")
    return [range(own.start * PANEL, min(own.stop * PANEL, rows)) for own in apportion(panels, shares)]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _refuse_excess(ranks: int, most: int, reason: str) -> None:
    if ranks > most:
        raise CorewiseError(
            f"The model cannot be divided between {ranks} ranks, since it has {reason}. Use at most {most}."
        )


_PADDING = -1
_CHUNK_PANELS = 256


@dataclass(frozen=True, kw_only=True)
class MatrixShard(Matrix):
    whole: Matrix
    own_rows: tuple[range, ...]
    """Of each part."""
    inputs: range
    """Those that the rank has."""
    columns: range
    """Those that it holds: its inputs, out to where the format can be cut.

    Two ranks may then hold the same block. Each puts zeros for the other's inputs, and since rotations and
    products are linear, the sum of their results is still the whole product.
    """

    @classmethod
    def of(cls, whole: Matrix, own_rows: tuple[range, ...] | None = None) -> Self:
        rows, every = own_rows or tuple(map(range, whole.heights)), range(whole.width)
        return cls(
            whole.parts, whole.role, whole.gated, whole=whole, own_rows=rows, inputs=every, columns=every
        )

    def meeting(self, inputs: range, unit: int) -> Self:
        """Narrowed to the columns of these inputs, in multiples of `unit`."""
        columns = range(inputs.start // unit * unit, min(round_up(inputs.stop, unit), self.whole.width))
        return replace(self, inputs=inputs, columns=columns)

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def heights(self) -> list[int]:
        return list(map(len, self.own_rows))

    @property
    def column_slice(self) -> ColumnSlice | None:
        if len(self.inputs) == self.whole.width:
            return None
        block = rotation_block(self.whole.padded_shape[1])
        return ColumnSlice(self.inputs.start - self.columns.start, len(self.inputs), block)

    def only(self, parts: slice) -> Self:
        return replace(super().only(parts), whole=self.whole.only(parts), own_rows=self.own_rows[parts])


def column_unit(form: QuantSpec, width: int) -> int:
    """The fewest columns after which a matrix of this padded width can be cut."""
    if form.order:  # any column may meet any input
        return width
    step = max(WIDTH_MULTIPLE, rotation_block(width) * form.format.is_rotated)
    least, whole = _entries(form.format, WIDTH_MULTIPLE), _entries(form.format, width)

    def begins_anew(column: int) -> bool:
        before, after = _entries(form.format, column), _entries(form.format, column + WIDTH_MULTIPLE)
        return all(before[name] + least[name] == after[name] for name in least if least[name] < whole[name])

    return next(filter(begins_anew, range(step, width, step)), width)


def copy_cut(out: PackedStack, whole: PackedStack) -> None:
    """Both hold one matrix. `out` comes as zeros, which its padding stays."""
    (cut,) = out.stack
    assert isinstance(cut, MatrixShard)
    sources, first = _source_rows(cut), cut.columns.start
    skipped = _entries(out.format, first) if first else {}
    for name, array in out.arrays.items():
        source = whole.arrays[name]
        if source.shape[1] > array.shape[1]:
            source = source[:, skipped.get(name, 0) :][:, : array.shape[1]]
        _copy_rows(array, source, sources)
    for own, every in ((out.channels, whole.channels), (out.order, whole.order)):
        if own is not None and every is not None:
            own[:] = every[:, first : first + own.shape[1]]
    if out.bias is not None and whole.bias is not None:
        _copy_rows(out.bias.reshape(-1, PANEL), whole.bias.reshape(-1, PANEL), sources)


def _entries(format: WeightFormat, width: int) -> dict[str, int]:
    return {name: spec.shape[1] for name, spec in format.layout(1, width).items()}


def _source_rows(cut: MatrixShard) -> NDArray[np.int64]:
    """`[panel, lane]`: where each of the cut's rows lies in the whole."""
    sources = np.full(cut.padded_shape[0], _PADDING)
    for part, rows in enumerate(cut.own_rows):
        sources[_places(cut, part, range(len(rows)))] = _places(cut.whole, part, rows)
    return sources.reshape(-1, PANEL)


def _places(matrix: Matrix, part: int, rows: range) -> NDArray[np.int64]:
    each = np.arange(rows.start, rows.stop)
    return each + (each // PANEL + part) * PANEL if matrix.gated else each + sum(matrix.heights[:part])


def _copy_rows(out: NDArray[Any], whole: NDArray[Any], sources: NDArray[np.int64]) -> None:
    """Whole panels where the rows stay together, and otherwise lane by lane."""
    panels, lanes = np.divmod(sources, PANEL)
    is_intact = (sources == panels[:, :1] * PANEL + np.arange(PANEL)).all(axis=1) & (panels[:, 0] >= 0)
    intact = np.flatnonzero(is_intact)
    for chunk in np.split(intact, range(_CHUNK_PANELS, len(intact), _CHUNK_PANELS)):
        out[chunk] = whole[panels[chunk, 0]]
    out, whole = (array.reshape(*array.shape[:-1], PANEL, -1) for array in (out, whole))
    panel, lane = np.nonzero(~is_intact[:, None] & (sources != _PADDING))
    out[panel, ..., lane, :] = whole[panels[panel, lane], ..., lanes[panel, lane], :]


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
