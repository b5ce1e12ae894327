"""timm's ResNets as ONNX, written straight from their tensors, with neither timm nor torch."""

import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from corewise import _checks as check
from corewise._checkpoints.shards import Shards
from corewise._cnn.preprocessing import TIMM_PROCESSOR
from corewise._errors import CorewiseError

_ARCHITECTURE = re.compile(r"resnet(18|26|34|50|101|152)|wide_resnet(50|101)_2|resnext(50|101)_\d+x\d+d")
"""Those whose tensors tell all. Other variants change an activation or a pooling, which leaves no trace."""
_RESAMPLE = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_MAX_SIDE, _MAX_CLASSES = 4096, 2**20
_BATCH_NORM_EPS = 1e-5
_OPSET, _IR_VERSION = 18, 8


def is_timm(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and "pretrained_cfg" in config


class TimmConfig:
    """Its config.json. Making one refuses all that can be refused without the weights."""

    def __init__(self, config: check.ConfigReader) -> None:
        if not _ARCHITECTURE.fullmatch(architecture := config.text("architecture")):
            raise CorewiseError(
                f"{config.source}: of timm's models, corewise reads ResNet, Wide ResNet and ResNeXt, and not "
                f"{check.quote(architecture)}. Export it with timm's onnx_export.py, and name that file."
            )
        config.require("model_args", {}, "changes to timm's architecture")
        config.require("global_pool", "avg", "another pooling than the mean")
        self.classes = config.integer("num_classes", high=_MAX_CLASSES)
        self.labels = _labels(config, self.classes)
        data = config.section("pretrained_cfg")
        channels, self.height, self.width = map(int, data.numbers("input_size", 3, low=1, high=_MAX_SIDE))
        is_squashed = data.choice("crop_mode", ("center", "squash"), "center") == "squash"
        if channels != 3 or not (is_squashed or self.height == self.width):
            raise data.unsupported("input_size", "other inputs than squares in RGB")
        share = data.number("crop_pct", 0.875, low=0.1, high=1)
        scaled = {"height": int(self.height / share), "width": int(self.width / share)}
        self.preprocessor = {
            "image_processor_type": TIMM_PROCESSOR,
            "size": scaled if is_squashed else {"shortest_edge": scaled["height"]},
            "resample": _RESAMPLE[data.choice("interpolation", _RESAMPLE, "bicubic")],
            "do_center_crop": True,
            "crop_size": {"height": self.height, "width": self.width},
            **{f"image_{key}": list(data.numbers(key, 3, low=-1e4, high=1e4)) for key in ("mean", "std")},
        }


def _labels(config: check.ConfigReader, classes: int) -> list[str] | None:
    """As in timm, a thousand classes with no names of their own are ImageNet's."""
    if (names := config.get("label_names")) is None:
        imagenet = resources.files("corewise._cnn") / "imagenet_labels.txt"
        return imagenet.read_text("utf-8").splitlines() if classes == 1000 else None
    if not isinstance(names, list) or len(names) != classes:
        raise config.invalid("label_names", f"a list of {classes:,} names")
    described = config.table("label_descriptions")
    return [str(described.get(str(name), name)) for name in names]


def resnet(config: TimmConfig, tensors: Shards) -> onnx.ModelProto:
    net = _Network(tensors)
    x, channels = net.conv("conv1", "bn1", "pixel_values", 3, stride=2)
    x = net.op("MaxPool", "maxpool", net.relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        index = 0
        while not index or f"layer{stage}.{index}.conv1.weight" in tensors:
            x, channels = _block(
                net, f"layer{stage}.{index}", x, channels, 2 if stage > 1 and not index else 1
            )
            index += 1
    x = net.op("Flatten", "flatten", net.op("GlobalAveragePool", "global_pool", x))
    head = {"fc.weight": (config.classes, channels), "fc.bias": (config.classes,)}
    net.op("Gemm", "logits", x, *(net.constant(name, net.read(name, *head[name])) for name in head), transB=1)
    tensors.check(net.shapes, ignorable=lambda name: name.endswith(".num_batches_tracked"))

    shapes: dict[str, list[str | int]] = {
        "pixel_values": ["batch", 3, config.height, config.width],
        "logits": ["batch", config.classes],
    }
    given, returned = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name])] for name in shapes
    )
    graph = helper.make_graph(net.nodes, "resnet", given, returned, net.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def _block(net: "_Network", path: str, x: str, channels: int, stride: int) -> tuple[str, int]:
    """A basic block of two convolutions, or a bottleneck of three. The first 3x3 one takes the stride."""
    count = 3 if f"{path}.conv3.weight" in net.tensors else 2
    y, width = x, channels
    for number in range(1, count + 1):
        own_stride = stride if number == count - 1 else 1
        y, width = net.conv(f"{path}.conv{number}", f"{path}.bn{number}", y, width, own_stride)
        y = net.relu(y) if number < count else y
    if stride > 1 or width != channels:
        x, channels = net.conv(f"{path}.downsample.0", f"{path}.downsample.1", x, channels, stride)
    if width != channels:
        raise net.tensors.inconsistent(f"the two branches of {path} differ in their channels")
    return net.relu(net.op("Add", f"{path}.add", y, x)), width


class _Network:
    """Each node's output takes the node's name."""

    def __init__(self, tensors: Shards) -> None:
        self.tensors = tensors
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the tensors that have been read."""

    def read(self, name: str, *shape: int | None) -> NDArray[np.float64]:
        self.shapes[name] = self.tensors.require(name, ("F32", "F16", "BF16"), shape)
        if not np.isfinite(values := self.tensors.read(name).astype(np.float64)).all():
            raise self.tensors.not_finite(name)
        return values

    def constant(self, name: str, values: NDArray[np.float64]) -> str:
        self.constants.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def op(self, kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def relu(self, x: str) -> str:
        return self.op("Relu", f"{x}.relu", x)

    def conv(self, name: str, norm: str, x: str, channels: int, stride: int) -> tuple[str, int]:
        """With its batch norm folded in. Also returns its output's channels."""
        weight = self.read(f"{name}.weight", None, None, None, None)
        outputs, group_inputs, side, _ = weight.shape
        if channels % group_inputs:
            raise self.tensors.inconsistent(f"{name} does not fit the {channels:,} channels before it")
        gain, shift, mean, variance = (
            self.read(f"{norm}.{part}", outputs) for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain /= np.sqrt(variance + _BATCH_NORM_EPS)
        folded = (
            self.constant(f"{name}.weight", weight * gain[:, None, None, None]),
            self.constant(f"{name}.bias", shift - mean * gain),
        )
        window = {"kernel_shape": weight.shape[2:], "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.op("Conv", name, x, *folded, group=channels // group_inputs, **window), outputs
