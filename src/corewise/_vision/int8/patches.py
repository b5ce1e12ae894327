"""The statistics of what a layer's weights are multiplied with."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corewise._vision.int8.network import ConvLayer, Floats

_MOST_PATCHES = 256
"""From one image, whose patches are much alike."""
_MOST_COLUMNS = 640
"""Covariance is kept only within blocks of whole channels, so that memory and time grow as the weights do."""


class PatchStats:
    """Arrays are [blocks, ...], a block being some channels of one group with all their taps."""

    def __init__(self, layer: ConvLayer) -> None:
        _, _, channels, taps = layer.grouped.shape
        step = 1 if channels % 2 else 2  # neighbours stay together
        sizes = range(step, channels + 1, step)
        fitting = [size for size in sizes if channels % size == 0 and size * taps <= _MOST_COLUMNS]
        self._layer, self._random = layer, np.random.default_rng(0)
        self.columns = max(fitting, default=sizes[0]) * taps
        blocks = layer.groups * channels * taps // self.columns
        self._count, self._sum = 0, np.zeros((blocks, self.columns))
        self._products = np.zeros((blocks, self.columns, self.columns), np.float32)

    def add(self, values: Floats) -> None:
        """One run's input, [rows, channels, *sides]. Strides only choose among like patches."""
        layer, values = self._layer, np.moveaxis(values, 1, 0)
        sides = values.shape[1:]  # with the rows as one, across which a window spans 1
        spans = [
            (taps - 1) * gap + 1 for taps, gap in zip(layer.weight.shape[2:], layer.dilations, strict=True)
        ]
        padded = np.pad(values, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
        windows: Any = sliding_window_view(padded, spans, tuple(range(2, values.ndim)))
        places = self._random.permutation(math.prod(sides))[:_MOST_PATCHES]
        gaps = (slice(None, None, gap) for gap in layer.dilations)
        chosen = windows[:, *np.unravel_index(places, sides), *gaps]
        rows = np.moveaxis(chosen, 1, 0).reshape(len(places), -1, self.columns).transpose(1, 0, 2)
        self._count += len(places)
        self._sum += rows.sum(axis=1)
        self._products += rows.mT @ rows

    @property
    def mean(self) -> Floats:
        return (self._sum / self._count).astype(np.float32)

    @property
    def covariance(self) -> Floats:
        return self._products / self._count - self.mean[:, :, None] * self.mean[:, None]

    @property
    def count(self) -> int:
        return self._count
