"""Small random CNNs in the forms that other exporters give them, in ONNX's own text syntax.

In a body, `W(8, 3)` is random weights of that shape, `P(8)` positive ones, `F(6)` a float and `I(1, -1)`
a list of integers. A weight that is tagged, as in `W(8, 3)a`, is shared with others of that spelling.
"""

import re
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGE, LOGITS = "float[n, 3, 16, 16] x", "float[n, 5] y"
STEM = "s = Conv<pads = [1, 1, 1, 1]>(x, W(8, 3, 3, 3), W(8)) r = Relu(s)"
MEAN = "g = GlobalAveragePool(z) f = Flatten(g)"
HEAD = f"{MEAN} y = Gemm(f, W(8, 5), W(5))"
TAIL = f"c = Conv(r, W(8, 8, 1, 1)) z = Relu(c) {HEAD}"


class Net(NamedTuple):
    body: str
    inputs: str = IMAGE
    outputs: str = LOGITS
    opset: int = 17

    def save(self, path):
        random, weights = np.random.default_rng(0), {}

        def weight(match):
            kind, numbers = match[1], [float(each) for each in match[2].split(",")]
            name = re.sub(r"\W+", "_", match[0]) + ("" if match[3] else str(len(weights)))
            weights.setdefault(name, _values(kind, numbers, random))
            return name

        body = re.sub(r"\b([WPFI])\(([^)]*)\)(\w?)", weight, self.body)
        graph = onnx.parser.parse_graph(f"net ({self.inputs}) => ({self.outputs}) {{ {body} }}")
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
        if is_old := self.opset < 10:  # when weights had to be listed as inputs too
            listed = [(each.name, each.data_type, each.dims) for each in graph.initializer]
            graph.input.extend(helper.make_tensor_value_info(*each) for each in listed)
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=3 if is_old else 9), path)
        return path


def _values(kind, numbers, random):
    if kind in "FI":
        return np.array(numbers[0], "f4") if kind == "F" else np.array(numbers, "i8")
    shape = [int(side) for side in numbers]
    if kind == "P":
        return random.uniform(0.5, 2, shape).astype("f4")
    return (random.standard_normal(shape) * (2 / np.prod(shape[1:] or [200])) ** 0.5).astype("f4")


_NORM = "BatchNormalization{}(s, P(8), W(8), W(8), P(8))"
_AFTER = STEM.replace("(x,", "(t,")

CLASSIFIERS = {
    "tf2onnx": Net(
        f"t = Transpose<perm = [0, 3, 1, 2]>(x) {_AFTER} "
        'c = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(r, W(8, 8, 3, 3)) z = Clip(c, F(0), F(6)) '
        "g = GlobalAveragePool(z) f = Squeeze(g, I(2, 3)) m = MatMul(f, W(8, 5)) l = Add(m, W(5)) "
        "y = Softmax(l)",
        "float[n, 16, 16, 3] x",
    ),
    "bytes": Net(f"u = Cast<to = 1>(x) t = Div(u, F(255)) {_AFTER} {TAIL}", "uint8[n, 3, 16, 16] x"),
    "half": Net(f"t = Cast<to = 1>(x) {_AFTER} {TAIL}", "float16[n, 3, 16, 16] x"),
    "mnist": Net(
        'c = Conv<auto_pad = "SAME_UPPER">(x, W(8, 1, 5, 5)) s = Add(c, W(8, 1, 1)) r = Relu(s) '
        "p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(r) f = Reshape(p, I(1, 128)) "
        "w = Reshape(W(8, 4, 4, 5), I(128, 5)) m = MatMul(f, w) y = Add(m, W(1, 5))",
        "float[1, 1, 16, 16] x",
        "float[1, 5] y",
        opset=8,
    ),
    "mxnet": Net(
        f"s = Conv(x, W(8, 3, 3, 3)) b = {_NORM.format('<spatial = 1>')} r = Relu(b) {TAIL}", opset=7
    ),
    "squeezenet": Net(
        f"{STEM} a = Conv(r, W(4, 8, 1, 1), W(4)) b = Conv<pads = [1, 1, 1, 1]>(r, W(4, 8, 3, 3), W(4)) "
        "ar = Relu(a) br = Relu(b) j = Concat<axis = 1>(ar, br) d, mask = Dropout<ratio = 0.5>(j) "
        "c = Conv(d, W(5, 8, 1, 1), W(5)) p = AveragePool<kernel_shape = [16, 16]>(c) y = Softmax(p)",
        outputs="float[n, 5, 1, 1] y",
        opset=9,
    ),
    "mobilenet_v3": Net(
        f"{STEM} d = Conv<group = 8>(r, W(8, 1, 3, 3)) h = HardSwish(d) p = GlobalAveragePool(h) "
        "a = Conv(p, W(4, 8, 1, 1), W(4)) ar = Relu(a) b = Conv(ar, W(8, 4, 1, 1), W(8)) e = HardSigmoid(b) "
        f"m = Mul(h, e) z = Conv(m, W(8, 8, 1, 1)) {HEAD}"
    ),
    "convnext": Net(
        f"{STEM} t = Transpose<perm = [0, 2, 3, 1]>(r) l = LayerNormalization(t, P(8), W(8)) "
        "a = MatMul(l, W(8, 16)) ab = Add(a, W(16)) h = Gelu(ab) b = MatMul(h, W(16, 8)) bb = Add(b, W(8)) "
        f"u = Transpose<perm = [0, 3, 1, 2]>(bb) z = Add(r, u) {HEAD}",
        "float[1, 3, 16, 16] x",
        "float[1, 5] y",
        opset=20,
    ),
    "shared": Net(
        f"{STEM} a = Conv(r, W(8, 8, 1, 1)a) ar = Relu(a) b = Conv(ar, W(8, 8, 1, 1)a) z = Add(b, b) {HEAD}"
    ),
    "optimum": Net(f"{STEM} {TAIL}", "float[n, channels, height, width] x"),
    "one_score": Net(
        f"{STEM} z = Relu(r) {MEAN} l = Gemm(f, W(8, 1)) y = Sigmoid(l)", IMAGE, "float[n, 1] y"
    ),
    "built_in_batch": Net(f"{STEM} g = GlobalAveragePool(r) f = Reshape(g, I(1, -1)) y = Gemm(f, W(8, 5))"),
    "class_first": Net(
        f"{STEM} {TAIL} best = ArgMax<axis = 1>(y)",
        IMAGE,
        f"int64[n, 1] best, float[n, 8, 16, 16] z, {LOGITS}",
    ),
    "tflite": Net(
        f"{STEM} z = Relu(r) {MEAN} l = Gemm(f, W(8, 5)) p = Softmax(l) y = QuantizeLinear(p, F(0.00390625))",
        outputs="uint8[n, 5] y",
    ),
    "signal": Net(
        f"s = Conv<dilations = [2]>(x, W(8, 2, 3)) r = Relu(s) z = Conv(r, W(8, 8, 3)) {HEAD}",
        "float[n, 2, 30] x",
    ),
    "video": Net(
        f"s = Conv(x, W(8, 3, 3, 3, 3)) r = Relu(s) z = Conv<group = 2>(r, W(8, 4, 1, 3, 3)) {HEAD}",
        "float[n, 3, 4, 8, 8] x",
    ),
}
