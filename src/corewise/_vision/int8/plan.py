"""Which nodes compute in integers, and so which tensors are rounded to bytes."""

from collections.abc import Set
from dataclasses import dataclass, field

from onnx import NodeProto

from corewise._vision.int8.network import FloatGraph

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
