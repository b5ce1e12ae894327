"""Calibration: observes activation ranges, equalizes channels, and rounds every layer.

A layer can divide an output channel by any number for free, since each has its own weight scale. The layers
that read the channel multiply it back, and only ReLUs, pools and sums may lie between.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto

from corewise._cnn.engines import open_ort, translate_errors
from corewise._cnn.int8.network import ConvLayer, FloatGraph, Floats
from corewise._cnn.int8.qdq import as_float, as_qdq, plan
from corewise._cnn.int8.rounding import ActivationScale, PatchStats, quantize_layer
from corewise._cnn.model import Array, OnnxModel
from corewise._errors import CorewiseError
from corewise._progress import progress

Bounds: TypeAlias = dict[str, Floats]
"""By tensor, [2, channels]: the lowest and the highest value that matters. They include zero."""

_COVARIANCE_IMAGES = 64
"""Covariances settle far sooner than extremes do."""


@dataclass(frozen=True)
class ActivationObserver:
    """It runs the network as it is at each call, and advances by images."""

    model: OnnxModel
    network: FloatGraph
    samples: Array
    threads: int
    advance: Callable[[float], None]

    def bounds(self, tensors: Collection[str]) -> Bounds:
        addends = {
            name: other for name in tensors if (other := self._residual_addend(name)) and other in tensors
        }
        bounds: Bounds = {}
        for found in self._activations(tensors, self.samples):
            for name, values in found.items():
                if name in addends and values.shape == found[addends[name]].shape:
                    values = np.maximum(values, np.minimum(-found[addends[name]], 0))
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
        for found in self._activations(
            {layer.input for layer in layers.values()}, self.samples[:_COVARIANCE_IMAGES]
        ):
            for name, layer in layers.items():
                patches[name].add(found[layer.input])
        return patches

    def _residual_addend(self, tensor: str) -> str | None:
        """What it is added to before a ReLU. How far it falls below minus that changes nothing."""
        match self.network.consumers[tensor]:
            case [node] if node.op_type == "Add" and node.output[0] not in self.network.outputs:
                if [consumer.op_type for consumer in self.network.consumers[node.output[0]]] == ["Relu"]:
                    return str(node.input[node.input[0] == tensor])
        return None

    def _activations(self, tensors: Collection[str], samples: Array) -> Iterator[Mapping[str, Floats]]:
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


_HOMOGENEOUS_OPS = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add"}
"""Multiplying all of a channel's inputs by a positive number multiplies its output by the same."""

_FLOOR = 0.1
"""Of the typical channel. One that calibration left quiet may still speak."""
_ALPHA = 0.75
"""1 would make activations even, and 0 the weights that read them. Error feedback helps those."""


@dataclass
class _ScaleGroup:
    """Tensors whose channels can only be scaled together."""

    tensors: set[str]
    producers: list[ConvLayer] = field(default_factory=list)
    consumers: list[ConvLayer] = field(default_factory=list)


def equalize_channels(network: FloatGraph, bounds: Bounds) -> None:
    """Changes the layers' weights, and the bounds to match."""
    for group in _scale_groups(network):
        if not group.consumers or len({len(layer.bias) for layer in group.producers}) > 1:  # a sum broadcasts
            continue
        seen = [bounds[name] for name in sorted(group.tensors) if name in bounds]
        divisors = _divisors([np.abs(each).max(axis=0) for each in seen], group.consumers)
        for layer in group.producers:
            layer.grouped[:] /= divisors.reshape(layer.groups, -1, 1, 1)
            layer.bias /= divisors
        for layer in group.consumers:
            layer.grouped[:] *= divisors.reshape(layer.groups, 1, -1, 1)
        for each in seen:
            each /= divisors


def _divisors(seen: list[Floats], consumers: list[ConvLayer]) -> Floats:
    """A depthwise reader has a scale for each channel, so it loses nothing by them."""
    peaks = _floored(np.max([_relative(each) for each in seen], axis=0))
    dense = [np.abs(layer.grouped) for layer in consumers if layer.kind != "depthwise"]
    if not dense:
        return peaks
    shares = [each / np.maximum(each.max(axis=(2, 3), keepdims=True), 1e-30) for each in dense]
    columns = _floored(
        np.mean([_relative(np.sqrt((each**2).mean(axis=(1, 3))).ravel()) for each in shares], axis=0)
    )
    return np.asarray(peaks**_ALPHA / columns ** (1 - _ALPHA), np.float32)


def _relative(values: Floats) -> Floats:
    return values / (values.mean() or 1)


def _floored(values: Floats) -> Floats:
    return np.maximum(_relative(values), _FLOOR)


def _scale_groups(network: FloatGraph) -> Iterator[_ScaleGroup]:
    producers = {name: node for node in network.nodes for name in node.output}
    done: set[str] = set()
    for layer in network.layers.values():
        if layer.node.output[0] not in done:
            group, is_closed = _connected_group(network, producers, layer.node.output[0])
            done |= group.tensors
            if is_closed:
                yield group


def _connected_group(
    network: FloatGraph, producers: Mapping[str, NodeProto], start: str
) -> tuple[_ScaleGroup, bool]:
    """All that is joined to a tensor, and whether only layers write and read it."""
    group, pending, is_closed = _ScaleGroup({start}), [start], True
    while pending:
        name = pending.pop()
        is_closed &= name in producers and name not in network.outputs
        ends = [(node, group.consumers) for node in network.consumers[name]]
        for node, layers in ends + ([(producers[name], group.producers)] if name in producers else []):
            if node.name in network.layers:
                layers.append(network.layers[node.name])
            elif node.op_type in _HOMOGENEOUS_OPS:
                joined = {*node.input, node.output[0]} - group.tensors
                group.tensors |= joined
                pending += sorted(joined)
            else:
                is_closed = False
    return group, is_closed


class CalibratedGraph:
    def __init__(self, model: OnnxModel, samples: Array, threads: int) -> None:
        self._network = network = FloatGraph(model)
        self.layers = network.layers
        if not self.layers:
            raise CorewiseError(
                f"{model.name} has no float32 convolution or dense layer to quantize. "
                "If it is in float16, name a float32 export."
            )
        with progress("Calibrating", len(samples) + min(len(samples), _COVARIANCE_IMAGES)) as advance:
            observer = ActivationObserver(model, network, samples, threads, advance)
            bounds = observer.bounds(plan(network, self.layers.keys()).quantized)
            equalize_channels(network, bounds)
            self._scales, patches = _activation_scales(network, bounds), observer.patches()
            self._quantized = {
                name: quantize_layer(layer, self._scales[layer.input], patches.pop(name))
                for name, layer in self.layers.items()
            }

    def to_onnx(self, layers: Set[str]) -> onnx.ModelProto:
        return as_qdq(self._network, plan(self._network, layers), self._scales, self._quantized)


def _activation_scales(network: FloatGraph, bounds: Bounds) -> dict[str, ActivationScale]:
    """Nothing is clipped. On ResNet-50, the clipping of least squared error did more harm than good."""
    ranges = {
        name: ActivationScale.from_range(float(each.min()), float(each.max()))
        for name, each in bounds.items()
    }
    for node in network.nodes:
        if node.op_type == "MaxPool" and {node.input[0], node.output[0]} <= ranges.keys():
            ranges[node.output[0]] = ranges[node.input[0]]  # so that it can compare the bytes themselves
    return ranges
