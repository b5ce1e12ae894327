"""Qwen2-MoE, GLM-4.5 and Granite."""

from support.layouts import EXPERT_INNER, EXPERTS, GATED_INNER, HEAD_DIM, HIDDEN, LAYERS, LLAMA, WINDOW

_TOP_2 = LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
_QWEN = _TOP_2 | {"model_type": "qwen2_moe", "num_experts": EXPERTS}
_QWEN |= {"shared_expert_intermediate_size": GATED_INNER}
_GLM = _TOP_2 | {"model_type": "glm4_moe", "n_routed_experts": EXPERTS, "attention_bias": True}
_GLM |= {"num_nextn_predict_layers": 1, "first_k_dense_replace": 1, "n_shared_experts": 1}
_GLM |= {"norm_topk_prob": True}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
_MULTIPLIERS |= {"attention_multiplier": 0.15, "logits_scaling": 1.5}
_GRANITE_MOE = LLAMA | _MULTIPLIERS | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_GRANITE_MOE |= {"intermediate_size": EXPERT_INNER}

VARIANTS = {
    "qwen2_moe": _QWEN,
    "qwen2_moe-odd": _QWEN
    | {"moe_intermediate_size": 44, "shared_expert_intermediate_size": 57, "norm_topk_prob": True}
    | {"decoder_sparse_step": 2, "qkv_bias": False, "use_sliding_window": True, "sliding_window": WINDOW},
    "glm4_moe": _GLM,
    "glm4_moe-grouped": _GLM
    | {"n_routed_experts": 21, "n_group": 7, "topk_group": 2, "num_experts_per_tok": 3, "use_qk_norm": True}
    | {
        "routed_scaling_factor": 0.7,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
        "n_shared_experts": 3,
    },
    "granite": LLAMA | _MULTIPLIERS | {"model_type": "granite", "tie_word_embeddings": True},
    "granitemoe": _GRANITE_MOE | {"model_type": "granitemoe"},
    "granitemoeshared": _GRANITE_MOE | {"model_type": "granitemoeshared", "shared_intermediate_size": 57},
}


def routed_experts(t, path, count):
    t.linear(f"{path}.gate", HIDDEN, count)
    for expert in range(count):
        t.gated_mlp(f"{path}.experts.{expert}", inner=t.config["moe_intermediate_size"])


def qwen2_moe(t):
    for index, layer in enumerate(t.llama_layers()):
        t.separate_attention(f"{layer}.self_attn", bias=t.config.get("qkv_bias", True))
        if (index + 1) % t.config.get("decoder_sparse_step", 1):
            t.gated_mlp(f"{layer}.mlp")
            continue
        routed_experts(t, f"{layer}.mlp", t.config["num_experts"])
        t.gated_mlp(f"{layer}.mlp.shared_expert", inner=t.config["shared_expert_intermediate_size"])
        t.linear(f"{layer}.mlp.shared_expert_gate", HIDDEN, 1)


def glm4_moe(t):
    """The MTP head is one more layer, with a few tensors of its own."""
    config, head = t.config, f"model.layers.{LAYERS}"
    for index, layer in enumerate([*t.llama_layers(), head]):
        t.separate_attention(f"{layer}.self_attn", bias=True)
        if config.get("use_qk_norm"):
            t.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=HEAD_DIM)
        if index < config["first_k_dense_replace"]:
            t.gated_mlp(f"{layer}.mlp")
            continue
        routed_experts(t, f"{layer}.mlp", config["n_routed_experts"])
        t.normal(f"{layer}.mlp.gate.e_score_correction_bias", config["n_routed_experts"], deviation=0.15)
        t.gated_mlp(f"{layer}.mlp.shared_experts", inner=config["n_shared_experts"] * EXPERT_INNER)
    norms = ("input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm")
    t.norms(*(f"{head}.{name}" for name in norms))
    t.linear(f"{head}.eh_proj", 2 * HIDDEN, HIDDEN)
    t[f"{head}.embed_tokens.weight"] = t["model.embed_tokens.weight"].copy()
    t[f"{head}.shared_head.head.weight"] = t["lm_head.weight"].copy()


def granite(t):
    for layer in t.llama_layers():
        t.separate_attention(f"{layer}.self_attn")
        if t.config["model_type"] == "granite":
            t.gated_mlp(f"{layer}.mlp")
            continue
        moe = f"{layer}.block_sparse_moe"
        t.linear(f"{moe}.router.layer", HIDDEN, EXPERTS)
        t.normal(f"{moe}.input_linear.weight", EXPERTS, 2 * EXPERT_INNER, HIDDEN, deviation=0.16)
        t.normal(f"{moe}.output_linear.weight", EXPERTS, HIDDEN, EXPERT_INNER, deviation=0.23)
        if shared := t.config.get("shared_intermediate_size"):
            t.linear(f"{layer}.shared_mlp.input_linear", HIDDEN, 2 * shared)
            t.linear(f"{layer}.shared_mlp.output_linear", shared, HIDDEN)


LAYOUTS = {"qwen2_moe": qwen2_moe, "glm4_moe": glm4_moe}
LAYOUTS |= dict.fromkeys(("granite", "granitemoe", "granitemoeshared"), granite)
MISTAKES = [
    ("qwen2_moe", {"norm_topk_prob": True}),
    ("qwen2_moe-odd", {"use_sliding_window": False}),
    ("glm4_moe", {"partial_rotary_factor": 1.0}),
    ("glm4_moe-grouped", {"topk_group": 7}),
    ("glm4_moe-grouped", {"routed_scaling_factor": 1.0}),
    *(("granitemoe", {key: 1.0}) for key in _MULTIPLIERS),
]
CONVERTED = [
    ("qwen2_moe", "qwen2moe"),
    ("glm4_moe", "glm4moe"),
    ("glm4_moe-grouped", "glm4moe"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("granitemoeshared", "granitemoe"),
]
ONE_RANK = []
WITH_MTP = ["glm4_moe"]
