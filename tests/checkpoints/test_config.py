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
        ({"model_type": "mamba"}, '"mamba" is not supported.*: baichuan, bloom, .*, qwen3_moe'),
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
