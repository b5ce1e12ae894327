"""Mistral and Mixtral: Llama with an optional sliding window, and in Mixtral a mixture of experts."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import experts, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def mistral(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config, slides=lambda index: True))


def moe(x: Tensor, layer: DecoderLayer) -> Tensor:
    return experts.routed(x, f"{layer}.block_sparse_moe", layer.model, names=experts.NUMBERED)


def mixtral(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config, slides=lambda index: True), mlp=moe)


_DEFAULTS = sizes(vocab=32_000, context=131_072, hidden=4096, layers=32, heads=32)
_DEFAULTS |= {"intermediate_size": 14_336, "num_key_value_heads": 8}

MISTRAL = Family(mistral, _DEFAULTS | {"rms_norm_eps": 1e-6, "sliding_window": 4096})
MIXTRAL = Family(
    mixtral,
    _DEFAULTS | {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    {"num_local_experts": "num_experts"},
)
