"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with gated residual streams, sparse attention and n-gram tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from corewise._checkpoints import PretrainedConfig
from corewise._kernels.indexer import MAX_GROUPS, Sparsity
from corewise._models.families import blocks, experts, llama, mtp, ngrams, qwen3_5, streams
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.families.decoder import MAX_HEAD_DIM, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, text_part
from corewise._models.graph.ops import Activation, Concat, Embed, Linear, Slice, Tensor, nodes_of
from corewise._models.graph.ops.hidden import PreviousRow
from corewise._models.graph.ops.indexer import TopGroups
from corewise._models.graph.ops.sparse_attention import SparseAttention
from corewise._models.graph.ops.streams import AddToStreams

MAX_INDEXER_HEADS = 64
MAX_INDEXER_BUDGET = 2**16
GROUP_SIZES = (2, 4, 8, 16)


def sparsity(config: PretrainedConfig) -> Sparsity:
    if (size := config.integer("indexer_compress_ratio", high=MAX_INDEXER_BUDGET)) not in GROUP_SIZES:
        raise config.unsupported("indexer_compress_ratio", f"groups of other sizes than {GROUP_SIZES}")
    if (budget := config.integer("indexer_budget", high=MAX_INDEXER_BUDGET)) % size:
        raise config.invalid("indexer_budget", f"a multiple of the {size} tokens in a group")
    if config.max_positions > MAX_GROUPS * size:
        raise config.unsupported("max_position_embeddings", f"indexing over {MAX_GROUPS * size:,} tokens")
    return Sparsity(size, budget // size)


def indexer(x: Tensor, path: str, model: DecoderConfig, positions: blocks.PositionEncoding) -> TopGroups:
    config, rotary_dim = model.config, positions.rotary_dim or model.head_dim
    config.require("indexer_kv_heads", 1, "an indexer with several key heads")
    dim = config.integer("indexer_head_dim", low=rotary_dim, high=MAX_HEAD_DIM)
    width = dim * config.integer("indexer_n_heads", high=MAX_INDEXER_HEADS)
    if config.flag("indexer_separate_qk", False):  # as in a GGUF, where their types may differ
        q = linear_weights(f"{path}.q_proj", x.width, width)
        k = linear_weights(f"{path}.k_proj", x.width, dim)
    else:
        both = linear_weights(f"{path}.index_qk_proj", x.width, width + dim)
        q, k = (blocks.select_outputs(both, rows) for rows in (range(width), range(width, width + dim)))
    norms = (qwen3_5.norm_weights(f"{path}.{of}_layernorm", dim, model) for of in "qk")
    assert positions.rope
    return TopGroups(linear(x, q), linear(x, k), sparsity(config), positions.rope, rotary_dim, *norms)


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    (qkv, gate), positions = blocks.gated_qkv(path, model, bias=bias), blocks.partly_rotary(model)
    groups = indexer(x, f"{path}.indexer", model, positions)
    queries, keys, values = (linear(x, part) for part in qkv)
    q, k = (qwen3_5.norm_weights(f"{path}.{of}_norm", model.head_dim, model) for of in "qk")
    shape = model.head_dim, model.head_dim**-0.5, positions.rope, positions.rotary_dim
    attended = SparseAttention(queries, keys, values, *shape, query_norm=q, key_norm=k, groups=groups)
    out = blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    return linear(attended * Activation(linear(x, gate), "sigmoid"), out)


def delta_net(x: Tensor, layer: DecoderLayer) -> Tensor:
    gate = layer.model.config.choice("output_gate_type", ("sigmoid", "silu"), layer.model.activation)
    return qwen3_5.delta_net(x, layer, gate=gate)


def read(config: PretrainedConfig) -> DecoderConfig:
    return DecoderConfig.read(config, other_layers=["linear_attention", "indexed_attention"])


def forward(config: PretrainedConfig, mlp: llama.Block) -> Tensor:
    model, hashes = read(config), ngrams.hashes(config)
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x = streams.copies(Embed(embedding), model)
    for layer in model.layers("model.layers"):
        if layer.index in hashes:
            x = x + ngrams.block(x, hashes[layer.index], layer)
        x = streams.decoder_layer(x, layer, delta_net if qwen3_5.is_recurrent(layer) else attention, mlp)
    return Linear(streams.mix(x, "model.hyper_connection_mixer", model), head)


def mtp_head(config: PretrainedConfig, logits: Tensor, mlp: llama.Block) -> mtp.MtpHead:
    """It reads the model's streams. It attends to every token, as a head has no state for an indexer."""
    model = read(config)
    last = next(node for node in reversed(nodes_of(logits)) if isinstance(node, AddToStreams))
    token, width = qwen3_5.norm(mtp.embedding(logits), "mtp.pre_fc_norm_embedding", model), model.hidden_size
    previous = streams.norm(PreviousRow(last), "mtp.pre_fc_norm_hidden", model)
    parts: list[Tensor] = [Slice(previous, start, start + width) for start in range(0, previous.width, width)]
    if config.flag("mtp_fc_fused", False):  # as in a GGUF
        parts = [linear(Concat((token, each)), linear_weights("mtp.fc", 2 * width, width)) for each in parts]
    else:
        token = linear(token, linear_weights("mtp.fc_embedding", width, width))
        parts = [token + linear(each, linear_weights("mtp.fc_hidden", width, width)) for each in parts]
    layer = replace(model.layers("")[-1], path="mtp.layers.0")
    x = streams.decoder_layer(Concat(tuple(parts)), layer, qwen3_5.attention, mlp)
    assert isinstance(logits, Linear)
    return mtp.MtpHead(replace(logits, x=streams.mix(x, "mtp.hyper_connection_mixer", model)), x)


def family(mlp: llama.Block, defaults: Mapping[str, Any]) -> Family:
    return replace(
        qwen3_5.family({**DEFAULTS, **defaults}, mlp),
        forward=partial(forward, mlp=mlp),
        constants=ngrams.constants,
        mtp=partial(mtp_head, mlp=mlp),
    )


DEFAULTS = qwen3_5.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MOE = {
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
}
QWEN4_TEXT = family(llama.mlp, _INDEXER | {"indexer_n_heads": 16})
QWEN4_MOE_TEXT = family(experts.qwen_shared, _MOE | _INDEXER | {"indexer_n_heads": 4})
QWEN4_EXP_TEXT = family(experts.qwen_shared, _MOE)
QWEN4, QWEN4_MOE, QWEN4_EXP = (
    replace(text, prepare=text_part) for text in (QWEN4_TEXT, QWEN4_MOE_TEXT, QWEN4_EXP_TEXT)
)
