"""Post-training static quantization to standard QDQ ONNX: uint8 activations, and per-channel int8 weights.

The quantizer is our own because the libraries' are less accurate. On ResNet-50, the KL divergence from FP32
is 6 times ours or more with NNCF, and 16 times or more with `onnxruntime.quantization`, which reaches the
guard's 98% only with 5 of 54 layers in float. `benchmarks/vision_quantizers.py` repeats the comparison.
"""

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
