"""Gemma 4 in the forms of E2B and the 26B, and two small unified ones."""

import numpy as np

from support.layouts import EXPERT_INNER, EXPERTS, HEADS, HIDDEN, LLAMA, VOCAB_SIZE, WINDOW

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
}
_BASE = {key: value for key, value in LLAMA.items() if key != "rope_theta"} | {"rope_parameters": _ROPES}
_BASE |= {"sliding_window": WINDOW, "layer_types": [_SLIDING, _FULL], "global_head_dim": 32}
_BASE |= {"num_kv_shared_layers": 0, "final_logit_softcapping": 8.0}
_EDGE = _BASE | {"model_type": "gemma4_text", "num_hidden_layers": 5, "num_kv_shared_layers": 2}
_EDGE |= {"layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL], "use_double_wide_mlp": True}
_EDGE |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB_SIZE}
_EDGE |= {"num_key_value_heads": 1, "head_dim": 10, "global_head_dim": 24}
_LARGE = _BASE | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_MIXTURE = _LARGE | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": True}
_MIXTURE |= {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": EXPERT_INNER}
_UNIFIED = _LARGE | {"model_type": "gemma4_unified_text"}

VARIANTS = {
    "gemma4": {"model_type": "gemma4", "text_config": _EDGE},
    "gemma4_text-moe": _MIXTURE,
    "gemma4_unified": {"model_type": "gemma4_unified", "text_config": _UNIFIED},
    "gemma4_unified_text": _UNIFIED | {"tie_word_embeddings": False},
}


def _attention(t, path, config, is_full):
    """As published, layers that share another's keys and values still have weights for them."""
    dim, k_is_v = (
        config["global_head_dim" if is_full else "head_dim"],
        is_full and "attention_k_eq_v" in config,
    )
    t.linear(f"{path}.q_proj", HIDDEN, HEADS * dim)
    for name in ("k_proj",) if k_is_v else ("k_proj", "v_proj"):
        t.linear(f"{path}.{name}", HIDDEN, dim * config[f"num{'_global' * k_is_v}_key_value_heads"])
    t.linear(f"{path}.o_proj", HEADS * dim, HIDDEN)
    t.norms(f"{path}.q_norm", f"{path}.k_norm", width=dim, around=0.6)


def _experts(t, layer):
    t.norms(
        f"{layer}.pre_feedforward_layernorm_2", *(f"{layer}.post_feedforward_layernorm_{i}" for i in (1, 2))
    )
    t.linear(f"{layer}.router.proj", HIDDEN, EXPERTS)
    t.normal(f"{layer}.router.scale", HIDDEN, deviation=8)
    t[f"{layer}.router.per_expert_scale"] = np.linspace(0.5, 1.5, EXPERTS, dtype=np.float32)
    t.normal(f"{layer}.experts.gate_up_proj", EXPERTS, 2 * EXPERT_INNER, HIDDEN, deviation=0.16)
    t.normal(f"{layer}.experts.down_proj", EXPERTS, HIDDEN, EXPERT_INNER, deviation=0.23)


def gemma4(t):
    config = t.config.get("text_config", t.config)
    prefix = "model" if config is t.config else "model.language_model"
    layers, width = config["num_hidden_layers"], config.get("hidden_size_per_layer_input")
    t.linear(f"{prefix}.embed_tokens", HIDDEN, config["vocab_size"], gain=2.0)
    if not config.get("tie_word_embeddings", True):
        t.linear("lm_head", HIDDEN, config["vocab_size"], gain=2.0)
    t.norms(f"{prefix}.norm")
    if width:
        t.normal(
            f"{prefix}.embed_tokens_per_layer.weight", config["vocab_size"], layers * width, deviation=0.3
        )
        t.linear(f"{prefix}.per_layer_model_projection", HIDDEN, layers * width)
        t.norms(f"{prefix}.per_layer_projection_norm", width=width)
    for index, kind in enumerate(config["layer_types"]):
        layer, shares_kv = f"{prefix}.layers.{index}", index >= layers - config["num_kv_shared_layers"]
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        t.norms(*(f"{layer}.{name}_layernorm" for name in norms))
        t[f"{layer}.layer_scalar"] = np.array([0.6 + 0.1 * index], np.float32)
        _attention(t, f"{layer}.self_attn", config, kind == _FULL)
        t.gated_mlp(f"{layer}.mlp", inner=config["intermediate_size"] * (1 + shares_kv))
        if config.get("enable_moe_block"):
            _experts(t, layer)
        if width:
            t.linear(f"{layer}.per_layer_input_gate", HIDDEN, width)
            t.linear(f"{layer}.per_layer_projection", width, HIDDEN)
            t.norms(f"{layer}.post_per_layer_input_norm")
    if config is not t.config:
        t.linear("model.embed_vision.embedding_projection", 16, HIDDEN)


def _with_share(share):
    return {"rope_parameters": _ROPES | {_FULL: _ROPES[_FULL] | {"partial_rotary_factor": share}}}


LAYOUTS = dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), gemma4)
MISTAKES = [
    ("gemma4", {"text_config": _EDGE | {"sliding_window": WINDOW + 1}}),
    ("gemma4", {"text_config": _EDGE | _with_share(0.34)}),
    ("gemma4_text-moe", {"final_logit_softcapping": 30.0}),
    ("gemma4_text-moe", {"top_k_experts": 3}),
]
CONVERTED = [
    ("gemma4", "gemma4"),
    ("gemma4", "gemma4", "--fuse-qkv"),
    ("gemma4_text-moe", "gemma4"),
    ("gemma4_unified", "gemma4", "--fuse-qkv"),
]
ONE_RANK = []
