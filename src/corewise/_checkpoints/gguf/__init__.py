"""llama.cpp's GGUF files, shown as the transformers checkpoints that they were converted from."""

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.gguf.files import (
    choose,
    choose_default,
    is_decisive,
    is_gguf,
    matching,
    models_among,
    parts_of,
)
from corewise._checkpoints.gguf.model import Gguf

__all__ = [
    "SCHEMES",
    "Gguf",
    "choose",
    "choose_default",
    "is_decisive",
    "is_gguf",
    "matching",
    "models_among",
    "parts_of",
]
