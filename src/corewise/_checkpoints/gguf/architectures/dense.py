"""The recent dense transformers: SmolLM3, Mistral 3, Olmo and Muse Glimmer."""

from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures.common import (
    LAYER,
    LLAMA,
    less_one,
    like_llama,
    under,
    with_rope_pairs,
)
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_POST_NORMS = LLAMA | under(
    LAYER,
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)


def smollm3(hparams: GgufHparams) -> HfMapping:
    """Earlier files list no pattern, and have the published one."""
    pattern = hparams.layer_flags("attention.rope_pattern")
    has_rope = list(map(int, pattern)) if pattern else None
    return with_rope_pairs(like_llama(hparams, "smollm3", no_rope_layers=has_rope), hparams)


def mistral3(hparams: GgufHparams) -> HfMapping:
    """Mistral Small 3.1 and 3.2 too, which have neither YaRN nor a query scale."""
    mapping = like_llama(hparams, "ministral3")
    mapping.config["rope_scaling"] |= {
        "mscale": 1.0,
        "mscale_all_dim": hparams.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": hparams.get("attention.temperature_scale"),
    }
    return with_rope_pairs(mapping, hparams)


def olmo2(hparams: GgufHparams) -> HfMapping:
    """Olmo 3 too, which has a window. Its first files give YaRN's whole gain as `attn_factor`."""
    if "attention.sliding_window" not in hparams:
        return like_llama(hparams, "olmo2", _POST_NORMS)
    mapping = like_llama(hparams, "olmo3", _POST_NORMS, **hparams.windows(4, None))
    local_theta = hparams.get("rope.freq_base_swa", mapping.config["rope_theta"])
    mapping.config["rope_parameters"] = {"sliding_attention": {"rope_theta": local_theta}}
    if (scaling := mapping.config["rope_scaling"])["rope_type"] == "yarn":
        scaling["attention_factor"] = hparams.get("rope.scaling.attn_factor")
    return mapping


def muse_glimmer(hparams: GgufHparams) -> HfMapping:
    """The layers with a window are those with RoPE. Only the four norms round a block are `1 + weight`."""
    windows, theta = hparams.windows(4, None), hparams.get("rope.freq_base", 10_000.0)
    hparams.expect("rope.freq_base_swa", theta)
    config: dict[str, Any] = windows | {
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in windows["layer_types"]],
        "qk_norm_weights": True,
        "qk_scale_factor": 1.0,
        "output_multiplier": hparams.get("logit_scale"),
        "final_logit_softcapping": hparams.get("final_logit_softcapping", 30.0),
    }
    names = _POST_NORMS | under(LAYER, attn_gate="self_attn.gate_proj")
    mapping = like_llama(hparams, "muse_glimmer_text", names, **config)
    shifted = {stem: name for stem, name in names.items() if name.endswith("layernorm")}
    return with_rope_pairs(replace(mapping, transforms=less_one(shifted)), hparams)
