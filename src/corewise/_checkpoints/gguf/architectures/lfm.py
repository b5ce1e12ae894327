"""LFM2 and 3. A layer with no KV heads is a short convolution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, base_mapping, expert_counts, under
from corewise._checkpoints.gguf.architectures.experts import expert_names
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_SIGMOID = 2
_ATTENTION = f"{LAYER}.self_attn"
_SHARED = {
    **LLAMA,
    **under(LAYER, attn_norm="operator_norm", ffn_norm="ffn_norm"),
    **under(f"{LAYER}.feed_forward", ffn_gate="w1", ffn_down="w2", ffn_up="w3"),
    **{f"shortconv.{part}": f"{LAYER}.conv.{part}" for part in ("in_proj", "conv", "out_proj")},
}
_LFM2 = {
    **_SHARED,
    "token_embd_norm": "model.embedding_norm",
    **under(_ATTENTION, attn_output="out_proj", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm"),
}
_LFM3 = {
    **_SHARED,
    "output_norm": "model.embedding_norm",
    **under(_ATTENTION, attn_gate="gate_proj"),
    **under(LAYER, post_attention_norm="post_operator_norm", post_ffw_norm="post_ffn_norm"),
}


def _lfm(hparams: GgufHparams, family: str, names: Mapping[str, str], **config: Any) -> HfMapping:
    kinds = config.get("layer_types", ["full_attention"] * hparams.layers)
    config |= {
        "layer_types": [
            kind if heads else "conv" for kind, heads in zip(kinds, hparams.layer_kv_heads, strict=True)
        ],
        "conv_L_cache": hparams.get("shortconv.l_cache"),
    }
    return replace(base_mapping(hparams, family, names, **config), unit_axes={"shortconv.conv": 1})


def lfm2(hparams: GgufHparams) -> HfMapping:
    return _lfm(hparams, "lfm2", _LFM2, block_auto_adjust_ff_dim=False, **hparams.rope())


def lfm2moe(hparams: GgufHparams) -> HfMapping:
    names = _LFM2 | expert_names(f"{LAYER}.feed_forward", ("w1", "w3", "w2"))
    names["exp_probs_b.bias"] = f"{LAYER}.feed_forward.expert_bias"
    hparams.expect("expert_gating_func", _SIGMOID)
    config = expert_counts(hparams) | {
        "moe_intermediate_size": hparams.expert_inner,
        "num_dense_layers": hparams.get("leading_dense_block_count", 0),
        "use_expert_bias": hparams.has("exp_probs_b.bias"),
        "norm_topk_prob": hparams.get("expert_weights_norm", True),
        "routed_scaling_factor": hparams.get("expert_weights_scale") or 1.0,
    }
    return _lfm(hparams, "lfm2_moe", names, **config, **hparams.rope())


def lfm3(hparams: GgufHparams) -> HfMapping:
    """Only the full layers have `rope_freqs`, whose huge factors stop half of the pairs from rotating."""
    rope = hparams.rope()
    tables = {
        "full_attention": rope["rope_scaling"] | {"rope_theta": rope["rope_theta"]},
        "sliding_attention": {"rope_theta": hparams.get("rope.freq_base_swa", 10_000.0)},
    }
    config = hparams.windows(1, None) | {
        "rope_parameters": tables,
        "attention_bias": hparams.has("attn_output.bias"),
        "use_attention_gate": hparams.has("attn_gate.weight"),
        "use_sandwich_norm": hparams.has("post_ffw_norm.weight"),
    }
    return _lfm(hparams, "lfm3", _LFM3, **config)
