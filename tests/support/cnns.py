"""Small random CNNs as ONNX files, and pictures for them."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SIDE = 32
LABELS = [f"class {index}" for index in range(10)]
PREPROCESSOR = {
    "size": {"shortest_edge": 36},
    "do_center_crop": True,
    "crop_size": {"height": SIDE, "width": SIDE},
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.25, 0.2, 0.3],
}


class Builder:
    """Each op's output takes the op's name."""

    def __init__(self, seed=0):
        self.random, self.nodes, self.weights = np.random.default_rng(seed), [], []

    def constant(self, name, values, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def op(self, kind, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def conv(self, name, x, inputs, outputs, kernel, *, stride=1, groups=1, gains=1.0):
        shape = outputs, inputs // groups, kernel, kernel
        weight = self.random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        weight = self.constant(f"{name}.weight", weight * gains)
        bias = self.constant(f"{name}.bias", self.random.standard_normal(outputs) * 0.1)
        window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        return self.op("Conv", name, x, weight, bias, group=groups, **window)

    def save(self, path, inputs, outputs, description=None, opset=18):
        """`inputs` and `outputs` give the shapes by name."""
        ports = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in each.items()]
            for each in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "test", *ports, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        if description:
            helper.set_model_props(model, {"corewise.vision": json.dumps({"version": 1, **description})})
        onnx.save(model, path)
        return path


def tiny_cnn(path, *, batch="batch", described=True, softmax=False, seed=0, opset=18):
    """[batch, 3, 32, 32] to 10 logits: a stem, a residual block of 1x1, depthwise and 1x1, and a 3x3."""
    net = Builder(seed)
    x = net.op("Relu", "stem.relu", net.conv("stem", "pixels", 3, 16, 5, stride=2))
    x = net.op("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.op("Relu", "expand.relu", net.conv("expand", x, 16, 32, 1))
    y = net.op("Relu", "depthwise.relu", net.conv("depthwise", y, 32, 32, 3, groups=32))
    x = net.op("Relu", "sum.relu", net.op("Add", "sum", net.conv("project", y, 32, 16, 1), x))
    x = net.op("Relu", "last.relu", net.conv("last", x, 16, 32, 3, stride=2))
    x = net.op("Flatten", "flat", net.op("GlobalAveragePool", "mean", x))
    weight = net.constant("head.weight", net.random.standard_normal((10, 32)) * 0.3)
    x = net.op("Gemm", "head", x, weight, net.constant("head.bias", np.zeros(10)), transB=1)
    x = net.op("Softmax", "scores", x) if softmax else x
    description = {"labels": LABELS, "preprocessor": PREPROCESSOR} if described else None
    return net.save(path, {"pixels": [batch, 3, SIDE, SIDE]}, {x: [batch, 10]}, description, opset)


def photo(seed, size=(60, 44)):
    """Smooth, so that lossy formats keep it, and with no symmetry."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def write_photos(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        photo(seed).save(folder / f"{seed:03}.png")
    return folder


def fragile_cnn(path):
    """It calls an image by its strongest colour. A constant channel 10,000 times as large, which ReLU6 keeps
    from being evened out, leaves the depthwise layer's input no steps for the others."""
    net = Builder()

    def pointwise(name, x, weight, bias, **attributes):
        weight = net.constant(f"{name}.weight", np.asarray(weight)[:, :, None, None])
        return net.op("Conv", name, x, weight, net.constant(f"{name}.bias", bias), **attributes)

    x = pointwise("stem", "pixels", np.eye(4, 3), [0] * 4)
    x = pointwise("expand", x, np.eye(4) * 1e-4, [1e-3, 1e-3, 1e-3, 5])
    x = net.op("Clip", "relu6", x, net.constant("zero", 0), net.constant("six", 6))
    x = pointwise("depthwise", x, [[1e4], [1e4], [1e4], [0]], [-10, -10, -10, 0], group=4)
    x = net.op(
        "Flatten", "flat", net.op("GlobalAveragePool", "mean", pointwise("project", x, np.eye(4), [0] * 4))
    )
    x = net.op("Gemm", "head", x, net.constant("head.weight", np.eye(4, 3)))
    description = {"labels": ["red", "green", "blue"], "preprocessor": PREPROCESSOR}
    return net.save(path, {"pixels": ["batch", 3, SIDE, SIDE]}, {x: ["batch", 3]}, description)
