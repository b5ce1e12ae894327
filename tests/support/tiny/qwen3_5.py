import numpy as np

from support.layouts import EXPERT_INNER, EXPERTS, HEAD_DIM, HEADS, HIDDEN, KV, LLAMA

_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
_ROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID = (
    {key: value for key, value in LLAMA.items() if key != "rope_theta"} | _LINEAR | {"rope_parameters": _ROPE}
)
_TEXT = HYBRID | {"model_type": "qwen3_5_text", "full_attention_interval": 2}
_ODD = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
_ODD |= {"linear_key_head_dim": 11, "linear_value_head_dim": 37, "num_hidden_layers": 3}
_ODD |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
_EXPERTS |= {"shared_expert_intermediate_size": EXPERT_INNER}
_MOE = _TEXT | _EXPERTS | {"model_type": "qwen3_5_moe_text"}
_MTP = {"mtp_num_hidden_layers": 1}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": HIDDEN}

VARIANTS = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": _TEXT | _MTP,
        "vision_config": _VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_text-odd": _TEXT | _ODD,  # it ends in a recurrent layer
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": _MOE | _MTP, "vision_config": _VISION},
    "qwen3_5_moe_text": _MOE,
    "qwen3_next": _MOE | {"model_type": "qwen3_next"},
}


def gated_attention(t, path):
    for name, outputs in (
        ("q_proj", 2 * HEADS * HEAD_DIM),
        ("k_proj", KV),
        ("v_proj", KV),
        ("o_proj", HIDDEN),
    ):
        t.linear(f"{path}.{name}", HIDDEN, outputs)
    t.norms(f"{path}.q_norm", f"{path}.k_norm", width=HEAD_DIM, around=0.0)


def delta_net(t, path, config, *, fused=False):
    """Its heads forget at very different rates, and the slowest remember the whole text."""
    heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim
    separate = {"qkv": qkv, "z": heads * dim, "a": heads, "b": heads}
    for name, outputs in ({"qkvz": qkv + heads * dim, "ba": 2 * heads} if fused else separate).items():
        t.linear(f"{path}.in_proj_{name}", HIDDEN, outputs)
    t.normal(f"{path}.conv1d.weight", qkv, 1, config["linear_conv_kernel_dim"])
    t.normal(f"{path}.dt_bias", heads)
    t[f"{path}.A_log"] = np.linspace(-6, 1, heads, dtype=np.float32)
    t.norms(f"{path}.norm", width=dim)
    t.linear(f"{path}.out_proj", heads * dim, HIDDEN)


def is_recurrent(config, index):
    if "layer_types" in config:
        return config["layer_types"][index] == "linear_attention"
    return (index + 1) % config["full_attention_interval"] > 0


def qwen3_5(t):
    config, prefix = (
        t.config.get("text_config", t.config),
        "model.language_model" if "text_config" in t.config else "model",
    )
    t.linear(f"{prefix}.embed_tokens", HIDDEN, config["vocab_size"], gain=2.0)
    if not t.config.get("tie_word_embeddings"):
        t.linear("lm_head", HIDDEN, config["vocab_size"], gain=2.0)
    t.norms(f"{prefix}.norm", around=0.0)
    for index in range(config["num_hidden_layers"]):
        _layer(t, f"{prefix}.layers.{index}", config, recurrent=is_recurrent(config, index))
    if "vision_config" in t.config:
        t.norms("model.visual.merger.norm", width=16)
    if "mtp_num_hidden_layers" in config or config["model_type"] == "qwen3_next":
        t.norms("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", around=0.0)
        t.linear("mtp.fc", 2 * HIDDEN, HIDDEN)
        _layer(t, "mtp.layers.0", config, recurrent=False)


def _layer(t, layer, config, *, recurrent):
    t.norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", around=0.0)
    if recurrent:
        delta_net(t, f"{layer}.linear_attn", config, fused=config["model_type"] == "qwen3_next")
    else:
        gated_attention(t, f"{layer}.self_attn")
    if "num_experts" in config:
        shared_experts(t, f"{layer}.mlp", fused="text_config" in t.config)
    else:
        t.gated_mlp(f"{layer}.mlp")


def shared_experts(t, path, *, fused):
    t.linear(f"{path}.gate", HIDDEN, EXPERTS)
    t.linear(f"{path}.shared_expert_gate", HIDDEN, 1)
    t.gated_mlp(f"{path}.shared_expert", inner=EXPERT_INNER)
    if fused:
        t.normal(f"{path}.experts.gate_up_proj", EXPERTS, 2 * EXPERT_INNER, HIDDEN, deviation=0.16)
        t.normal(f"{path}.experts.down_proj", EXPERTS, HIDDEN, EXPERT_INNER, deviation=0.2)
    for index in range(0 if fused else EXPERTS):
        t.gated_mlp(f"{path}.experts.{index}", inner=EXPERT_INNER)


LAYOUTS = {config["model_type"]: qwen3_5 for config in VARIANTS.values()}
MISTAKES = [
    ("qwen3_5_text-odd", {"linear_heads_tiled": True}),
    ("qwen3_5_text-odd", {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}}),
]
CONVERTED = [
    ("qwen3_5", "qwen35"),
    ("qwen3_5_text-odd", "qwen35", "--no-mtp", "--fuse-qkv"),
    ("qwen3_5_moe", "qwen35moe"),
    ("qwen3_5_moe_text", "qwen35moe", "--no-mtp", "--fuse-gate-up-exps"),
    ("qwen3_next", "qwen3next"),
]
WITH_MTP = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
ONE_RANK = list(VARIANTS)
