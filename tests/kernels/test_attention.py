"""RoPE, the paged cache and attention, against NumPy."""

from itertools import pairwise

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._graph import Capacity, Span, ops
from corewise._graph.batch import BatchArrays
from corewise._graph.reference import _attention
from corewise._graph.rope import rope_angles
from corewise._jit import ISAS
from corewise._kernels import KV_FORMATS, Heads
from corewise._runtime import Spec
from support.kernels import counted, launch

CONTEXT, PAGES = 700, 16
ROPE = Rope(theta=500.0)
ERRORS = {"fp32": 2e-6, "fp16": 1e-3, "bf16": 8e-3, "int8": 2.5e-2}
CASES = [
    *((name, Heads(6, 2, 24)) for name in KV_FORMATS),  # a ragged head, in groups of three
    ("int8", Heads(2, 2, 64)),
    ("int8", Heads(32, 1, 128)),  # a group larger than a block
    ("fp32", Heads(2, 1, 100)),
]


class Layer:
    """One layer's cache, which starts out full of an earlier sequence's large keys and values."""

    def __init__(self, team, guarded, name, heads):
        self.team, self.guarded, self.heads, self.format = team, guarded, heads, KV_FORMATS[name]
        layout = self.format.layout(heads.padded_dim).items()
        self.cache = guarded.allocate(
            {n: Spec(s.type, (PAGES, heads.num_kv_heads, *s.shape)) for n, s in layout}
        )
        self.meeting = kernels.Meeting(**guarded.allocate(kernels.meeting_layout(team.size)))
        self.angles = rope_angles(ROPE, heads.head_dim, range(CONTEXT))
        self.width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        stale = np.full((512, self.width), 1e30, np.float32)
        stale[::3] = np.nan
        self.step([(stale, 0, range(8))])
        self.step([(stale, 0, range(8, 16))])

    def step(self, chunks):
        """Each chunk is rows of the QKV product, their first position, and their sequence's pages."""
        batch = BatchArrays(
            Capacity(CONTEXT, 4, CONTEXT),
            vocab_size=1,
            pages=PAGES,
            block_tokens=kernels.block_tokens(self.heads),
        )
        batch.fill([Span([0] * len(rows), position, list(pages), 0) for rows, position, pages in chunks])
        qkv = np.concatenate([rows for rows, _, _ in chunks])
        out = self.guarded.zeros((len(qkv), self.heads.num_heads * self.heads.head_dim))
        arguments = (
            out,
            qkv,
            counted(len(qkv)),
            self.cache,
            batch.placements[0],
            self.angles,
            batch.blocks,
            self.meeting,
        )
        launch(self.team, kernels.attend, *arguments, heads=self.heads, format=self.format, scale=0.2)
        return out

    def expected(self, qkv):
        queries, keys = (
            count * self.heads.head_dim for count in (self.heads.num_heads, self.heads.num_kv_heads)
        )
        node = ops.Attention(None, None, None, self.heads.head_dim, 0.2, ROPE)
        return _attention(node, *np.split(qkv, [queries, queries + keys], axis=1))


@pytest.mark.parametrize(("name", "heads"), CASES, ids=str)
def test_attention_matches_numpy_and_no_chunking_or_neighbour_changes_a_bit(team, guarded, name, heads):
    if heads.num_heads > 6 and team.isa.is_arm and not ISAS["generic"].is_arm:
        pytest.skip("too slow under QEMU")
    layer, random = Layer(team, guarded, name, heads), np.random.default_rng(2)
    qkv, other = random.standard_normal((2, CONTEXT, layer.width), np.float32)
    whole = layer.step([(qkv, 0, [9, 2, 14, 0, 5, 11, 7, 1, 12, 3, 8])])
    wanted = layer.expected(qkv)
    assert np.linalg.norm(whole - wanted) <= ERRORS[name] * np.linalg.norm(wanted)
    assert abs(whole - wanted).max() <= 8 * ERRORS[name]

    layer = Layer(team, guarded, name, heads)
    cuts = [0, 1, 2, 5, 63, 64, 65, 130, 131, 511, 513, 514, 520, 699, 700]
    for step, (start, stop) in enumerate(pairwise(cuts)):
        neighbour = other[step : step + 1], step, [15]
        chunk = layer.step([neighbour, (qkv[start:stop], start, range(11))])[1:]
        assert np.array_equal(chunk, whole[start:stop])
