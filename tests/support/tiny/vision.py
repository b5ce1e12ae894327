"""The text models of the families that exist only with a tower. `support.vision` has them whole."""

from support.layouts import EXPERT_INNER, EXPERTS, HEAD_DIM, HIDDEN, LLAMA

MROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_SMOLVLM = {"text_config": LLAMA | {"model_type": "llama"}, "vision_config": _SIGLIP}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": HIDDEN}
_TOWER |= {"deepstack_visual_indexes": [0]}
_QWEN = LLAMA | {"rope_scaling": MROPE}
_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER + 16}

VARIANTS = {
    "idefics3": _SMOLVLM | {"model_type": "idefics3"},
    "smolvlm": _SMOLVLM | {"model_type": "smolvlm"},
    "qwen3_vl": {"model_type": "qwen3_vl", "text_config": _QWEN, "vision_config": _TOWER},
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN | _EXPERTS,
        "vision_config": _TOWER,
        "tie_word_embeddings": False,
    },
}


def decoder(t):
    config, is_qwen = t.config["text_config"], t.config["model_type"].startswith("qwen")
    prefix = "model.language_model" if is_qwen else "model.text_model"
    for name in (f"{prefix}.embed_tokens", "lm_head"):
        t.linear(name, HIDDEN, config["vocab_size"], gain=2.0)
    t.norms(f"{prefix}.norm")
    for layer in (f"{prefix}.layers.{index}" for index in range(config["num_hidden_layers"])):
        t.norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        t.separate_attention(f"{layer}.self_attn")
        if is_qwen:
            t.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=HEAD_DIM)
        if not (inner := config.get("moe_intermediate_size")):
            t.gated_mlp(f"{layer}.mlp")
            continue
        t.linear(f"{layer}.mlp.gate", HIDDEN, EXPERTS)
        t.normal(
            f"{layer}.mlp.experts.gate_up_proj", EXPERTS, HIDDEN, 2 * inner, deviation=0.16
        )  # inputs first
        t.normal(f"{layer}.mlp.experts.down_proj", EXPERTS, inner, HIDDEN, deviation=0.2)


LAYOUTS = dict.fromkeys(VARIANTS, decoder)
MISTAKES = []
CONVERTED = [("idefics3", "llama"), ("qwen3_vl", "qwen3vl"), ("qwen3_vl_moe", "qwen3vlmoe")]
ONE_RANK = []
