"""From a checkpoint's tensors to one packed matrix."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._errors import CorewiseError
from corewise._graph import Matrix, Packed
from corewise._quant import PANEL
from corewise._runtime import Program, Team

_ENERGY_PARTS = 64
"""A fixed count, so that the sums do not depend on the number of threads."""

_INPUT_FLOOR = 1e-3
"""Of the median. A channel that calibration left silent may still speak."""

_WEIGHT_FLOOR = 1e-6
"""Weights are known exactly, so this only keeps a column of zeros from being divided by."""


def convert_matrix(
    matrix: Matrix,
    out: Packed,
    read: Callable[[str], NDArray[Any]],
    input_energy: NDArray[np.float64] | None,
    team: Team,
) -> None:
    rows = _arranged(matrix, [read(part.name) for part in matrix.parts], matrix.padded_shape)
    weight_energy = _column_energy(rows, team)[: matrix.width]
    check_finite(weight_energy, " or ".join(part.name for part in matrix.parts))
    factors = None
    if out.channels is not None:
        factors = _signed_factors(input_energy, weight_energy, rows.shape[1])
        # Rotating both sides multiplies their product by the block's size, which this takes out again.
        out.channels[:] = 1 / (factors * kernels.rotation_block(rows.shape[1]))
    team.run(Program([kernels.pack.bind(team.isa, out.arrays, rows, factors, format=out.format)]))
    if out.bias is not None:
        biases = [
            read_vector(read, bias.name) if bias else np.zeros(part.shape[0], np.float32)
            for part, bias in zip(matrix.parts, matrix.biases, strict=True)
        ]
        out.bias[:] = _arranged(matrix, [bias[:, None] for bias in biases], (len(out.bias), 1))[:, 0]


def read_vector(read: Callable[[str], NDArray[Any]], name: str) -> NDArray[np.float32]:
    vector = read(name).astype(np.float32)
    check_finite(vector, name)
    return vector


def check_finite(values: NDArray[Any], name: str) -> None:
    if not np.isfinite(values).all():
        raise CorewiseError(
            f"The checkpoint is damaged: {name} holds NaN or infinite values. Fetch it again."
        )


def padded(matrix: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    if matrix.shape == shape:
        return matrix
    result = np.zeros(shape, matrix.dtype)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


def _arranged(matrix: Matrix, parts: Sequence[NDArray[Any]], shape: tuple[int, int]) -> NDArray[Any]:
    """The parts' rows in the order that the matmul wants, padded with zeros."""
    if len(parts) == 1:
        return padded(parts[0], shape)
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    if not matrix.gated:
        return padded(np.concatenate(parts), shape)
    panels = [padded(part, (shape[0] // 2, shape[1])).reshape(-1, PANEL, shape[1]) for part in parts]
    return np.stack(panels, axis=1).reshape(shape)


def _column_energy(rows: NDArray[Any], team: Team) -> NDArray[np.float64]:
    parts = np.zeros((_ENERGY_PARTS, rows.shape[1]), np.float32)
    team.run(Program([kernels.column_energy.bind(team.isa, parts, rows)]))
    energy: NDArray[np.float64] = parts.sum(axis=0, dtype=np.float64)
    return energy


def _signed_factors(
    input_energy: NDArray[np.float64] | None, weight_energy: NDArray[np.float64], padded_width: int
) -> NDArray[np.float32]:
    """What each column is multiplied by, and its input divided by, before both are rotated.

    Rotation spreads a row's rounding error evenly over its columns, so the error of the product goes as
    Σ(w·f)² times Σ(x/f)². The fourth root below is the f that minimises it.
    """
    factors = np.ones(padded_width)
    if input_energy is not None:
        check_finite(input_energy, "its output on the calibration text")
        balance = (_floored(input_energy, _INPUT_FLOOR) / _floored(weight_energy, _WEIGHT_FLOOR)) ** 0.25
        factors[: len(balance)] = balance / np.median(balance)
    # Fixed signs that look random keep a structured row from collapsing into one of the transform's outputs.
    flips = np.frombuffer(hashlib.shake_128(b"corewise").digest(padded_width), np.uint8) & 1
    return np.where(flips, -factors, factors).astype(np.float32)


def _floored(energy: NDArray[np.float64], share: float) -> NDArray[np.float64]:
    typical = np.median(energy) or energy.mean() or 1.0
    return np.maximum(energy, share * typical)
