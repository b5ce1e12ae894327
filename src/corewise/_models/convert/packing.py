"""From a checkpoint's tensors to one packed matrix: channel scales, rotation and error feedback."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._checkpoints import QuantizedTensor
from corewise._errors import CorewiseError
from corewise._kernels.formats import (
    FP32,
    PANEL,
    TINY,
    ErrorFeedback,
    GroupedFormat,
    TwoLevelFormat,
    plan_feedback,
)
from corewise._models.graph import Graph, Matrix, PackedStack
from corewise._models.graph.views import Read, Values, Weight, read_together
from corewise._runtime.jit import CACHE_LINE
from corewise._runtime.memory import allocate, round_up
from corewise._runtime.team import Program, Team

Floats: TypeAlias = NDArray[np.float32]

RANK = 64

_TOKENS_EACH = 16
"""A direction for which there are fewer tokens is mostly chance."""
_LOUDEST = 16
"""Times the median token's energy. First tokens have up to a million times as much."""
_DAMPING = 2
"""A direction counts by its energy over this many times an average one's."""
_MOST_WEIGHT = 1 / 8
"""Times the width. With more, a row's last groups would be pulled far from their weights."""
_SPARE, _PASSES = 8, 3


class Directions(NamedTuple):
    rows: Floats
    """Up to `RANK`, such that rowsᵀ rows is the leading part of Σxxᵀ."""
    energy: Floats
    """Σx² for each channel. In both, loud tokens are turned down."""
    tokens: int


def main_directions(x: Floats, earlier: Directions | None = None) -> Directions:
    """By subspace iteration. Earlier tokens take part through their own directions."""
    loudness = np.einsum("tc,tc->t", x, x)
    x = x * np.sqrt(np.minimum(1, _LOUDEST * np.median(loudness) / np.maximum(loudness, TINY)))[:, None]
    energy, tokens = np.einsum("tc,tc->c", x, x), len(x)
    if earlier:
        x, energy, tokens = np.vstack([earlier.rows, x]), earlier.energy + energy, earlier.tokens + tokens
    if not np.isfinite(energy).all():  # which the caller reports
        return Directions(x[:0], energy, tokens)
    balanced = x / np.maximum(energy, TINY) ** 0.25  # about as they will be when they are multiplied
    mixes = np.random.default_rng(0).standard_normal((len(x), RANK + _SPARE), np.float32)
    for _ in range(_PASSES):
        mixes = np.linalg.qr(balanced @ (balanced.T @ mixes))[0]
    leading = mixes.T @ balanced
    best = np.linalg.eigh(leading @ leading.T)[1][:, ::-1][:, : min(RANK, tokens // _TOKENS_EACH)]
    return Directions((mixes @ best).T @ x, energy, tokens)


def feedback_for(directions: Directions, factors: Floats, team: Team) -> ErrorFeedback:
    """For rows that are multiplied by `factors` and rotated."""
    (count, inputs), width = directions.rows.shape, len(factors)
    rows, rotated = np.zeros((RANK, width), np.float32), allocate(FP32.layout(RANK // PANEL, width))
    rows[:count, :inputs] = directions.rows
    team.run(Program([kernels.pack.bind(team.isa, rotated, rows, 1 / factors, format=FP32)]))
    average = (
        (directions.energy / factors[:inputs] ** 2).sum(dtype=float) / width * kernels.rotation_block(width)
    )
    weighted = FP32.dequantize(rotated) / np.sqrt(_DAMPING * average + TINY)
    excess = np.maximum(1, np.vecdot(weighted, weighted) / (_MOST_WEIGHT * width))
    return plan_feedback(weighted / np.sqrt(excess)[:, None], TwoLevelFormat.group)


_ENERGY_PARTS = 64
"""A fixed count, so that the sums do not depend on the number of threads."""

_INPUT_FLOOR = 1e-3
"""Of the median. A channel that calibration left silent may still speak."""

_WEIGHT_FLOOR = 1e-6
"""Weights are known exactly, so this only keeps a column of zeros from being divided by."""


class InputSummary(NamedTuple):
    """What calibration saw of one weight's inputs."""

    energy: NDArray[np.float64]
    """Σx² over the tokens, for each channel."""
    directions: Directions | None


def read_rows(out: PackedStack, read: Read) -> Values:
    """All of one matrix's parts, as its format packs them. Any thread may call this."""
    (matrix,) = out.stack
    parts = read_together([part.weight for part in matrix.parts], read)
    if not out.format.packs_codes:
        return _arranged(matrix, [float_rows(part) for part in parts], matrix.padded_shape)
    rows, width = matrix.padded_shape
    kept = [part for part in parts if isinstance(part, QuantizedTensor) and not part.is_transposed]
    if len(kept) < len(parts):
        raise CorewiseError(
            f"{_names(matrix)} is quantized across its outputs, not its inputs. Use the unquantized model."
        )
    factors = {
        name: _arranged(matrix, [part.factors[name] for part in kept], (rows, array.shape[1]))
        for name, array in kept[0].factors.items()
    }
    codes = _arranged(matrix, [part.codes for part in kept], (rows, round_up(width, CACHE_LINE)))
    return replace(kept[0], codes=codes, factors=factors)


def pack_matrix(out: PackedStack, rows: Values, read: Read, inputs: InputSummary | None, team: Team) -> None:
    (matrix,) = out.stack
    if isinstance(rows, QuantizedTensor):
        _pack_codes(out, rows, team)
    else:
        _pack_floats(out, rows, inputs, team)
    if out.bias is not None:
        biases = [
            read_vector(read, bias) if bias else np.zeros(weight.shape[0], np.float32)
            for weight, bias in matrix.parts
        ]
        out.bias[:] = _arranged(matrix, [bias[:, None] for bias in biases], (len(out.bias), 1))[:, 0]


def _pack_floats(out: PackedStack, rows: NDArray[Any], inputs: InputSummary | None, team: Team) -> None:
    (matrix,) = out.stack
    weight_energy = _column_energy(rows, team)[: matrix.width]
    check_finite(weight_energy, _names(matrix))
    factors, feedback = None, None
    if out.channels is not None:
        factors = _signed_factors(inputs.energy if inputs else None, weight_energy, rows.shape[1])
        # Rotating both sides multiplies their product by the block's size, which this takes out again.
        out.channels[:] = 1 / (factors * kernels.rotation_block(rows.shape[1]))
        if inputs and inputs.directions and isinstance(out.format, TwoLevelFormat):
            feedback = feedback_for(inputs.directions, factors, team)
    team.run(Program([kernels.pack.bind(team.isa, out.arrays, rows, factors, feedback, format=out.format)]))


def _pack_codes(out: PackedStack, rows: QuantizedTensor, team: Team) -> None:
    assert isinstance(out.format, GroupedFormat)
    assert rows.scheme == out.format.scheme
    for array in rows.factors.values():
        check_finite(array, _names(out.stack[0]))
    out.format.pack_factors(out.arrays, rows.factors)
    words = rows.codes.view(np.float32)  # only moved, four codes at a time
    team.run(Program([kernels.pack.bind(team.isa, out.arrays, words, None, format=out.format)]))
    if out.order is not None:
        inputs = np.arange(out.order.size)
        out.order[:] = np.frombuffer(rows.order, np.int32) if rows.order else inputs
        if not np.array_equal(np.sort(out.order[0]), inputs):
            raise AssertionError("kernels index by the order, so it must be a permutation")


def _names(matrix: Matrix) -> str:
    return " or ".join(dict.fromkeys(part.weight.name for part in matrix.parts))


def float_rows(values: Values) -> NDArray[Any]:
    """In the stored type, if that is one of floats."""
    return np.ascontiguousarray(values.astype(np.float32) if isinstance(values, QuantizedTensor) else values)


def read_vector(read: Read, weight: Weight) -> NDArray[np.float32]:
    vector = weight.read(read).astype(np.float32)
    check_finite(vector, weight.name)
    return vector


def check_finite(values: NDArray[Any], name: str) -> None:
    if not np.isfinite(values).all():
        raise CorewiseError(
            f"The checkpoint is damaged: {name} holds NaN or infinite values. Fetch it again."
        )


def check_run(results: Iterable[NDArray[Any]], graph: Graph, read: Read) -> None:
    """A damaged weight spoils all that follows it, so only a search of the weights can name it."""
    if all(np.isfinite(each).all() for each in results):
        return
    for weight in graph.weights:
        check_finite(float_rows(weight.read(read)), weight.name)
    raise CorewiseError(
        "The model's activations overflow on the calibration text, though its weights are finite. "
        "Check that its config and its weights come from one model."
    )


def padded(matrix: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    if matrix.shape == shape:
        return np.ascontiguousarray(matrix)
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


def balancing_factors(
    input_energy: NDArray[np.float64], weight_energy: NDArray[np.float64]
) -> NDArray[np.float64]:
    """What each column is multiplied by, and its input divided by, before both are rotated.

    Rotation spreads a row's rounding error evenly over its columns, so the error of the product goes as
    Σ(w·f)² times Σ(x/f)². The fourth root below is the f that minimises it.
    """
    balance = (_floored(input_energy, _INPUT_FLOOR) / _floored(weight_energy, _WEIGHT_FLOOR)) ** 0.25
    return np.asarray(balance / np.median(balance))


def _signed_factors(
    input_energy: NDArray[np.float64] | None, weight_energy: NDArray[np.float64], padded_width: int
) -> NDArray[np.float32]:
    factors = np.ones(padded_width)
    if input_energy is not None:
        factors[: len(input_energy)] = balancing_factors(input_energy, weight_energy)
    # Fixed signs that look random keep a structured row from collapsing into one of the transform's outputs.
    flips = np.frombuffer(hashlib.shake_128(b"corewise").digest(padded_width), np.uint8) & 1
    return np.where(flips, -factors, factors).astype(np.float32)


def _floored(energy: NDArray[np.float64], share: float) -> NDArray[np.float64]:
    typical = np.median(energy) or energy.mean() or 1.0
    return np.maximum(energy, share * typical)
