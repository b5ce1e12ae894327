"""A model as recorded operations: their meaning in NumPy, their fusion, and their lowering to kernels."""

from corewise._graph.batch import Batch, Capacity, Span
from corewise._graph.buffers import buffer_bytes
from corewise._graph.fusion import Graph
from corewise._graph.kv_cache import KVCache
from corewise._graph.lowering import Lowered, Work
from corewise._graph.reference import Reference
from corewise._graph.steps import Matrix
from corewise._graph.weights import Form, Forms, Packed, Weights

__all__ = [
    "Batch", "Capacity", "Form", "Forms", "Graph", "KVCache", "Lowered", "Matrix", "Packed", "Reference",
    "Span", "Weights", "Work", "buffer_bytes",
]  # fmt: skip
