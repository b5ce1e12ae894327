"""What a recorded model means, in plain NumPy. Tests check kernels against it, and calibration runs on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._graph import ops
from corewise._graph.rope import rope_angles

Floats: TypeAlias = NDArray[np.float32]

ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {"silu": lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x))}


class Reference:
    """Runs whole sequences with no cache. Each weight is read when it is needed and dropped again."""

    def __init__(self, read: Callable[[str], NDArray[Any]], sequences: Sequence[Sequence[int]]) -> None:
        self._read = read
        self._tokens = np.concatenate([np.asarray(sequence) for sequence in sequences])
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

    def multiply(self, x: Floats, matrix: NDArray[Any]) -> Floats:
        product: Floats = x @ matrix.astype(np.float32).T
        return product

    def _evaluate(self, node: ops.Tensor, *inputs: Floats) -> Floats:
        match node, inputs:
            case ops.Embed(), ():
                return np.asarray(self._read(node.table.name)[self._tokens], np.float32)
            case ops.RmsNorm(), (x,):
                rms: Floats = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + node.eps)
                return x / rms * self._vector(node.gain)
            case ops.Linear(), (x,):
                product = self.multiply(x, self._read(node.weight.name))
                return product + self._vector(node.bias) if node.bias else product
            case ops.Activate(), (x,):
                return ACTIVATIONS[node.function](x)
            case ops.Add(), (a, b):
                return a + b
            case ops.Multiply(), (a, b):
                return a * b
            case ops.Attention(), _:
                sequences = zip(*(np.split(x, self._starts) for x in inputs), strict=True)
                return np.concatenate([_attention(node, *sequence) for sequence in sequences])
        raise AssertionError(f"{type(node).__name__} has no reference")

    def _vector(self, weight: ops.Weight) -> Floats:
        return self._read(weight.name).astype(np.float32)


def _attention(node: ops.Attention, queries: Floats, keys: Floats, values: Floats) -> Floats:
    tokens, kv_heads = len(queries), keys.shape[1] // node.head_dim
    cos, sin = rope_angles(node.rope, node.head_dim, range(tokens)).transpose(1, 0, 2)

    def by_head(x: Floats) -> Floats:  # [kv head, head of its group, token, dimension]
        return x.reshape(tokens, kv_heads, -1, node.head_dim).transpose(1, 2, 0, 3)

    def turned(x: Floats) -> Floats:
        a, b = np.split(by_head(x), 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    scores = turned(queries) @ turned(keys).swapaxes(-1, -2) * np.float32(node.scale)
    scores = np.where(np.tri(tokens, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Floats = weights @ by_head(values) / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)
