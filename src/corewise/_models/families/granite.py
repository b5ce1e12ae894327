"""Granite 3: Llama with four multipliers, and in GraniteMoE experts, with or without a shared MLP."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, experts, llama
from corewise._models.families.blocks import rms_norm
from corewise._models.families.decoder import MAX_INTERMEDIATE_SIZE, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import Embed, Linear, Tensor


def multiplier(model: DecoderConfig, key: str) -> float:
    return model.config.number(key, 1.0, low=1e-9, high=1e9)


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    """Granite 4 may have no position encoding, and its models without Mamba load as this family from GGUF."""
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    has_rope = model.config.choice("position_embedding_type", ("rope", "nope"), "rope") == "rope"
    positions = blocks.rotary(model) if has_rope else blocks.NO_POSITIONS
    return blocks.attention(x, qkv, out, layer, positions, scale=multiplier(model, "attention_multiplier"))


def shared_mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path = experts.with_inner(layer.model, "shared_intermediate_size"), f"{layer}.shared_mlp"
    weights = blocks.stacked_gate_up(f"{path}.input_linear", f"{path}.output_linear", model)
    return blocks.gated_mlp(x, weights, model)


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    """The experts, plus `shared_mlp` if the config gives it a size."""
    model, path = layer.model, f"{layer}.block_sparse_moe"
    has_shared = model.config.integer("shared_intermediate_size", 0, low=0, high=MAX_INTERMEDIATE_SIZE)
    scores = experts.router_logits(x, f"{path}.router.layer", model)
    return experts.routed(x, path, model, scores=scores, shared=shared_mlp(x, layer) if has_shared else None)


def stack(model: DecoderConfig, mixer: llama.Block = attention, mlp: llama.Block = llama.mlp) -> Tensor:
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    branch = multiplier(model, "residual_multiplier")
    x = Embed(embedding) * multiplier(model, "embedding_multiplier")
    for layer in model.layers("model.layers"):
        x = x + mixer(rms_norm(x, f"{layer}.input_layernorm", model), layer) * branch
        x = x + mlp(rms_norm(x, f"{layer}.post_attention_layernorm", model), layer) * branch
    return Linear(rms_norm(x, "model.norm", model), head) * (1 / multiplier(model, "logits_scaling"))


def granite(config: PretrainedConfig) -> Tensor:
    return stack(DecoderConfig.read(config))


def granite_moe(config: PretrainedConfig) -> Tensor:
    return stack(DecoderConfig.read(config), mlp=moe)


GRANITE = Family(granite, llama.LLAMA.defaults)
GRANITE_MOE = Family(granite_moe, {**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2})
