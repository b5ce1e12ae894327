"""Calibration: observes activation ranges, equalizes channels, and quantizes every layer's weights.

An activation has one scale, so small channels lose precision. Cross-layer equalization evens them out: the
producer divides each output channel by a factor, which its per-channel weight scale absorbs, and the
consumers multiply it back. Only positively homogeneous ops (ReLUs, pools and sums) may lie between.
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
"""Activation ranges by tensor name, as [(low, high), channels]. Each range includes zero."""

_COVARIANCE_IMAGES = 64
"""Covariances converge on far fewer images than ranges do."""

_HOMOGENEOUS_OPS = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add"}
"""Ops for which `f(s * x) == s * f(x)` within each channel, for any s > 0."""

_FLOOR = 0.1
"""A channel's least magnitude, relative to the mean. One that is near zero in calibration may not stay so."""
_ALPHA = 0.75
"""SmoothQuant's migration strength: 1 evens out the activations, and 0 their consumers' weights."""


@dataclass(frozen=True)
class ActivationObserver:
    """Runs the float network, with its current weights, on the samples. `advance` counts images."""

    model: OnnxModel
    network: FloatGraph
    samples: Array
    threads: int
    advance: Callable[[float], None]

    def bounds(self, tensors: Collection[str]) -> Bounds:
        """Min-max ranges, less the negative values that a ReLU after a residual Add would zero anyway."""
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
        """The statistics of each layer's input patches, by layer name."""
        layers = self.network.layers
        inputs = {layer.input for layer in layers.values()}
        patches = {name: PatchStats(layer) for name, layer in layers.items()}
        for found in self._activations(inputs, self.samples[:_COVARIANCE_IMAGES]):
            for name, layer in layers.items():
                patches[name].add(found[layer.input])
        return patches

    def _residual_addend(self, tensor: str) -> str | None:
        """`other`, if the tensor's only use is `Relu(tensor + other)`."""
        match self.network.consumers[tensor]:
            case [node] if node.op_type == "Add" and node.output[0] not in self.network.outputs:
                if [consumer.op_type for consumer in self.network.consumers[node.output[0]]] == ["Relu"]:
                    return str(node.input[node.input[0] == tensor])
        return None

    def _activations(self, tensors: Collection[str], samples: Array) -> Iterator[Mapping[str, Floats]]:
        """For each batch, the tensors as [rows, channels, *spatial]. A Gemm on a map has a row per pixel."""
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


@dataclass
class _ScaleGroup:
    """Tensors whose channels can only be scaled together."""

    tensors: set[str]
    producers: list[ConvLayer] = field(default_factory=list)
    consumers: list[ConvLayer] = field(default_factory=list)


def equalize_channels(network: FloatGraph, bounds: Bounds) -> None:
    """Rescales the layers' weights and `bounds` in place. The network computes the same function."""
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
    """The factor for each channel. Depthwise consumers do not count, since their weight scales absorb it."""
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
    """The tensors that homogeneous ops connect to `start`, and whether only layers write and read them."""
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
    """A model with every layer calibrated once, from which any mix of INT8 and float layers is written."""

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
        """The QDQ model with these layers in INT8, and the others in float."""
        return as_qdq(self._network, plan(self._network, layers), self._scales, self._quantized)


def _activation_scales(network: FloatGraph, bounds: Bounds) -> dict[str, ActivationScale]:
    """Per-tensor min-max scales. On ResNet-50, MSE-optimal clipping was less accurate."""
    scales = {
        name: ActivationScale.from_range(float(each.min()), float(each.max()))
        for name, each in bounds.items()
    }
    for node in network.nodes:
        if node.op_type == "MaxPool" and {node.input[0], node.output[0]} <= scales.keys():
            scales[node.output[0]] = scales[node.input[0]]  # so that it can run on the uint8 codes
    return scales
