"""For each of llama.cpp's architectures, how to undo its conversion from the transformers checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping, RowOrder


def _mapping(hparams: GgufHparams, family: str, names: Mapping[str, str], **config: Any) -> HfMapping:
    return HfMapping({"model_type": family} | hparams.shared() | config, {"output": "lm_head", **names})


def _under(prefix: str, **names: str) -> dict[str, str]:
    return {stem: f"{prefix}.{name}" for stem, name in names.items()}


_LAYER = "model.layers.{}"
_LLAMA = {
    **_under("model", token_embd="embed_tokens", output_norm="norm"),
    **_under(_LAYER, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
    **_under(f"{_LAYER}.self_attn", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj"),
    **_under(f"{_LAYER}.self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm"),
    **_under(f"{_LAYER}.mlp", ffn_gate="gate_proj", ffn_up="up_proj", ffn_down="down_proj"),
}
_FUSED_GATE = _LLAMA | _under(_LAYER, ffn_up="mlp.gate_up_proj")


def _like_llama(
    hparams: GgufHparams,
    family: str,
    names: Mapping[str, str] = _LLAMA,
    *,
    partial: bool = False,
    **config: Any,
) -> HfMapping:
    rope, bias = hparams.rope(may_be_partial=partial), "blk.0.attn_q.bias" in hparams.tensors
    return _mapping(hparams, family, names, attention_bias=bias, **rope, **config)


def _megatron(layer: str, attention: str = "self_attention") -> dict[str, str]:
    return {
        **_under(layer, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        **_under(f"{layer}.{attention}", attn_qkv="query_key_value", attn_output="dense"),
        **_under(f"{layer}.mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h"),
    }


def _experts(hparams: GgufHparams) -> dict[str, Any]:
    return {"num_local_experts": hparams.experts, "num_experts_per_tok": hparams.get("expert_used_count", 0)}


def _unpermute_rope(heads: int, dim: int) -> RowOrder:
    """Undoes the Q/K permutation: llama.cpp rotates adjacent channels, and transformers a head's halves."""
    return np.arange(heads * (dim // 2) * 2).reshape(heads, dim // 2, 2).swapaxes(1, 2).ravel()


def _group_qkv_by_head(hparams: GgufHparams) -> dict[str, RowOrder]:
    """The row order from `[all Q, all K, all V]` to `[Q group, K, V]` for each KV head."""
    dim, groups = hparams.head_dim, hparams.kv_heads
    if hparams.heads % groups:
        raise hparams.invalid("attention.head_count_kv", f"a divisor of the {hparams.heads} attention heads")
    rows = np.split(np.arange((hparams.heads + 2 * groups) * dim), np.cumsum([hparams.heads, groups]) * dim)
    return {"attn_qkv": np.hstack([part.reshape(groups, -1) for part in rows]).ravel()}


def llama(hparams: GgufHparams) -> HfMapping:
    """Mistral too, whose window the converter drops, and Mixtral."""
    if hparams.experts:
        moe = f"{_LAYER}.block_sparse_moe"
        names = _LLAMA | _under(moe, ffn_gate_inp="gate")
        names |= _under(f"{moe}.experts.{{}}", ffn_gate_exps="w1", ffn_down_exps="w2", ffn_up_exps="w3")
        mapping = _like_llama(hparams, "mixtral", names, **_experts(hparams))
    else:
        mapping = _like_llama(hparams, "llama", mlp_bias="blk.0.ffn_up.bias" in hparams.tensors)
    orders = {
        "attn_q": _unpermute_rope(hparams.heads, hparams.head_dim),
        "attn_k": _unpermute_rope(hparams.kv_heads, hparams.head_dim),
    }
    return replace(mapping, orders=orders)


def qwen3moe(hparams: GgufHparams) -> HfMapping:
    names = _LLAMA | _under(_LAYER, ffn_gate_inp="mlp.gate")
    names |= {f"ffn_{part}_exps": f"{_LAYER}.mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    hparams.expect("expert_weights_norm", True)
    experts: dict[str, Any] = _experts(hparams) | {
        "moe_intermediate_size": hparams.expert_inner,
        "norm_topk_prob": True,
    }
    return _like_llama(hparams, "qwen3_moe", names, **experts)


def gemma(
    hparams: GgufHparams, family: str = "gemma", names: Mapping[str, str] = _LLAMA, **config: Any
) -> HfMapping:
    return replace(_like_llama(hparams, family, names, **config), norm_offset=1.0)


def _gemma2_or_3(hparams: GgufHparams, family: str, layers_of_27b: int, **config: Any) -> HfMapping:
    """Files omit `query_pre_attn_scalar`. As in llama.cpp, the 27B is recognized by its depth."""
    names = _LLAMA | _under(_LAYER, post_attention_norm="post_attention_layernorm")
    names |= _under(_LAYER, ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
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


def phi3(hparams: GgufHparams) -> HfMapping:
    config = {
        "sliding_window": hparams.get("attention.sliding_window"),
        "original_max_position_embeddings": hparams.get(
            "rope.scaling.original_context_length", hparams.context
        ),
    }
    names = _FUSED_GATE | _under(_LAYER, attn_qkv="self_attn.qkv_proj")
    return _like_llama(hparams, "phi3", names, partial=True, **config)


def gpt_oss(hparams: GgufHparams) -> HfMapping:
    """transformers interleaves each expert's gate and up rows in one matrix."""
    names = _LLAMA | _under(_LAYER, post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.router")
    del names["ffn_norm"]
    names["attn_sinks.weight"] = f"{_LAYER}.self_attn.sinks"
    for part, target in (("gate", "gate_up_proj"), ("up", "gate_up_proj"), ("down", "down_proj")):
        names[f"ffn_{part}_exps.weight"] = f"{_LAYER}.mlp.experts.{target}"
        names[f"ffn_{part}_exps.bias"] = f"{_LAYER}.mlp.experts.{target}_bias"
    hparams.expect("rope.freq_base_swa", hparams.get("rope.freq_base", 10_000.0))
    config: dict[str, Any] = (
        _experts(hparams) | hparams.windows(2, None) | {"intermediate_size": hparams.expert_inner}
    )
    mapping = _like_llama(hparams, "gpt_oss", names, **config)
    if (scaling := mapping.config["rope_scaling"]).get("truncate", False) is None:
        scaling["truncate"] = False  # as published; earlier converters did not write it down
    interleaved = np.arange(2 * hparams.expert_inner).reshape(2, -1).T.ravel()
    orders = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), interleaved)
    return replace(mapping, orders=orders, transposed=(*orders, "ffn_down_exps"))


def glm4(hparams: GgufHparams) -> HfMapping:
    norms = _under(_LAYER, post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")
    return _like_llama(hparams, "glm4", _FUSED_GATE | norms, partial=True)


def chatglm(hparams: GgufHparams) -> HfMapping:
    """Converted either from transformers' own GLM, or from the remote-code model with its fused QKV."""
    if "blk.0.attn_qkv.weight" not in hparams.tensors:
        return _like_llama(hparams, "glm", _FUSED_GATE, partial=True)
    names = _under("transformer", token_embd="embedding.word_embeddings", output="output_layer")
    names |= _under("transformer", output_norm="encoder.final_layernorm")
    names |= _megatron("transformer.encoder.layers.{}")
    hparams.expect("rope.dimension_count", hparams.head_dim // 2)
    config = {"multi_query_attention": True, "multi_query_group_num": hparams.kv_heads}
    config["add_qkv_bias"] = "blk.0.attn_qkv.bias" in hparams.tensors
    return _like_llama(hparams, "chatglm", names, partial=True, **config)


def baichuan(hparams: GgufHparams) -> HfMapping:
    """As in llama.cpp, the 13B, which uses ALiBi, is recognized by its depth."""
    stems, file_rows = ("attn_q", "attn_k", "attn_v"), np.arange(3 * hparams.heads * hparams.head_dim)
    order = np.hstack([_unpermute_rope(2 * hparams.heads, hparams.head_dim), np.split(file_rows, 3)[2]])
    names = _LLAMA | dict.fromkeys(stems, f"{_LAYER}.self_attn.W_pack")
    mapping = _like_llama(hparams, "baichuan", names, alibi=hparams.layers == 40)
    return replace(mapping, orders=dict.fromkeys(stems, order))


def gpt2(hparams: GgufHparams) -> HfMapping:
    names = {
        **_under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
        **_under("transformer.h.{}", attn_norm="ln_1", attn_qkv="attn.c_attn", attn_output="attn.c_proj"),
        **_under("transformer.h.{}", ffn_norm="ln_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"),
    }
    return replace(
        _mapping(hparams, "gpt2", names), transposed=("attn_qkv", "attn_output", "ffn_up", "ffn_down")
    )


def gptneox(hparams: GgufHparams) -> HfMapping:
    names = _under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm")
    names |= _megatron("gpt_neox.layers.{}", "attention") | {"output": "embed_out"}
    config = hparams.rope(may_be_partial=True) | {
        "use_parallel_residual": hparams.get("use_parallel_residual")
    }
    return replace(_mapping(hparams, "gpt_neox", names, **config), orders=_group_qkv_by_head(hparams))


def falcon(hparams: GgufHparams) -> HfMapping:
    """Falcon-7B's layout is the later one with one norm and one KV head."""
    names = _under("transformer", token_embd="word_embeddings", output_norm="ln_f")
    names |= _megatron("transformer.h.{}")
    if has_two_norms := "blk.0.attn_norm_2.weight" in hparams.tensors:
        names |= _under("transformer.h.{}", attn_norm="ln_mlp", attn_norm_2="ln_attn")
    config = {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1 + has_two_norms}
    return replace(
        _mapping(hparams, "falcon", names, **hparams.rope(), **config), orders=_group_qkv_by_head(hparams)
    )


def bloom(hparams: GgufHparams) -> HfMapping:
    names = _under("transformer", token_embd="word_embeddings", token_embd_norm="word_embeddings_layernorm")
    names |= _under("transformer", output_norm="ln_f") | _megatron("transformer.h.{}")
    return replace(_mapping(hparams, "bloom", names), orders=_group_qkv_by_head(hparams))


def mpt(hparams: GgufHparams) -> HfMapping:
    layer, bias = "transformer.blocks.{}", hparams.get("attention.max_alibi_bias", 0)
    names = {
        **_under("transformer", token_embd="wte", output_norm="norm_f"),
        **_under(layer, attn_norm="norm_1", attn_qkv="attn.Wqkv", attn_output="attn.out_proj"),
        **_under(layer, ffn_norm="norm_2", ffn_up="ffn.up_proj", ffn_down="ffn.down_proj"),
    }
    attention = {"alibi": bool(bias), "alibi_bias_max": bias, "clip_qkv": hparams.get("attention.clamp_kqv")}
    return _mapping(hparams, "mpt", names, attn_config=attention)


ARCHITECTURES: dict[str, Callable[[GgufHparams], HfMapping]] = {
    "qwen2": lambda hparams: _like_llama(hparams, "qwen2"),
    "qwen3": lambda hparams: _like_llama(hparams, "qwen3"),
    "gpt-oss": gpt_oss,
    **{read.__name__: read for read in (llama, qwen3moe, gemma, gemma2, gemma3, phi3, glm4, chatglm)},
    **{read.__name__: read for read in (baichuan, gpt2, gptneox, falcon, bloom, mpt)},
}
"""By `general.architecture`."""
