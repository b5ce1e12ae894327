"""Latent attention against expanded keys and values in NumPy, and its block-diagonal matmul."""

from itertools import pairwise

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import KV_FORMATS, AttentionParams, AttentionWeights, Heads
from corewise._kernels.formats import FP32, INT8, PANEL
from corewise._kernels.head_matmul import head_matmul
from corewise._kernels.latent_attention import LatentDims, latent_attention
from corewise._models.graph import BatchCapacity, SequenceChunk
from corewise._models.graph.batch import BatchArrays
from corewise._models.graph.rope import RopeTable, apply_rope
from corewise._runtime.memory import ArraySpec
from support.kernels import counted, launch

CONTEXT, PAGES, ROPE, SCALE = 300, 8, Rope(500.0), 0.2
DIMS = LatentDims(rank=90, nope=5, rope=18)
NORM = np.linspace(0.5, 1.5, DIMS.rank, dtype=np.float32)


class Layer:
    """One layer's cache, which starts out full of an earlier sequence's large latents."""

    def __init__(self, team, guarded, name, heads):
        self.team, self.guarded, self.format, self.heads = team, guarded, KV_FORMATS[name], heads
        layout = DIMS.layout(self.format).items()
        self.cache = guarded.allocate({n: ArraySpec(s.type, (PAGES, 1, *s.shape)) for n, s in layout})
        self.workspace = kernels.SplitKVWorkspace(**guarded.allocate(kernels.split_kv_layout(team.size)))
        self.rope = RopeTable(ROPE, DIMS.rope, CONTEXT)
        self.rope.cover(CONTEXT)
        stale = self.inputs(np.random.default_rng(0))[: kernels.PAGE_TOKENS] * np.float32(1e30)
        stale[::3] = np.nan
        for half in (range(4), range(4, 8)):
            self.step([(stale, 0, [page]) for page in half])

    def inputs(self, random):
        """Each row is the absorbed queries, the queries, and the compressed key."""
        return random.standard_normal((CONTEXT, self.heads * sum(DIMS) + DIMS.rank + DIMS.rope), np.float32)

    def split(self, rows):
        return np.hsplit(rows, [self.heads * DIMS.rank, self.heads * sum(DIMS)])

    def step(self, chunks):
        batch = BatchArrays(BatchCapacity(CONTEXT, 4, CONTEXT), vocab_size=1, pages=PAGES)
        blocks = batch.rows.query_blocks(kernels.block_tokens(Heads(self.heads, 1, DIMS.rank)))
        batch.fill([SequenceChunk([0] * len(rows), start, list(pages), 0) for rows, start, pages in chunks])
        rows = np.concatenate([rows for rows, _, _ in chunks])
        out = self.guarded.zeros((len(rows), self.heads * DIMS.rank))
        launch(
            *(self.team, latent_attention, out, *self.split(rows), batch.rows.count, self.cache),
            *(
                batch.rows.metadata[0],
                AttentionWeights(self.rope.angles, key_norm=NORM),
                blocks,
                self.workspace,
            ),
            num_heads=self.heads,
            dims=DIMS,
            format=self.format,
            params=AttentionParams(SCALE, norm_eps=0.1),
        )
        return out

    def error(self, out, rows):
        absorbed, queries, compressed = self.split(rows)
        absorbed, queries = (x.reshape(CONTEXT, self.heads, -1).swapaxes(0, 1) for x in (absorbed, queries))
        latents, rope_keys = np.hsplit(compressed, [DIMS.rank])
        latents = latents / np.sqrt(np.mean(latents**2, axis=1, keepdims=True) + 0.1) * NORM
        rope_queries, rope_keys = (
            apply_rope(x, ROPE, DIMS.rope) for x in (queries[..., DIMS.nope :], rope_keys)
        )
        scores = SCALE * (absorbed @ latents.T + rope_queries @ rope_keys.T)
        weights = np.exp(np.where(np.tri(CONTEXT), scores, -np.inf).astype(np.float64))
        wanted = np.hstack(weights / weights.sum(axis=2, keepdims=True) @ latents)
        return np.linalg.norm(out - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("name", "heads", "bound"), [("int8", 25, 2.5e-2), ("fp32", 5, 2e-6), ("bf16", 5, 8e-3)]
)
def test_it_matches_numpy_and_no_chunking_or_neighbour_changes_a_bit(team, guarded, name, heads, bound):
    layer, random = Layer(team, guarded, name, heads), np.random.default_rng(2)
    rows, other = layer.inputs(random), layer.inputs(random)
    whole = layer.step([(rows, 0, [6, 2, 0, 5, 3])])
    assert layer.error(whole, rows) < bound

    layer = Layer(team, guarded, name, heads)
    for step, (start, stop) in enumerate(pairwise([0, 1, 2, 5, 63, 64, 65, 255, 257, 258, 299, 300])):
        chunk = layer.step([(other[step : step + 1], step, [7]), (rows[start:stop], start, range(5))])[1:]
        assert np.array_equal(chunk, whole[start:stop])


def test_a_rope_key_a_hundred_times_the_latent_costs_bytes_no_accuracy(team, guarded):
    layer = Layer(team, guarded, "int8", 25)
    rows = layer.inputs(np.random.default_rng(3))
    _, queries, compressed = layer.split(rows)
    compressed[:, DIMS.rank :] *= 100
    queries /= 100
    assert layer.error(layer.step([(rows, 0, range(5))]), rows) < 2.5e-2


@pytest.mark.parametrize(("format", "bound"), [(FP32, 1e-6), (INT8, 2e-2)], ids=str)
def test_each_head_meets_its_own_matrix_with_the_same_bits_for_any_count(team, guarded, format, bound):
    heads, outputs, inputs, stride, tokens, random = 3, 83, 45, 51, 200, np.random.default_rng(4)
    matrices, x = (
        np.zeros((heads, 128, 64), np.float32),
        random.standard_normal((tokens, heads, stride), "f4"),
    )
    matrices[:, :outputs, :inputs] = random.standard_normal((heads, outputs, inputs))
    scales = random.uniform(0.5, 2, (heads, 64)).astype(np.float32) if format.is_rotated else [None] * heads
    arrays = guarded.allocate(format.layout(heads * 128 // PANEL, 64))
    for head in range(heads):
        own = {name: np.split(array, heads)[head] for name, array in arrays.items()}
        launch(team, kernels.pack, own, matrices[head], scales[head], format=format)
    source = kernels.MatmulInput(
        x.reshape(tokens, -1), channels=1 / (64 * scales) if format.is_rotated else None
    )
    layout = kernels.packed_input_layout(format, inputs, tokens=heads * tokens, threads=team.size)

    def multiply(count):
        out, packed = guarded.zeros((count, heads * outputs)), kernels.PackedInput(**guarded.allocate(layout))
        sizes = {"heads": heads, "stride": stride, "shape": (outputs, inputs)}
        launch(team, head_matmul, out, source, packed, counted(count), arrays, format=format, **sizes)
        return out

    whole = multiply(tokens)
    wanted = np.einsum("hoi,thi->tho", matrices[:, :outputs, :inputs], x[..., :inputs]).reshape(tokens, -1)
    assert np.linalg.norm(whole - wanted) < bound * np.linalg.norm(wanted)
    for count in (0, 1, 5, 40):
        assert np.array_equal(multiply(count), whole[:count])
