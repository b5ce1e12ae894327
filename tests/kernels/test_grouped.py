"""The matmul and the embedding on weights that were quantized elsewhere, against NumPy."""

import re

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import GroupFactor, QuantizedTensor, QuantScheme
from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._checkpoints.packed.specs import FP8_ROWS, WeightSpec
from corewise._kernels.formats import GroupedFormat, lossless_format
from corewise._runtime import jit
from corewise._runtime.memory import allocate
from support.kernels import counted, launch

ROWS, WIDTH, TOKENS = 64, 1312, 40  # deeper than an unpacked block, with a ragged last span
_STEPS = GroupFactor("steps", "f16", 128)
BYTES_WITH_ZEROS = QuantScheme("bytes with zeros", 8, (_STEPS,), (_STEPS, GroupFactor("zeros", "i16", 128)))
# Between them: every count of bits, every kind of factor, both sizes of part, and both sizes of codebook;
# and of grids, both sizes of point and every kind of sign.
CASES = [
    *(SCHEMES[name] for name in ["Q2_K", "Q3_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4"]),
    *(SCHEMES[name] for name in ["Q1_0", "NVFP4", "IQ1_S", "IQ2_XS", "IQ3_S"]),
    BYTES_WITH_ZEROS,
    FP8_ROWS.scheme("f32"),
    WeightSpec("fp8", 8, (128, 128)).scheme("bf16"),
]


def random_matrix(scheme, random):
    def draw(factor):
        shape = ROWS, -(-WIDTH // factor.span)
        if factor.kind == "exponent":
            return random.choice([0, 1, 2, 120, 127, 129], shape)
        if factor.kind == "half e4m3":
            return random.integers(127, size=shape)
        if factor.kind == "bf16":
            return random.standard_normal(shape, np.float32).view(np.uint32) >> 16
        return (
            random.standard_normal(shape) / 8
            if factor.dtype.kind == "f"
            else random.integers(2**32 if factor in scheme.grid_fields else 256, size=shape)
        )

    count = 256 if scheme.grid else 1 << scheme.bits
    codes = random.integers(count, size=(ROWS, WIDTH // scheme.weights_per_code), dtype=np.uint8)
    codes[0], codes[1] = 0, count - 1
    if scheme.is_fp8:
        codes[np.isnan(scheme.levels[codes])] -= 1
    if scheme.codebook:
        codes[2], codes[3] = np.argmax(scheme.codebook), np.argmin(scheme.codebook)
    return QuantizedTensor(
        scheme, codes, {name: draw(f).astype(f.dtype) for name, f in scheme.arrays.items()}
    )


def packed(team, guarded, matrix):
    format = lossless_format(matrix.scheme)
    arrays = guarded.allocate(format.layout(ROWS // 16, WIDTH))
    words = np.pad(matrix.codes, [(0, 0), (0, -matrix.codes.shape[1] % 64)]).view(np.float32)
    launch(team, kernels.pack, arrays, words, None, format=format)
    format.pack_factors(arrays, matrix.factors)
    return format.on(team.isa), arrays


def multiply(team, guarded, format, arrays, source, count):
    x = kernels.PackedInput(
        **guarded.allocate(kernels.packed_input_layout(format, WIDTH, tokens=TOKENS, threads=3))
    )
    out = guarded.zeros((count, ROWS))
    launch(
        team, kernels.matmul, out, source, x, counted(count), arrays, None, None, format=format, width=WIDTH
    )
    return out


def exact_inputs(random):
    """Bytes times a power of two for every 32, so that quantizing them loses nothing."""
    codes = random.integers(-127, 128, (TOKENS, WIDTH))
    codes[:, ::32], codes[0], codes[1] = 127, 127, -127
    return (codes * np.repeat(2.0 ** random.integers(-9, -3, (TOKENS, WIDTH // 32)), 32, axis=1)).astype("f4")


@pytest.mark.parametrize("scheme", CASES, ids=lambda scheme: scheme.name)
def test_values_are_kept_and_every_token_count_gives_the_same_bits(team, guarded, scheme):
    random = np.random.default_rng(3)
    matrix, x = random_matrix(scheme, random), exact_inputs(random)
    format, arrays = packed(team, guarded, matrix)
    values = matrix.astype(np.float32)
    assert np.array_equal(format.dequantize(arrays), values)

    whole = multiply(team, guarded, format, arrays, kernels.MatmulInput(x), TOKENS)
    tolerance = 2e-6 * (32 if scheme.is_fp8 else 1)  # which rounds after every weight, not every group
    assert (abs(whole - x.astype(np.float64) @ values.T) <= tolerance * abs(x) @ abs(values).T).all()
    for count in (1, 2, 3, 7, 16, 33):
        assert np.array_equal(
            multiply(team, guarded, format, arrays, kernels.MatmulInput(x), count), whole[:count]
        )

    ids, rows = np.array([0, 1, 17, 63]), guarded.zeros((4, WIDTH))
    launch(team, kernels.embed, rows, ids, counted(4), arrays, None, format=format, width=WIDTH)
    assert np.array_equal(rows, values[ids])


def test_act_order_gathers_the_inputs_and_a_broken_one_shows(team, guarded):
    random = np.random.default_rng(4)
    matrix, ordered = random_matrix(SCHEMES["Q4_0"], random), exact_inputs(random)
    order = random.permutation(WIDTH).astype(np.int32)
    x = ordered[:, np.argsort(order)].copy()
    x[2, 700] = np.nan
    out = multiply(team, guarded, *packed(team, guarded, matrix), kernels.MatmulInput(x, order=order), 4)
    assert np.isnan(out[2]).all()
    assert np.allclose(out[[0, 1, 3]], ordered[[0, 1, 3]] @ matrix.astype(np.float32).T, atol=2e-3)


@pytest.mark.skipif(not jit.ISAS["amx"].is_x86, reason="x86 only")
@pytest.mark.parametrize(("isa", "register"), [("avxvnni", "ymm"), ("avx512vnni", "zmm")])
def test_vnni_multiplies_them_whether_or_not_this_cpu_has_it(isa, register):
    format, x = GroupedFormat(SCHEMES["IQ4_XS"]), np.zeros((1, 256), np.float32)
    packed_input = kernels.PackedInput(
        **allocate(kernels.packed_input_layout(format, 256, tokens=1, threads=1))
    )
    arguments = (
        x,
        kernels.MatmulInput(x),
        packed_input,
        counted(1),
        allocate(format.layout(4, 256)),
        None,
        None,
    )
    text = jit.assembly(jit.trace(kernels.matmul.entry, jit.ISAS[isa], *arguments, format=format, width=256))
    assert re.search(rf"vpdpbusd\t.*%{register}", text)
    assert re.search(rf"vpshufb\t.*%{register}", text)
