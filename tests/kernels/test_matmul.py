"""Packing, input preparation, the matmul and the embedding, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._quant import BF16, FP32, INT4, INT8
from corewise._runtime import round_up
from support.kernels import counted, hadamard_matrix, launch

FORMATS = [FP32, BF16, INT8, INT4]
ROWS, CAPACITY = 192, 300
WIDTH = 300  # padded to 320: a ragged vector, a ragged slab and a rotation block of 64
PADDED = round_up(WIDTH, 32)
TOKEN_COUNTS = [*range(20), 25, 33, 47, 265, 300]


def packed(team, guarded, format, matrix, factors=None):
    arrays = guarded.allocate(format.layout(len(matrix) // 16, matrix.shape[1]))
    launch(team, kernels.pack, arrays, matrix, factors, format=format)
    return arrays


def prepared(team, guarded, format, x, *, gain=None, channels=None):
    out = kernels.Prepared(**guarded.allocate(kernels.prepared_layout(format, CAPACITY, WIDTH)))
    if format.is_quantized and channels is None:
        channels = np.ones(PADDED, np.float32)
    launch(team, kernels.prepare, out, x, counted(len(x)), gain, channels, width=WIDTH, eps=0.1)
    return out


def meaning(format, x):
    """What prepared inputs stand for, `[token, padded width]`."""
    values = x.values.transpose(1, 0, 2).reshape(x.values.shape[1], -1)[:CAPACITY, :PADDED].astype(np.float64)
    return values * x.scales[:CAPACITY, None] if format.is_quantized else values


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.mark.parametrize(
    ("format", "error"), [(FP32, 0), (BF16, 3e-6), (INT8, 6e-5), (INT4, 0.0057)], ids=str
)
@pytest.mark.parametrize("stored_as", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_packing_loses_no_more_than_the_format_must(team, guarded, random, format, error, stored_as):
    matrix = (random.standard_normal((ROWS, PADDED)) * random.uniform(0.1, 10, (ROWS, 1))).astype(stored_as)
    matrix[5] = 0
    restored, exact = format.dequantize(packed(team, guarded, format, matrix)), matrix.astype(np.float32)
    assert not restored[5].any() or abs(restored[5]).max() < 1e-20
    energy = np.maximum((exact**2).sum(axis=1), 1e-20)
    assert (((restored - exact) ** 2).sum(axis=1) / energy).mean() <= error


def test_int4_levels_stay_within_a_byte_on_any_weights(team, guarded, random):
    spiky = random.standard_cauchy((64, PADDED))
    flat = np.repeat(random.choice([-1.0, -0.99, 0.0, 0.99, 1.0], (64, PADDED // 32)), 32, axis=1)
    matrix = np.vstack([spiky, flat, abs(spiky)]).astype(np.float32)
    grids = packed(team, guarded, INT4, matrix)["grids"].astype(int)
    step = (grids & 15) + 1
    offset = 104 - 8 * step + 4 * (grids >> 4)
    assert offset.min() >= 0
    assert (offset + 15 * step).max() <= 255


def test_packing_scales_and_rotates(team, guarded, random):
    matrix, factors = random.standard_normal((ROWS, PADDED), np.float32), random.uniform(-2, 2, PADDED)
    restored = FP32.dequantize(packed(team, guarded, FP32, matrix, factors.astype(np.float32)))
    assert np.allclose(restored, matrix * factors @ hadamard_matrix(PADDED), atol=1e-4)


def test_column_energy(team, guarded, random):
    matrix, parts = random.standard_normal((ROWS, PADDED), np.float32), guarded.zeros((7, PADDED))
    launch(team, kernels.column_energy, parts, matrix)
    assert np.allclose(parts.sum(axis=0), (matrix**2).sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("format", [FP32, INT8], ids=str)
def test_preparing_normalises_scales_rotates_and_rounds(team, guarded, random, format):
    x = random.standard_normal((CAPACITY, WIDTH), np.float32)
    x[3], x[4, 7] = 0, 1000
    gain, channels = (
        random.uniform(0.5, 2, WIDTH).astype(np.float32),
        random.uniform(-2, 2, PADDED).astype(np.float32),
    )
    out = prepared(team, guarded, format, x, gain=gain, channels=channels if format.is_quantized else None)
    wanted = np.pad(
        x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.1) * gain, [(0, 0), (0, PADDED - WIDTH)]
    )
    if format.is_quantized:
        wanted = wanted * channels @ hadamard_matrix(PADDED)
    half_step = abs(wanted).max(axis=1, keepdims=True) / 254 * format.is_quantized
    assert (abs(meaning(format, out) - wanted) <= half_step + 1e-4).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_bytes_do_not_hide_a_broken_input(team, guarded, poison):
    x = np.ones((CAPACITY, WIDTH), np.float32)
    x[1, 200] = poison
    assert np.isfinite(prepared(team, guarded, INT8, x).scales[:3]).tolist() == [True, False, True]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_token_count_gives_numpy_s_product_and_the_same_bits(team, guarded, random, format):
    weights = packed(team, guarded, format, random.standard_normal((ROWS, PADDED), np.float32))
    x = prepared(team, guarded, format, random.standard_normal((CAPACITY, WIDTH), np.float32))
    bias, residual = (
        random.standard_normal(ROWS, np.float32),
        random.standard_normal((CAPACITY, ROWS), np.float32),
    )
    results = {count: guarded.zeros((CAPACITY, ROWS)) for count in TOKEN_COUNTS}
    for count, out in results.items():
        launch(
            team, kernels.matmul, out, x, counted(count), weights, bias, residual, format=format, width=WIDTH
        )

    inputs, matrix = meaning(format, x), format.dequantize(weights)
    tolerance = 1e-6 * abs(inputs) @ abs(matrix).T
    assert (abs(results[CAPACITY] - (inputs @ matrix.T + bias + residual)) <= tolerance).all()
    for count, out in results.items():
        assert np.array_equal(out[:count], results[CAPACITY][:count])
        assert not out[count:].any()


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_gate_multiplies_the_panel_after_it(team, guarded, random, count):
    weights = packed(team, guarded, FP32, random.standard_normal((ROWS, PADDED), np.float32))
    x = prepared(team, guarded, FP32, random.standard_normal((CAPACITY, WIDTH), np.float32))
    out = guarded.zeros((CAPACITY, ROWS // 2))
    launch(
        team,
        kernels.matmul,
        out,
        x,
        counted(count),
        weights,
        None,
        None,
        format=FP32,
        width=WIDTH,
        gate="silu",
    )
    panels = (meaning(FP32, x) @ FP32.dequantize(weights).T).reshape(CAPACITY, -1, 2, 16)
    gate, value = panels[:count, :, 0], panels[:count, :, 1]
    assert np.allclose(
        out[:count], (gate / (1 + np.exp(-gate)) * value).reshape(count, -1), rtol=1e-4, atol=2e-3
    )


@pytest.mark.parametrize("format", [INT8, INT4], ids=str)
@pytest.mark.parametrize("count", [1, 40])
def test_integer_sums_are_exact_at_extreme_values(team, guarded, random, format, count):
    weights = guarded.allocate(format.layout(ROWS // 16, PADDED))
    weights["scales"][:] = 1
    weights["codes"][:] = random.choice([0, 255], weights["codes"].shape)
    weights["codes"][0], weights["codes"][1] = 255, 0
    if format is INT4:
        weights["grids"][:] = random.choice([0x6F, 0x9F], weights["grids"].shape)  # the widest grids
    signs = random.choice([-1.0, 1.0], (CAPACITY, PADDED))
    signs[0] = 1
    # An input that rotates into ±127 everywhere; it fills the padding too, hence the wider call.
    x = kernels.Prepared(**guarded.allocate(kernels.prepared_layout(format, CAPACITY, PADDED)))
    source, channels = (signs @ hadamard_matrix(PADDED)).astype(np.float32), np.ones(PADDED, np.float32)
    launch(team, kernels.prepare, x, source, counted(CAPACITY), None, channels, width=PADDED, eps=0.0)
    x.scales[:] = 1
    out, zero = guarded.zeros((CAPACITY, ROWS)), np.zeros((CAPACITY, ROWS), np.float32)
    launch(team, kernels.matmul, out, x, counted(count), weights, zero[0], zero, format=format, width=WIDTH)
    assert np.array_equal(out[:count], 127 * signs[:count] @ format.dequantize(weights).T)


@pytest.mark.parametrize("format", [FP32, BF16, INT8], ids=str)
def test_an_embedding_is_read_back_from_its_packed_form(team, guarded, random, format):
    table = random.standard_normal((ROWS, PADDED), np.float32)
    factors = random.uniform(0.5, 2, PADDED).astype(np.float32) if format.is_quantized else None
    channels = None if factors is None else 1 / (64 * factors)
    ids, out = np.array([0, 17, 191, 17, 100]), guarded.zeros((5, PADDED))
    arrays = packed(team, guarded, format, table, factors)
    launch(team, kernels.embed, out, ids, counted(5), arrays, channels, format=format, width=WIDTH)
    assert abs(out - table[ids]).max() <= {FP32: 0, BF16: 0.01, INT8: 0.08}[format]
