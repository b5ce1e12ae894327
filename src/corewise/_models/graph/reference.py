"""What a recorded model means, in plain NumPy. Tests check kernels against it, and calibration runs on it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.elementwise import ERFC_POLYNOMIAL, ERFC_RATE
from corewise._models.graph import ops
from corewise._models.graph.rope import rope_angles
from corewise._models.graph.views import Read, Weight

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


_NUDGE = np.float32(2**-8)


class NumpyBackprop(NumpyReference):
    def backpropagate(self, output: ops.Tensor, seed: Callable[[Floats], Floats], stash: IO[bytes]) -> None:
        """Calls `multiply_back` and `embed_back` for every use of a weight, from the last to the first.

        `seed` gives the output's gradient from its value. Only the residual stream is kept on the way
        forward, in `stash`, and each block is computed again on the way back.
        """
        blocks = list(_blocks(ops.nodes_of(output)))
        offsets = {block[-1]: 0 for block in blocks[:-1]}
        for node, value in self.walk(*offsets):
            if node in offsets:
                offsets[node] = stash.tell()
                np.save(stash, value)
        gradient: Floats | None = None
        for before, block in reversed(list(pairwise([[], *blocks]))):
            values = {}
            if before:
                stash.seek(offsets[before[-1]])
                values[before[-1]] = np.load(stash)
            for node in block:
                values[node] = self._evaluate(node, *(values[source] for source in node.inputs))
            gradients = {block[-1]: seed(values[output]) if gradient is None else gradient}
            for node in reversed(block):
                parts = self._pull(node, gradients.pop(node), *(values[source] for source in node.inputs))
                for source, part in zip(node.inputs, parts, strict=True):
                    gradients[source] = gradients[source] + part if source in gradients else part
            gradient = gradients[before[-1]] if before else None

    def multiply_back(self, gradient: Floats, x: Floats, weight: Weight) -> Floats:
        """From the gradient of `multiply(x, weight)` to that of `x`."""
        return np.asarray(gradient @ self.floats(weight))

    def embed_back(self, gradient: Floats, table: Weight) -> None:
        """Is given the gradient of the rows that the tokens looked up."""

    def _pull(self, node: ops.Tensor, gradient: Floats, *inputs: Floats) -> list[Floats]:
        """The gradient of each input."""
        match node, inputs:
            case ops.Embed(), ():
                self.embed_back(gradient, node.table)
                return []
            case ops.EmbedPositions(), ():
                return []
            case ops.Norm(), (x,):
                return [self._normalize_back(gradient, x, node.by)]
            case ops.Linear(), (x,):
                return [self.multiply_back(gradient, x, node.weight)]
            case ops.Activation(), (x,):
                return [gradient * _slope(ACTIVATIONS[node.function], x)]
            case ops.SoftCap() | ops.Clamp(), (x,):
                return [gradient * _slope(partial(self._evaluate, node), x)]
            case ops.Scale(), _:
                return [gradient * np.float32(node.factor)]
            case ops.Add(), _:
                return [gradient, gradient]
            case ops.Multiply(), (a, b):
                return [gradient * b, gradient * a]
            case ops.Attention(), _:
                sequences = zip(*(np.split(x, self._starts) for x in (gradient, *inputs)), strict=True)
                parts = zip(*(self._attend_back(node, *sequence) for sequence in sequences), strict=True)
                return [np.concatenate(each) for each in parts]
            case ops.MoE(), (x, scores):
                return self._mix_back(node, gradient, x, scores)
        raise AssertionError(f"{type(node).__name__} has no gradient")

    def _normalize_back(self, gradient: Floats, x: Floats, by: ops.NormWeights | None) -> Floats:
        if by is None:
            return gradient
        gradient = gradient * self.floats(by.weight)
        if by.subtract_mean:
            x, gradient = (each - each.mean(axis=-1, keepdims=True) for each in (x, gradient))
        square = np.mean(x * x, axis=-1, keepdims=True) + by.eps
        along = np.mean(gradient * x, axis=-1, keepdims=True) / square
        return np.asarray((gradient - x * along) / np.sqrt(square))

    def _attend_back(self, node: ops.Attention, *rows: Floats) -> list[Floats]:
        gradient, raw_queries, raw_keys, values = by_head(node, *rows)
        queries = turn(self._normalize(raw_queries, node.query_norm), node)
        keys = turn(self._normalize(raw_keys, node.key_norm), node)
        scores = attention_scores(node, queries, keys)
        shares = self._attention_shares(node, scores)
        of_scores = _softmax_back(gradient @ values.swapaxes(-1, -2), shares) * np.float32(node.scale)
        if node.soft_cap:
            of_scores *= 1 - (scores / node.soft_cap) ** 2
        of_keys = (of_scores.swapaxes(-1, -2) @ queries).sum(axis=1, keepdims=True)
        return [
            by_token(self._normalize_back(turn(of_scores @ keys, node, -1), raw_queries, node.query_norm)),
            by_token(self._normalize_back(turn(of_keys, node, -1), raw_keys, node.key_norm)),
            by_token((shares.swapaxes(-1, -2) @ gradient).sum(axis=1, keepdims=True)),
        ]

    def _mix_back(self, node: ops.MoE, gradient: Floats, x: Floats, scores: Floats) -> list[Floats]:
        """A small error leaves each token's choice of experts as it is."""
        is_chosen, shares = routing(node, scores)
        of_x, of_shares = np.zeros_like(x), np.zeros_like(shares)
        for index, expert in enumerate(node.experts):
            if len(rows := np.flatnonzero(is_chosen[:, index])):
                gate, value = (self._affine(x[rows], *part) for part in (expert.gate, expert.up))
                hidden = gated(node, gate, value)
                of_shares[rows, index] = (gradient[rows] * self._affine(hidden, *expert.down)).sum(axis=1)
                of_output = gradient[rows] * shares[rows, index, None]
                of_hidden = self.multiply_back(of_output, hidden, expert.down.weight)
                of_gate = of_hidden * _slope(partial(gated, node, value=value), gate)
                of_value = of_hidden * _slope(partial(gated, node, gate), value)
                of_x[rows] += self.multiply_back(of_gate, x[rows], expert.gate.weight)
                of_x[rows] += self.multiply_back(of_value, x[rows], expert.up.weight)
        return [of_x, _softmax_back(of_shares, shares)]


def _slope(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Of a function of each number alone. A difference is exact enough, and serves them all."""
    return (function(x + _NUDGE) - function(x - _NUDGE)) / (2 * _NUDGE)


def _softmax_back(gradient: Floats, shares: Floats) -> Floats:
    return np.asarray(shares * (gradient - (gradient * shares).sum(axis=-1, keepdims=True)))


def _blocks(nodes: list[ops.Tensor]) -> Iterator[list[ops.Tensor]]:
    """Runs of nodes that end where a sum is all that later nodes read of the earlier ones."""
    last_use = {source: node.serial for node in nodes for source in node.inputs}
    block: list[ops.Tensor] = []
    read_until = -1
    for node in nodes:
        block.append(node)
        if isinstance(node, ops.Add) and read_until <= node.serial and node in last_use:
            yield block
            block = []
        read_until = max(read_until, last_use.get(node, -1))
    yield block
