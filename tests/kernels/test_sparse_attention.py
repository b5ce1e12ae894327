"""The indexer, and attention over the groups that it chose, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, AttentionParams, AttentionWeights, Heads, QueryBlocks
from corewise._kernels.indexer import Sparsity, index_layout, top_groups
from corewise._kernels.sparse_attention import GatheredRows, sparse_attention
from corewise._models.graph import BatchCapacity, NumpyReference, SequenceChunk, ops
from corewise._models.graph.batch import BatchArrays
from corewise._models.graph.ops.indexer import TopGroups
from corewise._models.graph.ops.sparse_attention import SparseAttention
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.views import Weight
from corewise._runtime.memory import ArraySpec
from support.kernels import counted, launch

CONTEXT, DIM, ROTARY_DIM = 1100, 24, 10
PAGES = np.random.default_rng(0).permutation(-(-CONTEXT // PAGE_TOKENS)).tolist()
SPARE_PAGE = len(PAGES)
CUTS = [0, 1, 2, 7, 63, 65, 297, 302, 305, 306, 307, 1023, 1026, 1099, 1100]
ERRORS = {"fp32": 1e-5, "fp16": 2e-3, "int8": 4e-2}
ROPE, NORM = Rope(theta=500.0), ops.NormWeights(Weight("norm", (DIM,)), 0.1)
GAINS = np.linspace(0.5, 1.5, DIM, dtype="f4")
REFERENCE = NumpyReference({"norm": GAINS}.get, [[0]])
CASES = [
    ("fp32", Sparsity(4, 75)),
    ("int8", Sparsity(2, 150)),
    ("int8", Sparsity(8, 3)),
    ("fp16", Sparsity(16, 1)),
]


def source(heads):
    return ops.Embed(Weight("", (1, heads * DIM)))


class Layer:
    def __init__(self, team, guarded, name, sparsity):
        self.team, self.guarded, self.format, self.sparsity = team, guarded, KV_FORMATS[name], sparsity
        self.groups = TopGroups(source(7), source(1), sparsity, ROPE, ROTARY_DIM, NORM, NORM)
        shape = len(PAGES) + 1, self.heads.num_kv_heads
        self.cache = guarded.allocate(
            {n: ArraySpec(s.type, shape + s.shape) for n, s in self.layout().items()}
        )
        rope = RopeTable(ROPE, ROTARY_DIM, CONTEXT)
        rope.cover(CONTEXT)
        self.weights = AttentionWeights(rope.angles, GAINS, GAINS)
        self.constants = {"heads": self.heads, "format": self.format, "sparsity": sparsity}
        self.constants["params"] = AttentionParams(0.2, norm_eps=NORM.eps)

    def step(self, *chunks):
        """Each chunk is its rows of both inputs, their first position, and their sequence's pages."""
        batch = BatchArrays(BatchCapacity(CONTEXT, 2, CONTEXT), vocab_size=1, pages=len(PAGES) + 1)
        blocks = batch.rows.query_blocks(kernels.block_tokens(self.heads))
        batch.fill(
            [SequenceChunk([0] * len(rows), position, pages, 0) for rows, _, position, pages in chunks]
        )
        inputs = (self.guarded.copy(np.concatenate([chunk[which] for chunk in chunks])) for which in (0, 1))
        count = batch.rows.count[0]
        out = self.guarded.zeros((count, self.width))
        self.launch(blocks, out, *inputs, counted(count), self.cache, batch.rows.metadata[0], self.weights)
        return out

    def in_chunks(self, *inputs):
        """Beside another sequence, and each time with drafts that are then rejected."""
        pieces = []
        for step, (start, stop) in enumerate(pairwise(CUTS)):
            drafts = min(5, CONTEXT - stop)
            rows = [each[start : stop + drafts].copy() for each in inputs]
            rows[0][stop - start :] *= -3
            self.spoil(rows[1][stop - start :])
            neighbour = *(each[step : step + 1] for each in inputs), step, [SPARE_PAGE]
            pieces.append(self.step(neighbour, (*rows, start, PAGES))[1:][: stop - start])
        return np.concatenate(pieces)


class Indexer(Layer):
    heads = Heads(7, 1, DIM)

    @property
    def width(self):
        return self.sparsity.top_k

    def layout(self):
        return index_layout(self.format, self.heads.padded_dim, self.sparsity)

    def launch(self, blocks, *arguments):
        workspace = self.guarded.zeros(20_000)  # too small for one round
        launch(self.team, top_groups, *arguments, workspace, **self.constants)

    def spoil(self, means):
        means *= -3


class Attention(Layer):
    heads, width = Heads(6, 2, DIM), 6 * DIM

    def layout(self):
        return self.format.layout(self.heads.padded_dim)

    def launch(self, blocks, *arguments):
        positions, *own_blocks = self.guarded.allocate(GatheredRows.layout(CONTEXT)).values()
        workspace = kernels.SplitKVWorkspace(**self.workspace)
        rows = GatheredRows(positions, QueryBlocks(*own_blocks))
        launch(self.team, sparse_attention, *arguments, blocks, rows, workspace, **self.constants)

    def spoil(self, groups):
        groups[:] = range(self.sparsity.top_k)


@pytest.mark.parametrize(("name", "sparsity"), CASES, ids=str)
def test_the_indexer_picks_the_best_groups_whatever_the_chunks_and_drafts(team, guarded, name, sparsity):
    (size, top_k), random = sparsity, np.random.default_rng(1)
    queries, keys = (random.standard_normal((CONTEXT, heads * DIM), "f4") for heads in (7, 1))
    queries[-3] = 0  # all of its groups tie
    means = sum(np.roll(keys, delay, axis=0) for delay in range(size)) / size
    indexer = Indexer(team, guarded, name, sparsity)
    whole = indexer.step((queries, means, 0, PAGES))
    assert (np.diff(whole) > 0).all()
    assert (whole[[*range(sparsity.max_keys), -3]] == range(top_k)).all()

    scores = indexer.groups.scores(REFERENCE, queries, keys)
    found = np.sort(np.take_along_axis(scores, whole.astype(int), axis=1))
    assert abs(found - np.sort(scores)[:, -top_k:]).max() <= ERRORS[name] * scores.max() / 2
    assert np.array_equal(Indexer(team, guarded, name, sparsity).in_chunks(queries, means), whole)


@pytest.mark.parametrize(("name", "sparsity"), CASES, ids=str)
def test_attention_sees_only_its_groups_whatever_the_chunks_and_drafts(team, guarded, name, sparsity):
    (size, top_k), random = sparsity, np.random.default_rng(2)
    qkv = random.standard_normal((CONTEXT, 10 * DIM), "f4")
    candidates = np.maximum(top_k, np.arange(1, CONTEXT + 1) // size)
    groups = np.sort([random.permutation(count)[:top_k] for count in candidates]).astype("f4")
    first, second = (Attention(team, guarded, name, sparsity) for _ in range(2))
    first.workspace = second.workspace = guarded.allocate(kernels.split_kv_layout(team.size))
    whole = first.step((qkv, groups, 0, PAGES))

    inputs = source(6), source(2), source(2), DIM, 0.2, ROPE, ROTARY_DIM
    node = SparseAttention(*inputs, query_norm=NORM, key_norm=NORM, groups=first.groups)
    wanted = node.attend(REFERENCE, *np.split(qkv, [6 * DIM, 8 * DIM], axis=1), groups)
    assert abs(whole - wanted).max() <= 2 * ERRORS[name]
    assert np.array_equal(second.in_chunks(qkv, groups), whole)

    # A masked NaN would still spoil the sum, so the other groups are not even read.
    groups[-1] = range(top_k)
    last = qkv[-1:], groups[-1:], CONTEXT - 1, PAGES
    wanted, unread = first.step(last), PAGES[-(-top_k * size // PAGE_TOKENS) : -1]
    first.cache["value_scales" if name == "int8" else "values"][unread] = np.nan
    assert np.array_equal(first.step(last), wanted)
