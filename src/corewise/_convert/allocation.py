"""Spends bits where they lower the predicted KL divergence most."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from corewise._graph import Graph, QuantSpec, QuantSpecs
from corewise._graph.views import Weight
from corewise._quant import FP32, INT4, INT5, INT6, INT8, PANEL, WeightFormat
from corewise._runtime import packed_size

ERRORS: dict[WeightFormat, float] = {INT4: 0.0056, INT5: 0.0016, INT6: 0.0005, INT8: 0.00007}
"""The relative squared error of each format on rotated weights, from the smallest format up."""


class _Unit(NamedTuple):
    """Tensors that one kernel multiplies, and that therefore share a format."""

    weights: tuple[Weight, ...]
    shape: tuple[int, int]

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
    """Over the smallest allocation."""
    kl: float
    """Predicted."""

    @property
    def quant_specs(self) -> QuantSpecs:
        return lambda _, weight: QuantSpec(self.formats.get(weight, FP32))


class BitAllocator:
    """Each further bit of a tensor gains less than the last, so the best value is simply taken first."""

    def __init__(self, graph: Graph, sensitivities: Mapping[Weight, float]) -> None:
        units = {unit: sum(sensitivities.get(each, 0.0) for each in unit.weights) for unit in _units(graph)}
        self._weights = [weight for unit in units for weight in unit.weights]
        self._smallest_kl = ERRORS[INT4] * sum(units.values())
        upgrades = (
            _Upgrade(unit, old, new, (ERRORS[old] - ERRORS[new]) * total, unit.size(new) - unit.size(old))
            for unit, total in units.items()
            for old, new in pairwise(ERRORS)
        )
        self._upgrades = sorted(upgrades, key=lambda each: -each.gain / each.cost)

    def allocate(self, extra_bytes: float = math.inf, kl: float = -math.inf) -> BitAllocation:
        """Upgrades tensors until the prediction is down to `kl`, passing over those that do not fit."""
        formats: dict[Weight, WeightFormat] = dict.fromkeys(self._weights, INT4)
        spent, predicted = 0, self._smallest_kl
        for unit, old, new, gain, cost in self._upgrades:
            if predicted > kl and spent + cost <= extra_bytes and formats[unit.weights[0]] is old:
                formats |= dict.fromkeys(unit.weights, new)
                spent, predicted = spent + cost, predicted - gain
        return BitAllocation(formats, spent, predicted)


def _units(graph: Graph) -> Iterator[_Unit]:
    """Q, K and V stay together. Apart, they would cost each layer further kernels and barriers."""
    for stack in graph.stacks:
        if stack[0].role != "exact":
            rows, width = stack[0].padded_shape
            yield _Unit(
                tuple(part.weight for each in stack for part in each.parts), (len(stack) * rows, width)
            )
