"""Published models, from the hub or a folder, as named arrays and one normalised config."""

from corewise._checkpoints.checkpoint import (
    RANDOM_WEIGHTS,
    TOKENIZER_TENSOR,
    Checkpoint,
    RandomCheckpoint,
    SavedCheckpoint,
    TransformersCheckpoint,
    open_checkpoint,
)
from corewise._checkpoints.config import GenerationConfig, PretrainedConfig
from corewise._checkpoints.rope import Rope
from corewise._checkpoints.safetensors import SafetensorsHeader, read_header
from corewise._checkpoints.tensors import (
    GroupFactor,
    QuantizedTensor,
    QuantScheme,
    StoredFormat,
    TensorInfo,
    Tensors,
)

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
