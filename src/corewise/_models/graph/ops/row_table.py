"""Embedding tables that are too large for memory, such as Gemma 4's per-layer one.

Such a table stays in the weight cache or the saved file. Before each step, the rows that it needs are read
into a small buffer, from which a kernel dequantizes them.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import PANEL, TableFormat, WeightFormat
from corewise._kernels.lookup import embed_rows
from corewise._models.graph.ops.base import (
    Buffer,
    Floats,
    FusedOp,
    KernelWork,
    LinearWeights,
    Matrix,
    OpCost,
    Tensor,
    op,
)
from corewise._models.graph.views import Weight
from corewise._runtime.jit import f32, u8
from corewise._runtime.memory import ArraySpec

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference
    from corewise._models.graph.sharding import Shard


@dataclass(frozen=True)
class RowTable(Matrix):
    """A table that is stored a row at a time, and not in panels, so that one read fetches a row."""

    def record(self, format: WeightFormat) -> np.dtype[Any]:
        """One row: its lane of each of the format's arrays."""
        arrays = format.layout(1, self.padded_shape[1]).items()
        fields = [(name, type.dtype, (*shape[1:-1], shape[-1] // PANEL)) for name, (type, shape) in arrays]
        return np.dtype(fields, align=True)


@op
class EmbedColumns(Tensor):
    """`table[token id, start:stop]`, from a `RowTable`."""

    table: Weight
    start: int
    stop: int

    def infer_width(self) -> int:
        assert 0 <= self.start < self.stop <= self.table.shape[1]
        return self.stop - self.start

    def reference(self, ctx: "NumpyReference") -> Floats:
        return read_table_rows(ctx, [self.table], ctx.tokens)[:, self.start : self.stop]

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        ctx.lookup_back(grad, read_table_rows(ctx, [self.table], ctx.tokens), self.table)
        return []

    def lower(self) -> list[FusedOp]:
        return [RowLookup(self, RowTable((LinearWeights(self.table),), "vocabulary"))]


def read_table_rows(ctx: "NumpyReference", parts: Sequence[Weight], ids: NDArray[np.integer[Any]]) -> Floats:
    """These rows of the parts, which follow one another. No other row is read."""
    starts = list(accumulate((part.shape[0] for part in parts), initial=0))

    def row(id: int) -> Floats:
        part = bisect_right(starts, id) - 1
        return ctx.floats(parts[part].block(id - starts[part], id - starts[part] + 1))

    distinct, places = np.unique(ids, return_inverse=True)
    return np.concatenate([row(id) for id in distinct.tolist()])[places]


@op
class RowLookup(FusedOp):
    output: EmbedColumns
    table: RowTable

    mixes_tokens = False

    @property
    def vectors(self) -> list[Weight]:
        return []

    @property
    def tables(self) -> list[Matrix]:
        return [self.table]

    def private_bytes(self, tokens: int) -> int:
        return tokens * self.table.padded_shape[1] * f32.size

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        rows, columns = ctx.rows, range(self.output.start, self.output.stop)
        emit_lookup(ctx, self.table, lambda: rows.tokens[: rows.count[0]], out, ctx.count, columns)

    def shard(self, ctx: "Shard") -> list[FusedOp]:
        return ctx.replicate(self)

    def cost(self) -> OpCost:
        return OpCost()


def emit_lookup(
    ctx: "LoweredGraph",
    table: RowTable,
    step_ids: Callable[[], NDArray[np.int64]],
    out: Buffer,
    count: Buffer,
    columns: range,
) -> None:
    """`out[i] = table[step_ids()[i], columns]`, where each step has `count[0]` ids."""
    ((_, format, _, channels, order, _),) = ctx.weights.pieces((table,))
    assert isinstance(format, TableFormat)
    assert order is None
    record, read = table.record(format), ctx.weights.row_reader(table)
    staged = ArraySpec(u8, (len(out), record.itemsize)).allocate()

    def fetch() -> None:
        ids = step_ids()
        if len(ids) and not 0 <= ids.min() <= ids.max() < table.rows:
            raise AssertionError("a row of the table is out of range")
        read(ids, staged[: len(ids)])

    ctx.on_fill.append(fetch)
    arrays = {name: staged.view(record)[name][:, 0] for name in record.names or ()}
    arguments = out, arrays, count, None if channels is None else channels[0]
    constants = {"format": format, "width": table.width, "columns": columns}
    ctx.call(KernelWork("embedding"), embed_rows, *arguments, **constants)
