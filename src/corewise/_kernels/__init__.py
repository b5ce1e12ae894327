"""The kernels of a model's step, and of converting its weights. None knows a model family."""

from corewise._kernels.attention import attend, block_tokens
from corewise._kernels.heads import Heads, Placement, store_kv
from corewise._kernels.inputs import WIDTH_MULTIPLE, Prepared, prepare, prepared_layout
from corewise._kernels.kv_formats import KV_FORMATS, PAGE_TOKENS, KVFormat
from corewise._kernels.lookup import embed, take
from corewise._kernels.matmul import ACTIVATIONS, BLOCK_ROWS, matmul
from corewise._kernels.pack import column_energy, pack
from corewise._kernels.rows import rotation_block
from corewise._kernels.sample import NO_TOKEN, Draws, sample

__all__ = [
    "ACTIVATIONS", "BLOCK_ROWS", "KV_FORMATS", "NO_TOKEN", "PAGE_TOKENS", "WIDTH_MULTIPLE", "Draws",
    "Heads", "KVFormat", "Placement", "Prepared", "attend", "block_tokens", "column_energy", "embed",
    "matmul", "pack", "prepare", "prepared_layout", "rotation_block", "sample", "store_kv", "take",
]  # fmt: skip
