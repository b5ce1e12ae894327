"""A whole model whose key biases are as large as Qwen2's, on the `int8` cache."""

import numpy as np
import pytest

from corewise import LLM
from support.families import reference_logits, write_variant
from support.layouts import HEAD_DIM, LAYERS
from support.models import kl_divergence
from support.stored_logits import TOKENS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def enlarge(tensors):  # as in Qwen2, on the channels that RoPE turns most slowly
        for layer in range(LAYERS):
            bias = tensors[f"model.layers.{layer}.self_attn.k_proj.bias"].reshape(-1, 2, HEAD_DIM // 2)
            bias[..., -2:] += [[30, -150], [-20, 120]]

    return write_variant(tmp_path_factory.mktemp("qwen2"), "qwen2", edit=enlarge, rope_theta=1e6)


def logits(model, tokens=TOKENS, **settings):
    with LLM(model, weights="fp32", kv="int8", **settings) as llm:
        return llm.logits(tokens)


def test_the_bias_costs_no_accuracy(model, monkeypatch):
    wanted = reference_logits(model)
    apart = kl_divergence(wanted, logits(model))
    monkeypatch.setattr("corewise._models.graph.ops.attention._OUTSIZED_BIAS", np.inf)
    assert apart < min(3e-3, kl_divergence(wanted, logits(model)) / 10)


def test_neither_decoding_nor_a_context_shorter_than_a_page_changes_a_bit(model):
    whole = logits(model)
    assert np.array_equal(logits(model, max_batch_tokens=1, threads=3), whole)
    assert np.array_equal(logits(model, TOKENS[:4], max_context=5), whole[:4])
