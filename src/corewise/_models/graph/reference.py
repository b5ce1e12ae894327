"""Runs a recorded model in NumPy: forwards, as the tests' oracle and for calibration, and backwards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from types import MappingProxyType
from typing import IO

import numpy as np

from corewise._models.graph.ops import Tensor, nodes_of
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.views import Read, Weight


class NumpyReference:
    """Runs whole sequences, with no KV cache. Each weight is read when it is needed and dropped again."""

    def __init__(
        self,
        read: Read,
        sequences: Sequence[Sequence[int]],
        inputs: Mapping[Tensor, Floats] = MappingProxyType({}),
    ) -> None:
        """`inputs` are the values of any `InputRows`. A graph with no embedding uses only the lengths."""
        self.read, self.inputs = read, inputs
        self.tokens = np.concatenate([np.asarray(sequence) for sequence in sequences])
        self.positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
        self.sequence_rows = list(starmap(slice, pairwise(accumulate(map(len, sequences), initial=0))))
        self._values: dict[Tensor, Floats] = {}

    def run(self, output: Tensor) -> Floats:
        """The output's rows for all the sequences, one after another."""
        return next(value for node, value in self.walk(output) if node is output)

    def walk(self, *outputs: Tensor) -> Iterator[tuple[Tensor, Floats]]:
        """Every node that the outputs need, with its value, which is freed after its last use."""
        nodes = nodes_of(*outputs)
        last_use = {source: node for node in nodes for source in node.inputs}
        self._values = {}
        for node in nodes:
            self._values[node] = node.reference(self)
            yield node, self._values[node]
            self._values = {
                each: value for each, value in self._values.items() if last_use.get(each) is not node
            }

    def __getitem__(self, node: Tensor) -> Floats:
        """`[token, width]`"""
        return self._values[node]

    def by_sequence(self, *arrays: Floats) -> Iterator[tuple[Floats, ...]]:
        """For each sequence, its rows of each array."""
        return (tuple(array[rows] for array in arrays) for rows in self.sequence_rows)

    def floats(self, weight: Weight) -> Floats:
        return weight.read(self.read).astype(np.float32)

    def linear(self, x: Floats, weight: Weight, bias: Weight | None) -> Floats:
        product = self.multiply(x, weight)
        return product + self.floats(bias) if bias else product

    def multiply(self, x: Floats, weight: Weight) -> Floats:
        """Every product with a matrix comes through here, which is how calibration sees its inputs."""
        product: Floats = x @ self.floats(weight).T
        return product


class NumpyBackprop(NumpyReference):
    """Backpropagation, from which a budget learns how much each matrix's rounding error matters."""

    def backpropagate(self, output: Tensor, seed: Callable[[Floats], Floats], stash: IO[bytes]) -> None:
        """Calls `multiply_back` and `embed_back` for every use of a weight, from the last to the first.

        `seed` gives the output's gradient from its value. Activations are checkpointed: the forward pass
        writes only what later blocks read, mostly the residual stream, to `stash`, and the backward pass
        recomputes each block.
        """
        nodes = nodes_of(output)
        for node in nodes:
            node.require_gradient()
        blocks = list(_blocks(nodes))
        offsets = {source: 0 for block in blocks for source in _outer_inputs(block)}
        for node, value in self.walk(*offsets):
            if node in offsets:
                offsets[node] = stash.tell()
                np.save(stash, value)
        grads: dict[Tensor, Floats] = {}
        for block in reversed(blocks):
            self._values = {}
            for source in _outer_inputs(block):
                stash.seek(offsets[source])
                self._values[source] = np.load(stash)
            for node in block:
                self._values[node] = node.reference(self)
            if block is blocks[-1]:
                grads[output] = seed(self[output])
            for node in reversed(block):
                for source, part in zip(node.inputs, node.gradient(self, grads.pop(node)), strict=True):
                    grads[source] = grads[source] + part if source in grads else part

    def multiply_back(self, gradient: Floats, x: Floats, weight: Weight) -> Floats:
        """From the gradient of `multiply(x, weight)`, that of `x`."""
        return np.asarray(gradient @ self.floats(weight))

    def embed_back(self, gradient: Floats, table: Weight) -> None:
        """Receives the gradient of the rows that the tokens looked up."""

    def lookup_back(self, gradient: Floats, rows: Floats, table: Weight) -> None:
        """The same, for a table that is too large to read. `rows` are those that were looked up."""


def _blocks(nodes: list[Tensor]) -> Iterator[list[Tensor]]:
    """Cuts the nodes at each local minimum of the live channels, such as after a residual sum."""
    last_use = {source: node for node in nodes for source in node.inputs}
    growth = [
        node.width - sum(source.width for source in set(node.inputs) if last_use[source] is node)
        for node in nodes
    ]
    ends = [end for end, (before, after) in enumerate(pairwise(growth), 1) if before <= 0 < after]
    return (nodes[start:end] for start, end in pairwise([0, *ends, len(nodes)]))


def _outer_inputs(block: list[Tensor]) -> set[Tensor]:
    return {source for node in block for source in node.inputs} - set(block)
