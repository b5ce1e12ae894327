"""Chooses which nodes compute in INT8, and writes them as standard QDQ ONNX."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from corewise._cnn.int8.network import ConvLayer, FloatGraph
from corewise._cnn.int8.rounding import ActivationScale, QuantizedLayer

_FUSED_ACTIVATIONS = ("Relu", "Clip")
_WEIGHTLESS_OPS = ("Add", "Concat", "MaxPool")


@dataclass
class QdqPlan:
    int8_nodes: set[str] = field(default_factory=set)
    """The names of nodes."""
    quantized: set[str] = field(default_factory=set)
    """Tensors that these nodes read or write."""
    int8_outputs: set[str] = field(default_factory=set)
    """Those that they write, which exist only quantized. Float nodes read the others before quantization."""


def plan(network: FloatGraph, layers: Set[str]) -> QdqPlan:
    """Puts `layers` in INT8, and any Add, Concat or MaxPool whose inputs are all quantized anyway.

    Nothing is quantized after the last layers, where it would cost accuracy and save no time.
    """
    chosen, upstream = QdqPlan(), _upstream_of_layers(network)
    chosen.quantized = {network.layers[name].input for name in layers}
    for node in network.nodes:
        result = _fused_output(network, node)
        is_weightless = node.op_type in _WEIGHTLESS_OPS and len(node.output) == 1
        has_int8_inputs = is_weightless and chosen.quantized.issuperset(node.input)
        if node.name in layers or (has_int8_inputs and result in upstream):
            chosen.int8_nodes.add(node.name)
            if result in upstream and result not in network.outputs:
                chosen.quantized.add(result)
                chosen.int8_outputs.add(result)
    return chosen


def _fused_output(network: FloatGraph, node: NodeProto) -> str:
    """A node's output, or that of a ReLU or Clip that is its only consumer, which engines fuse into it."""
    match network.consumers[node.output[0]]:
        case [consumer] if consumer.op_type in _FUSED_ACTIVATIONS and node.output[0] not in network.outputs:
            return str(consumer.output[0])
    return str(node.output[0])


def _upstream_of_layers(network: FloatGraph) -> set[str]:
    tensors: set[str] = set()
    for node in reversed(network.nodes):
        if node.name in network.layers or not tensors.isdisjoint(node.output):
            tensors.update(node.input)
    return tensors


def as_float(network: FloatGraph) -> onnx.ModelProto:
    return as_qdq(network, QdqPlan(), {}, {})


def as_qdq(
    network: FloatGraph,
    plan: QdqPlan,
    scales: Mapping[str, ActivationScale],
    layers: Mapping[str, QuantizedLayer],
) -> onnx.ModelProto:
    writer = _QdqWriter(plan, scales)
    writer.add_qdq(network.input)
    for source in network.nodes:
        node = NodeProto()
        node.CopyFrom(source)
        if layer := network.layers.get(node.name):
            del node.input[1:]
            is_int8 = node.name in plan.int8_nodes
            node.input.extend(
                writer.int8_weights(layer, layers[node.name]) if is_int8 else writer.float_weights(layer)
            )
        writer.add(node, is_float_layer=bool(layer) and node.name not in plan.int8_nodes)
    return network.assemble(writer.nodes, writer.arrays)


class _QdqWriter:
    """Collects nodes and initializers. `NAME:rounded` is the tensor `NAME` after its Q and DQ nodes."""

    def __init__(self, plan: QdqPlan, scales: Mapping[str, ActivationScale]) -> None:
        self._plan, self._scales = plan, scales
        self.nodes: list[NodeProto] = []
        self.arrays: dict[str, NDArray[Any]] = {}

    def add(self, node: NodeProto, *, is_float_layer: bool) -> None:
        readable = self._plan.quantized if node.name in self._plan.int8_nodes else self._plan.int8_outputs
        node.input[:] = [f"{name}:rounded" if name in readable else name for name in node.input]
        if is_float_layer and node.input[0].endswith(":rounded"):
            # ONNX Runtime would quantize the weights of any layer that directly follows a DequantizeLinear.
            node.input[0] = self._op("Sum", f"{node.name}:in_float", [node.input[0]])
        self.nodes.append(node)
        for name in node.output:
            self.add_qdq(name)

    def add_qdq(self, tensor: str) -> None:
        if tensor in self._plan.quantized:
            scale, zero = self._scales[tensor]
            parameters = self._constants(
                tensor, scale=np.array(scale, np.float32), zero=np.array(zero, np.uint8)
            )
            codes = self._op("QuantizeLinear", f"{tensor}:codes", [tensor, *parameters])
            self._op("DequantizeLinear", f"{tensor}:rounded", [codes, *parameters])

    def float_weights(self, layer: ConvLayer) -> list[str]:
        return self._constants(layer.name, weight=layer.weight, bias=layer.bias)

    def int8_weights(self, layer: ConvLayer, quantized: QuantizedLayer) -> list[str]:
        bias_scales = quantized.scales * np.float32(self._scales[layer.input].scale)
        names = []
        for role, codes, scales in (
            ("weight", quantized.codes, quantized.scales),
            ("bias", quantized.bias, bias_scales),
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
