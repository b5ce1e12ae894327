"""Evens out the channels of each activation, which share one scale, and changes no float result.

A layer can divide an output channel by any number for free, since each has its own weight scale. The layers
that read the channel multiply it back, and only ReLUs, pools and sums may lie between.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from corewise._vision.int8.network import ConvLayer, FloatGraph, Floats
from corewise._vision.int8.observation import Bounds

_PASSING = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add"}
"""Multiplying all of a channel's inputs by a positive number multiplies its output by the same."""

_FLOOR = 0.1
"""Of the typical channel. One that calibration left quiet may still speak."""
_STRENGTH = 0.75
"""1 would make activations even, and 0 the weights that read them. Error feedback helps those."""


@dataclass
class _Stream:
    """Tensors whose channels can only be scaled together."""

    tensors: set[str]
    writers: list[ConvLayer] = field(default_factory=list)
    readers: list[ConvLayer] = field(default_factory=list)


def equalize_channels(network: FloatGraph, bounds: Bounds) -> None:
    """Changes the layers' weights, and the bounds to match."""
    for stream in _streams(network):
        if not stream.readers or len({len(layer.bias) for layer in stream.writers}) > 1:  # a sum broadcasts
            continue
        seen = [bounds[name] for name in sorted(stream.tensors) if name in bounds]
        divisors = _divisors([np.abs(each).max(axis=0) for each in seen], stream.readers)
        for layer in stream.writers:
            layer.grouped[:] /= divisors.reshape(layer.groups, -1, 1, 1)
            layer.bias /= divisors
        for layer in stream.readers:
            layer.grouped[:] *= divisors.reshape(layer.groups, 1, -1, 1)
        for each in seen:
            each /= divisors


def _divisors(seen: list[Floats], readers: list[ConvLayer]) -> Floats:
    """A depthwise reader has a scale for each channel, so it loses nothing by them."""
    peaks = _floored(np.max([_relative(each) for each in seen], axis=0))
    dense = [np.abs(layer.grouped) for layer in readers if layer.kind != "depthwise"]
    if not dense:
        return peaks
    shares = [each / np.maximum(each.max(axis=(2, 3), keepdims=True), 1e-30) for each in dense]
    columns = _floored(
        np.mean([_relative(np.sqrt((each**2).mean(axis=(1, 3))).ravel()) for each in shares], axis=0)
    )
    return np.asarray(peaks**_STRENGTH / columns ** (1 - _STRENGTH), np.float32)


def _relative(values: Floats) -> Floats:
    return values / (values.mean() or 1)


def _floored(values: Floats) -> Floats:
    return np.maximum(_relative(values), _FLOOR)


def _streams(network: FloatGraph) -> Iterator[_Stream]:
    makers = {name: node for node in network.nodes for name in node.output}
    done: set[str] = set()
    for layer in network.layers.values():
        if layer.node.output[0] not in done:
            stream, is_closed = _follow(network, makers, layer.node.output[0])
            done |= stream.tensors
            if is_closed:
                yield stream


def _follow(network: FloatGraph, makers: Mapping[str, NodeProto], start: str) -> tuple[_Stream, bool]:
    """All that is joined to a tensor, and whether only layers write and read it."""
    stream, pending, is_closed = _Stream({start}), [start], True
    while pending:
        name = pending.pop()
        is_closed &= name in makers and name not in network.outputs
        ends = [(node, stream.readers) for node in network.readers[name]]
        for node, layers in ends + ([(makers[name], stream.writers)] if name in makers else []):
            if node.name in network.layers:
                layers.append(network.layers[node.name])
            elif node.op_type in _PASSING:
                joined = {*node.input, node.output[0]} - stream.tensors
                stream.tensors |= joined
                pending += sorted(joined)
            else:
                is_closed = False
    return stream, is_closed
