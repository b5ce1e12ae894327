import numpy as np

from support.layouts import HEAD_DIM, HEADS, HIDDEN, KV, LLAMA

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
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": HIDDEN}

VARIANTS = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": _TEXT,
        "vision_config": _VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_text-odd": _TEXT | _ODD,  # it ends in a recurrent layer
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
        layer = f"{prefix}.layers.{index}"
        t.norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", around=0.0)
        if is_recurrent(config, index):
            delta_net(t, f"{layer}.linear_attn", config)
        else:
            gated_attention(t, f"{layer}.self_attn")
        t.gated_mlp(f"{layer}.mlp")
    if "vision_config" in t.config:
        t.norms("model.visual.merger.norm", width=16)


LAYOUTS = {"qwen3_5": qwen3_5, "qwen3_5_text": qwen3_5}
MISTAKES = [
    ("qwen3_5_text-odd", {"linear_heads_tiled": True}),
    ("qwen3_5_text-odd", {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}}),
]
CONVERTED = []
ONE_RANK = list(VARIANTS)
