"""RoPE, the paged cache and attention, against NumPy."""

from dataclasses import astuple, replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._checkpoints.rope import ProportionalScaling
from corewise._kernels import KV_FORMATS, Heads
from corewise._models.graph import BatchCapacity, SequenceChunk, ops
from corewise._models.graph.batch import BatchArrays
from corewise._models.graph.ops import PagedAttention
from corewise._models.graph.reference import NumpyReference
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.views import Weight
from corewise._runtime.jit import ISAS
from corewise._runtime.memory import ArraySpec
from support.kernels import launch

CONTEXT, PAGES = 700, 16
ROPE = Rope(theta=500.0)
ERRORS = {"fp32": 2e-6, "fp16": 1e-3, "bf16": 8e-3, "int8": 2.5e-2}
_HEADS = Heads(6, 2, 24)  # a ragged head, in groups of three
_WEIGHT, _SINKS, _BIAS = Weight("norm", (24,)), Weight("sinks", (6,)), Weight("bias", (48,))
_NORM, _WEIGHTLESS = ops.NormWeights(_WEIGHT, 0.1), ops.NormWeights(None, 0.1, group=24)
VARIANTS = {
    "plain": {},
    "window": {"window": 300, "soft_cap": 2.0, "rotary_dim": 10, "sinks": _SINKS},
    "narrow": {"window": 5, "query_norm": _NORM, "key_norm": _NORM},
    "alibi": {"rope": None, "slopes": (0.5, 0.1, 0.03, 0.01, 0.003, 0.001)},
    "k is v": {
        "rope": Rope(500.0, ProportionalScaling(5)),
        "query_norm": _WEIGHTLESS,
        "key_norm": _NORM,
        "value_norm": _WEIGHTLESS,
    },
}
CASES = [
    *((name, _HEADS, "plain") for name in KV_FORMATS),
    ("int8", Heads(2, 2, 64), "plain"),
    ("int8", Heads(29, 1, 128), "plain"),  # a group that is cut into unequal slices
    ("fp32", Heads(2, 1, 100), "plain"),
    *(("fp32", _HEADS, variant) for variant in ("window", "narrow", "alibi", "k is v")),
    ("int8", _HEADS, "window"),
]


class Layer:
    """One layer's cache, which starts out full of an earlier sequence's large keys and values."""

    def __init__(self, team, guarded, name, heads, variant, key_bias=None):
        self.team, self.guarded, self.heads, self.format = team, guarded, heads, KV_FORMATS[name]
        layout = self.format.layout(heads.padded_dim).items()
        self.cache = guarded.allocate(
            {n: ArraySpec(s.type, (PAGES, heads.num_kv_heads, *s.shape)) for n, s in layout}
        )
        self.workspace = kernels.SplitKVWorkspace(**guarded.allocate(kernels.split_kv_layout(team.size)))
        queries, keys = (ops.Embed(Weight("", (1, count * heads.head_dim))) for count in astuple(heads)[:2])
        plain = ops.Attention(
            queries, keys, keys if variant == "k is v" else replace(keys), heads.head_dim, 0.2, ROPE
        )
        self.node = node = replace(plain, **VARIANTS[variant])
        self.vectors = {"norm": np.linspace(0.5, 1.5, 24, dtype="f4"), "sinks": np.arange(6, dtype="f4")}
        rope = node.rope and RopeTable(node.rope, node.rotary_dim or node.head_dim, CONTEXT)
        if rope:
            rope.cover(CONTEXT)
        step = PagedAttention(node, None, heads, None if key_bias is None else _BIAS)
        weights = SimpleNamespace(vector=lambda weight: self.vectors.get(weight.name, key_bias))
        self.params, self.weights = step.params, step.kernel_weights(weights, rope, self.format)
        self.width = sum(part.width for part in node.operands)
        stale = np.full((kernels.PAGE_TOKENS, self.width), 1e30, np.float32)
        stale[::3] = np.nan
        for half in (range(8), range(8, 16)):
            self.step([(stale, 0, [page]) for page in half])

    def step(self, chunks, *unused_rows):
        """Each chunk is rows of the QKV product, their first position, and their sequence's pages."""
        batch = BatchArrays(
            BatchCapacity(CONTEXT, 8, CONTEXT),
            vocab_size=1,
            pages=PAGES,
            windows=[self.node.window],
        )
        blocks = batch.rows.query_blocks(kernels.block_tokens(self.heads))
        batch.fill(
            [SequenceChunk([0] * len(rows), position, list(pages), 0) for rows, position, pages in chunks]
        )
        qkv = np.concatenate([*(rows for rows, _, _ in chunks), *unused_rows])
        out = self.guarded.zeros((len(qkv), self.heads.num_heads * self.heads.head_dim))
        arguments = (
            out,
            qkv,
            batch.rows.count,
            self.cache,
            batch.rows.metadata[0],
            self.weights,
            blocks,
            self.workspace,
        )
        launch(
            self.team,
            kernels.paged_attention,
            *arguments,
            heads=self.heads,
            format=self.format,
            params=self.params,
        )
        return out

    def expected(self, qkv):
        queries, keys = (
            count * self.heads.head_dim for count in (self.heads.num_heads, self.heads.num_kv_heads)
        )
        parts = qkv[:, :queries], qkv[:, queries : queries + keys], qkv[:, -keys:]
        return self.node.attend(NumpyReference(self.vectors.get, [[0]]), *parts)


@pytest.mark.parametrize(("name", "heads", "variant"), CASES, ids=str)
def test_attention_matches_numpy_and_no_chunking_or_neighbour_changes_a_bit(
    team, guarded, name, heads, variant
):
    if heads.num_heads > 6 and team.isa.is_arm and not ISAS["generic"].is_arm:
        pytest.skip("too slow under QEMU")
    layer, random = Layer(team, guarded, name, heads, variant), np.random.default_rng(2)
    qkv, other = random.standard_normal((2, CONTEXT, layer.width), np.float32)
    whole = layer.step([(qkv, 0, [9, 2, 14, 0, 5, 11, 7, 1, 12, 3, 8])])
    wanted = layer.expected(qkv)
    assert np.linalg.norm(whole - wanted) <= ERRORS[name] * np.linalg.norm(wanted)
    assert abs(whole - wanted).max() <= 8 * ERRORS[name]

    layer = Layer(team, guarded, name, heads, variant)
    cuts = [0, 1, 2, 5, 63, 64, 65, 130, 131, 511, 513, 514, 520, 699, 700]
    for step, (start, stop) in enumerate(pairwise(cuts)):
        neighbour = other[step : step + 1], step, [15]
        chunk = layer.step([neighbour, (qkv[start:stop], start, range(11))])[1:]
        assert np.array_equal(chunk, whole[start:stop])


def test_a_layer_that_shares_the_cache_can_take_any_of_its_rows_or_none(team, guarded):
    layer = Layer(team, guarded, "int8", _HEADS, "window")
    qkv = np.random.default_rng(3).standard_normal((CONTEXT, layer.width), np.float32)
    whole, cache = layer.step([(qkv, 0, range(11))]), layer.cache["keys"].copy()
    layer.params, queries = layer.params._replace(qkv_parts="q"), qkv[:, : whole.shape[1]]
    for start, stop in [(699, 700), (400, 650)]:
        assert np.array_equal(layer.step([(queries[start:stop], start, range(11))]), whole[start:stop])
    assert not layer.step([], queries[:1]).any()
    assert np.array_equal(layer.cache["keys"], cache)


@pytest.mark.parametrize("variant", ["plain", "window"])
def test_bytes_stay_accurate_under_a_key_bias_of_norm_900(team, guarded, variant):
    random = np.random.default_rng(8)
    bias = random.standard_normal(48, np.float32) * np.float32(900 / 24**0.5)
    qkv = random.standard_normal((200, 240), np.float32)
    qkv[:, 144:192] += bias

    def error(key_bias):
        layer = Layer(team, guarded, "int8", _HEADS, variant, key_bias)
        out = np.vstack([layer.step([(qkv[a:b], a, range(4))]) for a, b in [(0, 199), (199, 200)]])
        return np.linalg.norm(out - layer.expected(qkv)) / np.linalg.norm(layer.expected(qkv))

    assert error(bias) < ERRORS["int8"] < error(None)
