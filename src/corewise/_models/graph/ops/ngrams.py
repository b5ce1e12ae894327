"""Embeddings of hashed n-grams. Their table stays in its file, so a step's rows are found before it runs."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.elementwise import copy_columns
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
from corewise._models.graph.ops.row_table import RowTable, emit_lookup, read_table_rows
from corewise._models.graph.views import Weight
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyBackprop, NumpyReference


class NGramHash(NamedTuple):
    """An n-gram's hash is the XOR of its token ids, each times a multiplier.

    Each head has its own range of the table, and looks up the hash modulo the size of that. The heads are
    divided equally among the orders, from 2-grams up.
    """

    multipliers: tuple[int, ...]
    """For the token itself, then for each token before it. No product reaches 2⁶³."""
    sizes: tuple[int, ...]
    """The rows of each head."""
    boundary: int
    """The token that ends a document. It stands in for all tokens before it, and before a sequence."""

    def rows(self, chunks: Iterable[tuple[Sequence[int], Sequence[int]]]) -> NDArray[np.int64]:
        """`[token, head]`. Each chunk is the tokens that precede it in its sequence, and then its own."""
        text: list[int] = []
        places: list[int] = []
        for context, tokens in chunks:
            text += self.boundary, *context, *tokens
            places += range(len(text) - len(tokens), len(text))
        ids = np.array(text, np.int64)
        is_boundary, hashes = ids[:-1] == self.boundary, [ids * self.multipliers[0]]
        for multiplier in self.multipliers[1:]:
            ids[1:] = np.where(is_boundary, self.boundary, ids[:-1])
            hashes.append(hashes[-1] ^ ids * multiplier)
        by_head = np.array(hashes[1:]).T[places].repeat(len(self.sizes) // len(hashes[1:]), axis=1)
        return np.asarray(by_head % self.sizes + (0, *accumulate(self.sizes[:-1])))


@op
class EmbedNGrams(Tensor):
    """For each of the hash's heads, the table's row for the n-gram that ends at the token."""

    shards: tuple[Weight, ...]
    """The table, cut into runs of rows."""
    hash: NGramHash

    def infer_width(self) -> int:
        (head_dim,) = {shard.shape[1] for shard in self.shards}
        assert len(self.hash.sizes) % (len(self.hash.multipliers) - 1) == 0
        assert sum(self.hash.sizes) <= sum(shard.shape[0] for shard in self.shards)
        return len(self.hash.sizes) * head_dim

    def reference(self, ctx: "NumpyReference") -> Floats:
        ids = self.hash.rows(((), ctx.tokens[rows].tolist()) for rows in ctx.sequence_rows)
        return read_table_rows(ctx, self.shards, ids.ravel()).reshape(-1, self.width)

    def gradient(self, ctx: "NumpyBackprop", grad: Floats) -> list[Floats]:
        """The shards share one format, so the first stands for them all."""
        by_head = -1, self.shards[0].shape[1]
        ctx.lookup_back(grad.reshape(by_head), ctx[self].reshape(by_head), self.shards[0])
        return []

    def lower(self) -> list[FusedOp]:
        return [NGramLookup(self, RowTable(tuple(map(LinearWeights, self.shards)), "vocabulary"))]


@op
class NGramLookup(FusedOp):
    output: EmbedNGrams
    table: RowTable

    @property
    def vectors(self) -> list[Weight]:
        return []

    @property
    def tables(self) -> list[Matrix]:
        return [self.table]

    def private_bytes(self, tokens: int) -> int:
        return 2 * self._by_head(tokens).nbytes  # as they are stored, and dequantized

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        hash, rows, columns = self.output.hash, ctx.rows, range(self.table.width)
        by_head, count = self._by_head(len(out)).allocate(), np.zeros(1, np.int64)

        def step_ids() -> NDArray[np.int64]:
            ids = hash.rows((chunk.context, chunk.tokens) for chunk in rows.chunks).ravel()
            count[0] = len(ids)
            return ids

        emit_lookup(ctx, self.table, step_ids, by_head.reshape(-1, by_head.shape[2]), count, columns)
        heads = tuple(by_head.swapaxes(0, 1))
        ctx.call(KernelWork("copy"), copy_columns, out, heads, ctx.count, columns=(columns,) * len(heads))

    def cost(self) -> OpCost:
        return OpCost()

    def _by_head(self, tokens: int) -> ArraySpec:
        return ArraySpec(f32, (tokens, len(self.output.hash.sizes), self.table.padded_shape[1]))
