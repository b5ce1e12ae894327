"""Tensor parallelism, as a transform of a graph.

As in Megatron-LM, a rank takes some rows of a block's first matrix and the matching columns of its second,
and an all-reduce adds up the ranks' partial sums. The head is split by vocabulary, and all else is
replicated. Each op's `shard` says what it does; this module supplies the partition and cuts the weights.

Nothing is quantized again, so the ranks together hold the very weights that one rank would. Cutting relies on
what all formats' layouts share: an array's first axis is the panel, its last holds the panel's rows in turn,
and if its size depends on the width, its second axis runs along the inputs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._kernels import WIDTH_MULTIPLE, ColumnSlice, Heads, UnaryOps, rotation_block
from corewise._kernels.formats import FP32, PANEL, WeightFormat
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops.base import FusedOp, LinearWeights, Matrix, Stack, Tensor, op
from corewise._models.graph.ops.elementwise import Elementwise, ResidualBranch
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import (
    PackedStack,
    PackedWeights,
    QuantSpec,
    QuantSpecs,
    RowReader,
    stack_bytes,
)
from corewise._runtime.memory import round_up

_PADDING = -1
_CHUNK_PANELS = 256


class HeadShare(NamedTuple):
    queries: range
    keys: range


def apportion(count: int, shares: Sequence[float]) -> list[range]:
    """Splits `range(count)` into ranges of about these relative lengths, none of them empty."""
    assert count >= len(shares)
    ends = [0]
    for done, so_far in enumerate(accumulate(shares), 1):
        nearest = math.floor(count * so_far / sum(shares) + 0.5)
        ends.append(min(max(nearest, ends[-1] + 1), count - (len(shares) - done)))
    return [range(*span) for span in pairwise(ends)]


def split_heads(heads: Heads, shares: Sequence[float]) -> list[HeadShare]:
    """Each rank's heads, in whole GQA groups. With more ranks than groups, ranks share a KV head."""
    _refuse_excess(len(shares), heads.num_heads, f"{heads.num_heads} attention heads")
    if len(shares) <= heads.num_kv_heads:
        return [HeadShare(_scaled(keys, heads.group), keys) for keys in apportion(heads.num_kv_heads, shares)]
    return [
        HeadShare(
            range(key * heads.group, (key + 1) * heads.group)[own.start : own.stop], range(key, key + 1)
        )
        for key, ranks in enumerate(apportion(len(shares), [1] * heads.num_kv_heads))
        for own in apportion(heads.group, shares[ranks.start : ranks.stop])
    ]


def split_rows(rows: int, shares: Sequence[float]) -> list[range]:
    """Each rank's rows of a matrix, in whole panels."""
    panels = -(-rows // PANEL)
    _refuse_excess(len(shares), panels, f"a matrix of only {rows} rows")
    return [range(own.start * PANEL, min(own.stop * PANEL, rows)) for own in apportion(panels, shares)]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _refuse_excess(ranks: int, most: int, reason: str) -> None:
    if ranks > most:
        raise CorewiseError(
            f"The model cannot be divided between {ranks} ranks, since it has {reason}. Use at most {most}."
        )


@dataclass(frozen=True, kw_only=True)
class MatrixShard(Matrix):
    """One rank's rows or columns of a matrix."""

    whole: Matrix
    own_rows: tuple[range, ...]
    """This rank's rows of each part."""
    inputs: range
    """The input channels that this rank has."""
    columns: range
    """The columns that it holds: those of its inputs, widened to where the format can be cut.

    Two ranks may then hold the same block. Each puts zeros for the other's inputs, and since rotations and
    products are linear, the sum of their results is still the whole product.
    """

    @classmethod
    def of(cls, whole: Matrix, own_rows: tuple[range, ...] | None = None) -> Self:
        rows, every = own_rows or tuple(map(range, whole.heights)), range(whole.width)
        return cls(
            whole.parts, whole.role, whole.gated, whole=whole, own_rows=rows, inputs=every, columns=every
        )

    def with_inputs(self, inputs: range, unit: int) -> Self:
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


def _column_unit(spec: QuantSpec, width: int) -> int:
    """The columns of a matrix of this padded width can be cut at multiples of the result."""
    if spec.order:  # act-order: any column may belong to any input
        return width
    step = max(WIDTH_MULTIPLE, rotation_block(width) * spec.format.is_rotated)
    least, whole = _entries(spec.format, WIDTH_MULTIPLE), _entries(spec.format, width)

    def begins_anew(column: int) -> bool:
        before, after = _entries(spec.format, column), _entries(spec.format, column + WIDTH_MULTIPLE)
        return all(before[name] + least[name] == after[name] for name in least if least[name] < whole[name])

    return next(filter(begins_anew, range(step, width, step)), width)


def _copy_shard(out: PackedStack, whole: PackedStack) -> None:
    """Both hold a single matrix. `out` must be zeros, which its padding stays."""
    (shard,) = out.stack
    assert isinstance(shard, MatrixShard)
    sources, first = _source_rows(shard), shard.columns.start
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


def _source_rows(shard: MatrixShard) -> NDArray[np.int64]:
    """`[panel, lane]`: the row of the whole matrix behind each of the shard's."""
    sources = np.full(shard.padded_shape[0], _PADDING)
    for part, rows in enumerate(shard.own_rows):
        sources[_packed_rows(shard, part, range(len(rows)))] = _packed_rows(shard.whole, part, rows)
    return sources.reshape(-1, PANEL)


def _packed_rows(matrix: Matrix, part: int, rows: range) -> NDArray[np.int64]:
    each = np.arange(rows.start, rows.stop)
    return each + (each // PANEL + part) * PANEL if matrix.gated else each + sum(matrix.heights[:part])


def _copy_rows(out: NDArray[Any], whole: NDArray[Any], sources: NDArray[np.int64]) -> None:
    """Copies whole panels where their rows stay together, and otherwise lane by lane."""
    panels, lanes = np.divmod(sources, PANEL)
    is_intact = (sources == panels[:, :1] * PANEL + np.arange(PANEL)).all(axis=1) & (panels[:, 0] >= 0)
    intact = np.flatnonzero(is_intact)
    for chunk in np.split(intact, range(_CHUNK_PANELS, len(intact), _CHUNK_PANELS)):
        out[chunk] = whole[panels[chunk, 0]]
    out, whole = (array.reshape(*array.shape[:-1], PANEL, -1) for array in (out, whole))
    panel, lane = np.nonzero(~is_intact[:, None] & (sources != _PADDING))
    out[panel, ..., lane, :] = whole[panels[panel, lane], ..., lanes[panel, lane], :]


@op
class AllReduce(Elementwise):
    """`output = unary_ops(Σ x) + residual`, summed over the ranks in order. `LoweredShard` emits the sum."""


class Shard(Graph):
    """One rank's fused ops. `shares` are the relative sizes of all the ranks.

    While it is being built, it is the context that each op's `shard` is given.
    """

    def __init__(self, whole: Graph, quant_specs: QuantSpecs, shares: Sequence[float], rank: int) -> None:
        self.logits, self._whole_specs, self._shares, self._rank = whole.logits, quant_specs, shares, rank
        self.vocab_ranges = tuple(split_rows(whole.vocab_size, shares))
        """The token ids whose logits each rank computes."""
        self.splits: dict[Tensor, tuple[range, ...]] = {}
        """This rank's channels of each tensor that is split. One of several parts has a range for each."""
        self.places = {matrix: (stack, index) for stack in whole.stacks for index, matrix in enumerate(stack)}
        """Where each whole matrix lies. A rank may hold only some of a stack, such as its own heads'."""
        self._readers: defaultdict[Tensor, list[FusedOp]] = defaultdict(list)
        for each in whole.fused_ops:
            for source in each.inputs:
                self._readers[source].append(each)
        body = [own for each in whole.fused_ops[:-1] for own in each.shard(self)]
        self.require_whole(whole.head)
        self.head = replace(whole.head, matrix=self.rows(whole.head.matrix, (self.vocab_ranges[rank],)))
        self.fused_ops = [*body, self.head]

    @cached_property
    def stacks(self) -> list[Stack]:
        """Without the lookup tables, which stay whole."""
        return [stack for each in self.fused_ops for stack in each.matmuls]

    def quant_specs(self, matrix: Matrix, weight: Weight) -> QuantSpec:
        assert isinstance(matrix, MatrixShard)
        return self._whole_specs(matrix.whole, weight)

    def own_heads(self, heads: Heads) -> HeadShare:
        return split_heads(heads, self._shares)[self._rank]

    def own_channels(self, width: int) -> range:
        return split_rows(width, self._shares)[self._rank]

    def wanted_by_reader(self, tensor: Tensor) -> tuple[range, ...] | None:
        """The channels that suffice on this rank, if the tensor has one reader and that can take a split."""
        readers = self._readers[tensor]
        return readers[0].wanted_split(self, tensor) if len(readers) == 1 else None

    def rows(self, matrix: Matrix, own: tuple[range, ...] | None = None) -> Matrix:
        """These rows of each of the matrix's parts, or all of them."""
        return MatrixShard.of(matrix, own)

    def columns(self, stack: Stack, inputs: range) -> Stack:
        """The columns for these inputs. Only rank 0 keeps the bias, so that the sum has it once."""
        specs = {self._whole_specs(matrix, matrix.parts[0].weight) for matrix in stack}
        unit = math.lcm(*(_column_unit(spec, stack[0].padded_shape[1]) for spec in specs))
        shards = [MatrixShard.of(matrix).with_inputs(inputs, unit) for matrix in stack]
        if self._rank:
            shards = [replace(each, parts=(LinearWeights(each.parts[0].weight),)) for each in shards]
        return tuple(shards)

    def all_reduce(self, partial: ResidualBranch, unary_ops: UnaryOps = ()) -> list[FusedOp]:
        """An op that gives this rank's partial sum, and the all-reduce, which takes over its residual."""
        own = replace(partial, output=replace(partial.output), residual=None)
        total = AllReduce(partial.output, own.output, None, unary_ops, residual=partial.residual)
        self.require_whole(total)
        return [own, total]

    def replicate(self, whole: FusedOp) -> list[FusedOp]:
        """Every rank computes all of the op."""
        self.require_whole(whole)
        return [whole]

    def require_whole(self, reader: FusedOp) -> None:
        if not self.splits.keys().isdisjoint(reader.inputs):
            raise reader.output.missing(
                "sharding rule for an input that is split by heads",
                "it cannot be split between ranks",
                " Use one rank.",
            )


def all_reduce_widths(graph: Graph) -> list[int]:
    """The width of each all-reduce in a step, whatever the number of ranks."""
    if graph not in _all_reduce_widths:
        shard = graph if isinstance(graph, Shard) else Shard(graph, lambda *_: QuantSpec(FP32), [1], 0)
        _all_reduce_widths[graph] = [
            each.output.width for each in shard.fused_ops if isinstance(each, AllReduce)
        ]
    return _all_reduce_widths[graph]


_all_reduce_widths: WeakKeyDictionary[Graph, list[int]] = WeakKeyDictionary()
"""The planner asks for each of its many placements."""


def table_bytes(whole: Graph, quant_specs: QuantSpecs) -> int:
    """The embedding tables, which every rank holds whole so that it can look tokens up for itself."""
    return sum(stack_bytes((table,), quant_specs) for table in set(whole.tables))


def staging_bytes(whole: Graph, quant_specs: QuantSpecs) -> int:
    """What a rank needs while it loads: each stack is read whole, and its part is copied out."""
    return max(stack_bytes(stack, quant_specs) for stack in whole.stacks)


class WeightSource(Protocol):
    """A whole model's weights, of which only the part that is asked for need be in memory."""

    def vector(self, weight: Weight) -> NDArray[Any]: ...
    def pieces(self, stack: Stack) -> list[PackedStack]: ...
    def row_reader(self, table: RowTable) -> RowReader: ...


class ShardWeights(PackedWeights):
    """A rank's own copy of its weights, first touched by the calling thread, and so on its NUMA node."""

    def __init__(self, shard: Shard, whole: WeightSource) -> None:
        super().__init__(shard, shard.quant_specs)
        for vector in shard.vectors:
            self.vector(vector)[:] = whole.vector(vector)
        self._tables: dict[Stack, list[PackedStack]] = {
            (table,): [piece.map(np.copy) for piece in whole.pieces((table,))] for table in shard.tables
        }
        self._row_readers = {
            each: whole.row_reader(each) for each in shard.tables if isinstance(each, RowTable)
        }
        for stack in shard.stacks:
            places = [shard.places[each.whole] for each in stack if isinstance(each, MatrixShard)]
            self._copy(stack, whole.pieces(places[0][0]), [index for _, index in places])

    def pieces(self, stack: Stack) -> list[PackedStack]:
        return self._tables.get(stack) or super().pieces(stack)

    def row_reader(self, table: RowTable) -> RowReader:
        return self._row_readers[table]

    def _copy(self, stack: Stack, sources: list[PackedStack], indices: list[int]) -> None:
        for own, source in zip(super().pieces(stack), sources, strict=True):
            for place, index in enumerate(indices):
                _copy_shard(own.at(place), source.at(index))
