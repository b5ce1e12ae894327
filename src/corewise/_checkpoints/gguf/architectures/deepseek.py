"""DeepSeek V2, V3 and R1, and GLM-4.7-Flash, which are all one architecture to llama.cpp."""

from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, base_mapping, under
from corewise._checkpoints.gguf.architectures.experts import DEEPSEEK_EXPERTS, DEEPSEEK_MTP, deepseek_experts
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_ATTENTION = f"{LAYER}.self_attn"
_NAMES = {
    **LLAMA,
    **DEEPSEEK_EXPERTS,
    **under(_ATTENTION, attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
    **under(_ATTENTION, attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm"),
    **under(_ATTENTION, attn_kv_b="kv_b_proj", attn_k_b="k_b_proj", attn_v_b="v_b_proj"),
}
_GROUPS = {(60, 160): {"n_group": 8, "topk_group": 3}, (61, 256): {"n_group": 8, "topk_group": 4}}
"""Of V2 and V3, by their layers and experts. Files from before llama.cpp routed by groups omit them."""

_MAX_DIM = 2**16


def deepseek2(hparams: GgufHparams) -> HfMapping:
    """Files that state no scoring have sigmoids if they have their bias, as GLM-4.7-Flash's first did."""
    config = deepseek_experts(hparams, "sigmoid" if hparams.has("exp_probs_b.bias") else "softmax")
    if "expert_group_count" not in hparams:
        config |= _GROUPS.get((hparams.layers, hparams.experts), {})
    is_v3 = config["scoring_func"] == "sigmoid"
    config["topk_method"] = "noaux_tc" if is_v3 else "group_limited_greedy"
    config |= _latent_attention(hparams) | _rope(hparams)
    mapping = base_mapping(hparams, "deepseek_v3" if is_v3 else "deepseek_v2", _NAMES, **config)
    return replace(mapping, layer_names=dict.fromkeys(hparams.mtp_blocks[:1], DEEPSEEK_MTP))


def _latent_attention(hparams: GgufHparams) -> dict[str, Any]:
    """Older files have one `attn_kv_b`, and some tools write both forms."""
    is_split = "attention.key_length_mla" in hparams
    keys = "attention.kv_lora_rank", "rope.dimension_count"
    rank, rope = (hparams.integer(key, high=_MAX_DIM) for key in keys)
    if is_split:
        hparams.expect("attention.key_length", rank + rope)
        hparams.expect("attention.value_length", rank)
    for block in range(hparams.mtp_blocks.stop):
        for stem in ("attn_kv_b",) if is_split else ("attn_k_b", "attn_v_b"):
            hparams.tensors.pop(f"blk.{block}.{stem}.weight", None)
    suffix = "_mla" if is_split else ""
    return {
        "split_kv_b_proj": is_split,
        "kv_lora_rank": rank,
        "q_lora_rank": hparams.get("attention.q_lora_rank"),
        "head_dim": rope,
        "qk_nope_head_dim": hparams.integer(f"attention.key_length{suffix}", high=_MAX_DIM) - rope,
        "v_head_dim": hparams.get(f"attention.value_length{suffix}"),
        "attention_bias": hparams.has("attn_kv_a_mqa.bias"),
    }


def _rope(hparams: GgufHparams) -> dict[str, Any]:
    """The converter stores a tenth of `mscale_all_dim`. `mscale` is lost, but is the same in every model."""
    mscale = 10 * hparams.number("rope.scaling.yarn_log_multiplier", 0, low=0, high=100)
    only_rope = dict.fromkeys(
        ("attention.key_length", "attention.value_length"), hparams.get("rope.dimension_count")
    )
    rope = replace(hparams, members={**hparams.members, **only_rope}).rope()
    rope["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}
    return rope
