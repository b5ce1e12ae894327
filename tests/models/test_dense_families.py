"""What SmolLM3, Mistral 3, Olmo and Muse Glimmer make of their configs, and of earlier converters' GGUFs."""

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import FAMILIES, record
from corewise._models.graph.ops.tempered_attention import QueryScale
from support.families import (
    TRAINED,
    VARIANTS,
    random_tensors,
    reference_logits,
    sample,
    stored,
    write_variant,
)
from support.gguf_cases import LLAMA, SLIDING, converted, scaling
from support.gguf_files import in_pairs, write_file
from support.layouts import HEAD_DIM


def graph(members):
    return record(PretrainedConfig.parse(ConfigReader(members, "config.json"), FAMILIES))


def attentions(members):
    return [each.output for each in graph(members).attentions]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "an entry for each of the 2 layers"),
        ("smollm3", {"no_rope_layers": [0, 3]}, r"no_rope_layers\[1\] must be"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_config: model_type must be"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, f"{TRAINED} is missing"),
        ("ministral3", {"rope_scaling": {"factor": 2.0}}, "disagree on"),
        ("olmo2", {"sliding_window": 40}, "windows in this family"),
        ("muse_glimmer_text", {"layer_rope_theta": [0, 500.0]}, "a theta other than rope_theta"),
    ],
)
def test_refusals(name, changes, message):
    with pytest.raises(CorewiseError, match=message):
        graph(VARIANTS[name] | changes)


@pytest.mark.parametrize(
    ("outer", "inner", "is_tied"),
    [(None, None, False), (None, True, True), (True, None, True), (True, False, False), (False, True, False)],
)
def test_mistral3_ties_its_head_only_if_neither_config_denies_it(outer, inner, is_tied):
    text = VARIANTS["mistral3"]["text_config"] | {"tie_word_embeddings": inner}
    head = graph(VARIANTS["mistral3"] | {"text_config": text, "tie_word_embeddings": outer}).head_node
    assert ("embed_tokens" in head.weight.name) == is_tied


def test_ministral3_has_yarn_and_a_query_scale_by_default():
    (layer,) = attentions({"model_type": "ministral3", "num_hidden_layers": 1})
    assert (layer.query_scale, layer.rope.scaling.factor) == (QueryScale(0.1, 16_384), 16)
    assert (layer.rope.theta, layer.rope.magnitude) == (1e6, 1)


@pytest.mark.parametrize("name", ["ministral3", "olmo2", "muse_glimmer"])
def test_q_k_and_v_are_one_matrix(name):
    heights = [len(matrix.parts) for matrix in graph(VARIANTS[name]).matrices]
    assert heights.count(3) == 2


def test_olmo3_with_one_table_scales_only_its_full_layers():
    """As the first releases of transformers 5 saved it."""
    config = VARIANTS["olmo3"]
    table = config["rope_scaling"] | {"rope_theta": 1000.0}
    ropes = [each.rope for each in attentions(config | {"rope_scaling": None, "rope_parameters": table})]
    assert [(rope.theta, rope.scaling is not None) for rope in ropes] == [(1000, False)] * 3 + [(1000, True)]


def test_mistral3_under_the_names_that_transformers_5_has_in_memory(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            own = name.replace("language_model.model", "language_model")
            tensors["lm_head.weight" if "lm_head" in name else f"model.{own}"] = tensors.pop(name)

    logits = reference_logits(write_variant(tmp_path, "mistral3-small", edit=rename))
    assert abs(sample(logits) - stored("mistral3-small")).max() < 2e-4


def test_a_smollm3_gguf_with_no_pattern_has_the_published_one(tmp_path):
    config = VARIANTS["smollm3"] | {"no_rope_layers": None}
    tensors = converted("smollm3", LLAMA, config, random_tensors(config))
    for name, rows in tensors.items():
        tensors[name] = in_pairs(rows, len(rows) // HEAD_DIM) if "_q." in name or "_k." in name else rows
    original = write_variant(tmp_path / "original", "smollm3", no_rope_layers=None)
    file = write_file(tmp_path / "a.gguf", "smollm3", LLAMA, tensors)
    np.testing.assert_allclose(reference_logits(file), reference_logits(original), atol=1e-4)


def test_the_first_olmo3_ggufs_state_yarns_whole_gain(tmp_path):
    config = VARIANTS["olmo3-tables"]
    metadata = SLIDING | {".attention.sliding_window_pattern": [True, False], ".rope.freq_base_swa": 50.0}
    metadata |= scaling("yarn", 16.0, original_context_length=32, attn_factor=1.2772589)
    tensors = converted("olmo2", metadata, config, random_tensors(config))
    logits = reference_logits(write_file(tmp_path / "a.gguf", "olmo2", metadata, tensors))
    assert abs(sample(logits) - stored("olmo3-tables")).max() < 2e-4
