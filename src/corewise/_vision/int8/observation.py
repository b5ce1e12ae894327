"""What a float network's tensors hold as it runs on the calibration images."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import ValueInfoProto

from corewise._errors import CorewiseError
from corewise._vision.engines import open_ort, translate_errors
from corewise._vision.int8.network import FloatGraph, Floats
from corewise._vision.int8.patches import PatchStats
from corewise._vision.int8.writing import as_float
from corewise._vision.model import Array, OnnxModel

Bounds: TypeAlias = dict[str, Floats]
"""By tensor, [2, channels]: the lowest and the highest value that matters. They include zero."""

PATCHED_IMAGES = 64
"""Covariances settle far sooner than extremes do."""


@dataclass(frozen=True)
class Observer:
    """It runs the network as it is at each call, and advances by images."""

    model: OnnxModel
    network: FloatGraph
    samples: Array
    threads: int
    advance: Callable[[float], None]

    def bounds(self, tensors: Collection[str]) -> Bounds:
        partners = {name: other for name in tensors if (other := self._partner(name)) and other in tensors}
        bounds: Bounds = {}
        for found in self._values(tensors, self.samples):
            for name, values in found.items():
                if name in partners and values.shape == found[partners[name]].shape:
                    values = np.maximum(values, np.minimum(-found[partners[name]], 0))
                rows = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1)
                low, high = bounds.get(name, (0, 0))
                low, high = np.minimum(low, rows.min(axis=1)), np.maximum(high, rows.max(axis=1))
                bounds[name] = np.array([low, high])
        if broken := [name for name in bounds if not np.isfinite(bounds[name]).all()]:
            raise CorewiseError(f"{self.model.name} is damaged: it computes NaN or infinity at {broken[0]}.")
        return bounds

    def patches(self) -> dict[str, PatchStats]:
        """By layer."""
        layers = self.network.layers
        patches = {name: PatchStats(layer) for name, layer in layers.items()}
        for found in self._values({layer.input for layer in layers.values()}, self.samples[:PATCHED_IMAGES]):
            for name, layer in layers.items():
                patches[name].add(found[layer.input])
        return patches

    def _partner(self, tensor: str) -> str | None:
        """What it is added to before a ReLU. How far it falls below minus that changes nothing."""
        match self.network.readers[tensor]:
            case [node] if node.op_type == "Add" and node.output[0] not in self.network.outputs:
                if [reader.op_type for reader in self.network.readers[node.output[0]]] == ["Relu"]:
                    return str(node.input[node.input[0] == tensor])
        return None

    def _values(self, tensors: Collection[str], samples: Array) -> Iterator[Mapping[str, Floats]]:
        """[rows, channels, *sides] for each run. A dense layer on a map has a row for each pixel."""
        network, inner = self.network, sorted({*tensors, *self.network.outputs} - {self.network.input})
        proto = as_float(network)
        proto.graph.output.extend(ValueInfoProto(name=name) for name in inner if name not in network.outputs)
        with translate_errors("onnxruntime", "load", self.model):
            session = open_ort(proto.SerializeToString(), self.threads)
        size = self.model.fixed_batch or 1
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            feeds = {network.input: np.resize(batch, (size, *batch.shape[1:]))}
            with translate_errors("onnxruntime", "run", self.model):
                found = feeds | dict(zip(inner, session.run(inner, feeds), strict=True))
            yield {name: found[name] for name in tensors}
            self.advance(len(batch))
