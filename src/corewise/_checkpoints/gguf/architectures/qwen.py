"""Qwen 2 and 3."""

from dataclasses import replace

from corewise._checkpoints.gguf.architectures.common import LLAMA, like_llama
from corewise._checkpoints.gguf.architectures.experts import QWEN_EXPERTS, qwen_experts, shared_gate_axes
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def qwen2(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen2")


def qwen2moe(hparams: GgufHparams) -> HfMapping:
    config = qwen_experts(hparams, renormalize=False) | {
        "qkv_bias": hparams.has("attn_q.bias", "attn_qkv.bias")
    }
    mapping = like_llama(hparams, "qwen2_moe", LLAMA | QWEN_EXPERTS, **config)
    return replace(mapping, unit_axes=shared_gate_axes(hparams))


def qwen3(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen3")


def qwen3moe(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen3_moe", LLAMA | QWEN_EXPERTS, **qwen_experts(hparams))
