"""A model as recorded operations: their meaning in NumPy, their fusion, and their lowering to kernels."""

from corewise._models.graph.batch import Batch, BatchCapacity, SequenceChunk
from corewise._models.graph.buffers import buffer_bytes
from corewise._models.graph.fusion import Graph
from corewise._models.graph.kv_cache import KVCache
from corewise._models.graph.lowering import KernelWork, LoweredGraph
from corewise._models.graph.ops import Matrix
from corewise._models.graph.reference import NumpyReference
from corewise._models.graph.weights import PackedStack, PackedWeights, QuantSpec, QuantSpecs

__all__ = [
    "Batch",
    "BatchCapacity",
    "Graph",
    "KVCache",
    "KernelWork",
    "LoweredGraph",
    "Matrix",
    "NumpyReference",
    "PackedStack",
    "PackedWeights",
    "QuantSpec",
    "QuantSpecs",
    "SequenceChunk",
    "buffer_bytes",
]  # fmt: skip
