"""The ops that models are written in. Each defines all of its behaviour in one file: see `base`."""

from corewise._models.graph.ops.attention import Attention, PagedAttention
from corewise._models.graph.ops.base import FusedOp, LinearWeights, Matrix, OpCost, Stack, Tensor, nodes_of
from corewise._models.graph.ops.elementwise import (
    Activation,
    Add,
    Clamp,
    Concat,
    Multiply,
    Norm,
    NormWeights,
    Repeat,
    Scale,
    ScaleChannels,
    Slice,
    SoftCap,
)
from corewise._models.graph.ops.linear import Embed, EmbedPositions, Linear
from corewise._models.graph.ops.moe import FusedMoE, MLPWeights, MoE
from corewise._models.graph.ops.recurrent import CausalConv, GatedDeltaRule, Mamba2

__all__ = [
    "Activation", "Add", "Attention", "CausalConv", "Clamp", "Concat", "Embed", "EmbedPositions",
    "FusedMoE", "FusedOp", "GatedDeltaRule", "Linear", "LinearWeights", "MLPWeights", "Mamba2", "Matrix",
    "MoE", "Multiply", "Norm", "NormWeights", "OpCost", "PagedAttention", "Repeat", "Scale",
    "ScaleChannels", "Slice", "SoftCap", "Stack", "Tensor", "nodes_of",
]  # fmt: skip
