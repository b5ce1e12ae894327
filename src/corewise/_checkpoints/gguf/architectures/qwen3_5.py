"""Qwen3.5 and Qwen3-Next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, less_one, like_llama, under
from corewise._checkpoints.gguf.architectures.experts import QWEN_EXPERTS, qwen_experts, shared_gate_axes
from corewise._checkpoints.gguf.architectures.qwen import with_mrope
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping, Split

_MAX_SIZE = 2**20

NAMES = {stem: name for stem, name in LLAMA.items() if stem != "ffn_norm"}
NAMES |= under(LAYER, post_attention_norm="post_attention_layernorm")
DELTA_NET = under(
    f"{LAYER}.linear_attn",
    attn_qkv="in_proj_qkv",
    attn_gate="in_proj_z",
    ssm_alpha="in_proj_a",
    ssm_beta="in_proj_b",
    ssm_in="in_proj_qkvz",
    ssm_ba="in_proj_ba",
    ssm_conv1d="conv1d",
    ssm_a="A_log",
    **{"ssm_dt.bias": "dt_bias", "ssm_norm": "norm", "ssm_out": "out_proj"},
)
_MTP = {
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.eh_proj": "mtp.fc",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}


def hybrid(hparams: GgufHparams, family: str, names: Mapping[str, str], **config: Any) -> HfMapping:
    interval = hparams.integer("full_attention_interval", 4, high=_MAX_SIZE)
    recurrent = hparams.layer_flags("attention.recurrent_layers") or [
        (index + 1) % interval > 0 for index in range(hparams.layers)
    ]
    heads, key_heads, key_dim, values = (
        hparams.integer(f"ssm.{key}", high=_MAX_SIZE)
        for key in ("time_step_rank", "group_count", "state_size", "inner_size")
    )
    config |= {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": hparams.get("ssm.conv_kernel"),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": values // heads,
    }
    mapping = with_mrope(like_llama(hparams, family, names, partial=True, **config), hparams)
    splits: dict[str, Split] = {
        "attn_qkv": {"attn_q": 2 * hparams.heads, "attn_k": hparams.kv_heads, "attn_v": hparams.kv_heads},
        "attn_qkv_gate": {"attn_qkv": 2 * key_heads * key_dim + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": 1, "ssm_alpha": 1},
    }
    mtp = {stem: name.replace(LAYER, "mtp.layers.0") for stem, name in names.items() if LAYER in name} | _MTP
    layer_names = {index: DELTA_NET for index, each in enumerate(recurrent) if each}
    return replace(
        mapping,
        layer_names=layer_names | dict.fromkeys(hparams.mtp_blocks[:1], mtp),
        splits={**mapping.splits, **splits},
        transforms=less_one({**names, **_MTP}) | {"ssm_a": lambda rates: np.log(-rates)},
        unit_axes=shared_gate_axes(hparams) | {"ssm_conv1d": 1},
    )


def qwen35(hparams: GgufHparams) -> HfMapping:
    return hybrid(hparams, "qwen3_5_text", NAMES, linear_heads_tiled=True)


def qwen35moe(hparams: GgufHparams) -> HfMapping:
    config = qwen_experts(hparams) | {"linear_heads_tiled": True}
    return hybrid(hparams, "qwen3_5_moe_text", NAMES | QWEN_EXPERTS, **config)


def qwen3next(hparams: GgufHparams) -> HfMapping:
    config = qwen_experts(hparams) | {"linear_qkvz_fused": hparams.has("ssm_in.weight")}
    return hybrid(hparams, "qwen3_next", NAMES | QWEN_EXPERTS, **config)
