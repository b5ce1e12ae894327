"""The packed attention kernel, against its op's NumPy reference."""

import numpy as np
import pytest

from corewise._kernels.packed_attention import (
    BLOCK,
    PackedAttentionParams,
    PackedAttentionWeights,
    PackedBlocks,
    packed_attention,
    packed_kv_layout,
)
from corewise._models.graph import NumpyReference
from corewise._models.graph.ops import NormWeights
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention, RelativeBias
from corewise._models.graph.views import Weight
from support.kernels import launch

LENGTHS = [1, 33, 300, 32, 7]
NORM = NormWeights(Weight("norm", (72,)), 1e-6)
CASES = {
    "bias": (32, 2, {"bias": RelativeBias(Weight("bias", (5, 2)), (0, 1, 1, 2, 3, 3, 4))}),
    "window": (
        72,
        1,
        {"angles": InputRows(72), "before": 40, "after": 40, "query_norm": NORM, "key_norm": NORM},
    ),
    "causal": (64, 1, {"angles": InputRows(16), "rotary_dim": 32, "after": 0}),
}


def attend(team, guarded, node, lengths, inputs, stored):
    sizes = np.array(lengths)
    counts = -(-sizes // BLOCK)
    table = np.array([sizes.cumsum() - sizes, sizes, counts.cumsum() - counts]).T.repeat(counts, axis=0)
    blocks = PackedBlocks(guarded.copy(table), np.array([len(table)]))
    reach = max(LENGTHS) + 2 * BLOCK
    bias = node.bias and guarded.copy(node.bias.at(stored["bias"], np.arange(-reach, reach)))
    norm = stored["norm"] if node.query_norm else None
    eps = NORM.eps if node.query_norm else 0.0
    params = PackedAttentionParams(
        node.scale,
        node.before,
        node.after,
        node.rotary_dim or node.head_dim,
        (eps, eps, 0.0),
        team.isa.has_tiles,
    )
    out = guarded.zeros((sum(lengths), node.width))
    workspace = guarded.allocate(packed_kv_layout(node.heads, len(table), in_bf16=params.in_bf16))
    for array in workspace.values():
        array[:] = np.nan
    weights = PackedAttentionWeights(inputs.get(node.angles), norm, norm, bias)
    qkv = tuple(inputs[each] for each in node.qkv)
    launch(team, packed_attention, out, qkv, blocks, weights, workspace, heads=node.heads, params=params)
    return out


@pytest.mark.parametrize("case", CASES)
def test_it_matches_numpy_with_equal_bits_in_any_batch(team, guarded, case):
    (dim, kv_heads, options), random = CASES[case], np.random.default_rng(0)
    qkv = (InputRows(heads * dim) for heads in (2, kv_heads, kv_heads))
    node = PackedAttention(*qkv, dim, 2 * dim**-0.5, **options)
    inputs = {each: random.standard_normal((sum(LENGTHS), each.width), np.float32) for each in node.qkv}
    if node.angles:
        angles = random.uniform(0, 7, (sum(LENGTHS), node.angles.width // 2))
        inputs[node.angles] = np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)
    stored = {"bias": random.standard_normal((5, 2), np.float32), "norm": random.random(72, np.float32) + 0.5}
    expected = NumpyReference(stored.__getitem__, [[0] * each for each in LENGTHS], inputs).run(node)

    together = attend(team, guarded, node, LENGTHS, inputs, stored)
    assert abs(together - expected).max() < (5e-2 if team.isa.has_tiles else 2e-5)
    own = slice(34, 334)
    alone = attend(team, guarded, node, [300], {each: rows[own] for each, rows in inputs.items()}, stored)
    assert np.array_equal(alone, together[own])
