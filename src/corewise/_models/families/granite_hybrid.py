"""Granite 4: Granite's stack, with Mamba-2 in most layers or in none, and with or without experts."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, granite, mamba2
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family
from corewise._models.graph.ops import Tensor

_MAMBA = ("mamba", "linear_attention")


def mixer(x: Tensor, layer: DecoderLayer) -> Tensor:
    kinds = layer.model.config.get("layer_types")
    if kinds is None or kinds[layer.index] in _MAMBA:
        return mamba2.mixer(x, f"{layer}.mamba", layer.model, layer.model.activation)
    return granite.attention(x, layer)


def forward(config: PretrainedConfig) -> Tensor:
    config.require("normalization_function", "rmsnorm", "another norm in this family")
    model = DecoderConfig.read(config, other_layers=[*_MAMBA, "attention"])
    has_experts = config.integer("num_local_experts", low=0, high=blocks.MAX_EXPERTS) > 0
    return granite.stack(model, mixer, granite.moe if has_experts else granite.shared_mlp)


def _without_rope_by_default(config: ConfigReader) -> ConfigReader:
    """A null means no RoPE too, where Granite 3 would have it."""
    kind = config.get("position_embedding_type", "nope")
    return replace(config, members={**config.members, "position_embedding_type": kind})


GRANITE_HYBRID = Family(
    forward,
    {**granite.GRANITE_MOE.defaults, "shared_intermediate_size": 1024}
    | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4},
    {"layer_types": "layers_block_type"},
    prepare=_without_rope_by_default,
)
