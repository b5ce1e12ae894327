"""A model as recorded operations: their meaning in NumPy, their fusion, and their lowering to kernels."""

from corewise._graph.batch import Batch, BatchCapacity, SequenceChunk
from corewise._graph.buffers import buffer_bytes
from corewise._graph.fusion import Graph
from corewise._graph.kv_cache import KVCache
from corewise._graph.lowering import KernelWork, LoweredGraph
from corewise._graph.reference import NumpyReference
from corewise._graph.steps import Matrix
from corewise._graph.weights import PackedStack, PackedWeights, QuantSpec, QuantSpecs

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
