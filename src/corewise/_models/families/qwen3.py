"""Qwen3: Llama with a norm on each head's query and key, and in Qwen3-MoE mixtures of small experts."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama, qwen2
from corewise._models.families.decoder import MAX_INTERMEDIATE_SIZE, MAX_LAYERS, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import MoE, NormWeights, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    q, k = (NormWeights(Weight(f"{path}.{of}_norm.weight", (model.head_dim,)), model.norm_eps) for of in "qk")
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model), query_norm=q, key_norm=k)


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, config = layer.model, layer.model.config
    dense_layers = config.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list) or any(type(index) is not int for index in dense_layers):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.integer("decoder_sparse_step", 1, high=MAX_LAYERS)
    if layer.index in dense_layers or (layer.index + 1) % step:
        return llama.mlp(x, layer)
    count, top_k = blocks.expert_counts(model)
    inner = config.integer("moe_intermediate_size", 768, high=MAX_INTERMEDIATE_SIZE)
    narrow = replace(model, intermediate_size=inner)
    scores = blocks.linear(x, blocks.linear_weights(f"{layer}.mlp.gate", model.hidden_size, count))
    experts = tuple(blocks.separate_gate_up(f"{layer}.mlp.experts.{i}", narrow) for i in range(count))
    return MoE(x, scores, experts, top_k, config.flag("norm_topk_prob", False), model.activation)


def qwen3(config: PretrainedConfig) -> Tensor:
    return llama.stack(qwen2.read(config), attention)


def qwen3_moe(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config, slides=lambda index: True), attention, moe)


QWEN3 = Family(qwen3, qwen2.DEFAULTS | {"head_dim": 128})
QWEN3_MOE = Family(
    qwen3_moe,
    qwen2.DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    | {"num_local_experts": 128, "num_experts_per_tok": 8},
    {"num_local_experts": "num_experts"},
)
