"""Backpropagation through a recorded model, in NumPy. It tells how much an error in each product matters."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import IO

import numpy as np

from corewise._graph import ops
from corewise._graph.reference import (
    ACTIVATIONS,
    Floats,
    NumpyReference,
    attention_scores,
    by_head,
    by_token,
    gated,
    routing,
    turn,
)
from corewise._graph.views import Weight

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
