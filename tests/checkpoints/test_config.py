import pytest

from corewise import CorewiseError
from corewise._checkpoints import Config, GenerationConfig, Rope
from corewise._checkpoints.fields import Fields

# Each field of Config: its name in config.json, transformers' default, and some other value.
FIELDS = {
    "vocab_size": ("vocab_size", 32_000, 49_152),
    "hidden_size": ("hidden_size", 4096, 576),
    "intermediate_size": ("intermediate_size", 11_008, 1536),
    "num_layers": ("num_hidden_layers", 32, 30),
    "num_heads": ("num_attention_heads", 32, 9),
    "num_kv_heads": ("num_key_value_heads", 32, 3),
    "head_dim": ("head_dim", 128, 80),
    "max_positions": ("max_position_embeddings", 2048, 8192),
    "norm_eps": ("rms_norm_eps", 1e-6, 1e-5),
    "activation": ("hidden_act", "silu", "gelu"),
    "attention_bias": ("attention_bias", False, True),
    "mlp_bias": ("mlp_bias", False, True),
    "tied_embeddings": ("tie_word_embeddings", False, True),
}


def parse(**members):
    return Config.parse(Fields({"model_type": "llama"} | members, "config.json"), {"mistral", "llama"})


def parse_generation(generation, config=None):
    return GenerationConfig.parse(Fields(generation, "generation"), Fields(config or {}, "config"), 100)


def test_defaults():
    defaults = {field: default for field, (_, default, _) in FIELDS.items()}
    assert parse() == Config(family="llama", rope=Rope(10_000.0), **defaults)


def test_every_field_is_read():
    config = parse(rope_theta=100_000, **{key: value for key, _, value in FIELDS.values()})
    values = {field: value for field, (_, _, value) in FIELDS.items()}
    assert config == Config(family="llama", rope=Rope(100_000.0), **values)


def test_null_head_counts_are_derived():
    config = parse(hidden_size=576, num_attention_heads=9, num_key_value_heads=None, head_dim=None)
    assert (config.num_kv_heads, config.head_dim) == (9, 64)


@pytest.mark.parametrize("key", [key for key, default, _ in FIELDS.values() if type(default) in (int, float)])
@pytest.mark.parametrize("value", [True, "8", [8], 0, -8, 8.5, 10**30, float("nan"), float("inf")])
def test_numbers_are_checked(key, value):
    with pytest.raises(CorewiseError, match=rf"config\.json: {key} is .*, but must be"):
        parse(**{key: value})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"model_type": "gpt2"}, '"gpt2" is not supported.*: llama, mistral'),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": ["llama"]}, "must be a string"),
        ({"mlp_bias": "false"}, "must be true or false"),
        ({"num_key_value_heads": 5}, "divisor of the 32"),
        ({"hidden_size": 100}, "32 heads do not divide 100"),
        ({"hidden_size": 96}, "head_dim is 3, but must be even"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "do not generate text"),
        ({"transformers_weights": "other.safetensors"}, "another file name"),
        ({"is_causal": False}, "bidirectional"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"sliding_window": 512}, "sliding_window is 512"),
        ({"attention_chunk_size": 512}, "attention_chunk_size is 512"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "other than full attention"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "layers that differ"),
    ],
)
def test_refusals(members, message):
    with pytest.raises(CorewiseError, match=message):
        parse(**members)


@pytest.mark.parametrize(
    "members",
    [
        {"sliding_window": 2048},
        {"sliding_window": 512, "use_sliding_window": False},
        {"layer_types": ["full_attention"] * 32},
        {"quantization_config": None, "rope_scaling": None, "rope_interleaved": False},
        {"pretraining_tp": 4, "attention_dropout": 0.1, "dtype": "bfloat16"},
    ],
)
def test_settings_that_change_nothing_are_accepted(members):
    assert parse(**members) == parse()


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
    with pytest.raises(CorewiseError, match=f"generation: {key} is"):
        parse_generation({key: value})


@pytest.mark.reference
def test_transformers_writes_the_defaults_that_we_assume():
    from transformers import LlamaConfig

    assert parse(**LlamaConfig().to_dict()) == parse()
