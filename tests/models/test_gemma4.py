"""What Gemma 4 has beyond the tests of every family: shared keys and values, its configs, and its GGUF."""

import gguf
import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from support.engine import engine_of, start_watched
from support.families import VARIANTS, random_tensors, reference_logits, write_checkpoint, write_variant
from support.gguf_files import settings_of, text_metadata, write_file
from support.models import median_divergence
from support.stored_logits import TOKENS

EDGE = VARIANTS["gemma4"]["text_config"]


def test_layers_that_share_kv_run_only_for_the_rows_that_need_logits_and_change_no_bit(variant):
    settings = {"weights": "fp32", "kv": "fp32", "max_context": len(TOKENS), "prefix_cache": False}
    with LLM(variant("gemma4"), **settings, max_batch_tokens=33) as llm:
        _, rows = start_watched(llm, TOKENS[:120], max_tokens=1)()  # three steps have no such row
        assert np.array_equal(rows[0], llm.logits(TOKENS)[119])
        work = engine_of(llm).runner.work
    assert [each.logit_rows_only for each in work if each.name == "attention"] == [False] * 3 + [True] * 2
    assert [each.logit_rows_only for each in work if each.name == "embedding"] == [False, False, True]


@pytest.mark.parametrize(("name", "parts"), [("gemma4", [3, 3, 3, 1, 1]), ("gemma4_text-moe", [3, 2])])
def test_each_layers_queries_keys_and_values_are_one_matrix(variant, name, parts):
    graph = ModelSource.open(variant(name)).graph
    assert [len(each.parts) for each in graph.matrices if "q_proj" in each.parts[0].weight.name] == parts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_shared_layers": 4}, "layer 1 finds a cache of its type and size"),
        ({"per_layer_config": {"1": {"head_dim": 24}}}, "layer 4 finds a cache of its type and size"),
        ({"per_layer_config": {"01": {"sliding_window": 8}}}, "unknown key 'sliding_window'"),
        ({"per_layer_config": {"full_attention": {"head_dim": 24}}}, "by the numbers of the 5 layers"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "a divisor of the 4"),
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input must be"),
        ({"rope_parameters": {"full_attention": {}}}, "a table for each of the layer types"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(CorewiseError, match=message):
        ModelSource.open(write_variant(tmp_path, "gemma4", text_config=EDGE | changes))


def test_a_gguf_keeps_the_values_of_its_quantized_per_layer_table(tmp_path):
    config = EDGE | {"hidden_size_per_layer_input": 32}
    tensors, names, stored = random_tensors(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 5), {}
    for original, values in tensors.items():
        name = names.get_name(original.removesuffix(".weight")) + ".weight"
        stored[name] = values
        if name == "per_layer_token_embd.weight":
            stored[name] = gguf.quantize(values, gguf.GGMLQuantizationType.Q5_1), "Q5_1"
            tensors[original] = gguf.dequantize(stored[name][0], gguf.GGMLQuantizationType.Q5_1)
    stored["rope_freqs.weight"] = np.array([1] * 3 + [1e30] * 9, np.float32)
    metadata = {
        **settings_of(config | {"head_dim": 24, "rope_theta": 1000.0}),
        **dict.fromkeys((".attention.key_length_swa", ".attention.value_length_swa"), 10),
        ".feed_forward_length": [96, 96, 96, 192, 192],
        ".attention.sliding_window": config["sliding_window"],
        ".attention.sliding_window_pattern": [True, False, True, True, False],
        ".attention.shared_kv_layers": 2,
        ".embedding_length_per_layer_input": 32,
        ".rope.freq_base_swa": 100.0,
        ".final_logit_softcapping": 8.0,
    }
    path = write_file(tmp_path / "model.gguf", "gemma4", metadata | text_metadata(), stored)
    wanted = reference_logits(write_checkpoint(tmp_path / "twin", config, tensors))
    with LLM(path, kv="fp32", max_context=len(TOKENS)) as llm:
        assert median_divergence(wanted, llm.logits(TOKENS)) < 1e-9
