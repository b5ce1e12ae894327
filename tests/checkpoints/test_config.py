import re

import pytest

from corewise import CorewiseError
from corewise._checkpoints import GenerationConfig, PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import FAMILIES

TRAINED = "original_max_position_embeddings"


def parse(**members):
    return PretrainedConfig.parse(ConfigReader({"model_type": "llama"} | members, "config.json"), FAMILIES)


def parse_generation(generation, config=None):
    return GenerationConfig.parse(
        ConfigReader(generation, "generation"), ConfigReader(config or {}, "config"), 100
    )


@pytest.mark.parametrize(
    ("members", "vocab_size", "max_positions"),
    [
        ({}, 32_000, 2048),
        ({"vocab_size": 49_152, "max_position_embeddings": 8192}, 49_152, 8192),
        ({"model_type": "gpt2"}, 50_257, 1024),
        ({"model_type": "gpt2", "n_positions": 77}, 50_257, 77),
        ({"model_type": "chatglm", "vocab_size": 5, "padded_vocab_size": 8, "seq_length": 77}, 8, 77),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, 262_208, 131_072),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 32_000, 4096),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 2048}}, 32_000, 8192),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 256}}, 32_000, 2048),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 32_000, 2048),
        ({"quantization_config": {"quant_method": "gptq"}}, 32_000, 2048),
    ],
)
def test_limits(members, vocab_size, max_positions):
    config = parse(**members)
    assert (config.vocab_size, config.max_positions) == (vocab_size, max_positions)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"model_type": "gemma4_assistant"}, "is an MTP or draft head"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "is an MTP or draft head"),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": ["llama"]}, "must be a string"),
        ({"model_type": "gpt2", "n_positions": 0}, "n_positions must be .* not 0"),
        (
            {"model_type": "gemma3", "text_config": {"vocab_size": 0}},
            "text_config: vocab_size must be .* not 0",
        ),
        ({"model_type": "chatglm", "quantization_bit": 4}, "already quantized"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "do not generate text"),
        ({"transformers_weights": "other.safetensors"}, "another file name"),
    ],
)
def test_refusals(members, message):
    with pytest.raises(CorewiseError, match=message):
        parse(**members)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("gemma3n", "gemma3"),
        ("qwen3_vl_moe", "qwen3_moe"),
        ("deepseek_v4", "deepseek_v3"),
        ("llama4_text", "llama"),
        ("Llama", "llama"),
        ("recurrent_gemma", None),
        ("phimoe", "phi3"),
        ("bert", None),
        ("", None),
        ("7" * 10_000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unsupported_architecture_gets_the_nearest_family(name, nearest):
    families = ["deepseek_v2", "deepseek_v3", "gemma", "gemma3", "llama", "phi3", "qwen3", "qwen3_moe"]
    with pytest.raises(CorewiseError, match=r"is not supported.*docs/models\.md") as caught:
        PretrainedConfig.parse(ConfigReader({"model_type": name}, "config.json"), families)
    assert re.findall(r"nearest family is (\w+)", str(caught.value)) == ([nearest] if nearest else [])
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    ("top", "text", "tied"),
    [(None, None, True), (None, False, False), (False, True, False), (True, False, True)],
)
def test_tying_may_be_stated_at_either_level(top, text, tied):
    config = parse(model_type="gemma3", tie_word_embeddings=top, text_config={"tie_word_embeddings": text})
    assert config.get("tie_word_embeddings") is tied


def test_end_tokens_in_text_config_and_suppressed_tokens():
    config = {"eos_token_id": 1, "text_config": {"eos_token_id": [1, 5]}}
    generation = parse_generation({"suppress_tokens": [8, 100]}, config)
    assert (generation.eos_token_ids, generation.suppress_tokens) == ({1, 5}, {8})


def test_end_tokens_are_the_union_of_both_files_within_the_vocabulary():
    generation = parse_generation({"eos_token_id": [0, 7, -1, 100]}, {"eos_token_id": 2})
    assert generation.eos_token_ids == {0, 2, 7}
    assert parse_generation({}).eos_token_ids == frozenset()


@pytest.mark.parametrize(
    ("members", "sampling"),
    [
        ({"max_length": 20, "top_k": None}, {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": True, "min_p": 0.1, "top_k": 20}, {"min_p": 0.1, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"top_k": 0, "repetition_penalty": 1.1}, {"top_k": 0, "repetition_penalty": 1.1}),
        ({"top_k": -1}, {"top_k": 0}),
    ],
)
def test_sampling(members, sampling):
    assert parse_generation(members).sampling == sampling


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", -1), ("top_p", 0), ("top_k", 1.5), ("eos_token_id", "</s>"), ("eos_token_id", [True])],
)
def test_bad_generation_values(key, value):
    with pytest.raises(CorewiseError, match=f"generation: {key} must be"):
        parse_generation({key: value})
