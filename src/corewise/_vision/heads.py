"""Which of a graph's outputs give a score for each class, and what kind of numbers those are."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, numpy_helper

from corewise._vision import onnx_files

_SQUASHERS = {"Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
_SHAPERS = {"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_CONVERSIONS = {"Cast", "QuantizeLinear", "DequantizeLinear"}


class ScoreHead(NamedTuple):
    position: int  # among the outputs
    name: str
    classes: int | None  # if the file says
    are_probabilities: bool
    grid: tuple[float, int] | None  # the scale and zero of an output in integers, as TFLite's are

    def read(self, outputs: list[NDArray[Any]]) -> NDArray[Any]:
        values = outputs[self.position]
        return values if self.grid is None else (values.astype(np.float32) - self.grid[1]) * self.grid[0]


def find_heads(graph: GraphProto, classes: int | None) -> tuple[ScoreHead, ...]:
    """In the file's order. If some have this many classes, only those."""
    heads = tuple(_heads(graph))
    return tuple(head for head in heads if classes and head.classes == classes) or heads


def holds_scores(sides: tuple[int | None, ...]) -> bool:
    """Of one sample's output. A map or a list of boxes has two long sides."""
    return sum(side != 1 for side in sides) <= 1


def _heads(graph: GraphProto) -> Iterator[ScoreHead]:
    """Integers with no scale, such as the winner's index, are not scores."""
    makers = {name: node for node in graph.node for name in node.output}
    for position, (name, shape, dtype) in enumerate(onnx_files.ports(graph.output)):
        if shape is not None and (len(shape) < 2 or not holds_scores(shape[1:])):
            continue
        nodes = _last_nodes(makers, name)
        grid = _grid(graph, nodes) if dtype.kind in "iu" else None
        if dtype.kind == "f" or grid:
            classes = math.prod(side or 0 for side in shape[1:]) if shape else 0
            yield ScoreHead(
                position, name, classes or None, any(n.op_type in _SQUASHERS for n in nodes), grid
            )


def _last_nodes(makers: Mapping[str, NodeProto], tensor: str) -> list[NodeProto]:
    """Backwards from a tensor, to the node that computes its values."""
    nodes, unseen = [], dict(makers)
    while node := unseen.pop(tensor, None):
        nodes.append(node)
        if node.op_type not in _SHAPERS | _CONVERSIONS or not node.input:
            break
        tensor = node.input[0]
    return nodes


def _grid(graph: GraphProto, nodes: list[NodeProto]) -> tuple[float, int] | None:
    node = next((node for node in nodes if node.op_type not in _SHAPERS), None)
    if node is None or node.op_type != "QuantizeLinear":
        return None
    scalars = {each.name: each for each in graph.initializer if math.prod(each.dims) == 1}
    if not (names := [name for name in node.input[1:] if name]) or not scalars.keys() >= set(names):
        return None
    scale, *zero = (numpy_helper.to_array(scalars[name]).item() for name in names)
    return scale, sum(zero)
