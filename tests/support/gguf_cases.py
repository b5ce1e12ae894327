"""A tiny GGUF of each architecture, laid out as llama.cpp's converter lays it out."""

import re

import gguf
import numpy as np

from support.families import TRAINED, VARIANTS, WINDOW, random_tensors
from support.gguf_files import in_pairs, write_file
from support.layouts import (
    CONTEXT,
    EXPERT_INNER,
    EXPERTS,
    GATED_INNER,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    PLAIN_INNER,
)

SIZES = {".block_count": LAYERS, ".context_length": CONTEXT, ".embedding_length": HIDDEN}
SIZES |= {".attention.head_count": HEADS}
GPT = SIZES | {".feed_forward_length": PLAIN_INNER, ".attention.layer_norm_epsilon": 1e-5}
LLAMA = SIZES | {".feed_forward_length": GATED_INNER, ".attention.layer_norm_rms_epsilon": 1e-5}
LLAMA |= {".attention.head_count_kv": KV_HEADS, ".rope.freq_base": 1000.0}
SLIDING = LLAMA | {".attention.sliding_window": WINDOW}
MIXTURE = {".expert_count": EXPERTS, ".expert_used_count": 2}
NARROW = MIXTURE | {".expert_feed_forward_length": EXPERT_INNER}
HALF_ROPE = {".rope.dimension_count": HEAD_DIM // 2}
BAICHUAN = LLAMA | {".attention.head_count_kv": HEADS, ".rope.freq_base": None}
BAICHUAN |= {".attention.layer_norm_rms_epsilon": 1e-6}
SCALED = {"query_pre_attn_scalar": HEAD_DIM}
FACTORS = np.linspace(1, 8, HEAD_DIM // 2).tolist()


def scaling(kind, factor, **more):
    return {f".rope.scaling.{key}": value for key, value in ({"type": kind, "factor": factor} | more).items()}


CASES = {
    # the architecture, its metadata, the variant that it is converted from, and changes to that one's config
    "factors": ("llama", LLAMA, "llama", {"rope_scaling": {"rope_type": "factors", "factors": FACTORS}}),
    "old linear": (
        *("llama", LLAMA | {".rope.scale_linear": 4.0}),
        *("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ),
    "no scaling": ("llama", LLAMA | scaling("none", 4.0), "llama", {}),
    "mixtral": (
        *("llama", LLAMA | MIXTURE | {".feed_forward_length": EXPERT_INNER}),
        *("mixtral", {"sliding_window": None}),
    ),
    "qwen2": ("qwen2", LLAMA, "qwen2", {}),
    "qwen3": (
        *("qwen3", LLAMA | scaling("yarn", 4.0, original_context_length=128, yarn_beta_fast=4.0)),
        *("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0, TRAINED: 128}}),
    ),
    "qwen3moe": ("qwen3moe", LLAMA | NARROW, "qwen3_moe", {}),
    "gemma": ("gemma", LLAMA, "gemma", {}),
    "gemma2": (
        *("gemma2", SLIDING | {".attn_logit_softcapping": 3.0, ".final_logit_softcapping": 5.0}),
        *("gemma2", SCALED),
    ),
    "gemma3": (
        "gemma3",
        SLIDING
        | scaling("linear", 8.0)
        | {".attention.sliding_window_pattern": 2, ".rope.freq_base_swa": 100.0},
        *("gemma3_text", SCALED),
    ),
    "gemma3 by layer": (
        "gemma3",
        SLIDING
        | scaling("linear", 2.0)
        | {".attention.sliding_window_pattern": [False, True]}
        | {".rope.freq_base": 3000.0, ".rope.freq_base_swa": 50.0},
        *("gemma3_text-tables", SCALED),
    ),
    "phi3": (
        "phi3",
        SLIDING | scaling(None, None, original_context_length=256, attn_factor=(1 + 1 / 8) ** 0.5),
        *("phi3", {}),
    ),
    "phi3 long": (
        "phi3",
        LLAMA | HALF_ROPE | scaling(None, None, original_context_length=64, attn_factor=(1 + 3 / 6) ** 0.5),
        *("phi3-long", {}),
    ),
    "gpt-oss": (
        *("gpt-oss", SLIDING | NARROW | scaling("yarn", 4.0, original_context_length=128)),
        *("gpt_oss", {"swiglu_limit": 7.0}),
    ),
    "glm": ("chatglm", LLAMA | HALF_ROPE, "glm", {}),
    "glm4": ("glm4", LLAMA | HALF_ROPE, "glm4", {}),
    "chatglm": ("chatglm", LLAMA | HALF_ROPE | {".rope.freq_base": 500_000.0}, "chatglm", {}),
    "baichuan": ("baichuan", BAICHUAN, "baichuan-rope", {}),
    "gpt2": ("gpt2", GPT, "gpt2", {}),
    "gptneox": (
        *("gptneox", GPT | {".rope.dimension_count": HEAD_DIM // 4, ".use_parallel_residual": False}),
        *("gpt_neox-serial", {}),
    ),
    "falcon-7b": ("falcon", GPT | {".attention.head_count_kv": 1}, "falcon-7b", {}),
    "falcon-40b": ("falcon", GPT | {".attention.head_count_kv": KV_HEADS}, "falcon-40b", {}),
    "bloom": ("bloom", GPT, "bloom", {}),
    "mpt": (
        *("mpt", GPT | {".attention.max_alibi_bias": 6.0, ".attention.clamp_kqv": 1.5}),
        *("mpt", {"attn_config": {"alibi_bias_max": 6, "clip_qkv": 1.5}}),
    ),
}


def rearranged(architecture, name, values, kv_heads):
    """What the converter makes of one tensor, under names that ggml's table knows."""
    if name.endswith(("inv_freq", "masked_bias", ".attn.bias", ".attention.bias")):
        return {}
    if "W_pack" in name:
        q, k, v = np.split(values, 3)
        parts = {"q_proj": in_pairs(q, HEADS), "k_proj": in_pairs(k, HEADS), "v_proj": v}
        return {name.replace("W_pack", part): rows for part, rows in parts.items()}
    if architecture == "gpt-oss" and (
        found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)
    ):
        values, suffix = (values, "bias") if found[3] else (values.swapaxes(1, 2), "weight")
        parts = {"down": values} if found[2] == "down" else {"gate": values[:, ::2], "up": values[:, 1::2]}
        return {f"{found[1]}.{part}_proj.{suffix}": rows for part, rows in parts.items()}
    if architecture == "llama" and re.search("[qk]_proj", name):
        values = in_pairs(values, len(values) // HEAD_DIM)
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        values = values + 1
    if architecture == "gpt2" and ".c_" in name:
        values = values.T
    if architecture in ("gptneox", "falcon", "bloom") and "query_key_value" in name:
        heads = values.reshape(kv_heads, -1, HEAD_DIM, *values.shape[1:])
        values = np.concatenate([heads[:, :-2], heads[:, -2], heads[:, -1]], axis=None).reshape(values.shape)
    if architecture == "chatglm":
        name = name.removeprefix("transformer.")
    return {f"{name}.weight" if name.endswith("sinks") else name: values}


def converted(architecture, metadata, config, tensors):
    enum = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, groups = gguf.get_tensor_name_map(enum, LAYERS), {}
    for original, whole in tensors.items():
        parts = rearranged(architecture, original, whole, metadata.get(".attention.head_count_kv", HEADS))
        for name, values in parts.items():
            stack = re.sub(r"experts\.\d+", "experts", name)
            stack = re.sub(r"model\.(.*)block_sparse_moe.experts", r"\1feed_forward.experts", stack)
            groups.setdefault(names.get_name(stack, (".weight", ".bias")), []).append(values)
    stored = {name: np.stack(group) if group[1:] else group[0] for name, group in groups.items()}
    for name, key in (
        ("freqs", "factors"),
        ("factors_long", "long_factor"),
        ("factors_short", "short_factor"),
    ):
        if key in config.get("rope_scaling", {}):
            stored[f"rope_{name}.weight"] = config["rope_scaling"][key]
    return {name: np.ascontiguousarray(values, np.float32) for name, values in stored.items()}


def write_case(path, case, *, edit=None, **more_metadata):
    architecture, metadata, variant, changes = CASES[case]
    config = VARIANTS[variant] | changes
    tensors = converted(architecture, metadata, config, random_tensors(config))
    if edit:
        edit(tensors)
    return write_file(path, architecture, metadata | more_metadata, tensors)


def quantize(tensors, kind="Q8_0", pattern=""):
    for name, values in tensors.items():
        if name.endswith(".weight") and re.search(pattern, name) and np.ndim(values) > 1:
            tensors[name] = (gguf.quantize(values, gguf.GGMLQuantizationType[kind]), kind)


def fuse(tensors, suffixes=("weight", "bias")):
    """As the converter's `--fuse-qkv` and `--fuse-gate-up-exps` do. The latter leaves biases alone."""
    for layer in range(LAYERS):
        groups = [("attn_qkv", ("attn_q", "attn_k", "attn_v"), suffix, 0) for suffix in suffixes]
        for whole, parts, suffix, axis in [
            *groups,
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), "weight", 1),
        ]:
            if (names := [f"blk.{layer}.{part}.{suffix}" for part in parts])[0] in tensors:
                fused = np.concatenate([tensors.pop(name) for name in names], axis)
                tensors[f"blk.{layer}.{whole}.{suffix}"] = fused
