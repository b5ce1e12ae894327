"""Mamba-2, and the hybrids that have its layers: Granite 4 and Nemotron-H."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.architectures.common import (
    LAYER,
    LLAMA,
    base_mapping,
    expert_counts,
    under,
    with_rope_pairs,
)
from corewise._checkpoints.gguf.architectures.experts import deepseek_experts
from corewise._checkpoints.gguf.architectures.granite import GRANITE_EXPERTS, granite_settings
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_MAX_WIDTH = 2**20
_MIXER = "backbone.layers.{}.mixer"
_BACKBONE = under("backbone", token_embd="embeddings", output_norm="norm_f", attn_norm="layers.{}.norm")


def _with_mamba(
    hparams: GgufHparams, family: str, names: Mapping[str, str], path: str, **config: Any
) -> HfMapping:
    """Adds the Mamba-2 layers, whose tensors lie under `path`. The file has A in place of `A_log`."""
    inner = hparams.integer("ssm.inner_size", high=_MAX_WIDTH)
    if inner % (heads := hparams.integer("ssm.time_step_rank", high=inner)):
        raise hparams.invalid("ssm.time_step_rank", f"a number of heads that divides {inner}")
    names = {
        **names,
        **under(path, ssm_in="in_proj", ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj"),
        **under(path, ssm_a="A_log", ssm_d="D"),
        "ssm_dt.bias": f"{path}.dt_bias",
    }
    config |= {
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_n_groups": hparams.get("ssm.group_count"),
        "mamba_d_state": hparams.get("ssm.state_size"),
        "mamba_d_conv": hparams.get("ssm.conv_kernel"),
        "mamba_conv_bias": hparams.has("ssm_conv1d.bias"),
        "mamba_proj_bias": hparams.has("ssm_in.bias"),
        "attention_bias": hparams.has("attn_output.bias"),
    }
    return replace(
        base_mapping(hparams, family, names, **config),
        transforms={"ssm_a": lambda a: np.log(-a)},
        unit_axes={"ssm_conv1d": 1},
        flattened=("ssm_a", "ssm_d", "ssm_norm"),
    )


def mamba2(hparams: GgufHparams) -> HfMapping:
    return _with_mamba(hparams, "mamba2", _BACKBONE, _MIXER, num_attention_heads=1, num_key_value_heads=1)


def granitehybrid(hparams: GgufHparams) -> HfMapping:
    """Without experts, the shared MLP is stored as a plain one."""
    names = LLAMA | GRANITE_EXPERTS | under(LAYER, ffn_down="shared_mlp.output_linear")
    names |= dict.fromkeys(("ffn_gate", "ffn_up"), f"{LAYER}.shared_mlp.input_linear")
    config = granite_settings(hparams) | expert_counts(hparams) | hparams.rope()
    config |= {
        "layer_types": ["attention" if heads else "mamba" for heads in hparams.layer_kv_heads],
        "shared_intermediate_size": hparams.get("expert_shared_feed_forward_length", 0),
    }
    mapping = _with_mamba(hparams, "granitemoehybrid", names, f"{LAYER}.mamba", **config)
    return with_rope_pairs(mapping, hparams)


def _nemotron_names(attention: str, mlp: str) -> dict[str, str]:
    return {
        **under(attention, attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj"),
        **under(mlp, ffn_up="up_proj", ffn_down="down_proj", ffn_gate_inp="gate"),
        **under(f"{mlp}.experts.{{}}", ffn_up_exps="up_proj", ffn_down_exps="down_proj"),
        **under(f"{mlp}.shared_experts", ffn_up_shexp="up_proj", ffn_down_shexp="down_proj"),
        **under(mlp, ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
        "exp_probs_b.bias": f"{mlp}.gate.e_score_correction_bias",
    }


_NEMOTRON = _BACKBONE | _nemotron_names(_MIXER, _MIXER)
_NEMOTRON_MTP = {
    **_nemotron_names("mtp.layers.0.mixer", "mtp.layers.1.mixer"),
    **under("mtp.layers", attn_norm="0.norm", post_attention_norm="1.norm"),
    **{f"nextn.{name}": f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}
"""The head's two layers are one block of the file."""


def nemotron_h(hparams: GgufHparams) -> HfMapping:
    """A layer with no KV heads and no MLP is Mamba-2. Without RoPE, the Q/K permutation changes no score."""
    widths = zip(hparams.per_layer("feed_forward_length"), hparams.layer_kv_heads, strict=True)
    mlp = "moe" if hparams.has("ffn_gate_inp.weight") else "mlp"
    config = {
        "layers_block_type": [mlp if inner else "attention" if heads else "mamba" for inner, heads in widths],
        "mlp_bias": hparams.has("ffn_up.bias", "ffn_up_shexp.bias"),
    }
    for key in ("rope.dimension_count", "rope.freq_base"):  # the converter writes them, but there is no RoPE
        hparams.get(key)
    mapping = _with_mamba(hparams, "nemotron_h", _NEMOTRON, _MIXER, **config, **_nemotron_experts(hparams))
    return replace(mapping, layer_names=dict.fromkeys(hparams.mtp_blocks[:1], _NEMOTRON_MTP))


def _nemotron_experts(hparams: GgufHparams) -> dict[str, Any]:
    if not hparams.experts:
        return {}
    return deepseek_experts(hparams, "sigmoid") | {
        "n_shared_experts": hparams.get("expert_shared_count", 1),
        "moe_shared_expert_intermediate_size": hparams.get("expert_shared_feed_forward_length"),
        "moe_latent_size": hparams.get("moe_latent_size") or None,
    }
