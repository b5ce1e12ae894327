"""Gemma."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures.common import (
    LAYER,
    LLAMA,
    base_mapping,
    expert_counts,
    less_one,
    like_llama,
    under,
)
from corewise._checkpoints.gguf.architectures.experts import expert_names
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_WITH_POST_NORMS = LLAMA | under(LAYER, post_attention_norm="post_attention_layernorm")
_WITH_POST_NORMS |= under(
    LAYER, ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
)


def gemma(
    hparams: GgufHparams, family: str = "gemma", names: Mapping[str, str] = LLAMA, **config: Any
) -> HfMapping:
    return replace(like_llama(hparams, family, names, **config), transforms=less_one(names))


def _gemma2_or_3(hparams: GgufHparams, family: str, layers_of_27b: int, **config: Any) -> HfMapping:
    """Files omit `query_pre_attn_scalar`. As in llama.cpp, the 27B is recognized by its depth."""
    scalar = hparams.hidden // hparams.heads if hparams.layers == layers_of_27b else hparams.head_dim
    return gemma(hparams, family, _WITH_POST_NORMS, query_pre_attn_scalar=scalar, **config)


def gemma2(hparams: GgufHparams) -> HfMapping:
    hparams.expect("rope.freq_base_swa", hparams.get("rope.freq_base", 10_000.0))
    caps = {
        key: hparams.get(key)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
        if key in hparams
    }
    return _gemma2_or_3(hparams, "gemma2", 46, **caps, **hparams.windows(2, 4096))


def gemma3(hparams: GgufHparams) -> HfMapping:
    config = hparams.windows(6, 0) | {
        "rope_local_base_freq": hparams.get("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": hparams.get("final_logit_softcapping") or None,
    }
    return _gemma2_or_3(hparams, "gemma3_text", 62, **config)


_GEMMA4 = {
    **_WITH_POST_NORMS,
    **expert_names(LAYER),
    **under(
        "model",
        per_layer_token_embd="embed_tokens_per_layer",
        per_layer_model_proj="per_layer_model_projection",
    ),
    **under("model", per_layer_proj_norm="per_layer_projection_norm"),
    **under(
        LAYER,
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
    ),
    **under(LAYER, ffn_gate_inp="router.proj", pre_ffw_norm_2="pre_feedforward_layernorm_2"),
    **{f"post_ffw_norm_{branch}": f"{LAYER}.post_feedforward_layernorm_{branch}" for branch in (1, 2)},
    "layer_output_scale.weight": f"{LAYER}.layer_scalar",
    "ffn_gate_inp.scale": f"{LAYER}.router.scale",
    "ffn_down_exps.scale": f"{LAYER}.router.per_expert_scale",
}


def gemma4(hparams: GgufHparams) -> HfMapping:
    """The plain keys describe the layers with full attention, and those with `_swa` the sliding ones."""
    windows, sliding_dim = hparams.windows(6, None), hparams.get("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        hparams.expect(key, sliding_dim)
    is_full, rope = [kind == "full_attention" for kind in windows["layer_types"]], hparams.rope()
    sizes = {
        str(layer): {"head_dim": hparams.head_dim if full else sliding_dim, "num_key_value_heads": kv_heads}
        for layer, (full, kv_heads) in enumerate(zip(is_full, hparams.layer_kv_heads, strict=True))
    }
    first_full = f"blk.{is_full.index(True) if any(is_full) else 0}"
    inner = hparams.per_layer("feed_forward_length")
    config = windows | {
        "head_dim": sliding_dim,
        "per_layer_config": sizes,
        "rope_parameters": {
            "full_attention": rope["rope_scaling"] | {"rope_theta": rope["rope_theta"]},
            "sliding_attention": {"rope_theta": hparams.get("rope.freq_base_swa", 10_000.0)},
        },
        "attention_bias": hparams.has("attn_q.bias", "attn_qkv.bias"),
        "attention_k_eq_v": not any(
            f"{first_full}.attn_{of}.weight" in hparams.tensors for of in ("v", "qkv")
        ),
        "num_kv_shared_layers": hparams.get("attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] > inner[0],
        "hidden_size_per_layer_input": hparams.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": hparams.get("final_logit_softcapping") or None,
        "enable_moe_block": hparams.experts > 0,
        "moe_intermediate_size": hparams.get("expert_feed_forward_length"),
    }
    if not config["hidden_size_per_layer_input"]:  # files omit it, and all sizes but E2B and E4B have it
        config["use_bidirectional_attention"] = "vision"
    mapping = base_mapping(hparams, "gemma4_text", _GEMMA4, **config, **expert_counts(hparams))
    mapping.config["vocab_size_per_layer_input"] = mapping.config["vocab_size"]
    return mapping
