"""Gemma."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, less_one, like_llama, under
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def gemma(
    hparams: GgufHparams, family: str = "gemma", names: Mapping[str, str] = LLAMA, **config: Any
) -> HfMapping:
    return replace(like_llama(hparams, family, names, **config), transforms=less_one(names))


def _gemma2_or_3(hparams: GgufHparams, family: str, layers_of_27b: int, **config: Any) -> HfMapping:
    """Files omit `query_pre_attn_scalar`. As in llama.cpp, the 27B is recognized by its depth."""
    names = LLAMA | under(LAYER, post_attention_norm="post_attention_layernorm")
    names |= under(LAYER, ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
    scalar = hparams.hidden // hparams.heads if hparams.layers == layers_of_27b else hparams.head_dim
    return gemma(hparams, family, names, query_pre_attn_scalar=scalar, **config)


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
