"""Qwen 2 and 3."""

from corewise._checkpoints.gguf.architectures.common import LLAMA, like_llama
from corewise._checkpoints.gguf.architectures.experts import QWEN_EXPERTS, qwen_experts
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping


def qwen2(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen2")


def qwen3(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen3")


def qwen3moe(hparams: GgufHparams) -> HfMapping:
    return like_llama(hparams, "qwen3_moe", LLAMA | QWEN_EXPERTS, **qwen_experts(hparams))
