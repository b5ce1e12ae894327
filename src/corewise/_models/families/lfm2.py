"""LFM2 and 2.5, dense and with experts: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable
from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._kernels.moe import RouterSpec
from corewise._models.families import blocks, experts, recurrent
from corewise._models.families.blocks import linear, linear_weights, rms_norm
from corewise._models.families.decoder import (
    MAX_CHANNELS,
    MAX_INTERMEDIATE_SIZE,
    MAX_LAYERS,
    DecoderConfig,
    DecoderLayer,
)
from corewise._models.families.family import Family, sizes, text_part
from corewise._models.families.llama import Block
from corewise._models.graph.ops import Embed, Linear, NormWeights, Tensor
from corewise._models.graph.views import Weight


def short_conv(x: Tensor, layer: DecoderLayer) -> Tensor:
    config, path, width = layer.model.config, f"{layer}.conv", layer.model.hidden_size
    bias = config.flag("conv_bias", False)
    config.integer("num_hidden_layers", high=MAX_CHANNELS // (3 * width))
    in_proj = linear_weights(f"{path}.in_proj", width, 3 * width, bias=bias)
    b, c, x = (linear(x, blocks.select_outputs(in_proj, range(i * width, (i + 1) * width))) for i in range(3))
    y = c * recurrent.conv(b * x, f"{path}.conv", config, "conv_L_cache", bias=bias)
    return linear(y, linear_weights(f"{path}.out_proj", width, width, bias=bias))


def head_norm(path: str, model: DecoderConfig) -> NormWeights:
    return NormWeights(Weight(f"{path}.weight", (model.head_dim,)), model.norm_eps)


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path = layer.model, f"{layer}.self_attn"
    qkv, out = blocks.separate_qkv(path, model), blocks.o_proj(f"{path}.out_proj", model)
    q, k = (head_norm(f"{path}.{of}_layernorm", model) for of in "qk")
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model), query_norm=q, key_norm=k)


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    weights = blocks.separate_gate_up(f"{layer}.feed_forward", layer.model, experts.NUMBERED)
    return blocks.gated_mlp(x, weights, layer.model)


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    config, path = layer.model.config, f"{layer}.feed_forward"
    if layer.index < config.integer("num_dense_layers", low=0, high=MAX_LAYERS):
        return mlp(x, layer)
    scale = config.number("routed_scaling_factor", 1.0, low=1e-6, high=1e6)
    router = RouterSpec("sigmoid", config.flag("norm_topk_prob", True), epsilon=1e-6, scale=scale)
    bias = f"{path}.expert_bias" if config.flag("use_expert_bias", True) else None
    return experts.routed(
        x, path, experts.with_inner(layer.model), router, names=experts.NUMBERED, choice_bias=bias
    )


def stack(
    model: DecoderConfig, attention: Block = attention, mlp: Block = mlp, *, post_norms: bool = False
) -> Tensor:
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer, kind in zip(model.layers("model.layers"), model.config.get("layer_types"), strict=True):
        for name, block in (("operator", short_conv if kind == "conv" else attention), ("ffn", mlp)):
            branch = block(rms_norm(x, f"{layer}.{name}_norm", model), layer)
            x = x + (rms_norm(branch, f"{layer}.post_{name}_norm", model) if post_norms else branch)
    return Linear(rms_norm(x, "model.embedding_norm", model), head)


def read(
    config: PretrainedConfig, layer_type: Callable[[int], str], *, windows: bool = False
) -> DecoderConfig:
    """`layer_type(index)` stands in for `layer_types` where the config has none."""
    config.require("block_use_swiglu", True, "an ungated MLP in this family")
    config.require("use_pos_enc", True, "attention without RoPE in this family")
    if "layer_types" not in config:
        kinds = [layer_type(index) for index in range(config.integer("num_hidden_layers", high=MAX_LAYERS))]
        config = replace(config, members={**config.members, "layer_types": kinds})
    slides = (lambda index: layer_type(index) == "sliding_attention") if windows else None
    return DecoderConfig.read(config, slides=slides, activation="silu", other_layers=["conv"])


def _read(config: PretrainedConfig) -> DecoderConfig:
    """The first releases list their attention layers by index."""
    indices = config.get("full_attn_idxs", range(MAX_LAYERS))
    if not isinstance(indices, list | range) or any(type(index) is not int for index in indices):
        raise config.invalid("full_attn_idxs", "a list of layer indices")
    attending = set(indices)
    return read(config, lambda index: "full_attention" if index in attending else "conv")


def dense(config: PretrainedConfig) -> Tensor:
    """The config may state the width of an ungated MLP, from which the gated one's follows."""
    inner = config.integer("intermediate_size", high=MAX_INTERMEDIATE_SIZE)
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if "block_ffn_dim_multiplier" in config:
            inner = int(inner * config.number("block_ffn_dim_multiplier", low=1e-3, high=1e3))
            inner += -inner % config.integer("block_multiple_of", high=MAX_INTERMEDIATE_SIZE)
    return stack(_read(replace(config, members={**config.members, "intermediate_size": inner})))


def sparse(config: PretrainedConfig) -> Tensor:
    return stack(_read(config), mlp=moe)


def causal_only(config: ConfigReader) -> ConfigReader:
    """Encoders share the decoders' `model_type` and tensors, so only their class tells them apart."""
    if any(name in str(config.get("architectures")) for name in ("Bidirectional", "D1Model")):
        raise config.unsupported("architectures", "models that do not generate text")
    return config


def multimodal(text: Family) -> Family:
    return replace(
        text,
        prepare=lambda config: text_part(causal_only(config)),
        prefixes=(("model.", "model.language_model."),),
        unused=r"^model\.(vision_tower|multi_modal_projector)\.",
    )


DEFAULTS = {"num_key_value_heads": 8, "tie_word_embeddings": True, "rope_theta": 1e6, "conv_L_cache": 3}
SPELLINGS = {"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"}
LFM2 = Family(
    dense,
    sizes(vocab=65_536, context=128_000, hidden=2560, layers=32, heads=32)
    | DEFAULTS
    | {"intermediate_size": 12_288, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    SPELLINGS | {"intermediate_size": "block_ff_dim"},
    prepare=causal_only,
)
LFM2_MOE = Family(
    sparse,
    sizes(vocab=65_536, context=128_000, hidden=2048, layers=32, heads=32)
    | DEFAULTS
    | {"intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    SPELLINGS | {"num_local_experts": "num_experts"},
    prepare=causal_only,
)
LFM2_VL = multimodal(LFM2)
