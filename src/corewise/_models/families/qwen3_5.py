"""Qwen3.5, 3.6 and 3.8: three layers of the gated delta rule to each of gated attention."""

from dataclasses import replace
from typing import NamedTuple

from corewise._checkpoints import PretrainedConfig
from corewise._kernels import StateHeads
from corewise._models.families import blocks, llama, recurrent
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.families.decoder import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes, text_part
from corewise._models.graph.ops import (
    Activation,
    Concat,
    Embed,
    GatedDeltaRule,
    Linear,
    LinearWeights,
    Norm,
    NormWeights,
    Tensor,
)
from corewise._models.graph.views import Weight


class DeltaInputs(NamedTuple):
    """The projections of a delta rule layer: queries, keys and values, the output gate, dt, and beta."""

    qkv: LinearWeights
    z: LinearWeights
    a: LinearWeights
    b: LinearWeights


def read(config: PretrainedConfig) -> DecoderConfig:
    return DecoderConfig.read(config, other_layers=["linear_attention"])


def is_recurrent(layer: DecoderLayer) -> bool:
    config = layer.model.config
    if "layer_types" in config:
        return bool(config.get("layer_types")[layer.index] == "linear_attention")
    return (layer.index + 1) % config.integer("full_attention_interval", 4, high=MAX_LAYERS) > 0


def norm_weights(path: str, width: int, model: DecoderConfig) -> NormWeights:
    return NormWeights(Weight(f"{path}.weight", (width,)).plus(1), model.norm_eps)


def norm(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return Norm(x, norm_weights(path, model.hidden_size, model))


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    (qkv, gate), out = (
        blocks.gated_qkv(path, model, bias=bias),
        blocks.o_proj(f"{path}.o_proj", model, bias=bias),
    )
    q, k = (norm_weights(f"{path}.{of}_norm", model.head_dim, model) for of in "qk")
    positions = blocks.partly_rotary(model)
    return blocks.attention(x, qkv, out, layer, positions, gate=gate, query_norm=q, key_norm=k)


def state_heads(config: PretrainedConfig) -> StateHeads:
    heads = StateHeads(
        num_heads=config.integer("linear_num_value_heads", high=MAX_HEADS),
        num_key_heads=config.integer("linear_num_key_heads", high=MAX_HEADS),
        key_dim=config.integer("linear_key_head_dim", high=MAX_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", high=MAX_HEAD_DIM),
        # A GGUF's heads stay in its own order, since the columns of a quantized `out_proj` cannot be moved.
        tiled=config.flag("linear_heads_tiled", False),
    )
    return recurrent.checked_heads(heads, config, "linear_num_key_heads")


def separate_inputs(path: str, model: DecoderConfig, heads: StateHeads) -> DeltaInputs:
    qkv = 2 * heads.key_width + heads.value_width
    widths = {"qkv": qkv, "z": heads.value_width, "a": heads.num_heads, "b": heads.num_heads}
    return DeltaInputs._make(
        linear_weights(f"{path}.in_proj_{part}", model.hidden_size, width) for part, width in widths.items()
    )


def delta_net(
    x: Tensor, layer: DecoderLayer, inputs: DeltaInputs | None = None, gate: str = "silu"
) -> Tensor:
    model, path, heads = layer.model, f"{layer}.linear_attn", state_heads(layer.model.config)
    qkv, z, a, b = (linear(x, each) for each in inputs or separate_inputs(path, model, heads))
    qkv = Activation(
        recurrent.conv(qkv, f"{path}.conv1d", model.config, "linear_conv_kernel_dim"), model.activation
    )
    a_log, dt_bias = (Weight(f"{path}.{name}", (heads.num_heads,)) for name in ("A_log", "dt_bias"))
    out = GatedDeltaRule(qkv, Concat((a, b)), heads, a_log, dt_bias)
    normed = Norm(out, NormWeights(Weight(f"{path}.norm.weight", (heads.value_dim,)), model.norm_eps))
    out_proj = linear_weights(f"{path}.out_proj", heads.value_width, model.hidden_size)
    return linear(Activation(z, gate) * normed, out_proj)


def stack(model: DecoderConfig, mlp: llama.Block, delta_net: llama.Block = delta_net) -> Tensor:
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("model.layers"):
        mixer = delta_net if is_recurrent(layer) else attention
        x = x + mixer(norm(x, f"{layer}.input_layernorm", model), layer)
        x = x + mlp(norm(x, f"{layer}.post_attention_layernorm", model), layer)
    return Linear(norm(x, "model.norm", model), head)


def dense(config: PretrainedConfig) -> Tensor:
    return stack(read(config), llama.mlp)


def multimodal(text: Family) -> Family:
    prefixes = (("model.", "model.language_model."), ("", "language_model."))
    return replace(text, prepare=text_part, prefixes=prefixes)


DEFAULTS = sizes(vocab=248_320, context=32_768, hidden=4096, layers=32, heads=16) | {
    "intermediate_size": 12_288,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
QWEN3_5_TEXT = Family(
    dense,
    DEFAULTS,
    prefixes=(("model.", "model.language_model."), ("model.", "")),
    unused=r"^(model\.)?(visual|mtp)\.",
)
QWEN3_5 = multimodal(QWEN3_5_TEXT)
REGISTERED = {"qwen3_5": QWEN3_5, "qwen3_5_text": QWEN3_5_TEXT}
