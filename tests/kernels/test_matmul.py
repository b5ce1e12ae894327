"""Packing, input preparation, the matmul and the embedding, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels import Epilogue, NormSpec, UnaryOp
from corewise._kernels.formats import BF16, FP16, FP32, INT3, INT4, INT5, INT6, INT8
from corewise._runtime.memory import round_up
from support.kernels import counted, hadamard_matrix, launch

FORMATS = [FP32, FP16, BF16, INT8, INT4, INT3]
ROWS, CAPACITY = 192, 300
WIDTH = 300  # padded to 320: a ragged vector, a ragged slab and a rotation block of 64
PADDED = round_up(WIDTH, 32)
TOKEN_COUNTS = [*range(20), 25, 32, 33, 47, 193, 289]


def packed(team, guarded, format, matrix, factors=None):
    arrays = guarded.allocate(format.layout(len(matrix) // 16, matrix.shape[1]))
    launch(team, kernels.pack, arrays, matrix, factors, format=format)
    return arrays


def multiply(
    team, guarded, format, weights, source, count, *, bias=None, residual=None, width=WIDTH, gate=None
):
    """The product, and the packed inputs."""
    format = format.on(team.isa)
    x = kernels.PackedInput(
        **guarded.allocate(kernels.packed_input_layout(format, width, tokens=CAPACITY, threads=3))
    )
    if format.is_rotated and source.channels is None:
        source = source._replace(channels=np.ones(PADDED, np.float32))
    out = guarded.zeros((CAPACITY, ROWS // 2 if gate else ROWS))
    arguments = out, source, x, counted(count), weights, bias, residual
    launch(
        team,
        kernels.matmul,
        *arguments,
        format=format,
        width=width,
        norm_spec=NormSpec(0.0 if source.norm_weight is None else 0.1),
        epilogue=Epilogue(gate=gate),
    )
    return out, x


def meaning(x):
    """What packed inputs stand for, `[token, padded width]`."""
    values = x.values.view(ml_dtypes.bfloat16) if x.values.itemsize == 2 else x.values
    rows = values.transpose(1, 0, 2).reshape(values.shape[1], -1)[:CAPACITY, :PADDED].astype(np.float64)
    return rows * x.scales[:CAPACITY, :1] if values.dtype == np.int8 else rows


def plain(x):
    return kernels.MatmulInput(x)


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.mark.parametrize(
    ("format", "error"), [(FP32, 0), (BF16, 3e-6), (INT8, 6e-5), (INT4, 0.0057), (INT3, 0.0275)], ids=str
)
@pytest.mark.parametrize("stored_as", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_packing_loses_no_more_than_the_format_must(team, guarded, random, format, error, stored_as):
    matrix = (random.standard_normal((ROWS, PADDED)) * random.uniform(0.1, 10, (ROWS, 1))).astype(stored_as)
    matrix[5] = 0
    restored, exact = format.dequantize(packed(team, guarded, format, matrix)), matrix.astype(np.float32)
    assert not restored[5].any() or abs(restored[5]).max() < 1e-20
    energy = np.maximum((exact**2).sum(axis=1), 1e-20)
    assert (((restored - exact) ** 2).sum(axis=1) / energy).mean() <= error


@pytest.mark.parametrize(("format", "error"), [(INT5, 0.0017), (INT6, 0.00052)], ids=str)
def test_each_further_bit_takes_most_of_the_error_away(team, guarded, random, format, error):
    matrix = random.standard_normal((ROWS, PADDED), np.float32)
    assert ((format.dequantize(packed(team, guarded, format, matrix)) - matrix) ** 2).mean() <= error


def test_rounding_to_four_bits_does_not_shrink_a_row(team, guarded, random):
    matrix = random.standard_normal((ROWS, PADDED), np.float32)
    restored = INT4.dequantize(packed(team, guarded, INT4, matrix))
    assert np.allclose((restored * matrix).sum(axis=1), (matrix * matrix).sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize(("format", "levels"), [(INT4, 16), (INT5, 32), (INT6, 64)], ids=str)
def test_levels_stay_within_a_byte_on_any_weights(team, guarded, random, format, levels):
    spiky = random.standard_cauchy((64, PADDED))
    flat = np.repeat(random.choice([-1.0, -0.99, 0.0, 0.99, 1.0], (64, PADDED // 32)), 32, axis=1)
    matrix = np.vstack([spiky, flat, abs(spiky)]).astype(np.float32)
    params = packed(team, guarded, format, matrix)["grids"].astype(int)
    scale = (params & 15) + 1
    offset = 104 - levels // 2 * scale + 4 * (params >> 4)
    assert offset.min() >= 0
    assert (offset + (levels - 1) * scale).max() <= 255


def test_packing_scales_and_rotates(team, guarded, random):
    matrix, factors = random.standard_normal((ROWS, PADDED), np.float32), random.uniform(-2, 2, PADDED)
    restored = FP32.dequantize(packed(team, guarded, FP32, matrix, factors.astype(np.float32)))
    assert np.allclose(restored, matrix * factors @ hadamard_matrix(PADDED), atol=1e-4)


def test_column_energy(team, guarded, random):
    matrix, parts = random.standard_normal((ROWS, PADDED), np.float32), guarded.zeros((7, PADDED))
    launch(team, kernels.column_energy, parts, matrix)
    assert np.allclose(parts.sum(axis=0), (matrix**2).sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_token_count_gives_numpy_s_product_and_the_same_bits(team, guarded, random, format):
    weights = packed(team, guarded, format, random.standard_normal((ROWS, PADDED), np.float32))
    x = random.standard_normal((CAPACITY, WIDTH), np.float32)
    x[3], x[4, 7] = 0, 1000
    norm_weight, channels = (random.uniform(-2, 2, size).astype(np.float32) for size in (WIDTH, PADDED))
    source = kernels.MatmulInput(x, norm_weight, channels=channels if format.is_rotated else None)
    extras = {
        "bias": random.standard_normal(ROWS, np.float32),
        "residual": random.standard_normal((CAPACITY, ROWS), np.float32),
    }
    whole, packed_input = multiply(team, guarded, format, weights, source, CAPACITY, **extras)

    wanted = np.pad(
        x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.1) * norm_weight, [(0, 0), (0, PADDED - WIDTH)]
    )
    if format.is_rotated:
        wanted = wanted * channels @ hadamard_matrix(PADDED)
    rounding = {1: abs(wanted).max(axis=1, keepdims=True) / 254, 2: abs(wanted) / 256, 4: 0}
    inputs, matrix = meaning(packed_input), format.dequantize(weights)
    assert (abs(inputs - wanted) <= rounding[packed_input.values.itemsize] + 1e-4).all()
    assert (
        abs(whole - (inputs @ matrix.T + sum(extras.values()))) <= 4e-6 * (1 + abs(inputs) @ abs(matrix).T)
    ).all()

    for count in TOKEN_COUNTS:
        out, _ = multiply(team, guarded, format, weights, source, count, **extras)
        assert np.array_equal(out[:count], whole[:count])
        assert not out[count:].any()


@pytest.mark.parametrize(("format", "width"), [(BF16, 1184), (INT8, 1184), (INT4, 1216)], ids=str)
def test_a_matrix_deeper_than_one_unpacked_block(team, guarded, random, format, width):
    weights = packed(team, guarded, format, random.standard_normal((ROWS, width), np.float32))
    x, channels = random.integers(-127, 128, (CAPACITY, width)), np.ones(width, np.float32)
    x[:, 0] = 127  # so that neither bytes nor bf16 round it
    x = x.astype(np.float32)
    source = kernels.MatmulInput(
        (x @ hadamard_matrix(width) / kernels.rotation_block(width)).astype(np.float32), channels=channels
    )
    out, _ = multiply(
        team, guarded, format, weights, source if format.is_rotated else plain(x), 50, width=width
    )
    assert np.allclose(out[:50], x[:50].astype(np.float64) @ format.dequantize(weights).T, atol=0.05)


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_gate_multiplies_the_panel_after_it(team, guarded, random, count):
    weights = packed(team, guarded, FP32, random.standard_normal((ROWS, PADDED), np.float32))
    x = random.standard_normal((CAPACITY, WIDTH), np.float32)
    out, _ = multiply(team, guarded, FP32, weights, plain(x), count, gate=(UnaryOp("silu"),))
    panels = (x[:count].astype(np.float64) @ FP32.dequantize(weights)[:, :WIDTH].T).reshape(count, -1, 2, 16)
    gate, value = panels[:, :, 0], panels[:, :, 1]
    assert np.allclose(
        out[:count], (gate / (1 + np.exp(-gate)) * value).reshape(count, -1), rtol=1e-4, atol=2e-3
    )


@pytest.mark.parametrize("format", [INT8, INT3, INT4, INT5, INT6], ids=str)
@pytest.mark.parametrize("count", [1, 40])
def test_integer_sums_are_exact_at_extreme_values(team, guarded, random, format, count):
    weights = guarded.allocate(format.layout(ROWS // 16, PADDED))
    weights["scales"][:] = 1
    weights["codes"][:] = random.choice([0, 255], weights["codes"].shape)
    weights["codes"][0], weights["codes"][1] = 255, 0
    if widest := {INT4: [0x6F, 0x9F], INT5: [0x67, 0x77], INT6: [0x63]}.get(format):
        weights["grids"][:] = random.choice(widest, weights["grids"].shape)
    if format is INT3:
        weights["multipliers"][:] = 8
    rotated = random.choice([-127.0, 127.0], (CAPACITY, PADDED))
    rotated[0] = 127
    source = plain((rotated @ hadamard_matrix(PADDED) / 64).astype(np.float32))
    out, _ = multiply(team, guarded, format, weights, source, count, width=PADDED)
    assert np.array_equal(out[:count], rotated[:count] @ format.dequantize(weights).T)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_bytes_do_not_hide_a_broken_input(team, guarded, random, poison):
    weights = packed(team, guarded, INT8, random.standard_normal((ROWS, PADDED), np.float32))
    x = np.ones((CAPACITY, PADDED), np.float32)
    x[1, 200] = poison
    out, _ = multiply(team, guarded, INT8, weights, plain(x), 3, width=PADDED)
    assert np.isfinite(out[:3]).sum(axis=1).tolist() == [ROWS, 0, ROWS]


@pytest.mark.parametrize("format", [FP32, BF16, INT8, INT6, INT3], ids=str)
def test_an_embedding_is_read_back_from_its_packed_form(team, guarded, random, format):
    table = random.standard_normal((ROWS, PADDED), np.float32)
    factors = random.uniform(0.5, 2, PADDED).astype(np.float32) if format.is_rotated else None
    channels = None if factors is None else 1 / (64 * factors)
    ids, out = np.array([0, 17, 191, 17, 100]), guarded.zeros((5, PADDED))
    arrays = packed(team, guarded, format, table, factors)
    launch(team, kernels.embed, out, ids, counted(5), arrays, channels, format=format, width=WIDTH)
    assert abs(out - table[ids]).max() <= {FP32: 0, BF16: 0.01, INT8: 0.08, INT6: 0.2, INT3: 1.2}[format]
