"""What a recorded model means, in plain NumPy. Tests check kernels against it, and calibration runs on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._graph import ops
from corewise._graph.rope import rope_angles
from corewise._graph.views import Read, Weight
from corewise._kernels.activations import ERFC_POLYNOMIAL, ERFC_RATE

Floats: TypeAlias = NDArray[np.float32]


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def _gelu(x: Floats) -> Floats:
    z = np.abs(x) * 0.5**0.5
    t = 1 / (1 + ERFC_RATE * z)
    tail = 0.5 * t * np.polyval(np.array(ERFC_POLYNOMIAL, np.float32), t) * np.exp(-z * z)
    return np.asarray(x * np.where(x < 0, tail, 1 - tail), np.float32)


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
}


class NumpyReference:
    """Runs whole sequences with no cache. Each weight is read when it is needed and dropped again."""

    def __init__(self, read: Read, sequences: Sequence[Sequence[int]]) -> None:
        self.read = read
        self.tokens = np.concatenate([np.asarray(sequence) for sequence in sequences])
        self.positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
        self._starts = np.cumsum([len(sequence) for sequence in sequences])[:-1]

    def run(self, output: ops.Tensor) -> Floats:
        """The output's rows for all the sequences, one after another."""
        return next(value for node, value in self.walk(output) if node is output)

    def walk(self, *outputs: ops.Tensor) -> Iterator[tuple[ops.Tensor, Floats]]:
        """Every node that the outputs need, with its value."""
        nodes = ops.nodes_of(*outputs)
        last_use = {source: node for node in nodes for source in node.inputs}
        values: dict[ops.Tensor, Floats] = {}
        for node in nodes:
            values[node] = self._evaluate(node, *(values[source] for source in node.inputs))
            yield node, values[node]
            values = {source: value for source, value in values.items() if last_use.get(source) is not node}

    def multiply(self, x: Floats, weight: Weight) -> Floats:
        product: Floats = x @ self.floats(weight).T
        return product

    def _evaluate(self, node: ops.Tensor, *inputs: Floats) -> Floats:
        match node, inputs:
            case ops.Embed(), ():
                return node.table.read(self.read)[self.tokens].astype(np.float32)
            case ops.EmbedPositions(), ():
                return node.table.read(self.read)[self.positions].astype(np.float32)
            case ops.Norm(), (x,):
                return self._normalize(x, node.by)
            case ops.Linear(), (x,):
                return self._affine(x, node.weight, node.bias)
            case ops.Activation(), (x,):
                return ACTIVATIONS[node.function](x)
            case ops.SoftCap(), (x,):
                return np.asarray(node.cap * np.tanh(x / node.cap))
            case ops.Clamp(), (x,):
                return np.clip(x, -node.limit, node.limit)
            case ops.Scale(), (x,):
                return x * np.float32(node.factor)
            case ops.Add(), (a, b):
                return a + b
            case ops.Multiply(), (a, b):
                return a * b
            case ops.Attention(), _:
                sequences = zip(*(np.split(x, self._starts) for x in inputs), strict=True)
                return np.concatenate([self._attend(node, *sequence) for sequence in sequences])
            case ops.MoE(), (x, scores):
                return self._mix(node, x, scores)
        raise AssertionError(f"{type(node).__name__} has no reference")

    def floats(self, weight: Weight) -> Floats:
        return weight.read(self.read).astype(np.float32)

    def _affine(self, x: Floats, weight: Weight, bias: Weight | None) -> Floats:
        product = self.multiply(x, weight)
        return product + self.floats(bias) if bias else product

    def _normalize(self, x: Floats, by: ops.NormWeights | None) -> Floats:
        if by is None:
            return x
        if by.subtract_mean:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + by.eps) * self.floats(by.weight)
        return np.asarray(x + self.floats(by.bias) if by.bias else x)

    def _attend(self, node: ops.Attention, queries: Floats, keys: Floats, values: Floats) -> Floats:
        queries, keys, values = by_head(node, queries, keys, values)
        queries = turn(self._normalize(queries, node.query_norm), node)
        keys = turn(self._normalize(keys, node.key_norm), node)
        return by_token(self._attention_shares(node, attention_scores(node, queries, keys)) @ values)

    def _attention_shares(self, node: ops.Attention, scores: Floats) -> Floats:
        def per_head(numbers: Any) -> Floats:
            return np.asarray(numbers, np.float32).reshape(len(scores), -1, 1, 1)

        tokens = scores.shape[-1]
        distances = np.subtract.outer(*[np.arange(tokens, dtype=np.float32)] * 2)
        if node.slopes:
            scores = scores - per_head(node.slopes) * distances
        scores = np.where((distances >= 0) & (distances < (node.window or tokens)), scores, -np.inf)
        sinks = per_head(self.floats(node.sinks)) if node.sinks else np.float32(-np.inf)
        peaks = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        weights = np.exp(scores - peaks)
        return np.asarray(weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peaks)))

    def _mix(self, node: ops.MoE, x: Floats, scores: Floats) -> Floats:
        (is_chosen, shares), mixed = routing(node, scores), np.zeros_like(x)
        for index, expert in enumerate(node.experts):
            if len(rows := np.flatnonzero(is_chosen[:, index])):
                hidden = gated(node, self._affine(x[rows], *expert.gate), self._affine(x[rows], *expert.up))
                mixed[rows] += shares[rows, index, None] * self._affine(hidden, *expert.down)
        return mixed


def routing(node: ops.MoE, scores: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Which experts each token chooses, and the softmax that weighs them."""
    is_chosen = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1) < node.top_k
    shares = np.exp(scores - scores.max(axis=1, keepdims=True)) * (is_chosen if node.renormalize else 1)
    return is_chosen, shares / shares.sum(axis=1, keepdims=True)


def gated(node: ops.MoE, gate: Floats, value: Floats) -> Floats:
    limit = node.limit or np.inf
    value = np.clip(value, -limit, limit) + node.value_addend
    return ACTIVATIONS[node.function](np.minimum(gate, limit)) * value


def by_head(node: ops.Attention, *arrays: Floats) -> list[Floats]:
    """Each as `[kv head, head of its group, token, dimension]`. The last has the width of the values."""
    kv_heads = arrays[-1].shape[1] // node.head_dim
    return [x.reshape(len(x), kv_heads, -1, node.head_dim).transpose(1, 2, 0, 3) for x in arrays]


def by_token(x: Floats) -> Floats:
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def attention_scores(node: ops.Attention, queries: Floats, keys: Floats) -> Floats:
    scores = queries @ keys.swapaxes(-1, -2) * np.float32(node.scale)
    return np.asarray(node.soft_cap * np.tanh(scores / node.soft_cap) if node.soft_cap else scores)


def turn(x: Floats, node: ops.Attention, direction: int = 1) -> Floats:
    """RoPE, or with a direction of -1 its transpose."""
    if node.rope is None:
        return x
    dim = node.rotary_dim or node.head_dim
    cos, sin = rope_angles(node.rope, dim, range(x.shape[-2])).transpose(1, 0, 2)
    sin = direction * sin
    a, b, rest = np.split(x, [dim // 2, dim], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
