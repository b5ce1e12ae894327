"""Llama files from end to end, against safetensors with the same values."""

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints.gguf import SCHEMES
from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from support.gguf_files import KINDS, write_gguf
from support.models import random_tokens


def logits(name):
    model = ModelSource.open(name)
    tensors = checked_tensors(model.checkpoint, model.graph)
    return NumpyReference(tensors.read, [random_tokens(12)]).run(model.graph.logits)


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_gives_the_logits_of_its_values(tmp_path, kind):
    path = write_gguf(tmp_path / "a.gguf", kind, twin=tmp_path / "twin", num_hidden_layers=1)
    np.testing.assert_allclose(logits(path), logits(tmp_path / "twin"), atol=1e-4)
    tensors = ModelSource.open(path).checkpoint.tensors()
    assert tensors.storage("model.embed_tokens.weight").scheme == SCHEMES.get(kind, kind)
    assert tensors.storage("model.norm.weight").scheme == "F32"


def test_mixed_types_biases_an_untied_head_and_wide_heads(tmp_path):
    changes = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "head_dim": 128}
    kinds = {"attn_v": "Q6_K", "output": "F16"}
    path = write_gguf(tmp_path / "a.gguf", "Q4_K", kinds=kinds, twin=tmp_path / "twin", **changes)
    np.testing.assert_allclose(logits(path), logits(tmp_path / "twin"), atol=1e-4)


@pytest.mark.parametrize("name", ["q_proj", "v_proj"])
def test_a_run_of_rows(tmp_path, name):
    tensors = ModelSource.open(write_gguf(tmp_path / "a.gguf", "Q5_0")).checkpoint.tensors()
    name = f"model.layers.1.self_attn.{name}.weight"
    whole = tensors.read(name).astype(np.float32)
    for rows in (slice(0, 1), slice(30, 101), slice(200, None), slice(5, 5)):
        np.testing.assert_array_equal(tensors.read(name, rows).astype(np.float32), whole[rows])


def test_what_a_checkpoint_offers(tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    path = write_gguf(tmp_path / "a.gguf", metadata=metadata)
    model = ModelSource.open(path)
    checkpoint = model.checkpoint
    assert (checkpoint.location, checkpoint.keeps_formats) == (path, True)
    assert checkpoint.generation.eos_token_ids == {2, 7}
    assert checkpoint.generation.sampling == {"temperature": 0.6, "top_k": 20}
    assert checkpoint.text["tokenizer.ggml.tokens"][1] == "<|im_start|>"
    assert checkpoint.text["tokenizer.ggml.token_type"][2:4].tolist() == [3, 1]
    assert ModelSource.open(path).checkpoint.fingerprint == checkpoint.fingerprint
    assert ModelSource.open(write_gguf(path, "F16")).checkpoint.fingerprint != checkpoint.fingerprint


@pytest.mark.parametrize(
    ("factor", "stated", "magnitude"),
    [(4.0, None, 1.1386294), (4.0, 0.8782488562869419, 1.0), (8.0, 1.2079441541679836, 1.2079442)],
    ids=["unstated", "a multiplier, as in DeepSeek-R1-0528-Qwen3-8B", "the gain itself"],
)
def test_yarns_attention_factor(tmp_path, factor, stated, magnitude):
    yarn = {"type": "yarn", "factor": factor, "original_context_length": 64, "yarn_attn_factor": stated}
    metadata = {f".rope.scaling.{key}": value for key, value in yarn.items()}
    graph = ModelSource.open(write_gguf(tmp_path / "a.gguf", metadata=metadata)).graph
    assert graph.attentions[0].output.rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "llama9"}, '"llama9" is not supported.* nearest family is llama,'),
        ({"general.type": "novel"}, "not whole models"),
        ({".block_count": None}, "block_count is missing"),
        ({".block_count": 3}, "lacks the tensor"),
        ({".block_count": 1}, 'has the tensor "blk.1'),
        ({".attention.head_count": [4, 2]}, r"head_count must be .* not \[4, 2\]"),
        ({".attention.head_count_kv": 4}, "implies 256 rows"),
        ({".attention.value_length": 32}, "any value but 64"),
        ({".rope.dimension_count": 32}, "any value but 64"),
        ({".rope.scaling.type": "novel"}, "must be none, linear"),
        ({".rope.scaling.type": "longrope"}, "needs rope_factors_long.weight"),
        ({".rope.scaling.attn_factor": 1.5}, 'sets "rope.scaling.attn_factor" to 1.5'),
        ({".attention.causal": False}, 'sets "attention.causal" to false'),
        ({".pooling_type": 3}, "is an embedding model"),
        ({".logit_scale": 2.0}, 'sets "logit_scale"'),
        ({"prism.hadamard.version": 1}, 'sets "prism.hadamard.version"'),
        ({"tokenizer.ggml.eos_token_id": "2"}, "must be a token id"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused(tmp_path, metadata, message):
    path = write_gguf(tmp_path / "a.gguf", "Q4_0", metadata=metadata, intermediate_size=32)
    with pytest.raises(CorewiseError, match=message):
        logits(path)
