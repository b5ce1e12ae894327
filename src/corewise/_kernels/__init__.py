"""The kernels of a model's step, and of converting its weights. None knows a model family."""

from corewise._kernels.amx_check import trusted_isa
from corewise._kernels.attention import (
    QueryBlocks,
    SplitKVWorkspace,
    block_tokens,
    paged_attention,
    split_kv_layout,
)
from corewise._kernels.attention_layer import AttentionMetadata, AttentionParams, AttentionWeights, Heads
from corewise._kernels.collectives import all_reduce, gather
from corewise._kernels.elementwise import ACTIVATIONS, NormSpec, UnaryOp, UnaryOps, elementwise
from corewise._kernels.kv_formats import KV_FORMATS, PAGE_TOKENS, KVFormat
from corewise._kernels.lookup import embed, take
from corewise._kernels.matmul import BLOCK_ROWS, Epilogue, matmul
from corewise._kernels.matmul_input import (
    WIDTH_MULTIPLE,
    ColumnSlice,
    MatmulInput,
    PackedInput,
    packed_input_layout,
)
from corewise._kernels.moe import Routing, moe_combine, moe_matmul, moe_route, routing_layout
from corewise._kernels.pack import column_energy, pack
from corewise._kernels.recurrent import GateWeights, StateHeads, causal_conv, gated_delta_rule, mamba2_scan
from corewise._kernels.roofline import Roofline, measure_roofline
from corewise._kernels.rows import rotation_block
from corewise._kernels.sampling import NO_TOKEN, SamplingMetadata, sample
from corewise._kernels.state import LOG_ROWS, LOG_SLOTS, LayerState, StateMetadata

__all__ = [
    "ACTIVATIONS",
    "BLOCK_ROWS",
    "KV_FORMATS",
    "LOG_ROWS",
    "LOG_SLOTS",
    "NO_TOKEN",
    "PAGE_TOKENS",
    "WIDTH_MULTIPLE",
    "AttentionMetadata",
    "AttentionParams",
    "AttentionWeights",
    "ColumnSlice",
    "Epilogue",
    "GateWeights",
    "Heads",
    "KVFormat",
    "LayerState",
    "MatmulInput",
    "NormSpec",
    "PackedInput",
    "QueryBlocks",
    "Roofline",
    "Routing",
    "SamplingMetadata",
    "SplitKVWorkspace",
    "StateHeads",
    "StateMetadata",
    "UnaryOp",
    "UnaryOps",
    "all_reduce",
    "block_tokens",
    "causal_conv",
    "column_energy",
    "elementwise",
    "embed",
    "gated_delta_rule",
    "gather",
    "mamba2_scan",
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
