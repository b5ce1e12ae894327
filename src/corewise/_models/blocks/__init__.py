"""The blocks that families are built from."""

from corewise._models.blocks.attention import attention, grouped_qkv, output, separate_qkv, stacked_qkv
from corewise._models.blocks.decoder import DecoderConfig, DecoderLayer, sliding_layers
from corewise._models.blocks.mlp import expert_counts, gated_mlp, mlp, separate_gate, stacked_gate
from corewise._models.blocks.positions import (
    LEARNED,
    PositionEncoding,
    alibi,
    embed_positions,
    partly_rotary,
    rotary,
)
from corewise._models.blocks.weights import affine, layer_norm, linear, outputs_of, rms_norm, vocabulary

__all__ = [
    "LEARNED", "DecoderConfig", "DecoderLayer", "PositionEncoding", "affine", "alibi", "attention", "embed_positions",
    "expert_counts", "gated_mlp", "grouped_qkv", "layer_norm", "linear", "mlp", "output", "outputs_of",
    "partly_rotary", "rms_norm", "rotary", "separate_gate", "separate_qkv", "sliding_layers", "stacked_gate",
    "stacked_qkv", "vocabulary",
]  # fmt: skip
