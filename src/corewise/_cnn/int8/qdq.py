"""Chooses which nodes compute in integers, and writes them as standard QDQ ONNX."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from corewise._cnn.int8.network import ConvLayer, FloatGraph
from corewise._cnn.int8.rounding import ActivationScale, QuantizedLayer

_CLAMPS = ("Relu", "Clip")
_JOINTS = ("Add", "Concat", "MaxPool")


@dataclass
class QdqPlan:
    integer: set[str] = field(default_factory=set)
    """The names of nodes."""
    rounded: set[str] = field(default_factory=set)
    """Tensors that these nodes read or write."""
    written: set[str] = field(default_factory=set)
    """Those that they write, which exist in no other form. Float nodes read the others unrounded."""


def plan(network: FloatGraph, layers: Set[str]) -> QdqPlan:
    """A sum or the like is integer where all that it reads is rounded anyway.

    Nothing is rounded after the last layers, where it would cost accuracy and save no time.
    """
    chosen, upstream = QdqPlan(), _upstream_of_layers(network)
    chosen.rounded = {network.layers[name].input for name in layers}
    for node in network.nodes:
        result = _clamped(network, node)
        is_joint = node.op_type in _JOINTS and len(node.output) == 1 and chosen.rounded.issuperset(node.input)
        if node.name in layers or (is_joint and result in upstream):
            chosen.integer.add(node.name)
            if result in upstream and result not in network.outputs:
                chosen.rounded.add(result)
                chosen.written.add(result)
    return chosen


def _clamped(network: FloatGraph, node: NodeProto) -> str:
    """A node's output, or that of a ReLU which alone reads it. Rounding then does the ReLU's work."""
    match network.readers[node.output[0]]:
        case [reader] if reader.op_type in _CLAMPS and node.output[0] not in network.outputs:
            return str(reader.output[0])
    return str(node.output[0])


def _upstream_of_layers(network: FloatGraph) -> set[str]:
    tensors: set[str] = set()
    for node in reversed(network.nodes):
        if node.name in network.layers or not tensors.isdisjoint(node.output):
            tensors.update(node.input)
    return tensors


def as_float(network: FloatGraph) -> onnx.ModelProto:
    return as_planned(network, QdqPlan(), {}, {})


def as_planned(
    network: FloatGraph,
    plan: QdqPlan,
    ranges: Mapping[str, ActivationScale],
    rounded: Mapping[str, QuantizedLayer],
) -> onnx.ModelProto:
    writer = _Writer(plan, ranges)
    writer.round(network.input)
    for source in network.nodes:
        node = NodeProto()
        node.CopyFrom(source)
        if layer := network.layers.get(node.name):
            del node.input[1:]
            is_integer = node.name in plan.integer
            node.input.extend(writer.codes(layer, rounded[node.name]) if is_integer else writer.floats(layer))
        writer.add(node, is_float_layer=bool(layer) and node.name not in plan.integer)
    return network.assemble(writer.nodes, writer.arrays)


class _Writer:
    def __init__(self, plan: QdqPlan, ranges: Mapping[str, ActivationScale]) -> None:
        self._plan, self._ranges = plan, ranges
        self.nodes: list[NodeProto] = []
        self.arrays: dict[str, NDArray[Any]] = {}

    def add(self, node: NodeProto, *, is_float_layer: bool) -> None:
        readable = self._plan.rounded if node.name in self._plan.integer else self._plan.written
        node.input[:] = [f"{name}:rounded" if name in readable else name for name in node.input]
        if is_float_layer and node.input[0].endswith(":rounded"):
            # ONNX Runtime would round the weights of any layer that directly follows a DequantizeLinear.
            node.input[0] = self._op("Sum", f"{node.name}:in_float", [node.input[0]])
        self.nodes.append(node)
        for name in node.output:
            self.round(name)

    def round(self, tensor: str) -> None:
        if tensor in self._plan.rounded:
            scale, zero = self._ranges[tensor]
            grid = self._constants(tensor, scale=np.array(scale, np.float32), zero=np.array(zero, np.uint8))
            codes = self._op("QuantizeLinear", f"{tensor}:codes", [tensor, *grid])
            self._op("DequantizeLinear", f"{tensor}:rounded", [codes, *grid])

    def floats(self, layer: ConvLayer) -> list[str]:
        return self._constants(layer.name, weight=layer.weight, bias=layer.bias)

    def codes(self, layer: ConvLayer, rounded: QuantizedLayer) -> list[str]:
        bias_scales = rounded.scales * np.float32(self._ranges[layer.input].scale)
        names = []
        for role, codes, scales in (
            ("weight", rounded.codes, rounded.scales),
            ("bias", rounded.bias, bias_scales),
        ):
            name, zeros = f"{layer.name}:{role}", np.zeros(len(codes), codes.dtype)
            parts = self._constants(name, codes=codes, scale=scales, zero=zeros)
            names.append(self._op("DequantizeLinear", name, parts, axis=0))
        return names

    def _constants(self, owner: str, **arrays: NDArray[Any]) -> list[str]:
        named = {f"{owner}:{role}": array for role, array in arrays.items()}
        self.arrays |= named
        return list(named)

    def _op(self, kind: str, name: str, inputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name
