"""Qwen 2 and 3."""

from typing import Any

from corewise._checkpoints.gguf.architectures.common import LAYER, LLAMA, expert_counts, like_llama, under
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def qwen2(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen2")


def qwen3(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen3")


def qwen3moe(hparams: GgufHparams) -> HfMapping:
    names = LLAMA | under(LAYER, ffn_gate_inp="mlp.gate")
    names |= {f"ffn_{part}_exps": f"{LAYER}.mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    hparams.expect("expert_weights_norm", True)
    experts: dict[str, Any] = expert_counts(hparams) | {
        "moe_intermediate_size": hparams.expert_inner,
        "norm_topk_prob": True,
    }
    return like_llama(hparams, "qwen3_moe", names, **experts)
