"""Post-training quantization to standard ONNX: activations in bytes, and weights scaled by channel."""

from corewise._vision.int8.quantization import Outcome, quantize, quantize_blindly
from corewise._vision.int8.scoring import agreement, outputs_of, read_samples

__all__ = ["Outcome", "agreement", "outputs_of", "quantize", "quantize_blindly", "read_samples"]
