"""The tensor names and config keys that most architectures share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping, RowOrder, Split, Transform


def base_mapping(hparams: GgufHparams, family: str, names: Mapping[str, str], **config: Any) -> HfMapping:
    """Its `splits` undo the converter's `--fuse-qkv` and `--fuse-gate-up-exps`."""
    heads, kv_heads = hparams.layer_heads, hparams.layer_kv_heads
    splits: dict[str, Split] = {
        "attn_qkv": {"attn_q": heads, "attn_k": kv_heads, "attn_v": kv_heads},
        "ffn_gate_up_exps": {"ffn_gate_exps": 1, "ffn_up_exps": 1},
    }
    config = {"model_type": family} | hparams.shared(config.get("head_dim")) | config
    return HfMapping(config, {"output": "lm_head", **names}, splits=splits)


def under(prefix: str, **names: str) -> dict[str, str]:
    return {stem: f"{prefix}.{name}" for stem, name in names.items()}


LAYER = "model.layers.{}"
LLAMA = {
    **under("model", token_embd="embed_tokens", output_norm="norm"),
    **under(LAYER, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
    **under(f"{LAYER}.self_attn", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj"),
    **under(f"{LAYER}.self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm"),
    **under(f"{LAYER}.mlp", ffn_gate="gate_proj", ffn_up="up_proj", ffn_down="down_proj"),
}
FUSED_GATE = LLAMA | under(LAYER, ffn_up="mlp.gate_up_proj")


def like_llama(
    hparams: GgufHparams,
    family: str,
    names: Mapping[str, str] = LLAMA,
    *,
    partial: bool = False,
    **config: Any,
) -> HfMapping:
    rope, bias = hparams.rope(may_be_partial=partial), hparams.has("attn_q.bias", "attn_qkv.bias")
    return base_mapping(hparams, family, names, attention_bias=bias, **rope, **config)


def expert_counts(hparams: GgufHparams) -> dict[str, Any]:
    return {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.get("expert_used_count", 0)}


def unpermute_rope(heads: int, dim: int) -> RowOrder:
    """Undoes the Q/K permutation: llama.cpp rotates adjacent channels, and transformers a head's halves."""
    return np.arange(heads * (dim // 2) * 2).reshape(heads, dim // 2, 2).swapaxes(1, 2).ravel()


def with_rope_pairs(mapping: HfMapping, hparams: GgufHparams) -> HfMapping:
    """For an architecture whose Q and K rows the converter permutes as it does Llama's."""
    heads = {"attn_q": hparams.heads, "attn_k": hparams.kv_heads}
    orders = {stem: unpermute_rope(count, hparams.head_dim) for stem, count in heads.items()}
    return replace(mapping, orders={**mapping.orders, **orders})


def less_one(names: Mapping[str, str]) -> dict[str, Transform]:
    """For norms that multiply by `1 + weight`, which the converter stores as that sum."""
    return {stem: lambda weight: weight - 1 for stem in names if stem.endswith("norm")}
