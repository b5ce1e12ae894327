"""llama.cpp's GGUF files, shown as the transformers checkpoints that they were converted from."""

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.gguf.model import Gguf, choose, is_gguf, matching, models_among, offer, parts_of

__all__ = ["SCHEMES", "Gguf", "choose", "is_gguf", "matching", "models_among", "offer", "parts_of"]
