"""A tiny random model of every family and variant. They share their sizes, and so most of their kernels."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from corewise._engine.api.loading import ModelSource
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import NumpyReference
from support import layouts, tiny
from support.layouts import (
    CONTEXT,
    EXPERT_INNER,
    EXPERTS,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    LLAMA,
    SIZES,
    STANDARD,
    TOKEN_IDS,
    WINDOW,
)
from support.stored_logits import POSITIONS, TOKENS
from support.tokenizer import CHATML, VOCAB_SIZE, write_tokenizer

STORED_FOLDER = Path(__file__).with_name("family_logits")
TRAINED = "original_max_position_embeddings"

_SLIDING = LLAMA | {"sliding_window": WINDOW}
_MIXTURE = _SLIDING | {
    "intermediate_size": EXPERT_INNER,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
_QWEN_MOE = LLAMA | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
_GEMMA = _SLIDING | {"query_pre_attn_scalar": 12}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_GPT = TOKEN_IDS | {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": HEADS, "n_positions": CONTEXT}
_NEOX = STANDARD | {"intermediate_size": layouts.PLAIN_INNER}
_OPT = STANDARD | {"ffn_dim": layouts.PLAIN_INNER}
_FALCON_NEW = STANDARD | {"new_decoder_architecture": True, "num_kv_heads": KV_HEADS}
_MPT = TOKEN_IDS | {"d_model": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "max_seq_len": CONTEXT}
_BLOOM = TOKEN_IDS | {"n_embed": HIDDEN, "n_layer": LAYERS, "num_attention_heads": HEADS}
_BAICHUAN = SIZES | {"intermediate_size": layouts.GATED_INNER, "model_max_length": CONTEXT}
_CHATGLM = TOKEN_IDS | {"padded_vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN, "num_attention_heads": HEADS}
_CHATGLM |= {"num_layers": LAYERS, "kv_channels": HEAD_DIM, "ffn_hidden_size": layouts.GATED_INNER}
_CHATGLM |= {"seq_length": CONTEXT, "add_qkv_bias": True, "multi_query_group_num": KV_HEADS}


def _longrope(pairs, trained):
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(2, 9, pairs).tolist(),
    }
    return {"rope_scaling": {"type": "longrope", **factors}, TRAINED: trained}


def _variant(family, base, **changes):
    return base | changes | {"model_type": family}


VARIANTS = {
    "llama": _variant("llama", LLAMA),
    "llama-dynamic": _variant(
        "llama", LLAMA, max_position_embeddings=75, rope_scaling={"type": "dynamic", "factor": 4.0}
    ),
    "mistral": _variant("mistral", _SLIDING),
    "mixtral": _variant("mixtral", _MIXTURE),
    "qwen2": _variant("qwen2", _SLIDING, tie_word_embeddings=True),
    "qwen2-sliding": _variant("qwen2", _SLIDING, use_sliding_window=True, max_window_layers=1),
    "qwen3": _variant("qwen3", LLAMA),
    "qwen3_moe": _variant("qwen3_moe", _QWEN_MOE, norm_topk_prob=True),
    "qwen3_moe-mixed": _variant("qwen3_moe", _QWEN_MOE, mlp_only_layers=[0]),
    "gemma": _variant("gemma", LLAMA, hidden_act="gelu"),
    "gemma2": _variant("gemma2", _GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=5.0),
    "gemma3_text": _GEMMA3,
    "gemma3_text-tables": _variant(
        "gemma3_text", _GEMMA, layer_types=list(_GEMMA3_ROPES), rope_parameters=_GEMMA3_ROPES
    ),
    "gemma3": {"model_type": "gemma3", "text_config": _GEMMA3, "vision_config": _VISION, "eos_token_id": [2]},
    "phi3": _variant("phi3", _SLIDING | _longrope(8, 256)),
    "phi3-long": _variant("phi3", LLAMA | _longrope(4, 64), partial_rotary_factor=0.5),
    "glm": _variant("glm", LLAMA),
    "glm4": _variant("glm4", LLAMA),
    "chatglm": _variant("chatglm", _CHATGLM, multi_query_attention=True, rope_ratio=50),
    "chatglm-full": _variant("chatglm", _CHATGLM, multi_query_attention=False),
    "baichuan-rope": _variant("baichuan", _BAICHUAN, max_position_embeddings=CONTEXT),
    "baichuan-alibi": _variant("baichuan", _BAICHUAN),
    "baichuan2": _variant("baichuan", _BAICHUAN, vocab_size=125_696),  # which is how its head is known
    "gpt_oss": _variant(
        "gpt_oss",
        _MIXTURE,
        swiglu_limit=1.5,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "truncate": False, TRAINED: 128},
    ),
    "gpt2": _variant("gpt2", _GPT),
    "gpt2-scaled": _variant("gpt2", _GPT, scale_attn_by_inverse_layer_idx=True, layer_norm_epsilon=0.01),
    "gptj": _variant("gptj", _GPT, rotary_dim=8),
    "gpt_neox": _variant("gpt_neox", _NEOX, rotary_pct=0.5, rotary_emb_base=500),
    "gpt_neox-serial": _variant("gpt_neox", _NEOX, use_parallel_residual=False),
    "opt": _variant("opt", _OPT),
    "opt-350m": _variant("opt", _OPT, word_embed_proj_dim=32, do_layer_norm_before=False),
    "falcon-7b": _variant("falcon", STANDARD, num_kv_heads=HEADS),
    "falcon-40b": _variant("falcon", _FALCON_NEW),
    "falcon-11b": _variant("falcon", _FALCON_NEW, num_ln_in_parallel_attn=1, rope_theta=500.0),
    "falcon-rw": _variant("falcon", STANDARD, alibi=True, bias=True, multi_query=False, parallel_attn=False),
    "mpt": _variant("mpt", _MPT),
    "mpt-clipped": _variant("mpt", _MPT, attn_config={"clip_qkv": 1.5, "softmax_scale": 0.4}),
    "bloom": _variant("bloom", _BLOOM),
    "bloom-normed": _variant("bloom", _BLOOM, apply_residual_connection_post_layernorm=True),
    **tiny.VARIANTS,
}
"""config.json of each. `TOKENS` are twice dynamic RoPE's trained context, so their length is not rounded."""


def random_tensors(config, seed=0):
    tensors = layouts.RandomTensors(config, seed)
    (layouts.LAYOUTS | tiny.LAYOUTS)[config["model_type"]](tensors)
    return dict(tensors)


def write_variant(folder, name, *, edit=None, **changes):
    """`changes` go into config.json, but not into the tensors. `edit` may alter the dict of tensors."""
    tensors = random_tensors(VARIANTS[name])
    if edit:
        edit(tensors)
    return write_checkpoint(folder, VARIANTS[name] | changes, tensors)


def write_checkpoint(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, chat_template=CHATML)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def reference_logits(folder):
    """Of `TOKENS`, by corewise's operations in NumPy."""
    model = ModelSource.open(folder)
    return NumpyReference(checked_tensors(model.checkpoint, model.graph).read, [TOKENS]).run(
        model.graph.logits
    )


def mtp_logits(folder, tokens):
    """Row `i` is what the MTP head predicts from token `i`, and from the model's hidden row before it."""
    model = ModelSource.open(folder)
    return NumpyReference(checked_tensors(model.checkpoint, model.graph).read, [tokens]).run(
        model.graph.mtp.logits
    )


def sample(logits):
    """The part of the logits of `TOKENS` that is stored."""
    return logits[POSITIONS, :VOCAB_SIZE]


@cache
def stored(name):
    """`sample` of transformers' logits. `python -m support.oracle` stores them again."""
    return np.load(STORED_FOLDER / f"{name}.npy")
