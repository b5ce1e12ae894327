"""Per-op timings of the graph that an engine really runs, after its fusions and layout conversions."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, TypeAlias

import onnx

from corewise._cnn.engines import compile_openvino, open_ort, translate_errors
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.settings import CnnSettings

ConvKind: TypeAlias = Literal["1x1", "3x3", "depthwise", "layout", "other"]

_LAYOUT_OPS = {"Transpose", "Reorder", "ReorderInput", "ReorderOutput"}
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "FakeQuantize", "Convert"}
_ORT_CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "NhwcFusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}
"""The index of the weight among each op's inputs."""


class OpTime(NamedTuple):
    name: str
    kind: ConvKind
    op: str
    is_float: bool
    seconds: float  # in one run


def profile(model: OnnxModel, settings: CnnSettings, runs: int = 10) -> list[OpTime]:
    """Each op's time in execution order, on one instance at the settings' batch size."""
    samples, settings = model.noise(model.fixed_batch or settings.batch), settings._replace(instances=1)
    with translate_errors(settings.engine, "profile", model):
        timed = _openvino if settings.engine == "openvino" else _onnxruntime
        return list(timed(model, settings, samples, runs))


def non_int8_ops(ops: Sequence[OpTime]) -> dict[str, list[dict[str, Any]]]:
    """A quantized model's float ops, conversions and layout changes, each with its share of the time."""
    total = sum(op.seconds for op in ops) or 1
    found: dict[str, list[dict[str, Any]]] = {"float_ops": [], "conversions": [], "layout_changes": []}
    for name, kind, op, is_float, seconds in ops:
        cause = "layout_changes" if kind == "layout" else "conversions" if op in _CONVERSIONS else "float_ops"
        if is_float or cause != "float_ops":
            found[cause].append({"name": name, "op": op, "share": seconds / total})
    return found


def convolution_kind(inputs_per_group: int, groups: int, kernel: Sequence[int]) -> ConvKind:
    if groups > 1 and inputs_per_group == 1:
        return "depthwise"
    return "1x1" if set(kernel) == {1} else "3x3" if list(kernel) == [3, 3] else "other"


def _onnxruntime(model: OnnxModel, settings: CnnSettings, samples: Array, runs: int) -> Iterator[OpTime]:
    with TemporaryDirectory() as folder:
        optimized, prefix = Path(folder, "optimized.onnx"), Path(folder, "profile")
        files: dict[str, Any] = {
            "optimized_model_filepath": str(optimized),
            "profile_file_prefix": str(prefix),
        }
        session = open_ort(model.path, settings.threads, enable_profiling=True, **files)
        for _ in range(runs + 1):
            session.run(None, {model.inputs[0].name: samples})
        events = json.loads(Path(session.end_profiling()).read_bytes())
        kinds = _ort_kinds(onnx.load(optimized, load_external_data=False).graph)
    by_node: dict[str, list[Any]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            by_node[event["name"].removesuffix("_kernel_time")].append(event)
    for name, node_events in by_node.items():
        op, types = node_events[0]["args"]["op_name"], node_events[0]["args"]["input_type_shape"]
        kind = "layout" if op in _LAYOUT_OPS else kinds.get(name, "other")
        is_float = bool(types) and "float" in next(iter(types[0]))
        yield OpTime(
            name, kind, op, is_float, median(event["dur"] for event in node_events[1:] or node_events) * 1e-6
        )


def _ort_kinds(graph: onnx.GraphProto) -> dict[str, ConvKind]:
    shapes, kinds = {tensor.name: tensor.dims for tensor in graph.initializer}, {}
    for index, node in enumerate(graph.node):
        if node.op_type in _ORT_CONVOLUTIONS and (
            shape := shapes.get(node.input[_ORT_CONVOLUTIONS[node.op_type]])
        ):
            groups = next((each.i for each in node.attribute if each.name == "group"), 1)
            kinds[node.name or f"{node.op_type}_{index}"] = convolution_kind(shape[1], groups, shape[2:])
    return kinds


def _openvino(model: OnnxModel, settings: CnnSettings, samples: Array, runs: int) -> Iterator[OpTime]:
    compiled = compile_openvino(model, settings, PERF_COUNT=True)
    request = compiled.create_infer_request()

    def run_means(count: int) -> list[tuple[Any, float]]:
        for _ in range(count):
            request.infer([samples])
        nodes = compiled.get_runtime_model().get_ordered_ops()
        means = [node.get_rt_info()["execTimeMcs"].astype(str) for node in nodes]
        return [
            (node, float(mean)) for node, mean in zip(nodes, means, strict=True) if mean != "not_executed"
        ]

    # Its counters are means since the start, so the slow first run has to be taken out of them.
    first = {node.get_friendly_name(): mean for node, mean in run_means(1)}
    for node, mean in run_means(runs):
        name, info = node.get_friendly_name(), node.get_rt_info()
        op, precision = info["layerType"].astype(str), info["runtimePrecision"].astype(str)
        seconds = max(0.0, mean * (runs + 1) - first.get(name, mean)) / runs * 1e-6
        if op not in ("Input", "Output", "Const"):
            yield OpTime(name, _openvino_kind(node, op), op, "f" in precision.lower(), seconds)


def _openvino_kind(node: Any, op: str) -> ConvKind:
    if op != "Convolution":
        return "layout" if op in _LAYOUT_OPS else "other"
    shape = list(node.input(1).get_partial_shape().get_max_shape())
    has_groups = len(shape) > len(node.input(0).get_partial_shape())
    groups, (_, inputs, *kernel) = (shape[0], shape[1:]) if has_groups else (1, shape)
    return convolution_kind(inputs, groups, kernel)
