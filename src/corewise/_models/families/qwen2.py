"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and optional windows in some layers.

Qwen2-MoE and Qwen1.5-MoE add mixtures of experts, with a shared expert.
"""

from functools import partial

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, experts, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def max_window_layers(config: PretrainedConfig) -> int:
    return config.integer("max_window_layers", 28, low=0, high=2**31)


def read(config: PretrainedConfig) -> DecoderConfig:
    full_layers = max_window_layers(config)
    return DecoderConfig.read(config, slides=lambda index: index >= full_layers)


def attention(x: Tensor, layer: DecoderLayer, *, bias: bool = True) -> Tensor:
    qkv = blocks.separate_qkv(f"{layer}.self_attn", layer.model, bias=bias)
    out = blocks.o_proj(f"{layer}.self_attn.o_proj", layer.model)
    return blocks.attention(x, qkv, out, layer, blocks.rotary(layer.model))


def qwen2(config: PretrainedConfig) -> Tensor:
    return llama.stack(read(config), attention)


def qwen2_moe(config: PretrainedConfig) -> Tensor:
    limit = max_window_layers(config)
    model = DecoderConfig.read(config, slides=lambda index: index % 2 == 0 and index < limit)
    return llama.stack(model, partial(attention, bias=config.flag("qkv_bias", True)), experts.qwen_shared)


DEFAULTS = sizes(vocab=151_936, context=32_768, hidden=4096, layers=32, heads=32)
DEFAULTS |= {"intermediate_size": 22_016, "num_key_value_heads": 32, "rms_norm_eps": 1e-6}
DEFAULTS |= {"sliding_window": 4096, "use_sliding_window": False}

QWEN2 = Family(qwen2, DEFAULTS)
QWEN2_MOE = Family(
    qwen2_moe,
    DEFAULTS
    | sizes(vocab=151_936, context=32_768, hidden=2048, layers=24, heads=16)
    | {"intermediate_size": 5632, "num_key_value_heads": 16, "shared_expert_intermediate_size": 5632}
    | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    {"num_local_experts": "num_experts"},
)
