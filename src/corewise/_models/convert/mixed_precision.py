"""Mixed precision: the format of each matrix, by recipe, as its checkpoint has it, or within a budget.

A budget measures sensitivities, by one backward pass. Small errors add up: KL ≈ Σ sensitivity × relative
squared error. By the Fisher information, an error `e` in a product costs ½ (g·e)², where `g` is the product's
gradient under a token drawn from the model itself.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import QuantScheme, Tensors
from corewise._errors import CorewiseError
from corewise._kernels.formats import (
    FP32,
    INT3,
    INT4,
    INT5,
    INT6,
    INT8,
    PANEL,
    WEIGHTS,
    WeightFormat,
    lossless_format,
)
from corewise._models.convert.calibration import batches, token_count
from corewise._models.convert.calibration_data import Sequences
from corewise._models.convert.extra_bit import downs_and_last_layers, extra_bit_matrices, outermost_mlps
from corewise._models.convert.lora import MergedTensors, with_finer_grids
from corewise._models.convert.packing import channel_scales, check_activations
from corewise._models.graph import Graph, Matrix, NumpyReference, QuantSpec, QuantSpecs
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.reference import NumpyBackprop
from corewise._models.graph.views import Read, Weight
from corewise._runtime.memory import packed_size

NATIVE = "auto"
"""The recipe's name where every tensor keeps its checkpoint's format."""

_HEAD_BITS_SAVED = 2
"""`int4` spends these on its layers, so that a token reads about as many bytes as with an `int8` head."""

_FOUR_BIT_SHARE = 0.44
"""`int3` gives this share of its layers' weights a fourth bit, which leaves it a fifth smaller than Q4_0."""

_RELATIVE_ERRORS: dict[WeightFormat, float] = {
    **{format: format.relative_error for format in (INT3, INT4, INT5, INT6)},
    INT8: 0.00007,
}
"""The relative squared error of each format on rotated weights, from the smallest format up."""

_BATCH_TOKENS = 512
"""A batch holds a few arrays of tokens × vocabulary."""


def choose_quant_specs(name: str, graph: Graph, tensors: Tensors | None) -> tuple[str, QuantSpecs]:
    """Resolves a `weights` name to its recipe's name and each matrix's format.

    `tensors` are given if `auto` is to keep their formats, and the name then comes back as `NATIVE`.
    """
    if tensors is None:
        return _recipe("int4" if name == "auto" else name, graph)
    if name != "auto":
        schemes = [tensors.storage(weight.name).scheme for weight in graph.weights]
        # FP8 is often the only form that a model is published in, and loses little beside any recipe.
        if names := {each.name for each in schemes if isinstance(each, QuantScheme) and not each.is_fp8}:
            raise already_quantized(tensors.model, ", ".join(sorted(names)), name)
        return _recipe(name, graph)

    tables = {table.parts[0].weight for table in graph.tables}

    def native_spec(matrix: Matrix, weight: Weight) -> QuantSpec:
        scheme, order = weight.storage(tensors.storage(weight.name))
        if matrix.role == "exact" or (order and weight in tables):  # a lookup cannot undo act-order
            return QuantSpec(FP32)
        return QuantSpec(lossless_format(scheme), order)

    if isinstance(tensors, MergedTensors):
        return NATIVE, with_finer_grids(native_spec, graph, tensors)
    return NATIVE, native_spec


def already_quantized(model: str, quantization: str, weights: str) -> CorewiseError:
    return CorewiseError(
        f"{model} is already quantized ({quantization}), so it cannot run as {weights}. "
        "Leave weights at auto, or use the unquantized model."
    )


def _recipe(name: str, graph: Graph) -> tuple[str, QuantSpecs]:
    recipe = WEIGHTS[name]
    by_role = {"layer": recipe.layers, "vocabulary": recipe.vocabulary, "exact": FP32}
    upgraded: dict[Matrix, WeightFormat] = {}
    if recipe.layers is INT4:
        weights = _HEAD_BITS_SAVED * math.prod(graph.head.matrix.padded_shape)
        upgraded = dict.fromkeys(extra_bit_matrices(graph, weights, outermost_mlps), INT5)
    elif recipe.layers is INT3:
        weights = sum(math.prod(each.padded_shape) for each in graph.matrices if each.role == "layer")
        chosen = extra_bit_matrices(graph, _FOUR_BIT_SHARE * weights, downs_and_last_layers)
        upgraded = dict.fromkeys(chosen, INT4)
    return name, lambda matrix, _: QuantSpec(upgraded.get(matrix, by_role[matrix.role]))


class _Unit(NamedTuple):
    """Tensors that one kernel multiplies, and that therefore share a format."""

    weights: tuple[Weight, ...]
    shape: tuple[int, int]
    is_draft: bool
    """Whether it only proposes tokens, so that no logit depends on it."""

    def size(self, format: WeightFormat) -> int:
        return packed_size(format.layout(self.shape[0] // PANEL, self.shape[1]))


class _Upgrade(NamedTuple):
    unit: _Unit
    old: WeightFormat
    new: WeightFormat
    gain: float
    cost: int


class BitAllocation(NamedTuple):
    formats: Mapping[Weight, WeightFormat]
    extra_bytes: int
    """Over the smallest allocation, which is all `int3`."""
    kl: float
    """The predicted KL divergence."""

    @property
    def quant_specs(self) -> QuantSpecs:
        return lambda _, weight: QuantSpec(self.formats.get(weight, FP32))


class BitAllocator:
    """Greedy by KL gained per byte, since each further bit of a tensor gains less than the last."""

    def __init__(self, graph: Graph, sensitivities: Mapping[Weight, float]) -> None:
        units = {unit: sum(sensitivities.get(each, 0.0) for each in unit.weights) for unit in _units(graph)}
        self._weights = [weight for unit in units for weight in unit.weights]
        self._smallest_kl = _RELATIVE_ERRORS[INT3] * sum(units.values())
        upgrades = (
            _Upgrade(
                unit,
                old,
                new,
                (_RELATIVE_ERRORS[old] - _RELATIVE_ERRORS[new]) * total,
                unit.size(new) - unit.size(old),
            )
            for unit, total in units.items()
            if not unit.is_draft
            for old, new in pairwise(_RELATIVE_ERRORS)
        )
        self._upgrades = sorted(upgrades, key=lambda each: -each.gain / each.cost)

    def allocate(self, extra_bytes: float = math.inf, kl: float = -math.inf) -> BitAllocation:
        """Upgrades tensors until the predicted KL is down to `kl`, within `extra_bytes`."""
        formats: dict[Weight, WeightFormat] = dict.fromkeys(self._weights, INT3)
        spent, predicted = 0, self._smallest_kl
        for unit, old, new, gain, cost in self._upgrades:
            if predicted > kl and spent + cost <= extra_bytes and formats[unit.weights[0]] is old:
                formats |= dict.fromkeys(unit.weights, new)
                spent, predicted = spent + cost, predicted - gain
        return BitAllocation(formats, spent, predicted)


def _units(graph: Graph) -> Iterator[_Unit]:
    """Q, K and V stay together. Apart, they would cost each layer further kernels and barriers."""
    for_logits = {stack for op in graph.fused_ops for stack in op.stacks}
    for stack in graph.stacks:
        if stack[0].role != "exact":
            rows, width = stack[0].padded_shape
            weights = tuple(part.weight for each in stack for part in each.parts)
            yield _Unit(weights, (len(stack) * rows, width), is_draft=stack not in for_logits)


@dataclass
class _ChannelSums:
    """Each is `[input channel]`."""

    weights: NDArray[np.float64]
    """Σw²"""
    inputs: NDArray[np.float64]
    """Σx²"""
    fisher: NDArray[np.float64]
    """Σx²g², with g² averaged over the rows by their share of the error."""

    def sensitivity(self) -> float:
        """Rotation spreads the error evenly over the scaled channels."""
        squares = channel_scales(self.inputs, self.weights) ** 2 if self.inputs.any() else 1.0
        return float((self.weights * squares).mean() * (self.fisher / squares).sum() / 2)


def sensitivities(
    graph: Graph, read: Read, sequences: Sequences, scratch: Path, advance: Callable[[float], None]
) -> dict[Weight, float]:
    """Each weight's KL per unit of relative squared error. An expert that no token reaches has no entry.

    Activations are spilled to a file in `scratch`, and `advance` counts tokens.
    """
    sums: dict[Weight, _ChannelSums] = {}
    random = np.random.default_rng(0)
    for batch in batches(sequences, _BATCH_TOKENS):
        with tempfile.TemporaryFile(dir=scratch) as stash, np.errstate(all="ignore"):
            probe = _SensitivityProbe(read, batch, sums)
            probe.backpropagate(graph.logits, partial(probe.seed, random), stash)
        check_activations((array for each in sums.values() for array in vars(each).values()), graph, read)
        advance(token_count(batch))
    tokens = token_count(sequences)
    return {weight: each.sensitivity() / tokens for weight, each in sums.items()}


def exact_logits(graph: Graph, read: Read, sequences: Sequences) -> Iterator[Floats]:
    """A row for each token, from the unquantized model, with one matrix in memory at a time."""
    for batch in batches(sequences, _BATCH_TOKENS):
        with np.errstate(all="ignore"):
            logits = NumpyReference(read, batch).run(graph.logits)
        yield from logits


class _SensitivityProbe(NumpyBackprop):
    def __init__(self, read: Read, sequences: Sequences, sums: dict[Weight, _ChannelSums]) -> None:
        super().__init__(read, sequences)
        self._sums = sums

    def seed(self, random: np.random.Generator, logits: Floats) -> Floats:
        """The logits' gradient. A first token's prediction is left out: it is fragile, and never sampled."""
        return np.asarray(_fisher_seed(logits, random) * (self.positions > 0)[:, None])

    def multiply_back(self, gradient: Floats, x: Floats, weight: Weight) -> Floats:
        matrix, squares = self.floats(weight), x * x
        sums, shares = self._sums_for(weight, matrix)
        sums.inputs += squares.sum(axis=0)
        sums.fisher += np.einsum("tr,tr,r->t", gradient, gradient, shares) @ squares
        return np.asarray(gradient @ matrix)

    def embed_back(self, gradient: Floats, table: Weight) -> None:
        sums, shares = self._sums_for(table, self.floats(table))
        sums.fisher += shares[self.tokens] @ (gradient * gradient)

    def lookup_back(self, gradient: Floats, rows: Floats, table: Weight) -> None:
        """The table's total energy cancels out of its sensitivity, so the other rows need not be read."""
        sums = self._sums.setdefault(table, _ChannelSums(np.ones(1), np.zeros(1), np.zeros(1)))
        sums.fisher += np.square(rows).mean(axis=1) @ np.square(gradient).sum(axis=1)

    def _sums_for(self, weight: Weight, matrix: Floats) -> tuple[_ChannelSums, Floats]:
        """A weight's sums, and each row's share of its error."""
        if weight not in self._sums:
            columns = np.einsum("rc,rc->c", matrix, matrix).astype(np.float64)
            self._sums[weight] = _ChannelSums(columns, np.zeros_like(columns), np.zeros_like(columns))
        rows = np.einsum("rc,rc->r", matrix, matrix)
        return self._sums[weight], rows / (rows.sum() or 1)


def _fisher_seed(logits: Floats, random: np.random.Generator) -> Floats:
    """Noise with the covariance of a sampled token's gradient, diag(p) - ppᵀ, which varies less than that."""
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    noise = np.sqrt(p) * (random.integers(0, 2, p.shape, np.int8) * 2 - 1)
    return np.asarray(noise - p * noise.sum(axis=1, keepdims=True))
