"""gpt-oss."""

from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, expert_counts, like_llama, under
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def gpt_oss(hparams: GgufHparams) -> HfMapping:
    """transformers interleaves each expert's gate and up rows in one matrix."""
    names = LLAMA | under(LAYER, post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.router")
    del names["ffn_norm"]
    names["attn_sinks.weight"] = f"{LAYER}.self_attn.sinks"
    for part, target in (("gate", "gate_up_proj"), ("up", "gate_up_proj"), ("down", "down_proj")):
        names[f"ffn_{part}_exps.weight"] = f"{LAYER}.mlp.experts.{target}"
        names[f"ffn_{part}_exps.bias"] = f"{LAYER}.mlp.experts.{target}_bias"
    hparams.expect("rope.freq_base_swa", hparams.get("rope.freq_base", 10_000.0))
    config: dict[str, Any] = (
        expert_counts(hparams) | hparams.windows(2, None) | {"intermediate_size": hparams.expert_inner}
    )
    mapping = like_llama(hparams, "gpt_oss", names, **config)
    if (scaling := mapping.config["rope_scaling"]).get("truncate", False) is None:
        scaling["truncate"] = False  # as published; earlier converters did not write it down
    interleaved = np.arange(2 * hparams.expert_inner).reshape(2, -1).T.ravel()
    orders = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), interleaved)
    return replace(mapping, orders=orders, transposed=(*orders, "ffn_down_exps"))
