"""A float graph in the plain form that quantization works on: constants folded, and weights as arrays."""

import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, version_converter

from corewise._cnn import onnx_files
from corewise._cnn.engines import open_ort, translate_errors
from corewise._cnn.model import OnnxModel
from corewise._cnn.profile import ConvKind, convolution_kind
from corewise._cnn.runtimes import onnxruntime
from corewise._errors import CorewiseError, format_bytes

Floats: TypeAlias = NDArray[np.float32]

_OPSET, _IR_VERSION = 13, 7
"""The first opset with per-channel QuantizeLinear, and its IR version."""


@dataclass(eq=False)
class ConvLayer:
    """A Conv node, or a Gemm seen as a convolution with no spatial dimensions."""

    node: NodeProto
    weight: Floats  # [out channels, in channels / groups, *kernel]
    bias: Floats
    groups: int
    dilations: list[int]

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def kind(self) -> ConvKind:
        _, inputs, *window = self.weight.shape
        return convolution_kind(inputs, self.groups, window) if window else "other"

    @property
    def grouped(self) -> Floats:
        """A view of the weights: [groups, outputs, inputs, taps]."""
        outputs, inputs, *_ = self.weight.shape
        return self.weight.reshape(self.groups, outputs // self.groups, inputs, -1)


class FloatGraph:
    """A constant-folded graph with unique node names. `layers` hold mutable copies of their weights."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = _constant_folded(model)
        graph = self._model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes, self.input = list(graph.node), model.inputs[0].name
        self.outputs = [port.name for port in model.outputs]
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        taken: set[str] = set()
        for node in self.nodes:
            while not node.name or node.name in taken:
                node.name = f"{node.name or node.output[0]}{'_' * bool(node.name)}"
            taken.add(node.name)
            for name in node.input:
                self.consumers[name].append(node)
        self.layers = {node.name: layer for node in self.nodes if (layer := self._as_layer(node))}

    def assemble(self, nodes: list[NodeProto], arrays: dict[str, NDArray[Any]]) -> onnx.ModelProto:
        """A model of these nodes, with the constants that they use."""
        source, used = self._model.graph, {name for node in nodes for name in node.input}
        constants = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in used]
        constants += [tensor for name, tensor in self.constants.items() if name in used]
        inputs = [value for value in source.input if value.name == self.input]
        graph = helper.make_graph(nodes, source.name or "network", inputs, source.output, constants)
        domains = {"", *(node.domain for node in nodes)}
        opsets = [opset for opset in self._model.opset_import if opset.domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, producer_name="corewise")
        model.ir_version = max(self._model.ir_version, _IR_VERSION)
        model.metadata_props.extend(self._model.metadata_props)
        return model

    def _as_layer(self, node: NodeProto) -> ConvLayer | None:
        if node.op_type not in ("Conv", "Gemm") or node.domain or node.input[0] in self.constants:
            return None
        if not all(name in self.constants for name in node.input[1:] if name):
            return None
        weight, *bias = (numpy_helper.to_array(self.constants[name]) for name in node.input[1:] if name)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        has_bias_by_row = bool(bias) and bias[0].shape[:-1] not in ((), (1,))
        if weight.dtype != np.float32 or attributes.get("transA") or has_bias_by_row:
            return None
        if node.op_type == "Gemm":  # from here on always y = x Wᵀ + b
            weight = weight if attributes.get("transB") else weight.T
            weight = weight * np.float32(attributes.get("alpha", 1))
            bias = [each * np.float32(attributes.get("beta", 1)) for each in bias]
            node.ClearField("attribute")
            node.attribute.append(helper.make_attribute("transB", 1))
        biases = np.zeros(len(weight), np.float32) + (bias[0].ravel() if bias else 0)
        dilations = attributes.get("dilations", [1] * (weight.ndim - 2))
        return ConvLayer(node, np.array(weight, order="C"), biases, attributes.get("group", 1), dilations)


def _constant_folded(model: OnnxModel) -> onnx.ModelProto:
    """ONNX Runtime's basic level folds constants and batch norms, and keeps to standard ops."""
    proto, digest = onnx_files.read(model.path, with_weights=True)
    model.check_unchanged(digest)
    if any(each.HasField("g") for node in proto.graph.node for each in node.attribute):
        raise CorewiseError(f"{model.name} has loops or branches, which cannot be quantized.")
    with translate_errors("onnx", "simplify", model), TemporaryDirectory() as folder:
        if max(opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx")) < _OPSET:
            proto = version_converter.convert_version(proto, _OPSET)
        # Weights that are listed as inputs too could be overridden, so they would not be folded.
        inputs = [value for value in proto.graph.input if value.name == model.inputs[0].name]
        proto.graph.ClearField("input")
        proto.graph.input.extend(inputs)
        proto.ir_version = max(proto.ir_version, _IR_VERSION)
        path, data = Path(folder, "basic.onnx"), proto.SerializeToString()
        if shutil.disk_usage(folder).free < len(data):  # ONNX Runtime's error would not name the cause
            raise CorewiseError(
                f"Quantizing needs {format_bytes(len(data))} free in {path.parents[1]}. "
                "Make room, or set TMPDIR elsewhere."
            )
        level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
        open_ort(data, 1, graph_optimization_level=level, optimized_model_filepath=str(path))
        return onnx.load(path)
