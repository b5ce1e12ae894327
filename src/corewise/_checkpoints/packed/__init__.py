"""Quantized checkpoints in the transformers format, under the names and shapes of the unquantized model."""

from corewise._checkpoints.packed.settings import (
    CONFIG_KEYS,
    Quantization,
    declared_quantization,
    parse_quantization,
)
from corewise._checkpoints.packed.tensors import PackedTensors

__all__ = ["CONFIG_KEYS", "PackedTensors", "Quantization", "declared_quantization", "parse_quantization"]
