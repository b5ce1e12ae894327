"""A model as a graph of ops: their NumPy reference, fusion, sharding, and lowering to kernel calls."""

from corewise._models.graph.batch import Batch, BatchCapacity, SavedState, SequenceChunk, StatePlan
from corewise._models.graph.fusion import Graph
from corewise._models.graph.kv_cache import CacheLayout, KVCache
from corewise._models.graph.lowering import LoweredGraph, buffer_bytes
from corewise._models.graph.ops.base import KernelWork, Matrix
from corewise._models.graph.reference import NumpyReference
from corewise._models.graph.weights import PackedStack, PackedWeights, QuantSpec, QuantSpecs

__all__ = [
    "Batch",
    "BatchCapacity",
    "CacheLayout",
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
    "SavedState",
    "SequenceChunk",
    "StatePlan",
    "buffer_bytes",
]  # fmt: skip
