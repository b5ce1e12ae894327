"""Queries choose 5 or 6 groups, of up to 75. Indexers have many heads, so that no two groups score zero."""

import numpy as np

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import FAMILIES, ngrams
from support.layouts import EXPERT_INNER, EXPERTS, HIDDEN
from support.stored_logits import TOKENS
from support.tiny import qwen3_5

_DENSE = qwen3_5.HYBRID | {"layer_types": ["linear_attention", "full_attention"]}
_DENSE |= {"hc_count": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid", "indexer_kv_heads": 1}
_DENSE |= {"indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 24, "indexer_compress_ratio": 4}
_MOE = _DENSE | {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_INNER}
_MOE |= {"shared_expert_intermediate_size": EXPERT_INNER}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": HIDDEN, "ple_conv_kernel_size": 4, "ngram_size": 3}
_NGRAMS |= {"heads_per_ngram": 1, "ngram_vocab_size_base": 100, "make_ngram_vocab_size_divisible_by": 128}
_NGRAMS |= {"split_ngram_parts": 4, "eos_token_id": [TOKENS[30]]}
_ODD = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "indexed_attention", "linear_attention"]}
_ODD |= {"hc_count": 3, "hc_lowrank": 11, "output_gate_type": "silu", "norm_topk_prob": False}
_ODD |= {"indexer_n_heads": 7, "indexer_head_dim": 21, "indexer_budget": 10, "indexer_compress_ratio": 2}
_ODD |= {"ple_layer_ids": [3, 1], "ple_embed_dim": 42, "ple_conv_kernel_size": 3, "ngram_size": 4, "seed": 7}
_ODD |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 20, "make_ngram_vocab_size_divisible_by": 11}
_ODD |= {"split_ngram_parts": 5, "eos_token_id": [TOKENS[30], 2]}
_MTP = {"mtp_num_hidden_layers": 1}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": HIDDEN}


def _multimodal(family, text):
    return {
        "model_type": family,
        "text_config": text | {"model_type": f"{family}_text"},
        "vision_config": _VISION,
    }


VARIANTS = {
    "qwen4": _multimodal("qwen4", _DENSE),
    "qwen4_text": _DENSE | {"model_type": "qwen4_text", "tie_word_embeddings": True},
    "qwen4_moe": _multimodal("qwen4_moe", _MOE),
    "qwen4_moe_text-odd": _MOE | _ODD | {"model_type": "qwen4_moe_text"},
    "qwen4_exp": _multimodal("qwen4_exp", _MOE | _NGRAMS),
    # Within its budget, where the MTP head's dense attention is exact.
    "qwen4_exp_text": _MOE | _NGRAMS | _MTP | {"model_type": "qwen4_exp_text", "indexer_budget": 256},
}


def hyper_connection(t, path, config, *, injects=True):
    width, rank = config["hc_count"] * HIDDEN, config["hc_lowrank"]
    t.norms(f"{path}.hc_norm", width=width, around=0.0)
    t.linear(f"{path}.input_mix_weight_down", width, rank, gain=4.0)
    t.linear(f"{path}.input_mix_weight_up", rank, width)
    if injects:
        t.linear(f"{path}.block_inject_weight", width, config["hc_count"], gain=4.0)


def indexer(t, path, config):
    dim = config["indexer_head_dim"]
    t.linear(f"{path}.index_qk_proj", HIDDEN, (config["indexer_n_heads"] + 1) * dim)
    t.norms(f"{path}.q_layernorm", f"{path}.k_layernorm", width=dim, around=0.0)


def ngram_layer(t, path, config, hash):
    width, inputs = config["hc_count"] * HIDDEN, config["ple_embed_dim"]
    t.linear(f"{path}.key_proj", inputs, width)
    t.linear(f"{path}.value_proj", inputs, HIDDEN)
    t.norms(*(f"{path}.norm_{of}" for of in ("key", "query", "conv")), width=width, around=0.0)
    t.normal(f"{path}.conv1d.weight", width, 1, config["ple_conv_kernel_size"], deviation=0.2)
    t[f"{path}.ple_embedding.layer_multipliers"] = np.array(hash.multipliers, np.int64)
    t[f"{path}.ple_embedding.ngram_heads_vocab_sizes"] = sizes = np.array(hash.sizes, np.int64)
    t[f"{path}.ple_embedding.ngram_heads_offsets"] = sizes.cumsum() - sizes
    rows = sizes.sum() + -sizes.sum() % config["make_ngram_vocab_size_divisible_by"]
    height = -(-rows // config["split_ngram_parts"])
    for index, first in enumerate(range(0, rows, height)):
        shard = f"{path}.ple_embedding.ngram_embedding.shard_{index}.weight"
        t.normal(shard, min(height, rows - first), inputs // len(sizes))


def decoder_layer(t, layer, config, *, recurrent):
    hyper_connection(t, f"{layer}.attn_hyper_connection", config)
    hyper_connection(t, f"{layer}.mlp_hyper_connection", config)
    if recurrent:
        qwen3_5.delta_net(t, f"{layer}.linear_attn", config)
    else:
        qwen3_5.gated_attention(t, f"{layer}.self_attn")
        indexer(t, f"{layer}.self_attn.indexer", config)
    if "num_experts" in config:
        qwen3_5.shared_experts(t, f"{layer}.mlp", fused=True)
    else:
        t.gated_mlp(f"{layer}.mlp")


def qwen4(t):
    """The hashes are corewise's own. test_qwen4.py checks those against published ones."""
    config = t.config.get("text_config", t.config)
    prefix = "model" if config is t.config else "model.language_model"
    hashes = ngrams.hashes(PretrainedConfig.parse(ConfigReader(t.config, "config.json"), FAMILIES))
    t.linear(f"{prefix}.embed_tokens", HIDDEN, config["vocab_size"], gain=4.0)
    if not t.config.get("tie_word_embeddings"):
        t.linear("lm_head", HIDDEN, config["vocab_size"], gain=4.0)
    hyper_connection(t, f"{prefix}.hyper_connection_mixer", config, injects=False)
    for index in range(config["num_hidden_layers"]):
        decoder_layer(t, f"{prefix}.layers.{index}", config, recurrent=qwen3_5.is_recurrent(config, index))
    for index, hash in hashes.items():
        ngram_layer(t, f"{prefix}.layers.{index}.ple", config, hash)
    if "mtp_num_hidden_layers" in config:
        t.norms("mtp.pre_fc_norm_embedding", around=0.0)
        t.norms("mtp.pre_fc_norm_hidden", width=config["hc_count"] * HIDDEN, around=0.0)
        t.linear("mtp.fc_embedding", HIDDEN, HIDDEN)
        t.linear("mtp.fc_hidden", HIDDEN, HIDDEN)
        decoder_layer(t, "mtp.layers.0", config, recurrent=False)
        hyper_connection(t, "mtp.hyper_connection_mixer", config, injects=False)


LAYOUTS = {config["model_type"]: qwen4 for config in VARIANTS.values()}
MISTAKES = [
    ("qwen4_text", {"indexer_budget": 28}),
    ("qwen4_text", {"indexer_compress_ratio": 2}),
    ("qwen4_text", {"output_gate_type": None}),
    ("qwen4_moe_text-odd", {"eos_token_id": [2, TOKENS[30]]}),
]
CONVERTED = [("qwen4_exp", "qwen4exp", "--no-mtp"), ("qwen4_exp_text", "qwen4exp", "--fuse-qkv")]
WITH_MTP = ["qwen4_exp_text"]
ONE_RANK = list(VARIANTS)
