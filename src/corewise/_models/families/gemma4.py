"""Gemma 4's text model, in which the full-attention layers have larger heads than the sliding ones.

E2B and E4B give each layer an embedding of its own, and their last layers reuse earlier layers' keys and
values. The 26B has experts beside each MLP. It and the 31B take the full layers' values from their keys.
"""

import math
from dataclasses import replace

from corewise import _checks as check
from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.config import MAX_VOCAB_SIZE
from corewise._checks import ConfigReader
from corewise._models.families import blocks, decoder, experts, gemma, gemma3
from corewise._models.families.blocks import linear, linear_weights, rms_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes, text_part
from corewise._models.graph import ops
from corewise._models.graph.ops import Attention, Linear, Norm, NormWeights, Tensor
from corewise._models.graph.ops.row_table import EmbedColumns
from corewise._models.graph.views import Weight

_SLIDING, _FULL = "sliding_attention", "full_attention"


def forward(config: PretrainedConfig) -> Tensor:
    model = _read(config)
    layers = [_with_own_heads(layer, config) for layer in model.layers("model.layers")]
    caching = len(layers) - config.integer("num_kv_shared_layers", 0, low=0, high=len(layers) - 1)
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x = embedded = ops.Embed(embedding) * model.hidden_size**0.5
    latest: dict[str, Attention] = {}
    scalar = Weight("", (1,)).rows([0] * model.hidden_size)
    # The layers that share KV get their inputs apart, so that only rows that need logits compute them.
    for run, shares_kv in ((layers[:caching], False), (layers[caching:], True)):
        inputs = _per_layer_inputs(embedded, run) if run else None
        for layer in run:
            normed = rms_norm(x, f"{layer}.input_layernorm", model)
            attended = _shared_attention(normed, layer, latest) if shares_kv else _attention(normed, layer)
            latest[_kind(layer)] = attended
            out = blocks.o_proj(f"{layer}.self_attn.o_proj", layer.model, bias=_has_bias(layer))
            x = x + rms_norm(linear(attended, out), f"{layer}.post_attention_layernorm", model)
            x = x + rms_norm(_mlp(x, layer, shares_kv), f"{layer}.post_feedforward_layernorm", model)
            if inputs:
                width, place = inputs.width // len(run), layer.index - run[0].index
                x = x + _gated_input(x, ops.Slice(inputs, place * width, (place + 1) * width), layer)
            x = ops.ScaleChannels(x, replace(scalar, name=f"{layer}.layer_scalar"))
    return gemma.capped(Linear(rms_norm(x, "model.norm", model), head), config)


def _attention(x: Tensor, layer: DecoderLayer) -> Attention:
    model, is_full = layer.model, _kind(layer) == _FULL
    q, k, v = blocks.separate_qkv(f"{layer}.self_attn", model, bias=_has_bias(layer))
    queries, keys = linear(x, q), linear(x, k)
    values = keys if is_full and model.config.flag("attention_k_eq_v", False) else linear(x, v)
    rope = blocks.rotary(model, gemma3.rope_settings(model.config)[is_full]).rope
    return Attention(
        *(queries, keys, values, model.head_dim, 1.0, rope),
        window=layer.window,
        query_norm=_head_norm(layer, "q"),
        key_norm=_head_norm(layer, "k"),
        value_norm=NormWeights(None, model.norm_eps, group=model.head_dim),
    )


def _shared_attention(x: Tensor, layer: DecoderLayer, latest: dict[str, Attention]) -> Attention:
    model, source = layer.model, latest.get(_kind(layer))
    if not source or (source.head_dim, source.heads.num_kv_heads) != (model.head_dim, model.num_kv_heads):
        wanted = f"few enough that layer {layer.index} finds a cache of its type and size"
        raise model.config.invalid("num_kv_shared_layers", wanted)
    queries = blocks.separate_qkv(f"{layer}.self_attn", model, bias=_has_bias(layer)).queries
    return source.sharing_kv(linear(x, queries), _head_norm(layer, "q"))


def _head_norm(layer: DecoderLayer, of: str) -> NormWeights:
    weight = Weight(f"{layer}.self_attn.{of}_norm.weight", (layer.model.head_dim,))
    return NormWeights(weight, layer.model.norm_eps)


def _mlp(x: Tensor, layer: DecoderLayer, shares_kv: bool) -> Tensor:
    model, config = layer.model, layer.model.config
    times = 2 if config.flag("use_double_wide_mlp", False) and shares_kv else 1
    weights = blocks.separate_gate_up(f"{layer}.mlp", experts.with_inner(model, "intermediate_size", times))
    dense = blocks.gated_mlp(rms_norm(x, f"{layer}.pre_feedforward_layernorm", model), weights, model)
    if not config.flag("enable_moe_block", False):
        return dense
    dense = rms_norm(dense, f"{layer}.post_feedforward_layernorm_1", model)
    router_input = Norm(x, NormWeights(Weight(f"{layer}.router.scale", (x.width,)), model.norm_eps))
    routed = experts.routed(
        rms_norm(x, f"{layer}.pre_feedforward_layernorm_2", model),
        layer.path,
        experts.with_inner(model),
        scores=experts.router_logits(router_input, f"{layer}.router.proj", model) * x.width**-0.5,
        expert_scales=f"{layer}.router.per_expert_scale",
    )
    return dense + rms_norm(routed, f"{layer}.post_feedforward_layernorm_2", model)


def _per_layer_inputs(embedded: Tensor, run: list[DecoderLayer]) -> Tensor | None:
    """Side by side for these layers: a mix of each one's own embedding and a projection of the common one."""
    model, config, layers = run[0].model, run[0].model.config, len(run[0].model.windows)
    width = config.integer("hidden_size_per_layer_input", 0, low=0, high=decoder.MAX_HIDDEN_SIZE // layers)
    if not width:
        return None
    rows = config.integer("vocab_size_per_layer_input", low=config.vocab_size, high=MAX_VOCAB_SIZE)
    own = run[0].index * width, (run[-1].index + 1) * width
    looked_up = EmbedColumns(Weight("model.embed_tokens_per_layer.weight", (rows, layers * width)), *own)
    projection = Weight("model.per_layer_model_projection.weight", (layers * width, embedded.width))
    norm = NormWeights(Weight("model.per_layer_projection_norm.weight", (width,)), model.norm_eps)
    scaled = looked_up * math.sqrt(width)
    projected = Linear(embedded, projection.block(*own)) * embedded.width**-0.5
    return (scaled + Norm(projected, norm)) * math.sqrt(0.5)


def _gated_input(x: Tensor, own_input: Tensor, layer: DecoderLayer) -> Tensor:
    gate = linear(x, linear_weights(f"{layer}.per_layer_input_gate", x.width, own_input.width))
    out = linear_weights(f"{layer}.per_layer_projection", own_input.width, x.width)
    gated = ops.Activation(gate, layer.model.activation) * own_input
    return rms_norm(linear(gated, out), f"{layer}.post_per_layer_input_norm", layer.model)


def _kind(layer: DecoderLayer) -> str:
    return str(layer.model.config.get("layer_types")[layer.index])


def _has_bias(layer: DecoderLayer) -> bool:
    return layer.model.config.flag("attention_bias", False)


def _read(config: PretrainedConfig) -> DecoderConfig:
    """As in transformers, the last layer has full attention whatever the config says."""

    def slides(index: int) -> bool:
        return (index + 1) % 6 > 0

    layers = config.integer("num_hidden_layers", high=decoder.MAX_LAYERS)
    *body, _ = decoder.sliding_layers(config, layers, slides)
    kinds = [*(_SLIDING if is_sliding else _FULL for is_sliding in body), _FULL]
    if not all(kind in config.section("rope_parameters") for kind in kinds):
        raise config.invalid("rope_parameters", "a table for each of the layer types")
    for key in config.table("per_layer_config"):
        if not any(_is_number(key, index) for index in range(layers)):
            raise config.invalid("per_layer_config", f"a table by the numbers of the {layers} layers")
    members = {**config.members, "layer_types": kinds, "per_layer_config": None}
    if members.get("use_bidirectional_attention") == "vision":  # text stays causal
        del members["use_bidirectional_attention"]
    return DecoderConfig.read(replace(config, members=members), slides=slides)


def _with_own_heads(layer: DecoderLayer, config: ConfigReader) -> DecoderLayer:
    """Published configs give the full layers' sizes, and transformers 5 saves them in `per_layer_config`."""
    model, own, keys = layer.model, config, ("global_head_dim", "num_global_key_value_heads")
    if "per_layer_config" in config:
        table, keys = config.section("per_layer_config"), ("head_dim", "num_key_value_heads")
        own = table.section(next((key for key in table.members if _is_number(key, layer.index)), ""))
        check.known_keys(own.source, own.members, keys)
    elif _kind(layer) == _SLIDING:
        return layer
    elif not config.flag("attention_k_eq_v", False):
        keys = keys[0], "num_key_value_heads"
    kv_heads = own.integer(keys[1], model.num_kv_heads, high=model.num_heads)
    if model.num_heads % kv_heads:
        raise own.invalid(keys[1], f"a divisor of the {model.num_heads} attention heads")
    head_dim = own.integer(keys[0], model.head_dim, high=decoder.MAX_HEAD_DIM)
    return replace(layer, model=replace(model, head_dim=head_dim, num_kv_heads=kv_heads))


def _is_number(key: str, number: int) -> bool:
    return key == str(number).zfill(len(key))


_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = sizes(vocab=262_144, context=131_072, hidden=2304, layers=30, heads=8) | gemma.SHARED_DEFAULTS
_DEFAULTS |= {
    "intermediate_size": 9216,
    "num_key_value_heads": 4,
    "global_head_dim": 512,
    "rope_parameters": _ROPES,
}

GEMMA4_TEXT = Family(
    forward,
    _DEFAULTS
    | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144},
    {
        "hidden_act": "hidden_activation",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
    },
    prefixes=(("model.", "model.language_model."), ("", "language_model."), ("model.", "")),
    # Published checkpoints keep K and V for the layers that share another's.
    unused=r"^(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\.|\.self_attn\.[kv]_(proj|norm)\.",
)
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "max_position_embeddings": 262_144}
GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT, defaults=_DEFAULTS | _UNIFIED_DEFAULTS | {"use_bidirectional_attention": "vision"}
)
GEMMA4 = replace(GEMMA4_TEXT, prepare=text_part)
GEMMA4_UNIFIED = replace(GEMMA4_UNIFIED_TEXT, prepare=text_part)
