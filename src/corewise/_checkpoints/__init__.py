"""Published models, from the hub or a folder, as named arrays and one normalised config."""

from corewise._checkpoints.arrays import TensorInfo
from corewise._checkpoints.checkpoint import (
    RANDOM_WEIGHTS,
    TOKENIZER_TENSOR,
    Checkpoint,
    RandomCheckpoint,
    SavedCheckpoint,
    TransformersCheckpoint,
    open_checkpoint,
)
from corewise._checkpoints.config import PretrainedConfig
from corewise._checkpoints.generation import GenerationConfig
from corewise._checkpoints.quantized import GroupFactor, QuantizedTensor, QuantScheme, StoredFormat
from corewise._checkpoints.rope import Rope
from corewise._checkpoints.safetensors import SafetensorsHeader, read_header
from corewise._checkpoints.tensors import Tensors

__all__ = [
    "RANDOM_WEIGHTS",
    "TOKENIZER_TENSOR",
    "Checkpoint",
    "GenerationConfig",
    "GroupFactor",
    "PretrainedConfig",
    "QuantScheme",
    "QuantizedTensor",
    "RandomCheckpoint",
    "Rope",
    "SafetensorsHeader",
    "SavedCheckpoint",
    "StoredFormat",
    "TensorInfo",
    "Tensors",
    "TransformersCheckpoint",
    "open_checkpoint",
    "read_header",
]
