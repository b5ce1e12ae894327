"""CNN inference on ONNX Runtime and OpenVINO: what lies round those engines, which do the arithmetic."""

from importlib.util import find_spec

from corewise._errors import CorewiseError

for _package in ("onnx", "onnxruntime", "PIL"):
    if find_spec(_package) is None:
        raise CorewiseError(f"CNNs need {_package}. Run `pip install '.[vision]'` in a clone of corewise.")
