"""Any model on whole arrays, with nothing done to its inputs or outputs."""

from collections.abc import Mapping

import numpy as np

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._vision.engines import load_raw_session, translate_errors
from corewise._vision.model import Array, OnnxModel, as_type
from corewise._vision.onnx_files import PortSpec
from corewise._vision.settings import CnnSettings


class RawSession:
    """It serves one thread at a time."""

    def __init__(self, model: OnnxModel, settings: CnnSettings) -> None:
        self._model, self._engine, self._session = model, settings.engine, load_raw_session(model, settings)

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        feeds = _checked_feeds(self._model, inputs)
        with translate_errors(self._engine, "run", self._model):
            outputs = self._session(feeds)
        return {port.name: output for port, output in zip(self._model.outputs, outputs, strict=True)}


def _checked_feeds(model: OnnxModel, inputs: object) -> dict[str, Array]:
    names = [port.name for port in model.inputs]
    feeds = inputs if isinstance(inputs, Mapping) else dict.fromkeys(names[:1], inputs)
    if set(feeds) != set(names):
        raise CorewiseError(f"{model.name} takes arrays named {', '.join(names)}, and no others.")
    return {port.name: _fitted(feeds[port.name], port) for port in model.inputs}


def _fitted(array: object, port: PortSpec) -> Array:
    if not isinstance(array, np.ndarray):
        raise check.invalid(port.name, array, f"an array of {port}")
    if not array.size or not port.takes(array.shape):
        raise CorewiseError(f"{port.name} must be {port}, not {list(array.shape)}.")
    return as_type(array, port.dtype, port.name)
