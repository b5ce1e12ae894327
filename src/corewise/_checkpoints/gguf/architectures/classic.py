"""Llama, Phi-3, GLM-4, and the architectures that came before them."""

from dataclasses import replace

import numpy as np

from corewise._checkpoints.gguf.architectures.common import (
    FUSED_GATE,
    LAYER,
    LLAMA,
    base_mapping,
    expert_counts,
    like_llama,
    under,
    unpermute_rope,
    with_rope_pairs,
)
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping, RowOrder


def _megatron(layer: str, attention: str = "self_attention") -> dict[str, str]:
    return {
        **under(layer, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        **under(f"{layer}.{attention}", attn_qkv="query_key_value", attn_output="dense"),
        **under(f"{layer}.mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h"),
    }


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
        moe = f"{LAYER}.block_sparse_moe"
        names = LLAMA | under(moe, ffn_gate_inp="gate")
        names |= under(f"{moe}.experts.{{}}", ffn_gate_exps="w1", ffn_down_exps="w2", ffn_up_exps="w3")
        mapping = like_llama(hparams, "mixtral", names, **expert_counts(hparams))
    else:
        mapping = like_llama(hparams, "llama", mlp_bias=hparams.has("ffn_up.bias"))
    return with_rope_pairs(mapping, hparams)


def phi3(hparams: GgufHparams) -> HfMapping:
    config = {
        "sliding_window": hparams.get("attention.sliding_window"),
        "original_max_position_embeddings": hparams.get(
            "rope.scaling.original_context_length", hparams.context
        ),
    }
    names = FUSED_GATE | under(LAYER, attn_qkv="self_attn.qkv_proj")
    return like_llama(hparams, "phi3", names, partial=True, **config)


def glm4(hparams: GgufHparams) -> HfMapping:
    norms = under(LAYER, post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")
    return like_llama(hparams, "glm4", FUSED_GATE | norms, partial=True)


def chatglm(hparams: GgufHparams) -> HfMapping:
    """transformers' own GLM, or the remote-code model, which is the same but for its fused QKV."""
    return like_llama(hparams, "glm", FUSED_GATE, partial=True)


def baichuan(hparams: GgufHparams) -> HfMapping:
    """As in llama.cpp, the 13B, which uses ALiBi, is recognized by its depth."""
    stems, file_rows = ("attn_q", "attn_k", "attn_v"), np.arange(3 * hparams.heads * hparams.head_dim)
    order = np.hstack([unpermute_rope(2 * hparams.heads, hparams.head_dim), np.split(file_rows, 3)[2]])
    names = LLAMA | dict.fromkeys(stems, f"{LAYER}.self_attn.W_pack")
    mapping = like_llama(hparams, "baichuan", names, alibi=hparams.layers == 40)
    return replace(mapping, orders=dict.fromkeys(stems, order))


def gpt2(hparams: GgufHparams) -> HfMapping:
    names = {
        **under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
        **under("transformer.h.{}", attn_norm="ln_1", attn_qkv="attn.c_attn", attn_output="attn.c_proj"),
        **under("transformer.h.{}", ffn_norm="ln_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"),
    }
    return replace(
        base_mapping(hparams, "gpt2", names), transposed=("attn_qkv", "attn_output", "ffn_up", "ffn_down")
    )


def gptneox(hparams: GgufHparams) -> HfMapping:
    names = under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm")
    names |= _megatron("gpt_neox.layers.{}", "attention") | {"output": "embed_out"}
    config = hparams.rope(may_be_partial=True) | {
        "use_parallel_residual": hparams.get("use_parallel_residual")
    }
    return replace(base_mapping(hparams, "gpt_neox", names, **config), orders=_group_qkv_by_head(hparams))


def falcon(hparams: GgufHparams) -> HfMapping:
    """Falcon-7B's layout is the later one with one norm and one KV head."""
    names = under("transformer", token_embd="word_embeddings", output_norm="ln_f")
    names |= _megatron("transformer.h.{}")
    if has_two_norms := "blk.0.attn_norm_2.weight" in hparams.tensors:
        names |= under("transformer.h.{}", attn_norm="ln_mlp", attn_norm_2="ln_attn")
    config = {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1 + has_two_norms}
    return replace(
        base_mapping(hparams, "falcon", names, **hparams.rope(), **config), orders=_group_qkv_by_head(hparams)
    )


def bloom(hparams: GgufHparams) -> HfMapping:
    names = under("transformer", token_embd="word_embeddings", token_embd_norm="word_embeddings_layernorm")
    names |= under("transformer", output_norm="ln_f") | _megatron("transformer.h.{}")
    return replace(base_mapping(hparams, "bloom", names), orders=_group_qkv_by_head(hparams))


def mpt(hparams: GgufHparams) -> HfMapping:
    layer, bias = "transformer.blocks.{}", hparams.get("attention.max_alibi_bias", 0)
    names = {
        **under("transformer", token_embd="wte", output_norm="norm_f"),
        **under(layer, attn_norm="norm_1", attn_qkv="attn.Wqkv", attn_output="attn.out_proj"),
        **under(layer, ffn_norm="norm_2", ffn_up="ffn.up_proj", ffn_down="ffn.down_proj"),
    }
    attention = {"alibi": bool(bias), "alibi_bias_max": bias, "clip_qkv": hparams.get("attention.clamp_kqv")}
    return base_mapping(hparams, "mpt", names, attn_config=attention)
