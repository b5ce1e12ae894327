"""Granite 3 and GraniteMoE, which is also how llama.cpp writes the Granite 4 models that have no Mamba."""

from typing import Any

from corewise._checkpoints.gguf.architectures.common import (
    LAYER,
    LLAMA,
    expert_counts,
    like_llama,
    under,
    with_rope_pairs,
)
from corewise._checkpoints.gguf.architectures.experts import expert_names
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

GRANITE_EXPERTS = {
    **expert_names(f"{LAYER}.block_sparse_moe"),
    **under(LAYER, ffn_gate_inp="block_sparse_moe.router.layer", ffn_down_shexp="shared_mlp.output_linear"),
    **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), f"{LAYER}.shared_mlp.input_linear"),
}

_MAMBA_SIZES = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def granite_settings(hparams: GgufHparams) -> dict[str, Any]:
    """The multipliers, where 0 stands for none, and whether there is RoPE, which borrows another key."""
    return {
        "embedding_multiplier": hparams.get("embedding_scale") or None,
        "residual_multiplier": hparams.get("residual_scale") or None,
        "attention_multiplier": hparams.get("attention.scale") or max(hparams.head_dim, 1) ** -0.5,
        "logits_scaling": hparams.get("logit_scale") or None,
        "position_embedding_type": "rope" if hparams.flag("rope.scaling.finetuned", True) else "nope",
    }


def granite(hparams: GgufHparams) -> HfMapping:
    for size in _MAMBA_SIZES:  # Granite 4 states them even if no layer uses them
        hparams.get(f"ssm.{size}")
    config, shared = granite_settings(hparams), hparams.get("expert_shared_feed_forward_length")
    if hparams.experts:
        config |= expert_counts(hparams) | {"shared_intermediate_size": shared}
        return with_rope_pairs(
            like_llama(hparams, "granitemoeshared", LLAMA | GRANITE_EXPERTS, **config), hparams
        )
    if shared:  # without experts, the shared MLP is the only one
        config["intermediate_size"] = shared
    return with_rope_pairs(
        like_llama(hparams, "granite", mlp_bias=hparams.has("ffn_up.bias"), **config), hparams
    )
