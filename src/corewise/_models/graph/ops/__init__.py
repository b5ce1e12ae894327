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
    Scale,
    Slice,
    SoftCap,
)
from corewise._models.graph.ops.linear import Embed, EmbedPositions, Linear
from corewise._models.graph.ops.moe import FusedMoE, MLPWeights, MoE

__all__ = [
    "Activation", "Add", "Attention", "Clamp", "Concat", "Embed", "EmbedPositions", "FusedMoE", "FusedOp",
    "Linear", "LinearWeights", "MLPWeights", "Matrix", "MoE", "Multiply", "Norm", "NormWeights", "OpCost",
    "PagedAttention", "Scale", "Slice", "SoftCap", "Stack", "Tensor", "nodes_of",
]  # fmt: skip
