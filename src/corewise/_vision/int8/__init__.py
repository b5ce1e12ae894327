"""Post-training quantization to standard ONNX: activations in bytes, and weights scaled by channel."""

from corewise._vision.int8.quantization import Int8Result, quantize, quantize_on_noise
from corewise._vision.int8.scoring import agreement, outputs_of, read_samples

__all__ = ["Int8Result", "agreement", "outputs_of", "quantize", "quantize_on_noise", "read_samples"]
