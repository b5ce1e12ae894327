"""Post-training quantization to standard ONNX: activations in bytes, and weights scaled by channel."""

from corewise._cnn.int8.accuracy import agreement, outputs_of, read_samples
from corewise._cnn.int8.quantization import Int8Result, quantization_report, quantize, quantize_on_noise

__all__ = [
    "Int8Result",
    "agreement",
    "outputs_of",
    "quantization_report",
    "quantize",
    "quantize_on_noise",
    "read_samples",
]
