"""The kernels of a model's step, and of converting its weights. None knows a model family."""

from corewise._kernels.activations import ACTIVATIONS, UnaryOp, UnaryOps
from corewise._kernels.attention import (
    QueryBlocks,
    SplitKVWorkspace,
    block_tokens,
    paged_attention,
    split_kv_layout,
)
from corewise._kernels.collectives import all_reduce, gather
from corewise._kernels.experts import Routing, moe_combine, moe_matmul, moe_route, routing_layout
from corewise._kernels.heads import AttentionMetadata, AttentionParams, AttentionWeights, Heads
from corewise._kernels.inputs import (
    WIDTH_MULTIPLE,
    ColumnSlice,
    MatmulInput,
    PackedInput,
    packed_input_layout,
)
from corewise._kernels.kv_formats import KV_FORMATS, PAGE_TOKENS, KVFormat
from corewise._kernels.limits import Roofline, measure_roofline
from corewise._kernels.lookup import embed, take
from corewise._kernels.matmul import BLOCK_ROWS, Epilogue, matmul
from corewise._kernels.norms import NormSpec, elementwise
from corewise._kernels.pack import column_energy, pack
from corewise._kernels.rows import rotation_block
from corewise._kernels.sample import NO_TOKEN, SamplingMetadata, sample
from corewise._kernels.trust import trusted_isa

__all__ = [
    "ACTIVATIONS",
    "BLOCK_ROWS",
    "KV_FORMATS",
    "NO_TOKEN",
    "PAGE_TOKENS",
    "WIDTH_MULTIPLE",
    "AttentionMetadata",
    "AttentionParams",
    "AttentionWeights",
    "ColumnSlice",
    "Epilogue",
    "Heads",
    "KVFormat",
    "MatmulInput",
    "NormSpec",
    "PackedInput",
    "QueryBlocks",
    "Roofline",
    "Routing",
    "SamplingMetadata",
    "SplitKVWorkspace",
    "UnaryOp",
    "UnaryOps",
    "all_reduce",
    "block_tokens",
    "column_energy",
    "elementwise",
    "embed",
    "gather",
    "matmul",
    "measure_roofline",
    "moe_combine",
    "moe_matmul",
    "moe_route",
    "pack",
    "packed_input_layout",
    "paged_attention",
    "rotation_block",
    "routing_layout",
    "sample",
    "split_kv_layout",
    "take",
    "trusted_isa",
]  # fmt: skip
