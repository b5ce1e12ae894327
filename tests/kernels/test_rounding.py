"""The formats that round floats block by block, against ml_dtypes and their definitions in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels.formats import FORMATS
from support.kernels import counted, launch

ROWS, WIDTH, TOKENS = 128, 1376, 40  # deeper than an unpacked block, and 128 does not divide it
ELEMENTS = {"mxfp4": ml_dtypes.float4_e2m1fn, "mxfp8": ml_dtypes.float8_e4m3fn}
TOP_BINADES = {"mxfp4": 2, "mxfp8": 8, "mxint8": 0}


def packed(team, guarded, format, matrix):
    arrays = guarded.allocate(format.layout(ROWS // 16, WIDTH))
    launch(team, kernels.pack, arrays, matrix, None, format=format)
    return arrays


def by_row(panels):
    return panels.reshape(*panels.shape[:2], 16, -1).swapaxes(1, 2).reshape(ROWS, -1)


def awkward_matrix(top):
    """Every element and tie with the floats on either side, in blocks of every size that `f32` has."""
    random = np.random.default_rng(0)
    marks = np.ldexp(np.arange(256, dtype="f4"), top - 7 - np.arange(16)[:, None]).ravel()
    marks = np.concatenate([marks, np.nextafter(marks, 0), np.nextafter(marks, np.inf)])
    shape = ROWS * WIDTH // 32, 32
    blocks = np.resize(np.concatenate([marks, -marks]), shape[::-1]).T.copy()
    blocks[:, 0] = random.choice([1, -1, 1.5, 2 - 2.0**-23], len(blocks)) * 2.0**top
    powers = np.resize(np.arange(-152, 128), (len(blocks), 1)) - top
    powers[: len(blocks) // 2] = -9
    blocks = np.ldexp(blocks, powers)
    blocks[-1], blocks[-2] = 0.0, -0.0
    return blocks.reshape(ROWS, WIDTH)


@pytest.mark.parametrize("name", TOP_BINADES)
def test_mx_has_the_specification_s_scales_and_ml_dtypes_elements(team, guarded, name):
    matrix = awkward_matrix(TOP_BINADES[name])
    arrays = packed(team, guarded, FORMATS[name], matrix)

    peaks = abs(matrix).reshape(ROWS, -1, 32).max(axis=2).astype(np.float64)
    shared = np.where(peaks, np.frexp(peaks)[1] - 1 - TOP_BINADES[name], 0).clip(-127)
    scales = np.repeat(2.0**shared, 32, axis=1)
    if name in ELEMENTS:
        largest = float(ml_dtypes.finfo(ELEMENTS[name]).max)
        elements = (matrix / scales).clip(-largest, largest).astype(ELEMENTS[name])
    else:
        elements = np.rint(matrix / scales * 64).clip(-127, 127) / 64
    codes, exponents = arrays.values()
    assert np.array_equal(by_row(exponents), shared + 127)
    assert np.array_equal(FORMATS[name].dequantize(arrays), elements.astype(np.float64) * scales)
    if name == "mxfp4":  # values alone would hide the sign of a zero
        codes = np.stack([codes & 15, codes >> 4], axis=3).reshape(len(codes), -1, 64)
    if name in ELEMENTS:
        assert np.array_equal(by_row(codes).view(np.uint8), elements.view(np.uint8))

    ids, rows = np.arange(ROWS), guarded.zeros((ROWS, WIDTH))
    launch(team, kernels.embed, rows, ids, counted(ROWS), arrays, None, format=FORMATS[name], width=WIDTH)
    assert np.array_equal(rows, elements.astype(np.float64) * scales)


def int4_clip(block):
    peak, lean = abs(block).max(axis=1, keepdims=True), (block.max(axis=1) + block.min(axis=1))[:, None]
    scale = peak / np.where(abs(lean) >= peak / 8, -8 * np.sign(lean), 7.5).astype("f4")
    ideal = (block * (1 / scale)).astype(np.float64)
    return np.trunc(ideal + np.copysign(0.5, ideal)).clip(-8, 7).astype("f4") * scale


@pytest.mark.parametrize("span", [32, 128])
def test_rtn_is_neural_speed_s_int4_clip(team, guarded, span):
    format = FORMATS[f"int4-rtn-g{span}"]
    matrix = np.random.default_rng(1).standard_normal((ROWS, WIDTH)).astype(ml_dtypes.bfloat16).astype("f4")
    matrix[0], matrix[1] = abs(matrix[0]), -abs(matrix[1])
    wanted = np.hstack([int4_clip(matrix[:, start : start + span]) for start in range(0, WIDTH, span)])
    for row, (given, rounded) in enumerate(
        [
            ([-8, 7, 0.5, -2.5], [-8, 7, 1, -3]),
            ([8, -7, 0.5, -2.5], [8, -7, 1, -3]),
            ([7.5, -7.5, 1.25, 0], [7, -8, 1, 0]),
            ([0], [0]),
        ],
        start=2,
    ):
        matrix[row], wanted[row] = np.resize(given, WIDTH), np.resize(rounded, WIDTH)
    assert np.array_equal(format.dequantize(packed(team, guarded, format, matrix)), wanted)


def test_mxfp8_gives_numpy_s_product_and_the_same_bits_at_every_token_count(team, guarded):
    """The other formats multiply as any grouped one does."""
    random = np.random.default_rng(2)
    matrix = np.ldexp(random.standard_normal((ROWS, WIDTH), np.float32), random.integers(-16, 0, WIDTH))
    arrays, format = packed(team, guarded, FORMATS["mxfp8"], matrix), FORMATS["mxfp8"].on(team.isa)
    x = random.integers(-127, 128, (TOKENS, WIDTH)).astype(np.float32)  # which bf16 does not round
    room = guarded.allocate(kernels.packed_input_layout(format, WIDTH, tokens=TOKENS, threads=3))

    def product(count):
        out = guarded.zeros((count, ROWS))
        arguments = (
            out,
            kernels.MatmulInput(x),
            kernels.PackedInput(**room),
            counted(count),
            arrays,
            None,
            None,
        )
        launch(team, kernels.matmul, *arguments, format=format, width=WIDTH)
        return out

    whole, values = product(TOKENS), format.dequantize(arrays)
    assert (abs(whole - x.astype(np.float64) @ values.T) <= 2e-6 * abs(x) @ abs(values).T).all()
    for count in (1, 2, 3, 7, 16, 33):
        assert np.array_equal(product(count), whole[:count])
