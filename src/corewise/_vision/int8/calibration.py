"""A network with every layer rounded, ready to be written with any choice of them in integers."""

from collections.abc import Set

import onnx

from corewise._errors import CorewiseError
from corewise._progress import progress
from corewise._vision.int8.balancing import equalize_channels
from corewise._vision.int8.network import FloatGraph
from corewise._vision.int8.observation import PATCHED_IMAGES, Bounds, Observer
from corewise._vision.int8.plan import plan
from corewise._vision.int8.rounding import ActivationScale, round_layer
from corewise._vision.int8.writing import as_planned
from corewise._vision.model import Array, OnnxModel


class CalibratedGraph:
    def __init__(self, model: OnnxModel, samples: Array, threads: int) -> None:
        self._network = network = FloatGraph(model)
        self.layers = network.layers
        if not self.layers:
            raise CorewiseError(
                f"{model.name} has no float32 convolution or dense layer to quantize. "
                "If it is in float16, name a float32 export."
            )
        with progress("Calibrating", len(samples) + min(len(samples), PATCHED_IMAGES)) as advance:
            observer = Observer(model, network, samples, threads, advance)
            bounds = observer.bounds(plan(network, self.layers.keys()).rounded)
            equalize_channels(network, bounds)
            self._ranges, patches = _ranges(network, bounds), observer.patches()
            self._rounded = {
                name: round_layer(layer, self._ranges[layer.input], patches.pop(name))
                for name, layer in self.layers.items()
            }

    def with_integer(self, layers: Set[str]) -> onnx.ModelProto:
        return as_planned(self._network, plan(self._network, layers), self._ranges, self._rounded)


def _ranges(network: FloatGraph, bounds: Bounds) -> dict[str, ActivationScale]:
    """Nothing is clipped. On ResNet-50, the clipping of least squared error did more harm than good."""
    ranges = {
        name: ActivationScale.spanning(float(each.min()), float(each.max())) for name, each in bounds.items()
    }
    for node in network.nodes:
        if node.op_type == "MaxPool" and {node.input[0], node.output[0]} <= ranges.keys():
            ranges[node.output[0]] = ranges[node.input[0]]  # so that it can compare the bytes themselves
    return ranges
