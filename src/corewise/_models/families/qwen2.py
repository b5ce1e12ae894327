"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and optional windows in the later layers."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def read(config: PretrainedConfig) -> DecoderConfig:
    full_layers = config.integer("max_window_layers", 28, low=0, high=2**31)
    return DecoderConfig.read(config, slides=lambda index: index >= full_layers)


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    qkv = blocks.separate_qkv(f"{layer}.self_attn", layer.model, bias=True)
    out = blocks.o_proj(f"{layer}.self_attn.o_proj", layer.model)
    return blocks.attention(x, qkv, out, layer, blocks.rotary(layer.model))


def forward(config: PretrainedConfig) -> Tensor:
    return llama.stack(read(config), attention)


DEFAULTS = sizes(vocab=151_936, context=32_768, hidden=4096, layers=32, heads=32)
DEFAULTS |= {"intermediate_size": 22_016, "num_key_value_heads": 32, "rms_norm_eps": 1e-6}
DEFAULTS |= {"sliding_window": 4096, "use_sliding_window": False}

QWEN2 = Family(forward, DEFAULTS)
