"""Quantizes a layer's weights to INT8: per-channel scales, GPTQ's error feedback, and bias correction."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corewise._cnn.int8.network import ConvLayer, Floats

_MAX_PATCHES = 256
"""Sampled from each image, whose patches are highly correlated."""
_MAX_COLUMNS = 640
"""Covariance is kept only within blocks of whole channels, so that memory and time grow as the weights do."""

_TINY = 1e-12
_MAX_BIAS = 2**30  # leaves room for the products in an int32 accumulator
_DAMPING = 0.01
_LAZY_COLUMNS = 32  # as in GPTQ's lazy batch updates

_MAX_PAIR_SUM = 128
"""Without VNNI, `vpmaddubsw` adds the products of two adjacent channels in 16 bits, and saturates silently.

It cannot if the two weights sum to at most this, which loses less accuracy than the usual 7-bit weights.
"""


class PatchStats:
    """The mean and block-diagonal covariance of a layer's input patches (the rows of im2col).

    Arrays are [blocks, columns, ...]. A block is some input channels of one group, with all their taps.
    """

    def __init__(self, layer: ConvLayer) -> None:
        _, _, channels, taps = layer.grouped.shape
        step = 1 if channels % 2 else 2  # a block never splits a pair of channels
        sizes = range(step, channels + 1, step)
        fitting = [size for size in sizes if channels % size == 0 and size * taps <= _MAX_COLUMNS]
        self._layer, self._random = layer, np.random.default_rng(0)
        self.columns = max(fitting, default=sizes[0]) * taps
        blocks = layer.groups * channels * taps // self.columns
        self._count, self._sum = 0, np.zeros((blocks, self.columns))
        self._products = np.zeros((blocks, self.columns, self.columns), np.float32)

    def add(self, values: Floats) -> None:
        """Adds one batch, [rows, channels, *spatial]. The stride is ignored: it only subsamples patches."""
        layer, values = self._layer, np.moveaxis(values, 1, 0)
        dims = values.shape[1:]  # [rows, *spatial]
        spans = [
            (taps - 1) * dilation + 1
            for taps, dilation in zip(layer.weight.shape[2:], layer.dilations, strict=True)
        ]
        padded = np.pad(values, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
        windows: Any = sliding_window_view(padded, spans, tuple(range(2, values.ndim)))
        positions = self._random.permutation(math.prod(dims))[:_MAX_PATCHES]
        dilated = (slice(None, None, dilation) for dilation in layer.dilations)
        chosen = windows[:, *np.unravel_index(positions, dims), *dilated]
        rows = np.moveaxis(chosen, 1, 0).reshape(len(positions), -1, self.columns).transpose(1, 0, 2)
        self._count += len(positions)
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


class ActivationScale(NamedTuple):
    """Asymmetric uint8 quantization: `value = (code - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, low: float, high: float) -> "ActivationScale":
        """`low` ≤ 0 ≤ `high`. Zero must be exact, since it is what padding adds."""
        scale = (high - low) / 255 if high - low > _TINY else 1.0
        return cls(scale, round(-low / scale))


class QuantizedLayer(NamedTuple):
    codes: NDArray[np.int8]
    scales: Floats  # [out channels]
    bias: NDArray[np.int32]  # in units of the input's scale times the weight's


def quantize_layer(layer: ConvLayer, inputs: ActivationScale, patches: PatchStats) -> QuantizedLayer:
    """Quantizes the weights, and corrects the bias for the mean output error that this causes."""
    weights, (groups, outputs, channels, taps) = layer.grouped, layer.grouped.shape
    has_pairs = channels % 2 == 0
    # With an odd channel count, pairs span taps, so weights get 7 bits. Depthwise kernels add no pairs.
    limit = 127 if has_pairs or layer.kind == "depthwise" else _MAX_PAIR_SUM // 2
    peaks = np.abs(weights).max(axis=(2, 3)) / limit
    if has_pairs:
        sums = weights[:, :, ::2] + weights[:, :, 1::2]
        peaks = np.maximum(peaks, np.abs(sums).max(axis=(2, 3)) / _MAX_PAIR_SUM)
    scales = np.maximum(peaks.ravel(), np.abs(layer.bias) / inputs.scale / _MAX_BIAS).clip(min=_TINY)

    ideal = (weights / scales.reshape(groups, outputs, 1, 1)).reshape(groups, outputs, -1, patches.columns)
    blocks = ideal.transpose(0, 2, 3, 1).reshape(-1, patches.columns, outputs)
    codes = _round_with_feedback(blocks, _feedback_matrix(patches), limit, taps if has_pairs else 0)
    drift = (patches.mean[:, None] @ (codes - blocks)).reshape(groups, -1, outputs).sum(axis=1).ravel()
    bias = np.rint((layer.bias / scales.astype(np.float64) - drift) / inputs.scale)
    rows = codes.reshape(groups, -1, outputs).mT.reshape(layer.weight.shape)
    return QuantizedLayer(rows.astype(np.int8), scales, bias.clip(-_MAX_BIAS, _MAX_BIAS).astype(np.int32))


def _feedback_matrix(patches: PatchStats) -> Floats:
    """[blocks, j, i]: how much of column i's error a later column j should make up for, as in GPTQ."""
    covariance, columns = patches.covariance.astype(np.float64), patches.columns
    variances = np.einsum("bii->bi", covariance)
    squares = np.abs(variances) + patches.mean**2
    # Damping grows as patches get fewer. The second term covers float32's cancellation error.
    variances += (_DAMPING + columns / patches.count) * np.abs(variances).mean(axis=1, keepdims=True)
    variances += 1e-5 * squares.sum(axis=1, keepdims=True) + _TINY
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]  # covariance = upper @ upperᵀ
    return np.ascontiguousarray((upper / np.einsum("bii->bi", upper)[:, None]).mT, np.float32)


def _round_with_feedback(ideal: Floats, feedback_matrix: Floats, limit: int, pair_offset: int) -> Floats:
    """Rounds [blocks, columns, outputs] column by column, feeding each error into the later columns.

    An odd channel's column is paired with the one `pair_offset` before it. 0 means that there are no pairs.
    """
    codes, errors = np.empty_like(ideal, order="C"), np.empty_like(ideal, order="C")
    for start in range(0, ideal.shape[1], _LAZY_COLUMNS):
        run = slice(start, start + _LAZY_COLUMNS)
        wanted = ideal[:, run] + feedback_matrix[:, run, :start] @ errors[:, :start]
        for column, target in enumerate(wanted.transpose(1, 0, 2), start):
            feedback = feedback_matrix[:, column, None, start:column] @ errors[:, start:column]
            code = np.rint(target + feedback[:, 0])
            if pair_offset and column // pair_offset % 2:
                neighbour = codes[:, column - pair_offset]
                code = code.clip(-_MAX_PAIR_SUM - neighbour, _MAX_PAIR_SUM - neighbour)
            codes[:, column] = code.clip(-limit, limit)
            errors[:, column] = ideal[:, column] - codes[:, column]
    return codes
