"""For each of llama.cpp's architectures, what its converter did to the transformers checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping, RowOrder


def _original(file: GgufHparams, family: str, names: Mapping[str, str], **config: Any) -> HfMapping:
    return HfMapping({"model_type": family} | file.shared() | config, {"output": "lm_head", **names})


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
    file: GgufHparams, family: str, names: Mapping[str, str] = _LLAMA, *, partial: bool = False, **config: Any
) -> HfMapping:
    rope, bias = file.rope(may_be_partial=partial), "blk.0.attn_q.bias" in file.tensors
    return _original(file, family, names, attention_bias=bias, **rope, **config)


def _megatron(layer: str, attention: str = "self_attention") -> dict[str, str]:
    return {
        **_under(layer, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        **_under(f"{layer}.{attention}", attn_qkv="query_key_value", attn_output="dense"),
        **_under(f"{layer}.mlp", ffn_up="dense_h_to_4h", ffn_down="dense_4h_to_h"),
    }


def _experts(file: GgufHparams) -> dict[str, Any]:
    return {"num_local_experts": file.experts, "num_experts_per_tok": file.get("expert_used_count", 0)}


def _halves(heads: int, dim: int) -> RowOrder:
    """llama.cpp's Llama turns neighbouring channels together, where transformers' pairs a head's halves."""
    return np.arange(heads * (dim // 2) * 2).reshape(heads, dim // 2, 2).swapaxes(1, 2).ravel()


def _by_head(file: GgufHparams) -> dict[str, RowOrder]:
    """From all queries, all keys and all values, to each KV head's queries, key and value in turn."""
    dim, groups = file.head_dim, file.kv_heads
    if file.heads % groups:
        raise file.invalid("attention.head_count_kv", f"a divisor of the {file.heads} attention heads")
    rows = np.split(np.arange((file.heads + 2 * groups) * dim), np.cumsum([file.heads, groups]) * dim)
    return {"attn_qkv": np.hstack([part.reshape(groups, -1) for part in rows]).ravel()}


def llama(file: GgufHparams) -> HfMapping:
    """Mistral too, whose window the converter drops, and Mixtral."""
    if file.experts:
        moe = f"{_LAYER}.block_sparse_moe"
        names = _LLAMA | _under(moe, ffn_gate_inp="gate")
        names |= _under(f"{moe}.experts.{{}}", ffn_gate_exps="w1", ffn_down_exps="w2", ffn_up_exps="w3")
        original = _like_llama(file, "mixtral", names, **_experts(file))
    else:
        original = _like_llama(file, "llama", mlp_bias="blk.0.ffn_up.bias" in file.tensors)
    orders = {"attn_q": _halves(file.heads, file.head_dim), "attn_k": _halves(file.kv_heads, file.head_dim)}
    return replace(original, orders=orders)


def qwen3moe(file: GgufHparams) -> HfMapping:
    names = _LLAMA | _under(_LAYER, ffn_gate_inp="mlp.gate")
    names |= {f"ffn_{part}_exps": f"{_LAYER}.mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    file.expect("expert_weights_norm", True)
    experts: dict[str, Any] = _experts(file) | {
        "moe_intermediate_size": file.expert_inner,
        "norm_topk_prob": True,
    }
    return _like_llama(file, "qwen3_moe", names, **experts)


def gemma(
    file: GgufHparams, family: str = "gemma", names: Mapping[str, str] = _LLAMA, **config: Any
) -> HfMapping:
    return replace(_like_llama(file, family, names, **config), gain_addend=1.0)


def _later_gemma(file: GgufHparams, family: str, layers_of_27b: int, **config: Any) -> HfMapping:
    """Files omit the scale of the scores. As in llama.cpp, the one model that differs goes by its depth."""
    names = _LLAMA | _under(_LAYER, post_attention_norm="post_attention_layernorm")
    names |= _under(_LAYER, ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
    scalar = file.hidden // file.heads if file.layers == layers_of_27b else file.head_dim
    return gemma(file, family, names, query_pre_attn_scalar=scalar, **config)


def gemma2(file: GgufHparams) -> HfMapping:
    file.expect("rope.freq_base_swa", file.get("rope.freq_base", 10_000.0))
    caps = {
        key: file.get(key) for key in ("attn_logit_softcapping", "final_logit_softcapping") if key in file
    }
    return _later_gemma(file, "gemma2", 46, **caps, **file.windows(2, 4096))


def gemma3(file: GgufHparams) -> HfMapping:
    config = file.windows(6, 0) | {
        "rope_local_base_freq": file.get("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }
    return _later_gemma(file, "gemma3_text", 62, **config)


def phi3(file: GgufHparams) -> HfMapping:
    config = {
        "sliding_window": file.get("attention.sliding_window"),
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length", file.context),
    }
    names = _FUSED_GATE | _under(_LAYER, attn_qkv="self_attn.qkv_proj")
    return _like_llama(file, "phi3", names, partial=True, **config)


def gpt_oss(file: GgufHparams) -> HfMapping:
    """The original has each expert's gate and up rows in turn in one matrix."""
    names = _LLAMA | _under(_LAYER, post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.router")
    del names["ffn_norm"]
    names["attn_sinks.weight"] = f"{_LAYER}.self_attn.sinks"
    for part, target in (("gate", "gate_up_proj"), ("up", "gate_up_proj"), ("down", "down_proj")):
        names[f"ffn_{part}_exps.weight"] = f"{_LAYER}.mlp.experts.{target}"
        names[f"ffn_{part}_exps.bias"] = f"{_LAYER}.mlp.experts.{target}_bias"
    file.expect("rope.freq_base_swa", file.get("rope.freq_base", 10_000.0))
    config: dict[str, Any] = _experts(file) | file.windows(2, None) | {"intermediate_size": file.expert_inner}
    original = _like_llama(file, "gpt_oss", names, **config)
    if (scaling := original.config["rope_scaling"]).get("truncate", False) is None:
        scaling["truncate"] = False  # as published; earlier converters did not write it down
    in_turn = np.arange(2 * file.expert_inner).reshape(2, -1).T.ravel()
    orders = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), in_turn)
    return replace(original, orders=orders, transposed=(*orders, "ffn_down_exps"))


def glm4(file: GgufHparams) -> HfMapping:
    norms = _under(_LAYER, post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")
    return _like_llama(file, "glm4", _FUSED_GATE | norms, partial=True)


def chatglm(file: GgufHparams) -> HfMapping:
    """Converted either from transformers' own GLM, or from the remote-code model with its fused QKV."""
    if "blk.0.attn_qkv.weight" not in file.tensors:
        return _like_llama(file, "glm", _FUSED_GATE, partial=True)
    names = _under("transformer", token_embd="embedding.word_embeddings", output="output_layer")
    names |= _under("transformer", output_norm="encoder.final_layernorm")
    names |= _megatron("transformer.encoder.layers.{}")
    file.expect("rope.dimension_count", file.head_dim // 2)
    config = {"multi_query_attention": True, "multi_query_group_num": file.kv_heads}
    config["add_qkv_bias"] = "blk.0.attn_qkv.bias" in file.tensors
    return _like_llama(file, "chatglm", names, partial=True, **config)


def baichuan(file: GgufHparams) -> HfMapping:
    """As in llama.cpp, the 13B and its ALiBi go by its depth."""
    stems, file_rows = ("attn_q", "attn_k", "attn_v"), np.arange(3 * file.heads * file.head_dim)
    order = np.hstack([_halves(2 * file.heads, file.head_dim), np.split(file_rows, 3)[2]])
    names = _LLAMA | dict.fromkeys(stems, f"{_LAYER}.self_attn.W_pack")
    original = _like_llama(file, "baichuan", names, alibi=file.layers == 40)
    return replace(original, orders=dict.fromkeys(stems, order))


def gpt2(file: GgufHparams) -> HfMapping:
    names = {
        **_under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
        **_under("transformer.h.{}", attn_norm="ln_1", attn_qkv="attn.c_attn", attn_output="attn.c_proj"),
        **_under("transformer.h.{}", ffn_norm="ln_2", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"),
    }
    return replace(
        _original(file, "gpt2", names), transposed=("attn_qkv", "attn_output", "ffn_up", "ffn_down")
    )


def gptneox(file: GgufHparams) -> HfMapping:
    names = _under("gpt_neox", token_embd="embed_in", output_norm="final_layer_norm")
    names |= _megatron("gpt_neox.layers.{}", "attention") | {"output": "embed_out"}
    config = file.rope(may_be_partial=True) | {"use_parallel_residual": file.get("use_parallel_residual")}
    return replace(_original(file, "gpt_neox", names, **config), orders=_by_head(file))


def falcon(file: GgufHparams) -> HfMapping:
    """Falcon-7B's layout is the later one with one norm and one KV head."""
    names = _under("transformer", token_embd="word_embeddings", output_norm="ln_f")
    names |= _megatron("transformer.h.{}")
    if has_two_norms := "blk.0.attn_norm_2.weight" in file.tensors:
        names |= _under("transformer.h.{}", attn_norm="ln_mlp", attn_norm_2="ln_attn")
    config = {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1 + has_two_norms}
    return replace(_original(file, "falcon", names, **file.rope(), **config), orders=_by_head(file))


def bloom(file: GgufHparams) -> HfMapping:
    names = _under("transformer", token_embd="word_embeddings", token_embd_norm="word_embeddings_layernorm")
    names |= _under("transformer", output_norm="ln_f") | _megatron("transformer.h.{}")
    return replace(_original(file, "bloom", names), orders=_by_head(file))


def mpt(file: GgufHparams) -> HfMapping:
    layer, bias = "transformer.blocks.{}", file.get("attention.max_alibi_bias", 0)
    names = {
        **_under("transformer", token_embd="wte", output_norm="norm_f"),
        **_under(layer, attn_norm="norm_1", attn_qkv="attn.Wqkv", attn_output="attn.out_proj"),
        **_under(layer, ffn_norm="norm_2", ffn_up="ffn.up_proj", ffn_down="ffn.down_proj"),
    }
    attention = {"alibi": bool(bias), "alibi_bias_max": bias, "clip_qkv": file.get("attention.clamp_kqv")}
    return _original(file, "mpt", names, attn_config=attention)


ARCHITECTURES: dict[str, Callable[[GgufHparams], HfMapping]] = {
    "qwen2": lambda file: _like_llama(file, "qwen2"),
    "qwen3": lambda file: _like_llama(file, "qwen3"),
    "gpt-oss": gpt_oss,
    **{read.__name__: read for read in (llama, qwen3moe, gemma, gemma2, gemma3, phi3, glm4, chatglm)},
    **{read.__name__: read for read in (baichuan, gpt2, gptneox, falcon, bloom, mpt)},
}
"""By `general.architecture`."""
