import math

import numpy as np
import pytest

from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import INT3, INT4, INT5, INT6, INT8
from corewise._measure.plan.shapes import open_shape
from corewise._models.convert.conversion import checked_tensors
from corewise._models.convert.extra_bit import extra_bit_matrices, outermost_mlps
from corewise._models.convert.mixed_precision import (
    BitAllocator,
    choose_quant_specs,
    exact_logits,
    sensitivities,
)
from corewise._models.convert.packing import channel_scales
from corewise._models.graph import NumpyReference, PackedWeights
from support.families import write_variant
from support.models import kl_divergence, random_tokens

SEQUENCES = [random_tokens(100, seed) for seed in range(8)]


@pytest.fixture(scope="module")
def model(tiny_model):
    return ModelSource.open(tiny_model)


class Noisy(NumpyReference):
    """One matrix has the errors that rounding after scaling and rotation would give it."""

    def multiply(self, x, weight):
        if weight != self.victim:
            return super().multiply(x, weight)
        matrix = self.floats(weight)
        factors = channel_scales((x * x).sum(axis=0), (matrix * matrix).sum(axis=0))
        spread = np.sqrt(self.error * ((matrix * factors) ** 2).mean(axis=1, keepdims=True))
        noise = np.random.default_rng(0).standard_normal(matrix.shape) * spread / factors
        return x @ (matrix + noise).T.astype(np.float32)


@pytest.mark.parametrize("part", ["0.mlp.down_proj", "1.mlp.gate_proj", "0.self_attn.k_proj"])
def test_a_sensitivity_predicts_the_divergence_that_errors_cause(model, tmp_path, part):
    read = checked_tensors(model.checkpoint, model.graph).read
    measured = sensitivities(model.graph, read, SEQUENCES, tmp_path, lambda _: None)
    noisy = Noisy(read, SEQUENCES)
    (noisy.victim,), noisy.error = [weight for weight in measured if part in weight.name], 0.005
    exact = np.stack([*exact_logits(model.graph, read, SEQUENCES)])
    found = kl_divergence(exact, noisy.run(model.graph.logits))
    assert found == pytest.approx(noisy.error * measured[noisy.victim], rel=0.25)
    assert not [*tmp_path.iterdir()]


def test_bits_go_where_they_gain_most_and_are_counted_exactly(model):
    graph = model.graph
    fragile = graph.matrices[3].parts[0].weight
    allocator = BitAllocator(graph, dict.fromkeys(graph.weights, 1.0) | {fragile: 1e4})
    smallest, largest = allocator.allocate(0), allocator.allocate()
    assert (set(smallest.formats.values()), set(largest.formats.values())) == ({INT3}, {INT8})
    upgraded = allocator.allocate(kl=smallest.kl / 2)
    assert {weight: each for weight, each in upgraded.formats.items() if each is not INT3} == {fragile: INT4}
    for room in range(0, largest.extra_bytes, 3001):
        each = allocator.allocate(room)
        assert (
            PackedWeights.size(graph, each.quant_specs) - PackedWeights.size(graph, smallest.quant_specs)
            == each.extra_bytes
            <= room
        )
        assert largest.kl < each.kl <= smallest.kl


def test_int4_spends_what_its_head_saves_on_the_outermost_mlps():
    graph = open_shape("llama2-7b", None).graph
    _, quant_specs = choose_quant_specs("int4", graph, None)
    formats = {matrix.parts[0].weight.name: quant_specs(matrix, None).format for matrix in graph.matrices}
    assert (formats["lm_head.weight"], formats["model.embed_tokens.weight"]) == (INT6, INT6)
    assert {name.removeprefix("model.layers.") for name, each in formats.items() if each is INT5} == {
        *("31.mlp.gate_proj.weight", "31.mlp.down_proj.weight"),
        *("0.mlp.down_proj.weight", "30.mlp.down_proj.weight"),
        *("31.self_attn.o_proj.weight", "0.self_attn.o_proj.weight"),
    }


def test_int3_takes_a_fifth_fewer_bytes_than_q4_0():
    graph = open_shape("llama2-7b", None).graph
    _, quant_specs = choose_quant_specs("int3", graph, None)
    assert {quant_specs(matrix, None).format for matrix in graph.matrices} == {INT3, INT4, INT5}
    weights = sum(math.prod(weight.shape) for weight in graph.weights)
    assert 8 * PackedWeights.size(graph, quant_specs) / weights == pytest.approx(0.8 * 4.5, abs=0.05)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gptj", "gemma4_unified"])
def test_every_mlp_gets_an_extra_bit_before_attention_recurrences_or_a_draft_head(tmp_path, name):
    graph = ModelSource.open(write_variant(tmp_path, name)).graph
    layers = (matrix for op in graph.fused_ops for stack in op.matmuls for matrix in stack)
    mlps = {each for each in layers if each.role == "layer" and ".mlp." in each.parts[0].weight.name}
    assert (
        extra_bit_matrices(graph, sum(math.prod(each.padded_shape) for each in mlps), outermost_mlps) == mlps
    )


def test_a_budget_spends_nothing_on_a_draft_head(tmp_path):
    graph = ModelSource.open(write_variant(tmp_path, "qwen3_5")).graph
    formats = BitAllocator(graph, dict.fromkeys(graph.weights, 1.0)).allocate().formats
    assert {(weight.name.startswith("mtp."), each) for weight, each in formats.items()} == {
        (True, INT3),
        (False, INT8),
    }
