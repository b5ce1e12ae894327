"""Falcon: parallel attention and MLP, after one norm or two. Falcon-RW is sequential, with ALiBi."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, bias = layer.model, layer.model.config.flag("bias", False)
    qkv = blocks.grouped_qkv(f"{layer}.self_attention.query_key_value", model, bias=bias)
    out = blocks.o_proj(f"{layer}.self_attention.dense", model, bias=bias)
    if model.config.flag("alibi", False):  # it is added before the scores are scaled
        return blocks.attention(x, qkv, out, layer, blocks.alibi(model, scale=model.head_dim**-0.5))
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model))


def forward(config: PretrainedConfig) -> Tensor:
    model, bias = DecoderConfig.read(config), config.flag("bias", False)
    is_new, is_parallel = config.flag("new_decoder_architecture", False), config.flag("parallel_attn", True)
    has_two_norms = is_new and config.integer("num_ln_in_parallel_attn", 2, high=2) == 2
    if is_new:
        config.require("parallel_attn", True, "blocks in turn with new_decoder_architecture")
    embedding, head = blocks.embedding_and_head("transformer.word_embeddings", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("transformer.h"):
        normed = layer_norm(x, f"{layer}.ln_attn" if has_two_norms else f"{layer}.input_layernorm", model)
        attended = x + attention(normed, layer)
        if has_two_norms:
            normed = layer_norm(x, f"{layer}.ln_mlp", model)
        elif not is_parallel:
            normed = layer_norm(attended, f"{layer}.post_attention_layernorm", model)
        up, down = f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h"
        x = attended + blocks.mlp(normed, up, down, model, bias=bias)
    return Linear(layer_norm(x, "transformer.ln_f", model), head)


def _with_kv_heads(config: ConfigReader) -> ConfigReader:
    """`num_kv_heads` counts only in the new architecture. The old has one, or one for each query head."""
    if config.flag("new_decoder_architecture", False):
        return config
    count = 1 if config.flag("multi_query", True) else None
    return replace(config, members={**config.members, "num_kv_heads": count})


FALCON = Family(
    forward,
    sizes(vocab=65_024, context=2048, hidden=4544, layers=32, heads=71)
    | {"hidden_act": "gelu", "tie_word_embeddings": True},
    {
        "hidden_size": "n_embed",
        "intermediate_size": "ffn_hidden_size",
        "num_key_value_heads": "num_kv_heads",
        "hidden_act": "activation",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    _with_kv_heads,
    prefixes=(("transformer.", ""),),
)
