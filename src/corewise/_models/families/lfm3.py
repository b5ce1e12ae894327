"""LFM3: LFM2 with sliding layers, a gate on each head of attention, and a norm after each block."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, lfm2
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import LinearWeights, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, config, path = layer.model, layer.model.config, f"{layer}.self_attn"
    bias = config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    q, k = (lfm2.head_norm(f"{path}.{of}_norm", model) for of in "qk")
    gate = _gate(path, model) if config.flag("use_attention_gate", True) else None
    positions = blocks.rotary(model, _rope_settings(config, config.get("layer_types")[layer.index]))
    return blocks.attention(x, qkv, out, layer, positions, gate=gate, query_norm=q, key_norm=k)


def _gate(path: str, model: DecoderConfig) -> LinearWeights:
    """Under the publisher's name, or that of transformers."""
    shape = (model.num_heads, model.hidden_size)
    return LinearWeights(Weight(f"{path}.gate_proj.weight", shape, copies=(f"{path}.g_proj.weight",)))


def _rope_settings(config: PretrainedConfig, layer_type: str) -> ConfigReader:
    """The publisher's `default` RoPE with a partial factor is what transformers calls `proportional`.

    transformers ignores that factor, while the publisher's own code and llama.cpp follow it.
    """
    if not (table := config.section("rope_parameters").table(layer_type)):
        raise config.invalid("rope_parameters", f"an object with a table for {layer_type}")
    if table.get("rope_type", "default") == "default" and table.get("partial_rotary_factor", 1) != 1:
        table = table | {"rope_type": "proportional"}
    return replace(config, members={**config.members, "rope_parameters": table})


def _default_layer_type(index: int) -> str:
    return "conv" if index % 2 or not index else "full_attention" if index % 4 else "sliding_attention"


def forward(config: PretrainedConfig) -> Tensor:
    model = lfm2.read(config, _default_layer_type, windows=True)
    return lfm2.stack(model, attention, post_norms=config.flag("use_sandwich_norm", True))


_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
LFM3 = Family(
    forward,
    sizes(vocab=128_000, context=128_000, hidden=2048, layers=24, heads=16)
    | lfm2.DEFAULTS
    | {"intermediate_size": 7680, "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7}
    | {"sliding_window": 256, "rope_parameters": _ROPES},
    lfm2.SPELLINGS,
    prepare=lfm2.causal_only,
)
LFM3_VL = lfm2.multimodal(LFM3)
