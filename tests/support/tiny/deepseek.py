"""DeepSeek V2 in the form of its Lite model, V3, and GLM-4.7-Flash with odd sizes."""

from support.layouts import EXPERT_INNER, EXPERTS, HEADS, HIDDEN, LAYERS, LLAMA
from support.tiny.mixtures import routed_experts

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_BASE = {key: value for key, value in LLAMA.items() if key != "head_dim"} | {"num_key_value_heads": HEADS}
_BASE |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
_BASE |= {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
_BASE |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 3, "topk_group": 2}
_BASE |= {"routed_scaling_factor": 1.5}
_V2 = _BASE | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "group_limited_greedy"}
_V2 |= {"topk_group": 1, "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_V3 = _BASE | {
    "model_type": "deepseek_v3",
    "q_lora_rank": 32,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
}
_V3 |= {"num_nextn_predict_layers": 1}
_ODD = {"kv_lora_rank": 37, "q_lora_rank": 21, "qk_nope_head_dim": 9, "qk_rope_head_dim": 6, "v_head_dim": 19}
_ODD |= {"num_attention_heads": 5, "num_key_value_heads": 5, "n_group": 1, "topk_group": 1}

VARIANTS = {
    "deepseek_v2": _V2,
    "deepseek_v3": _V3
    | {"rope_interleave": False, "attention_bias": True}
    | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "glm4_moe_lite": _V3 | _ODD | {"model_type": "glm4_moe_lite"},
}


def latent_attention(t, path):
    """The gains are small, since rounding errors pass through two matrices in a row."""
    config, bias = t.config, t.config.get("attention_bias", False)
    heads, rank, query_rank = config["num_attention_heads"], config["kv_lora_rank"], config["q_lora_rank"]
    nope, rope, value_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if query_rank:
        t.linear(f"{path}.q_a_proj", HIDDEN, query_rank, bias=bias)
        t.norms(f"{path}.q_a_layernorm", width=query_rank)
    query = f"{path}.{'q_b_proj' if query_rank else 'q_proj'}"
    t.linear(query, query_rank or HIDDEN, heads * (nope + rope), gain=1.0)
    t.linear(f"{path}.kv_a_proj_with_mqa", HIDDEN, rank + rope, bias=bias, gain=1.0)
    t.norms(f"{path}.kv_a_layernorm", width=rank)
    t.linear(f"{path}.kv_b_proj", rank, heads * (nope + value_dim), gain=0.5)
    t.linear(f"{path}.o_proj", heads * value_dim, HIDDEN, bias=bias)


def deepseek(t):
    """Since V3, the MTP head is one more layer, with a few tensors of its own."""
    is_v3, head = t.config["model_type"] != "deepseek_v2", f"model.layers.{LAYERS}"
    for index, layer in enumerate([*t.llama_layers(), *[head] * is_v3]):
        latent_attention(t, f"{layer}.self_attn")
        if index < t.config["first_k_dense_replace"]:
            t.gated_mlp(f"{layer}.mlp")
            continue
        routed_experts(t, f"{layer}.mlp", EXPERTS)
        t.gated_mlp(f"{layer}.mlp.shared_experts", inner=EXPERT_INNER)
        if is_v3:
            t.normal(f"{layer}.mlp.gate.e_score_correction_bias", EXPERTS, deviation=0.15)
    if is_v3:
        norms = ("input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm")
        t.norms(*(f"{head}.{name}" for name in norms))
        t.linear(f"{head}.eh_proj", 2 * HIDDEN, HIDDEN)
        t[f"{head}.embed_tokens.weight"] = t["model.embed_tokens.weight"].copy()
        t[f"{head}.shared_head.head.weight"] = t["lm_head.weight"].copy()


LAYOUTS = dict.fromkeys(VARIANTS, deepseek)
MISTAKES = [
    ("deepseek_v2", {"topk_method": "greedy"}),
    ("deepseek_v2", {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    ("deepseek_v3", {"rope_interleave": True}),
    ("deepseek_v3", {"rope_scaling": _YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}}),
    ("glm4_moe_lite", {"rope_interleave": False}),
]
CONVERTED = [("deepseek_v2", "deepseek2"), ("glm4_moe_lite", "deepseek2")]
ONE_RANK = []
WITH_MTP = ["deepseek_v3", "glm4_moe_lite"]
