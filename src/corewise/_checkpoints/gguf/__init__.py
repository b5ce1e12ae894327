"""llama.cpp's GGUF files, shown as the transformers checkpoints that they were converted from."""

from corewise._checkpoints.gguf.blocks import SCHEMES

__all__ = ["SCHEMES"]
