"""Routing, the experts' matmul and the weighted sum, against NumPy."""

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels.formats import BF16, FP32, INT4, RTN_G32
from corewise._kernels.moe import RouterSpec, RouterWeights
from support.kernels import counted, hadamard_matrix, launch

EXPERTS, TOP_K, TOKENS, ROWS, WIDTH = 19, 3, 250, 64, 320  # in floats, more inputs than one block in L1


def routed(team, guarded, scores, renormalize=True):
    routing = kernels.Routing(**guarded.allocate(kernels.routing_layout(TOKENS, TOP_K)))
    padded = np.pad(scores, [(0, 0), (0, 64 - EXPERTS)], constant_values=1e9)
    constants = {"experts": EXPERTS, "spec": RouterSpec(renormalize=renormalize)}
    launch(team, kernels.moe_route, routing, padded, counted(len(scores)), RouterWeights(), None, **constants)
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


@pytest.mark.parametrize(
    "spec",
    [
        RouterSpec("sigmoid", True, 0.5, 2.5, groups=3, top_groups=2),
        RouterSpec("softmax", False, 0.0, 16.0, groups=21, top_groups=3),
    ],
    ids=lambda spec: spec.scoring,
)
def test_groups_and_biases_choose_the_experts_but_do_not_weigh_them(team, guarded, spec):
    random, experts, width = np.random.default_rng(7), 42, 37
    logits, x = (random.standard_normal((TOKENS, size), np.float32) for size in (48, width))
    logits[0] = np.nan
    bias, scales = random.uniform(-2, -1, experts).astype("f4"), random.uniform(1, 2, experts).astype("f4")
    is_sigmoid, gate = spec.scoring == "sigmoid", random.standard_normal(width, np.float32) / 6
    routing = kernels.Routing(**guarded.allocate(kernels.routing_layout(TOKENS, TOP_K)))
    inputs = RouterWeights(bias if is_sigmoid else None, scales, gate), kernels.MatmulInput(x)
    constants = {"experts": experts, "spec": spec, "width": width, "norm_spec": kernels.NormSpec(1e-6)}
    launch(team, kernels.moe_route, routing, logits, counted(TOKENS), *inputs, **constants)
    chosen, powers = routing.sources[routing.rows, 1], np.exp(logits[:, :experts])
    assert len(set(chosen[0]) & set(range(experts))) == TOP_K
    for token in range(1, TOKENS):
        scores = powers[token] / (1 + powers[token] if is_sigmoid else powers[token].sum())
        keys, groups = scores + bias * is_sigmoid, np.split(np.arange(experts), spec.groups)
        groups.sort(key=lambda group: -np.sort(keys[group])[-1 - is_sigmoid :].sum())
        best = sorted(np.concatenate(groups[: spec.top_groups]), key=lambda expert: -keys[expert])[:TOP_K]
        assert chosen[token].tolist() == best
        weights = scores[best] / (scores[best].sum() + spec.epsilon if spec.renormalize else 1)
        assert np.allclose(routing.topk_weights[token], weights * spec.scale * scales[best], rtol=1e-5)
    normed = x / np.sqrt((x * x).mean(axis=1, keepdims=True))
    assert np.allclose(routing.shared_weights, 1 / (1 + np.exp(-normed @ gate)), rtol=1e-5)


def test_broken_scores_still_choose_distinct_experts(team, guarded):
    _, chosen = routed(team, guarded, np.repeat(np.float32([[np.nan], [np.inf], [-np.inf]]), EXPERTS, axis=1))
    assert chosen.tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("format", [FP32, BF16, INT4, RTN_G32], ids=lambda format: format.name)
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
        launch(team, kernels.moe_combine, out, results, routing, counted(count), None, residual)
        return out, chosen, routing.topk_weights

    whole, chosen, topk_weights = mixed(TOKENS)
    inputs = x[:, None] * channels[chosen] @ hadamard_matrix(WIDTH) if format.is_rotated else x[:, None]
    matrices = format.dequantize(arrays).reshape(EXPERTS, ROWS, WIDTH)[chosen]
    results = (matrices @ inputs[..., None])[..., 0] + bias.reshape(EXPERTS, ROWS)[chosen]
    wanted = (results * topk_weights[..., None]).sum(axis=1) + residual
    assert np.linalg.norm(whole - wanted) < (1e-6 if format is FP32 else 1e-2) * np.linalg.norm(wanted)
    for count in (1, 2, 9, 10, 11, 14, 40):
        assert np.array_equal(mixed(count)[0], whole[:count])
