"""How much each tensor's rounding error moves a model's predictions, from one pass backwards.

Small errors add up: KL ≈ Σ sensitivity × relative squared error. By the Fisher information, an error `e` in
a product costs ½ (g·e)², where `g` is the product's gradient under a token drawn from the model itself.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corewise._models.convert.calibration import Sequences, batches, token_count
from corewise._models.convert.packing import balancing_factors, check_run
from corewise._models.graph import Graph, NumpyReference
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.reference import NumpyBackprop
from corewise._models.graph.views import Read, Weight

_BATCH_TOKENS = 512
"""A batch holds a few arrays of tokens × vocabulary."""


@dataclass
class _Sums:
    """By input channel."""

    weights: NDArray[np.float64]
    """Σw²"""
    inputs: NDArray[np.float64]
    """Σx²"""
    harm: NDArray[np.float64]
    """Σx²g², with g² averaged over the rows by their share of the error."""

    def sensitivity(self) -> float:
        """Rotation spreads the error evenly over the scaled channels."""
        squares = balancing_factors(self.inputs, self.weights) ** 2 if self.inputs.any() else 1.0
        return float((self.weights * squares).mean() * (self.harm / squares).sum() / 2)


def sensitivities(
    graph: Graph, read: Read, sequences: Sequences, scratch: Path, advance: Callable[[float], None]
) -> dict[Weight, float]:
    """Advances by tokens. An expert that no token reaches has no entry."""
    sums: dict[Weight, _Sums] = {}
    random = np.random.default_rng(0)
    for batch in batches(sequences, _BATCH_TOKENS):
        with tempfile.TemporaryFile(dir=scratch) as stash, np.errstate(all="ignore"):
            probe = _Probe(read, batch, sums)
            probe.backpropagate(graph.logits, partial(probe.seed, random), stash)
        check_run((array for each in sums.values() for array in vars(each).values()), graph, read)
        advance(token_count(batch))
    tokens = token_count(sequences)
    return {weight: each.sensitivity() / tokens for weight, each in sums.items()}


def exact_logits(graph: Graph, read: Read, sequences: Sequences) -> Iterator[Floats]:
    """A row for each token, from the unquantized model, with one matrix in memory at a time."""
    for batch in batches(sequences, _BATCH_TOKENS):
        with np.errstate(all="ignore"):
            logits = NumpyReference(read, batch).run(graph.logits)
        yield from logits


class _Probe(NumpyBackprop):
    def __init__(self, read: Read, sequences: Sequences, sums: dict[Weight, _Sums]) -> None:
        super().__init__(read, sequences)
        self._sums = sums

    def seed(self, random: np.random.Generator, logits: Floats) -> Floats:
        """A first token's own prediction is left out: it is fragile, and nobody samples from it."""
        return np.asarray(_fisher_seed(logits, random) * (self.positions > 0)[:, None])

    def multiply_back(self, gradient: Floats, x: Floats, weight: Weight) -> Floats:
        matrix, squares = self.floats(weight), x * x
        sums, shares = self._about(weight, matrix)
        sums.inputs += squares.sum(axis=0)
        sums.harm += np.einsum("tr,tr,r->t", gradient, gradient, shares) @ squares
        return np.asarray(gradient @ matrix)

    def embed_back(self, gradient: Floats, table: Weight) -> None:
        sums, shares = self._about(table, self.floats(table))
        sums.harm += shares[self.tokens] @ (gradient * gradient)

    def _about(self, weight: Weight, matrix: Floats) -> tuple[_Sums, Floats]:
        """A weight's sums, and each row's share of its error."""
        if weight not in self._sums:
            columns = np.einsum("rc,rc->c", matrix, matrix).astype(np.float64)
            self._sums[weight] = _Sums(columns, np.zeros_like(columns), np.zeros_like(columns))
        rows = np.einsum("rc,rc->r", matrix, matrix)
        return self._sums[weight], rows / (rows.sum() or 1)


def _fisher_seed(logits: Floats, random: np.random.Generator) -> Floats:
    """Noise with the covariance of a drawn token's gradient, diag(p) - ppᵀ, and far less luck in it."""
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    noise = np.sqrt(p) * (random.integers(0, 2, p.shape, np.int8) * 2 - 1)
    return np.asarray(noise - p * noise.sum(axis=1, keepdims=True))
