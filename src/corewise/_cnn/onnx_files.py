"""ONNX files: reading and writing, external data, and a graph's inputs, outputs and score heads."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import xxhash
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, external_data_helper, numpy_helper

from corewise._errors import CorewiseError, format_bytes
from corewise._files import open_regular, unwritable
from corewise._runtime.atomic import write_atomically

MAX_BYTES = 2**31 - 1
"""Protobuf's limit. Larger models keep their weights in files beside the graph."""

_MAX_INLINED_VALUES = 256
"""Tensors this small may be shapes, whose values shape inference needs inside the graph."""

_INTEGER_OPS = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger"}
_PROBABILITY_OPS = {"Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
_RESHAPE_OPS = {"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_CONVERSION_OPS = {"Cast", "QuantizeLinear", "DequantizeLinear"}


class PortSpec(NamedTuple):
    """A graph input or output. A dynamic dimension is None, and so is an undeclared shape."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        dims = "any shape" if self.shape is None else [dim or "any" for dim in self.shape]
        return f"{self.dtype} {dims}".replace("'", "")

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(dim in (None, given) for dim, given in pairs)


def read(path: Path, *, with_weights: bool = False) -> tuple[onnx.ModelProto, str]:
    """The model and its digest, which covers external data by size and mtime. `with_weights` loads that."""
    try:
        with open_regular(path) as file:
            if (size := path.stat().st_size) > MAX_BYTES:
                raise CorewiseError(f"{path} is {format_bytes(size)}, more than an ONNX file can be.")
            data = file.read()
        model, digest = onnx.load_from_string(data), xxhash.xxh3_128(data)
        if not model.graph.node or not model.graph.output or not model.opset_import:
            raise ValueError("it has no whole graph")
        for name in sorted(_external_files(model)):
            status = (path.parent / name).stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        if with_weights:
            onnx.load_external_data_for_model(model, str(path.parent))
    except OSError as error:
        raise CorewiseError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
    except CorewiseError:
        raise
    except Exception as error:  # protobuf's and the checker's
        raise CorewiseError(f"{path} is not an ONNX model, or is damaged ({str(error)[:200]}).") from None
    return model, digest.hexdigest()


def external_bytes(model: onnx.ModelProto, path: Path) -> int:
    """The size of the files beside `path` that hold the model's weights."""
    return sum((path.parent / name).stat().st_size for name in _external_files(model))


def split_weights(model: onnx.ModelProto, path: Path) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """Reads the external data of a model that is too large for protobuf. It changes `model`.

    Returns the serialized model and, by name, the main graph's large initializers, which it still marks as
    external. ONNX Runtime can be handed no other tensors, so those are inlined.
    """
    folder, arrays = str(path.parent), {}
    for tensor in model.graph.initializer:
        if tensor.external_data and math.prod(tensor.dims) > _MAX_INLINED_VALUES:
            loaded = onnx.TensorProto()  # a copy, or the model would keep every weight a second time
            loaded.CopyFrom(tensor)
            arrays[tensor.name] = numpy_helper.to_array(loaded, folder)
    inlined = [tensor for tensor in model.graph.initializer if tensor.name not in arrays]
    for tensor in (*inlined, *_node_tensors(model)):
        if tensor.external_data:
            external_data_helper.load_external_data_for_tensor(tensor, folder)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model.SerializeToString(), arrays


def write(model: onnx.ModelProto, path: Path) -> None:
    """Writes the model atomically."""
    try:
        with write_atomically(path) as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise unwritable(path, error) from None


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def annotate(model: onnx.ModelProto, entries: Mapping[str, str]) -> None:
    onnx.helper.set_model_props(model, metadata(model) | dict(entries))


def inputs(graph: onnx.GraphProto) -> tuple[PortSpec, ...]:
    """The graph's true inputs. Older files list their initializers as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return ports(value for value in graph.input if value.name not in weights)


def ports(values: Iterable[onnx.ValueInfoProto]) -> tuple[PortSpec, ...]:
    return tuple(map(_port, values))


def is_quantized(graph: onnx.GraphProto) -> bool:
    return any(node.op_type in _INTEGER_OPS for node in graph.node)


def _port(value: onnx.ValueInfoProto) -> PortSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise CorewiseError(
            f"The model's {value.name!r:.100} is not a tensor, and only tensors are supported."
        )
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return PortSpec(value.name, shape if tensor.HasField("shape") else None, dtype)


def _external_files(model: onnx.ModelProto) -> set[str]:
    tensors = (*model.graph.initializer, *_node_tensors(model))
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _node_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Constants, and the initializers of If and Loop subgraphs, in the main graph and in functions."""
    nodes = [node for body in (model.graph, *model.functions) for node in body.node]
    while nodes:
        for attribute in nodes.pop().attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.g.initializer
            nodes += attribute.g.node


class ScoreHead(NamedTuple):
    """A graph output that holds one score for each class."""

    position: int  # among the outputs
    name: str
    classes: int | None  # if the file says
    are_probabilities: bool
    scale_and_zero: tuple[float, int] | None  # of a quantized output, as TFLite's are

    def read(self, outputs: list[NDArray[Any]]) -> NDArray[Any]:
        """This head's values among a run's outputs, dequantized."""
        if self.scale_and_zero is None:
            return outputs[self.position]
        scale, zero_point = self.scale_and_zero
        return (outputs[self.position].astype(np.float32) - zero_point) * scale


def find_heads(graph: GraphProto, classes: int | None) -> tuple[ScoreHead, ...]:
    """The outputs that look like scores, in graph order. If some have `classes` classes, only those."""
    heads = tuple(_heads(graph))
    return tuple(head for head in heads if classes and head.classes == classes) or heads


def holds_scores(dims: tuple[int | None, ...]) -> bool:
    """Whether one sample's output is a vector. A feature map or a list of boxes has two long dimensions."""
    return sum(dim != 1 for dim in dims) <= 1


def _heads(graph: GraphProto) -> Iterator[ScoreHead]:
    """Leaves out integer outputs that have no scale, such as an ArgMax."""
    producers = {name: node for node in graph.node for name in node.output}
    for position, (name, shape, dtype) in enumerate(ports(graph.output)):
        if shape is not None and (len(shape) < 2 or not holds_scores(shape[1:])):
            continue
        nodes = _last_nodes(producers, name)
        scale_and_zero = _scale_and_zero(graph, nodes) if dtype.kind in "iu" else None
        if dtype.kind == "f" or scale_and_zero:
            classes = math.prod(dim or 0 for dim in shape[1:]) if shape else 0
            are_probabilities = any(node.op_type in _PROBABILITY_OPS for node in nodes)
            yield ScoreHead(position, name, classes or None, are_probabilities, scale_and_zero)


def _last_nodes(producers: Mapping[str, NodeProto], tensor: str) -> list[NodeProto]:
    """The nodes from a tensor back through reshapes and casts, to the one that computes its values."""
    nodes, unseen = [], dict(producers)
    while node := unseen.pop(tensor, None):
        nodes.append(node)
        if node.op_type not in _RESHAPE_OPS | _CONVERSION_OPS or not node.input:
            break
        tensor = node.input[0]
    return nodes


def _scale_and_zero(graph: GraphProto, nodes: list[NodeProto]) -> tuple[float, int] | None:
    node = next((node for node in nodes if node.op_type not in _RESHAPE_OPS), None)
    if node is None or node.op_type != "QuantizeLinear":
        return None
    scalars = {each.name: each for each in graph.initializer if math.prod(each.dims) == 1}
    if not (names := [name for name in node.input[1:] if name]) or not scalars.keys() >= set(names):
        return None
    scale, *zero = (numpy_helper.to_array(scalars[name]).item() for name in names)
    return scale, sum(zero)
