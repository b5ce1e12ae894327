"""Qwen3: Llama with a norm on each head's query and key, and in Qwen3-MoE mixtures of small experts."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, experts, llama, qwen2
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import NormWeights, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    q, k = (NormWeights(Weight(f"{path}.{of}_norm.weight", (model.head_dim,)), model.norm_eps) for of in "qk")
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model), query_norm=q, key_norm=k)


def qwen3(config: PretrainedConfig) -> Tensor:
    return llama.stack(qwen2.read(config), attention)


def qwen3_moe(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config, slides=lambda index: True), attention, experts.qwen)


QWEN3 = Family(qwen3, qwen2.DEFAULTS | {"head_dim": 128})
QWEN3_MOE = Family(
    qwen3_moe,
    qwen2.DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    {"num_local_experts": "num_experts"},
)
