"""CNN inference on ONNX Runtime and OpenVINO: loading, preprocessing, batching, tuning and quantization."""

from importlib.util import find_spec

from corewise._errors import CorewiseError

for _package in ("onnx", "onnxruntime"):
    if find_spec(_package) is None:
        raise CorewiseError(f"CNNs need {_package}. Run `pip install '.[vision]'` in a clone of corewise.")
