from support.layouts import (
    EXPERT_INNER,
    EXPERTS,
    GATED_INNER,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    STANDARD,
    WINDOW,
)

_SHARED = STANDARD | {
    "num_key_value_heads": KV_HEADS,
    "norm_eps": 1e-4,
    "conv_L_cache": 3,
    "conv_bias": False,
}
_FIRST = _SHARED | {"model_type": "lfm2", "rope_theta": 1000.0, "full_attn_idxs": [1], "block_ff_dim": 100}
_FIRST |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.25, "block_multiple_of": 32}
_LISTED = _SHARED | {"intermediate_size": GATED_INNER, "layer_types": ["full_attention", "conv"]}
_LISTED |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
_ODD = _LISTED | {"model_type": "lfm2", "hidden_size": 40, "block_auto_adjust_ff_dim": False}
_ODD |= {"architectures": ["Lfm2ForCausalLM"]}
_MOE = _LISTED | {"model_type": "lfm2_moe", "num_dense_layers": 1, "moe_intermediate_size": EXPERT_INNER}
_MOE |= {"num_experts": EXPERTS, "num_experts_per_tok": 2}
_ROPES = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_LFM3 = _LISTED | {"model_type": "lfm3", "head_dim": HEAD_DIM, "conv_L_cache": 7, "num_hidden_layers": 3}
_LFM3 |= {"layer_types": ["full_attention", "conv", "sliding_attention"], "sliding_window": WINDOW}
_LFM3 |= {"rope_parameters": _ROPES}
_PLAIN = _LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def _multimodal(family, text, **vision):
    return {
        "model_type": family,
        "text_config": text,
        "vision_config": _VISION | vision,
        "projector_hidden_size": 16,
    }


VARIANTS = {
    "lfm2": _FIRST,
    "lfm2-biased": _FIRST | {"conv_bias": True},
    "lfm2_vl": _multimodal("lfm2_vl", _ODD),
    "lfm2_moe": _MOE,
    "lfm3": _LFM3,
    "lfm3_vl": _multimodal("lfm3_vl", _PLAIN, num_key_value_heads=1),
}


def _attention(t, path, config):
    hidden, bias = config["hidden_size"], config.get("attention_bias")
    dim, is_third = hidden // HEADS, config["model_type"] == "lfm3"
    for name, heads in (("q_proj", HEADS), ("k_proj", KV_HEADS), ("v_proj", KV_HEADS)):
        t.linear(f"{path}.{name}", hidden, heads * dim, bias=bias)
    t.linear(f"{path}.{'o_proj' if is_third else 'out_proj'}", hidden, hidden, bias=bias)
    t.norms(*(f"{path}.{of}_{'norm' if is_third else 'layernorm'}" for of in "qk"), width=dim)
    if config.get("use_attention_gate", is_third):
        t.linear(f"{path}.gate_proj", hidden, HEADS)


def _short_conv(t, path, config):
    hidden, bias = config["hidden_size"], config["conv_bias"]
    t.linear(f"{path}.in_proj", hidden, 3 * hidden, bias=bias, gain=1.0)
    t.normal(f"{path}.conv.weight", hidden, 1, config["conv_L_cache"])
    if bias:
        t.normal(f"{path}.conv.bias", hidden)
    t.linear(f"{path}.out_proj", hidden, hidden, bias=bias, gain=1.0)


def _feed_forward(t, path, config, index):
    if index < config.get("num_dense_layers", index + 1):
        for name in ("w1", "w3"):
            t.linear(f"{path}.{name}", config["hidden_size"], GATED_INNER)
        t.linear(f"{path}.w2", GATED_INNER, config["hidden_size"])
        return
    t.linear(f"{path}.gate", HIDDEN, EXPERTS)
    t.normal(f"{path}.expert_bias", EXPERTS, deviation=0.2)
    for expert in range(EXPERTS):
        t.gated_mlp(f"{path}.experts.{expert}", ("w1", "w3", "w2"), EXPERT_INNER)


def lfm(t):
    config = t.config.get("text_config", t.config)
    prefix, hidden = "model" if config is t.config else "model.language_model", config["hidden_size"]
    t.linear(f"{prefix}.embed_tokens", hidden, config["vocab_size"], gain=2.0)
    t.norms(f"{prefix}.embedding_norm", width=hidden)
    for index, kind in enumerate(config.get("layer_types", ["conv", "full_attention"])):
        layer = f"{prefix}.layers.{index}"
        t.norms(f"{layer}.operator_norm", f"{layer}.ffn_norm", width=hidden)
        if config.get("use_sandwich_norm", config["model_type"] == "lfm3"):
            t.norms(f"{layer}.post_operator_norm", f"{layer}.post_ffn_norm")
        if kind == "conv":
            _short_conv(t, f"{layer}.conv", config)
        else:
            _attention(t, f"{layer}.self_attn", config)
        _feed_forward(t, f"{layer}.feed_forward", config, index)
    if config is not t.config:
        t.normal("model.multi_modal_projector.linear_1.bias", 16)


LAYOUTS = {config["model_type"]: lfm for config in VARIANTS.values()}
_WHOLE = {"full_attention": _ROPES["full_attention"] | {"partial_rotary_factor": 1.0}}
MISTAKES = [
    ("lfm2", {"norm_eps": 1e-2}),
    ("lfm2", {"rope_theta": 1100}),
    ("lfm2_moe", {"norm_topk_prob": False}),
    ("lfm2_moe", {"routed_scaling_factor": 1.1}),
    ("lfm3", {"sliding_window": WINDOW + 1}),
    ("lfm3", {"rope_parameters": _ROPES | _WHOLE}),
]
CONVERTED = [
    ("lfm2", "lfm2"),
    ("lfm2_vl", "lfm2"),
    ("lfm2_moe", "lfm2moe"),
    ("lfm3", "lfm3"),
    ("lfm3_vl", "lfm3"),
]
ONE_RANK = list(VARIANTS)
