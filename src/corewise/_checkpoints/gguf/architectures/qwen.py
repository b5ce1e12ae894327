"""Qwen 2 and 3, and Qwen3-VL's text model."""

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


def qwen3vl(hparams: GgufHparams) -> HfMapping:
    deepstack = hparams.get("n_deepstack_layers", 0)
    return with_mrope(like_llama(hparams, "qwen3_vl", num_deepstack_layers=deepstack), hparams)


def qwen3vlmoe(hparams: GgufHparams) -> HfMapping:
    config = qwen_experts(hparams) | {"num_deepstack_layers": hparams.get("n_deepstack_layers", 0)}
    return with_mrope(like_llama(hparams, "qwen3_vl_moe", LLAMA | QWEN_EXPERTS, **config), hparams)


def with_mrope(mapping: HfMapping, hparams: GgufHparams) -> HfMapping:
    """M-RoPE's sections, which matter only for images. Files pad them with a fourth."""
    if not isinstance(sections := hparams.get("rope.dimension_sections"), list):
        return mapping
    scaling = mapping.config["rope_scaling"] | {"mrope_section": sections[:3]}
    return replace(mapping, config=mapping.config | {"rope_scaling": scaling})
