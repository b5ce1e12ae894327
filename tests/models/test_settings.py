"""What a family makes of config.json: defaults, spellings, refusals and absurd values."""

import math
from dataclasses import fields

import pytest

from corewise import CorewiseError
from corewise._checkpoints import PretrainedConfig, Rope
from corewise._checkpoints.rope import LinearScaling
from corewise._checks import ConfigReader
from corewise._models.families import FAMILIES
from corewise._models.graph import ops
from support.families import VARIANTS


def nodes(members):
    config = PretrainedConfig.parse(ConfigReader(members, "config.json"), FAMILIES)
    return ops.nodes_of(FAMILIES[config.family].forward(config))


def meaning(members):
    """The recorded operations, in a form that compares by value."""
    recorded = nodes(members)
    numbers = {node: number for number, node in enumerate(recorded)}

    def plain(value):
        if isinstance(value, tuple) and any(isinstance(each, ops.Tensor) for each in value):
            return tuple(map(plain, value))
        return numbers[value] if isinstance(value, ops.Tensor) else value

    return [
        (type(node), *(plain(getattr(node, each.name)) for each in fields(node)[1:])) for node in recorded
    ]


def attentions(name, **changes):
    return [node for node in nodes(VARIANTS[name] | changes) if isinstance(node, ops.Attention)]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"mlp_bias": "false"}, "must be true or false"),
        ("llama", {"num_key_value_heads": 3}, "divisor of the 4"),
        ("llama", {"hidden_size": 101, "head_dim": None}, "4 heads do not divide 101"),
        ("llama", {"head_dim": 3}, "head_dim must be even for RoPE, not 3"),
        ("llama", {"hidden_act": "relu2"}, "'relu2' is not supported.*silu"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"rope_interleaved": True}, "interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "only part of a head"),
        ("llama", {"sliding_window": 64}, "sliding_window is 64"),
        ("llama", {"attention_chunk_size": 64}, "attention_chunk_size is 64"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "windows in this family"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 8}}}, "layers that differ"),
        ("llama", {"intermediate_size": 2**20, "num_hidden_layers": 1000}, "num_hidden_layers .* 1 to 15"),
        ("qwen2", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "other than full or sliding"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual chunk"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "from 1 to 6"),
        ("qwen3_moe", {"num_experts": 1000, "num_hidden_layers": 1000}, "num_experts must be .* not 1000"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "soft cap"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 500}}, "a table for sliding_attention"),
        ("phi3", {"partial_rotary_factor": 0.5}, "a list of 4 numbers"),
        ("gpt_neox", {"rotary_pct": 0.2}, "rotates 3 channels"),
        ("gpt_neox", {"rotary_emb_base": 0}, "rotary_emb_base must be .* not 0"),
        ("gptj", {"rotary_dim": 32}, "rotary_dim must be .* not 32"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gpt2", {"n_positions": 2**30}, "n_positions must be"),
        ("gpt2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "table of positions"),
        ("opt", {"layer_norm_elementwise_affine": False}, "without gains"),
        ("falcon-40b", {"parallel_attn": False}, "parallel_attn is false"),
        ("mpt", {"attn_config": {"alibi": False}}, "attn_config: alibi is false"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm is true"),
        ("mpt", {"attn_config": {"attn_type": "multiquery_attention"}}, "attn_type is"),
        ("mpt", {"ffn_config": {"ffn_act_fn": {"name": "silu"}}}, "ffn_act_fn is"),
        ("mpt", {"logit_scale": "inv_sqrt_d_model"}, "logit_scale is"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type is"),
        ("chatglm", {"position_encoding_2d": True}, "the first ChatGLM"),
        ("chatglm", {"pre_seq_len": 128}, "tuned prefix"),
        ("chatglm", {"apply_residual_connection_post_layernorm": True}, "normed residuals"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
    ],
)
def test_refusals(name, changes, message):
    with pytest.raises(CorewiseError, match=message):
        nodes(VARIANTS[name] | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"sliding_window": 512}),
        ("llama", {"sliding_window": 64, "use_sliding_window": False}),
        ("llama", {"layer_types": ["full_attention"] * 2, "head_dim": None, "hidden_act": "swish"}),
        ("llama", {"quantization_config": None, "rope_scaling": None, "rope_interleaved": False}),
        ("llama", {"pretraining_tp": 4, "attention_dropout": 0.1, "dtype": "bfloat16"}),
        ("qwen2", {"use_sliding_window": None, "max_window_layers": 0}),
        ("gpt2", {"n_embd": None, "hidden_size": 64, "n_inner": None, "reorder_and_upcast_attn": True}),
        ("gpt_neox", {"rotary_pct": None, "rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("bloom", {"hidden_act": "gelu"}),
        ("mpt", {"learned_pos_emb": True, "attn_config": {"attn_impl": "triton", "clip_qkv": None}}),
    ],
)
def test_settings_that_change_nothing(name, changes):
    assert meaning(VARIANTS[name] | changes) == meaning(VARIANTS[name])


def test_a_null_is_not_the_default():
    mistral = {"model_type": "mistral", "num_hidden_layers": 1}
    windows = [
        node.window
        for members in (mistral, mistral | {"sliding_window": None})
        for node in nodes(members)
        if isinstance(node, ops.Attention)
    ]
    assert windows == [4096, None]


def test_a_sliding_layer_keeps_its_own_rope_when_the_context_is_within_its_window():
    local, full = attentions("gemma3_text", sliding_window=512)
    assert (local.window, local.rope, full.rope) == (None, Rope(100.0), Rope(1000.0, LinearScaling(8.0)))


def test_chatglm2_stretches_positions_where_chatglm3_raises_theta():
    second, third = (
        attentions("chatglm", padded_vocab_size=65_024, rope_ratio=ratio)[0] for ratio in (16, 50)
    )
    assert (second.rope, third.rope) == (Rope(1e4, LinearScaling(16.0)), Rope(5e5))


def test_baichuan_13b_has_alibi_with_slopes_in_between_for_heads_past_32():
    sizes = {"hidden_size": 5120, "num_attention_heads": 40, "max_position_embeddings": 4096}
    layer = attentions("baichuan-alibi", **sizes)[0]
    steps = [*range(2, 65, 2), 1, 3, 5, 7, 9, 11, 13, 15]
    assert (layer.rope, layer.slopes) == (None, tuple(2 ** (-step / 8) for step in steps))
    assert attentions("baichuan-alibi", hidden_size=4096)[0].slopes is None


ABSURD = (True, "8", [8], {"a": 8}, 0, -8, 8.5, 10**30, float("nan"), float("inf"))


@pytest.mark.parametrize(
    "key",
    [
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"),
    ],
)
def test_sizes_are_checked(key):
    for value in ABSURD:
        with pytest.raises(CorewiseError, match=rf"config\.json: {key} (is missing, and )?must be"):
            nodes(VARIANTS["llama"] | {key: value})


@pytest.mark.parametrize("name", VARIANTS)
def test_any_value_of_any_setting_gives_a_model_or_a_refusal(name):
    """The tiny model's own values must give a model, and some others another. Malformed ones never do."""
    whole, accepted = VARIANTS[name], []
    own, config = meaning(whole), whole.get("text_config", whole)
    for key in {*config, *FAMILIES[whole["model_type"]].defaults}:
        for value in (*ABSURD, None, 1):
            changed = config | {key: value}
            found = meaning_or_refusal(changed if config is whole else whole | {"text_config": changed})
            if isinstance(found, str):
                assert "config.json" in found
            elif found != own:
                accepted.append((key, value))
    assert accepted
    for key, value in accepted:
        if (whole["model_type"], key) == ("baichuan", "max_position_embeddings"):
            continue  # any value there means RoPE
        if isinstance(value, int | float):
            assert math.isfinite(value), key
        else:
            assert value is None or type(value) is type(config.get(key)), (key, value)


def meaning_or_refusal(members):
    try:
        return meaning(members)
    except CorewiseError as error:
        return str(error)


_IN_TRANSFORMERS = sorted(set(FAMILIES) - {"baichuan", "chatglm"})
_INCOMPLETE_DEFAULTS = {"qwen4_exp", "qwen4_exp_text", "deepseek_v2", "glm4_moe"}
"""Their defaults lack an indexer or a top k, or have heads that do not divide the width."""


@pytest.mark.reference
@pytest.mark.parametrize("family", sorted(set(_IN_TRANSFORMERS) - _INCOMPLETE_DEFAULTS))
def test_our_defaults_are_those_of_transformers(family):
    from transformers import AutoConfig

    text = getattr(AutoConfig.for_model(family), "text_config", None)  # which every saved config has
    given = {"text_config": {"model_type": text.model_type}} if text else {}
    assert meaning({"model_type": family, **given}) == meaning(
        AutoConfig.for_model(family, **given).to_dict()
    )


@pytest.mark.reference
@pytest.mark.parametrize(
    "name", [name for name in VARIANTS if VARIANTS[name]["model_type"] in _IN_TRANSFORMERS]
)
def test_a_config_means_the_same_once_transformers_has_saved_it(variant, name):
    from transformers import AutoConfig

    assert meaning(AutoConfig.from_pretrained(variant(name)).to_diff_dict()) == meaning(VARIANTS[name])


@pytest.mark.reference
@pytest.mark.parametrize("heads", [1, 6, 16, 40, 112])
def test_alibi_slopes(heads):
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor
    from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

    bloom = attentions("bloom", n_embed=heads, num_attention_heads=heads)[0]
    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert bloom.slopes == pytest.approx(theirs.tolist(), rel=1e-5)
    mpt = attentions("mpt", d_model=heads, n_heads=heads, attn_config={"alibi_bias_max": 16})[0]
    assert mpt.slopes == pytest.approx((-build_mpt_alibi_tensor(heads, 2, 16)[:, 0, 0]).tolist(), rel=1e-5)
