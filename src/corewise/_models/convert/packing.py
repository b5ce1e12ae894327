"""From a checkpoint's tensors to one packed matrix: channel scales, rotation and error feedback."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._checkpoints import QuantizedTensor, QuantScheme
from corewise._errors import CorewiseError
from corewise._kernels.formats import (
    FP32,
    PANEL,
    TINY,
    ErrorFeedback,
    LowBitFormat,
    SchemeFormat,
    plan_feedback,
)
from corewise._models.graph import Graph, Matrix, PackedStack
from corewise._models.graph.views import Read, Values, Weight, read_together
from corewise._runtime.jit import CACHE_LINE
from corewise._runtime.memory import allocate, round_up
from corewise._runtime.team import Program, Team

Floats: TypeAlias = NDArray[np.float32]

_TOKENS_PER_DIRECTION = 16
"""A direction estimated from fewer tokens is mostly noise."""
_MAX_TOKEN_ENERGY = 16
"""As a multiple of the median token's. A sequence's first token has up to a million times as much."""
_DAMPING = 2
"""A direction's weight is its energy divided by this many times the average direction's."""
_MAX_DIRECTION_WEIGHT = 1 / 8
"""As a multiple of the width. With more, feedback would pull a row's last groups far from their weights."""
_OVERSAMPLING, _POWER_ITERATIONS = 8, 3
_RANK_MULTIPLE = 64
"""Directions are padded with zeros, so that most calibrations share a kernel."""

_ENERGY_PARTS = 64
"""A fixed count, so that the sums do not depend on the number of threads."""

_INPUT_FLOOR = 1e-3
"""As a fraction of the median energy. A channel that was idle in calibration may be active on other text."""

_WEIGHT_FLOOR = 1e-6
"""Weights are known exactly, so this only prevents division by a column of zeros."""


class PrincipalDirections(NamedTuple):
    """A low-rank estimate of the second moment of a matrix's inputs, with outlier tokens scaled down."""

    rows: Floats
    """`[direction, width]`, such that rowsᵀ rows is the leading part of Σxxᵀ."""
    energy: Floats
    """`[width]`: Σx² for each channel."""
    tokens: int


class InputStatistics(NamedTuple):
    """What calibration measured of one weight's inputs."""

    energy: NDArray[np.float64]
    """`[width]`: Σx² over the tokens."""
    directions: PrincipalDirections | None


def read_rows(out: PackedStack, read: Read) -> Values:
    """Reads a matrix's parts, fused and padded, as floats or codes for `pack_matrix`. Thread-safe."""
    (matrix,) = out.stack
    parts = read_together([part.weight for part in matrix.parts], read)
    if not out.format.packs_codes:
        return _fused_rows(matrix, [float_rows(part) for part in parts], matrix.padded_shape)
    rows, width = matrix.padded_shape
    quantized = [part for part in parts if isinstance(part, QuantizedTensor) and not part.is_transposed]
    if len(quantized) < len(parts):
        raise CorewiseError(
            f"{_names(matrix)} is quantized across its outputs, not its inputs. Use the unquantized model."
        )
    scheme = quantized[0].scheme
    factors = {
        name: _fused_rows(
            matrix, [part.factors[name] for part in quantized], (rows, -(-width // factor.span))
        )
        for name, factor in scheme.arrays.items()
    }
    row_bytes = round_up(width // scheme.weights_per_code, CACHE_LINE)
    codes = _fused_rows(matrix, [part.codes for part in quantized], (rows, row_bytes))
    _check_codes(codes, factors, scheme, _names(matrix))
    return replace(quantized[0], codes=codes, factors=factors)


def _check_codes(
    codes: NDArray[np.uint8], factors: Mapping[str, NDArray[Any]], scheme: QuantScheme, name: str
) -> None:
    for factor in (*scheme.scale, *scheme.offset):
        check_finite(factor.values(factors[factor.array]), name)
    if scheme.is_fp8:  # its two NaNs are the largest byte, signed and unsigned
        check_finite(scheme.levels[[codes.view(np.int8).max(), codes.max()]], name)


def pack_matrix(
    out: PackedStack, rows: Values, read: Read, inputs: InputStatistics | None, team: Team
) -> None:
    """Packs the result of `read_rows`, and the bias. Without `inputs`, channel scales are ±1."""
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
        out.bias[:] = _fused_rows(matrix, [bias[:, None] for bias in biases], (len(out.bias), 1))[:, 0]


def _pack_floats(out: PackedStack, rows: NDArray[Any], inputs: InputStatistics | None, team: Team) -> None:
    (matrix,) = out.stack
    weight_energy = _column_energy(rows, team)[: matrix.width]
    check_finite(weight_energy, _names(matrix))
    scales, feedback = None, None
    if out.channels is not None:
        scales = _signed_channel_scales(inputs.energy if inputs else None, weight_energy, rows.shape[1])
        # The unnormalised rotation of both operands multiplies their product by the block size.
        out.channels[:] = 1 / (scales * kernels.rotation_block(rows.shape[1]))
        if inputs and inputs.directions and isinstance(out.format, LowBitFormat):
            feedback = feedback_for(inputs.directions, scales, team)
    team.run(Program([kernels.pack.bind(team.isa, out.arrays, rows, scales, feedback, format=out.format)]))


def _pack_codes(out: PackedStack, rows: QuantizedTensor, team: Team) -> None:
    assert isinstance(out.format, SchemeFormat)
    assert rows.scheme == out.format.scheme
    out.format.pack_factors(out.arrays, rows.factors)
    words = rows.codes.view(np.float32)  # only moved, four codes at a time
    team.run(Program([kernels.pack.bind(team.isa, out.arrays, words, None, format=out.format)]))
    if out.order is not None:
        inputs = np.arange(out.order.size)
        out.order[:] = np.frombuffer(rows.order, np.int32) if rows.order else inputs
        if not np.array_equal(np.sort(out.order[0]), inputs):
            raise AssertionError("kernels index by the order, so it must be a permutation")


def _fused_rows(matrix: Matrix, parts: Sequence[NDArray[Any]], shape: tuple[int, int]) -> NDArray[Any]:
    """The parts' rows, concatenated, or for a gated matrix interleaved by panel, and padded with zeros."""
    if len(parts) == 1:
        return padded(parts[0], shape)
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    if not matrix.gated:
        return padded(np.concatenate(parts), shape)
    panels = [padded(part, (shape[0] // 2, shape[1])).reshape(-1, PANEL, shape[1]) for part in parts]
    return np.stack(panels, axis=1).reshape(shape)


def padded(matrix: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    if matrix.shape == shape:
        return np.ascontiguousarray(matrix)
    result = np.zeros(shape, matrix.dtype)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


def float_rows(values: Values) -> NDArray[Any]:
    """Dequantizes a quantized tensor. Floats keep their stored type."""
    return np.ascontiguousarray(values.astype(np.float32) if isinstance(values, QuantizedTensor) else values)


def read_vector(read: Read, weight: Weight) -> NDArray[np.float32]:
    vector = weight.read(read).astype(np.float32)
    check_finite(vector, weight.name)
    return vector


def channel_scales(
    input_energy: NDArray[np.float64], weight_energy: NDArray[np.float64]
) -> NDArray[np.float64]:
    """What each weight column is multiplied by, and its input divided by, before both are rotated.

    Rotation spreads a row's rounding error evenly over its columns, so the error of the product goes as
    Σ(w·s)² times Σ(x/s)². The fourth root below is the s that minimises it.
    """
    balance = (_floored(input_energy, _INPUT_FLOOR) / _floored(weight_energy, _WEIGHT_FLOOR)) ** 0.25
    return np.asarray(balance / np.median(balance))


def _signed_channel_scales(
    input_energy: NDArray[np.float64] | None, weight_energy: NDArray[np.float64], padded_width: int
) -> NDArray[np.float32]:
    scales = np.ones(padded_width)
    if input_energy is not None:
        scales[: len(input_energy)] = channel_scales(input_energy, weight_energy)
    return scales.astype(np.float32) * random_signs(padded_width)


def random_signs(width: int) -> Floats:
    """Fixed pseudo-random signs keep a structured row from collapsing into one Hadamard coefficient."""
    flips = np.frombuffer(hashlib.shake_128(b"corewise").digest(width), np.uint8) & 1
    return np.where(flips, -1, 1).astype(np.float32)


def _floored(energy: NDArray[np.float64], share: float) -> NDArray[np.float64]:
    typical = np.median(energy) or energy.mean() or 1.0
    return np.maximum(energy, share * typical)


def _column_energy(rows: NDArray[Any], team: Team) -> NDArray[np.float64]:
    """Σw² for each column."""
    parts = np.zeros((_ENERGY_PARTS, rows.shape[1]), np.float32)
    team.run(Program([kernels.column_energy.bind(team.isa, parts, rows)]))
    energy: NDArray[np.float64] = parts.sum(axis=0, dtype=np.float64)
    return energy


def principal_directions(
    x: Floats, rank: int, earlier: PrincipalDirections | None = None
) -> PrincipalDirections:
    """Up to `rank`, by randomised subspace iteration on `x[token, width]`. `earlier` is of other batches."""
    token_energy = np.einsum("tc,tc->t", x, x)
    limit = _MAX_TOKEN_ENERGY * np.median(token_energy)
    x = x * np.sqrt(np.minimum(1, limit / np.maximum(token_energy, TINY)))[:, None]
    energy, tokens = np.einsum("tc,tc->c", x, x), len(x)
    if earlier:
        x, energy, tokens = np.vstack([earlier.rows, x]), earlier.energy + energy, earlier.tokens + tokens
    if not np.isfinite(energy).all():  # which the caller reports
        return PrincipalDirections(x[:0], energy, tokens)
    balance = np.maximum(energy, TINY) ** -0.5  # about the square of the inputs' channel scaling
    basis = np.random.default_rng(0).standard_normal((len(x), rank + _OVERSAMPLING), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(x @ (basis.T @ x * balance).T)[0]
    leading = basis.T @ x
    best = np.linalg.eigh(leading * balance @ leading.T)[1].T[::-1]
    count = min(rank, tokens // _TOKENS_PER_DIRECTION)
    return PrincipalDirections(best[:count].copy() @ leading, energy, tokens)


def feedback_for(directions: PrincipalDirections, scales: Floats, team: Team) -> ErrorFeedback:
    """The error feedback for weights that are multiplied by the channel `scales` and rotated."""
    (count, inputs), width = directions.rows.shape, len(scales)
    rows = np.zeros((round_up(max(count, 1), _RANK_MULTIPLE), width), np.float32)
    rotated = allocate(FP32.layout(len(rows) // PANEL, width))
    rows[:count, :inputs] = directions.rows
    team.run(Program([kernels.pack.bind(team.isa, rotated, rows, 1 / scales, format=FP32)]))
    average = (
        (directions.energy / scales[:inputs] ** 2).sum(dtype=float) / width * kernels.rotation_block(width)
    )
    weighted = FP32.dequantize(rotated) / np.sqrt(_DAMPING * average + TINY)
    excess = np.maximum(1, np.vecdot(weighted, weighted) / (_MAX_DIRECTION_WEIGHT * width))
    return plan_feedback(weighted / np.sqrt(excess)[:, None], LowBitFormat.group)


def _names(matrix: Matrix) -> str:
    return " or ".join(dict.fromkeys(part.weight.name for part in matrix.parts))


def check_finite(values: NDArray[Any], name: str) -> None:
    if not np.isfinite(values).all():
        raise CorewiseError(
            f"The checkpoint is damaged: {name} holds NaN or infinite values. Fetch it again."
        )


def check_activations(results: Iterable[NDArray[Any]], graph: Graph, read: Read) -> None:
    """Refuses results that are not finite, naming the corrupt weight if there is one."""
    if all(np.isfinite(each).all() for each in results):
        return
    for weight in graph.weights:
        check_finite(float_rows(weight.read(read)), weight.name)
    raise CorewiseError(
        "The model's activations overflow on the calibration text, though its weights are finite. "
        "Check that its config and its weights come from one model."
    )
