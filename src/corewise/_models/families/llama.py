"""Llama 1 to 3, and the models that share its architecture, such as SmolLM and TinyLlama."""

from collections.abc import Callable
from typing import TypeAlias

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import rms_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor

Block: TypeAlias = Callable[[Tensor, DecoderLayer], Tensor]


def attention(x: Tensor, layer: DecoderLayer, positions: blocks.PositionEncoding | None = None) -> Tensor:
    model, bias = layer.model, layer.model.config.flag("attention_bias", False)
    qkv = blocks.separate_qkv(f"{layer}.self_attn", model, bias=bias)
    out = blocks.o_proj(f"{layer}.self_attn.o_proj", model, bias=bias)
    return blocks.attention(x, qkv, out, layer, positions or blocks.rotary(model))


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, bias = layer.model, layer.model.config.flag("mlp_bias", False)
    return blocks.gated_mlp(x, blocks.separate_gate_up(f"{layer}.mlp", model, bias=bias), model)


def stack(
    model: DecoderConfig, attention: Block = attention, mlp: Block = mlp, *, normalize_head: bool = False
) -> Tensor:
    """A pre-norm decoder with Llama's tensor names. Many families pass it blocks of their own."""
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Embed(embedding)  # [tokens, hidden]
    for layer in model.layers("model.layers"):
        x = x + attention(rms_norm(x, f"{layer}.input_layernorm", model), layer)
        x = x + mlp(rms_norm(x, f"{layer}.post_attention_layernorm", model), layer)
    return Linear(rms_norm(x, "model.norm", model), head.unit_rows() if normalize_head else head)


def forward(config: PretrainedConfig) -> Tensor:
    return stack(DecoderConfig.read(config))


LLAMA = Family(
    forward,
    sizes(vocab=32_000, context=2048, hidden=4096, layers=32, heads=32)
    | {"intermediate_size": 11_008, "rms_norm_eps": 1e-6},
)
