"""Mamba-2 and its hybrids."""

import math

import numpy as np

from support.layouts import (
    EXPERT_INNER,
    EXPERTS,
    GATED_INNER,
    HEAD_DIM,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    LLAMA,
    STANDARD,
    TOKEN_IDS,
)

_MAMBA = TOKEN_IDS | {"model_type": "mamba2", "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
_MAMBA |= {"num_heads": 4, "head_dim": 32, "expand": 2, "n_groups": 2, "state_size": 16, "conv_kernel": 4}
_MAMBA |= {"layer_norm_epsilon": 1e-4, "time_step_limit": [0.0, math.inf], "norm_before_gate": True}
_ODD_MAMBA = {"num_heads": 16, "head_dim": 12, "expand": 3, "n_groups": 8, "state_size": 11, "conv_kernel": 3}
_ODD_MAMBA |= {
    "use_bias": True,
    "use_conv_bias": False,
    "time_step_limit": [0.3, 1.2],
    "tie_word_embeddings": True,
}

_GRANITE = LLAMA | {"model_type": "granitemoehybrid", "tie_word_embeddings": True}
_GRANITE |= {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GRANITE |= {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_expand": 2, "mamba_n_groups": 1}
_GRANITE |= {"mamba_d_state": 16, "mamba_d_conv": 4, "position_embedding_type": "nope"}
_GRANITE |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": GATED_INNER}
_GRANITE_EXPERTS = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": EXPERT_INNER}

_NEMOTRON = STANDARD | {"model_type": "nemotron_h", "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
_NEMOTRON |= {"num_hidden_layers": 4, "intermediate_size": GATED_INNER, "layer_norm_epsilon": 1e-4}
_NEMOTRON |= {
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
}
_NEMOTRON_EXPERTS = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1}
_NEMOTRON_EXPERTS |= {
    "moe_intermediate_size": EXPERT_INNER,
    "moe_shared_expert_intermediate_size": GATED_INNER,
}
_NEMOTRON_EXPERTS |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
_LATENT = {"layers_block_type": ["mamba", "attention", "moe", "mamba"], "moe_latent_size": 24}
_LATENT |= {"mamba_num_heads": 16, "mamba_head_dim": 12, "n_groups": 8, "num_nextn_predict_layers": 1}

VARIANTS = {
    "mamba2": _MAMBA,
    "mamba2-odd": _MAMBA | _ODD_MAMBA,
    "granitemoehybrid": _GRANITE | _GRANITE_EXPERTS | {"layer_types": ["mamba", "attention"]},
    "granitemoehybrid-dense": _GRANITE | {"layer_types": ["attention", "mamba"]},
    "granitemoehybrid-attention": _GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    "nemotron_h-moe": _NEMOTRON | _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*E"},
    "nemotron_h-latent": _NEMOTRON | _NEMOTRON_EXPERTS | _LATENT,
}


def _mixer(t, path, heads, dim, groups, state, taps):
    """Its heads forget at very different rates, and the slowest remember the whole text."""
    inner, bias = heads * dim, t.config.get("use_bias")
    channels = inner + 2 * groups * state
    t.linear(f"{path}.in_proj", HIDDEN, inner + channels + heads, bias=bias)
    t.normal(f"{path}.conv1d.weight", channels, 1, taps)
    if t.config.get("use_conv_bias", True):
        t.normal(f"{path}.conv1d.bias", channels)
    t.normal(f"{path}.dt_bias", heads)
    t.normal(f"{path}.D", heads, deviation=2.0)
    t[f"{path}.A_log"] = np.linspace(-6, 1, heads, dtype=np.float32)
    t.norms(f"{path}.norm", width=inner)
    t.linear(f"{path}.out_proj", inner, HIDDEN, bias=bias)


def _backbone(t):
    t.vocabulary("backbone.embeddings", "lm_head", tied=False)
    t.norms("backbone.norm_f")
    for index in range(t.config["num_hidden_layers"]):
        t.norms(f"backbone.layers.{index}.norm")
        yield f"backbone.layers.{index}.mixer"


def mamba2(t):
    sizes = [t.config[key] for key in ("num_heads", "head_dim", "n_groups", "state_size", "conv_kernel")]
    for path in _backbone(t):
        _mixer(t, path, *sizes)


def granite_hybrid(t):
    for layer, kind in zip(t.llama_layers(), t.config["layer_types"], strict=True):
        if kind == "mamba":
            _mixer(t, f"{layer}.mamba", 4, 32, 1, 16, 4)
        else:
            t.separate_attention(f"{layer}.self_attn")
        t.mlp(f"{layer}.shared_mlp.input_linear", f"{layer}.shared_mlp.output_linear", gated=True)
        if t.config["num_local_experts"]:
            moe = f"{layer}.block_sparse_moe"
            t.linear(f"{moe}.router.layer", HIDDEN, EXPERTS)
            t.normal(f"{moe}.input_linear.weight", EXPERTS, 2 * EXPERT_INNER, HIDDEN, deviation=0.16)
            t.normal(f"{moe}.output_linear.weight", EXPERTS, HIDDEN, EXPERT_INNER, deviation=0.23)


def _ungated_mlp(t, path, width=HIDDEN, inner=GATED_INNER):
    t.linear(f"{path}.up_proj", width, inner, gain=0.8)
    t.linear(f"{path}.down_proj", inner, width)


def _nemotron_experts(t, path):
    t.linear(f"{path}.gate", HIDDEN, EXPERTS)
    t.normal(f"{path}.gate.e_score_correction_bias", EXPERTS, deviation=0.2)
    _ungated_mlp(t, f"{path}.shared_experts")
    if latent := t.config.get("moe_latent_size"):
        t.linear(f"{path}.fc1_latent_proj", HIDDEN, latent, gain=1.0)
        t.linear(f"{path}.fc2_latent_proj", latent, HIDDEN, gain=1.0)
    for expert in range(EXPERTS):
        _ungated_mlp(t, f"{path}.experts.{expert}", latent or HIDDEN, EXPERT_INNER)


def nemotron_h(t):
    keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    kinds = t.config.get("layers_block_type") or t.config["hybrid_override_pattern"]
    for path, kind in zip(_backbone(t), kinds, strict=True):
        match kind:
            case "M" | "mamba":
                _mixer(t, path, *(t.config[key] for key in keys))
            case "*" | "attention":
                t.separate_attention(path)
            case "E" | "moe":
                _nemotron_experts(t, path)
            case "-":
                _ungated_mlp(t, path)
    if t.config.get("num_nextn_predict_layers"):
        t.norms(*(f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "norm")))
        t.linear("mtp.layers.0.eh_proj", 2 * HIDDEN, HIDDEN)
        t.separate_attention("mtp.layers.0.mixer")
        t.norms("mtp.layers.1.norm", "mtp.layers.1.final_layernorm")
        _nemotron_experts(t, "mtp.layers.1.mixer")


LAYOUTS = {"mamba2": mamba2, "granitemoehybrid": granite_hybrid, "nemotron_h": nemotron_h}
MISTAKES = [
    ("mamba2", {"layer_norm_epsilon": 1e-2}),
    ("mamba2-odd", {"time_step_limit": [0.0, 1.2]}),
    ("mamba2-odd", {"time_step_limit": [0.3, math.inf]}),
    ("granitemoehybrid", {"position_embedding_type": "rope"}),
    ("granitemoehybrid-dense", {"residual_multiplier": 0.62}),
    ("granitemoehybrid-attention", {"position_embedding_type": "nope"}),
    ("nemotron_h", {"mlp_hidden_act": "relu"}),
    ("nemotron_h-moe", {"routed_scaling_factor": 2.6}),
    ("nemotron_h-latent", {"norm_topk_prob": False}),
]
CONVERTED = [
    ("mamba2", "mamba2"),
    ("granitemoehybrid", "granitehybrid"),
    ("granitemoehybrid-dense", "granitehybrid"),
    ("granitemoehybrid-attention", "granite"),
    ("nemotron_h", "nemotron_h", "--raw-config"),
    ("nemotron_h-moe", "nemotron_h_moe"),
    ("nemotron_h-latent", "nemotron_h_moe"),
]
WITH_MTP = ["nemotron_h-latent"]
ONE_RANK = [name for name in VARIANTS if name != "granitemoehybrid-attention"]
