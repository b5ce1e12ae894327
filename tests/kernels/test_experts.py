"""Routing, the experts' matmul and the weighted sum, against NumPy."""

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels.formats import BF16, FP32, INT4
from support.kernels import counted, hadamard_matrix, launch

EXPERTS, TOP_K, TOKENS, ROWS, WIDTH = 19, 3, 250, 64, 96


def routed(team, guarded, scores, renormalize=True):
    routing = kernels.Routing(**guarded.allocate(kernels.routing_layout(TOKENS, TOP_K)))
    padded = np.pad(scores, [(0, 0), (0, 64 - EXPERTS)], constant_values=1e9)
    constants = {"experts": EXPERTS, "renormalize": renormalize}
    launch(team, kernels.moe_route, routing, padded, counted(len(scores)), **constants)
    return routing, routing.sources[routing.rows[: len(scores)], 1]


@pytest.fixture
def scores():
    drawn = np.random.default_rng(5).standard_normal((TOKENS, EXPERTS), np.float32)
    drawn[:, 4] += 5  # more rows than one run holds
    drawn[:, 7] -= 50  # none
    return drawn


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_best_experts_get_their_softmax(team, guarded, scores, renormalize):
    scores[1] = 0.5  # of equals, the first
    routing, chosen = routed(team, guarded, scores, renormalize)
    assert np.array_equal(chosen, np.argsort(-scores, axis=1, kind="stable")[:, :TOP_K])
    weights = np.take_along_axis(np.exp(scores), chosen, axis=1)
    whole = (weights if renormalize else np.exp(scores)).sum(axis=1, keepdims=True)
    assert np.allclose(routing.topk_weights, weights / whole, rtol=1e-5)
    runs = routing.runs[: routing.sizes[1]]
    assert np.array_equal(np.repeat(runs[:, 0], runs[:, 2]), np.sort(chosen.ravel()))


def test_broken_scores_still_choose_distinct_experts(team, guarded):
    _, chosen = routed(team, guarded, np.repeat(np.float32([[np.nan], [np.inf], [-np.inf]]), EXPERTS, axis=1))
    assert chosen.tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("format", [FP32, BF16, INT4], ids=str)
def test_each_row_meets_its_own_expert_whatever_the_batch(team, guarded, scores, format):
    random = np.random.default_rng(6)
    arrays = guarded.allocate(format.layout(EXPERTS * ROWS // 16, WIDTH))
    launch(
        team, kernels.pack, arrays, random.standard_normal((EXPERTS * ROWS, WIDTH), "f4"), None, format=format
    )
    x, residual = (random.standard_normal((TOKENS, size), np.float32) for size in (WIDTH, ROWS))
    bias = 10 * random.standard_normal(EXPERTS * ROWS, np.float32)
    channels = random.uniform(-1, 1, (EXPERTS, WIDTH)).astype(np.float32) if format.is_rotated else None
    constants = {"format": format.on(team.isa), "width": WIDTH, "experts": EXPERTS, "from_tokens": True}

    def mixed(count):
        routing, chosen = routed(team, guarded, scores[:count])
        layout = kernels.packed_input_layout(constants["format"], WIDTH, tokens=TOKENS * TOP_K, threads=3)
        inputs = kernels.MatmulInput(x, channels=channels), kernels.PackedInput(**guarded.allocate(layout))
        results, out = guarded.zeros((count * TOP_K, ROWS)), guarded.zeros((count, ROWS))
        launch(team, kernels.moe_matmul, results, *inputs, routing, arrays, bias, None, **constants)
        launch(team, kernels.moe_combine, out, results, routing, counted(count), residual)
        return out, chosen, routing.topk_weights

    whole, chosen, topk_weights = mixed(TOKENS)
    inputs = x[:, None] * channels[chosen] @ hadamard_matrix(WIDTH) if format.is_rotated else x[:, None]
    matrices = format.dequantize(arrays).reshape(EXPERTS, ROWS, WIDTH)[chosen]
    results = (matrices @ inputs[..., None])[..., 0] + bias.reshape(EXPERTS, ROWS)[chosen]
    wanted = (results * topk_weights[..., None]).sum(axis=1) + residual
    assert np.linalg.norm(whole - wanted) < (1e-6 if format is FP32 else 1e-2) * np.linalg.norm(wanted)
    for count in (1, 2, 9, 40):
        assert np.array_equal(mixed(count)[0], whole[:count])
