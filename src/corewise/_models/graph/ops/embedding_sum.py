"""BERT's input: each token's embedding, plus that of its position and that of its type."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.lookup import add_rows
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, Tensor, op
from corewise._models.graph.ops.hidden import EncoderOp, InputRows
from corewise._models.graph.views import Weight

if TYPE_CHECKING:
    from corewise._models.graph.encoder import LoweredEncoder
    from corewise._models.graph.reference import NumpyReference

Ids = NDArray[np.int64]


@op
class TokenTypes(InputRows):
    """One column: which text of a pair each token belongs to."""


@op
class AddEmbeddings(Tensor):
    x: Tensor
    position_table: Weight | None
    type_table: Weight | None
    types: TokenTypes | None
    """Without them, every token has type zero."""
    padding_id: int | None = None
    """As in RoBERTa, positions then start after this number, which padding tokens have without counting."""

    def infer_width(self) -> int:
        assert all(
            table.shape[1] == self.x.width for table in (self.position_table, self.type_table) if table
        )
        return self.x.width

    def table_rows(self, tokens: Ids, positions: Ids, types: Floats | None) -> list[Ids]:
        """For each of the tables, every token's row."""
        if self.padding_id is not None:
            is_padding = tokens == self.padding_id
            earlier = is_padding.cumsum() - is_padding
            skipped = earlier - earlier[np.arange(len(tokens)) - positions]
            positions = np.where(is_padding, 0, positions - skipped + 1) + self.padding_id
        kinds = np.zeros_like(tokens) if types is None else types[:, 0].astype(np.int64)
        return [rows for table, rows in ((self.position_table, positions), (self.type_table, kinds)) if table]

    def reference(self, ctx: "NumpyReference") -> Floats:
        rows = self.table_rows(ctx.tokens, ctx.positions, ctx[self.types] if self.types else None)
        return sum((ctx.floats(t)[own] for t, own in zip(self.weights, rows, strict=True)), ctx[self.x])

    def lower(self) -> list[FusedOp]:
        return [FusedAddEmbeddings(self)]


@op
class FusedAddEmbeddings(EncoderOp):
    output: AddEmbeddings

    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        node, batch = self.output, ctx.rows
        tables, staged = (
            tuple(map(ctx.vector, node.weights)),
            np.zeros((len(node.weights), len(out)), np.int64),
        )
        given = ctx.inputs[node.types] if node.types else None

        def stage() -> None:
            own = slice(batch.count[0])
            found = node.table_rows(
                batch.tokens[own], batch.positions[own], None if given is None else given[own]
            )
            for table, rows, place in zip(tables, found, staged, strict=True):
                if rows.min() < 0 or rows.max() >= len(table):
                    raise AssertionError("a position or a token type is out of range")
                place[own] = rows

        ctx.on_fill.append(stage)
        arguments = out, ctx[node.x], tables, tuple(staged), ctx.count
        ctx.call(KernelWork("embedding"), add_rows, *arguments, width=node.width)
