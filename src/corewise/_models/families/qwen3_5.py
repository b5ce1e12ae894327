"""Qwen3.5, 3.6 and 3.8: three layers of the gated delta rule to each of gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from corewise._checkpoints import PretrainedConfig
from corewise._kernels import StateHeads
from corewise._models.families import blocks, experts, llama, mtp, recurrent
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


def decoder_layer(x: Tensor, layer: DecoderLayer, mixer: llama.Block, mlp: llama.Block) -> Tensor:
    x = x + mixer(norm(x, f"{layer}.input_layernorm", layer.model), layer)
    return x + mlp(norm(x, f"{layer}.post_attention_layernorm", layer.model), layer)


def forward(config: PretrainedConfig, mlp: llama.Block, delta_net: llama.Block = delta_net) -> Tensor:
    config.require("attn_output_gate", True, "attention without an output gate in this family")
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.unsupported("output_gate_type", "another gate on the delta rule in this family")
    model = read(config)
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("model.layers"):
        x = decoder_layer(x, layer, delta_net if is_recurrent(layer) else attention, mlp)
    return Linear(norm(x, "model.norm", model), head)


def mtp_head(config: PretrainedConfig, logits: Tensor, mlp: llama.Block) -> mtp.MtpHead:
    model = read(config)
    layer = replace(model.layers("")[-1], path="mtp.layers.0")
    return mtp.head(
        logits,
        mtp.MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm").under("mtp"),
        partial(norm_weights, width=model.hidden_size, model=model),
        partial(decoder_layer, layer=layer, mixer=attention, mlp=mlp),
    )


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    layer.model.config.require(
        "norm_topk_prob", True, "routing weights that do not add up to 1 in this family"
    )
    return experts.qwen_shared(x, layer)


def family(defaults: Mapping[str, Any], mlp: llama.Block, delta_net: llama.Block = delta_net) -> Family:
    return Family(
        partial(forward, mlp=mlp, delta_net=delta_net),
        defaults,
        {"num_local_experts": "num_experts"},
        prefixes=(
            ("model.", "model.language_model."),
            ("model.", ""),
            ("", "language_model."),
            ("mtp.", "model.mtp."),
        ),
        unused=r"^(model\.)?(visual|mtp)\.",
        mtp=partial(mtp_head, mlp=mlp),
    )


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
MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
QWEN3_5_TEXT = family(DEFAULTS, llama.mlp)
QWEN3_5 = replace(QWEN3_5_TEXT, prepare=text_part)
QWEN3_5_MOE_TEXT = family(MOE_DEFAULTS, moe)
QWEN3_5_MOE = replace(QWEN3_5_MOE_TEXT, prepare=text_part)
