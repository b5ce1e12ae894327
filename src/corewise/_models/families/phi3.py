"""Phi-3 and Phi-4: Llama with stacked matrices, an optional sliding window, and RoPE on part of a head."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    qkv = blocks.stacked_qkv(f"{layer}.self_attn.qkv_proj", layer.model)
    out = blocks.o_proj(f"{layer}.self_attn.o_proj", layer.model)
    return blocks.attention(x, qkv, out, layer, blocks.partly_rotary(layer.model))


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    weights = blocks.stacked_gate_up(f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj", layer.model)
    return blocks.gated_mlp(x, weights, layer.model)


def forward(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config, slides=lambda index: True), attention, mlp)


PHI3 = Family(
    forward,
    sizes(vocab=32_064, context=4096, hidden=3072, layers=32, heads=32)
    | {"intermediate_size": 8192, "original_max_position_embeddings": 4096},
)
