"""The matmul and the embedding on weights that were quantized elsewhere, against NumPy."""

import re

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._checkpoints import GroupFactor, QuantizedTensor, QuantScheme
from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._kernels.formats import GroupedFormat
from corewise._runtime import jit
from corewise._runtime.memory import allocate, round_up
from support.kernels import counted, launch

ROWS, WIDTH, TOKENS = 64, 1312, 40  # deeper than an unpacked block, with a ragged last span
_STEPS = GroupFactor("steps", "f16", 128)
BYTES_WITH_ZEROS = QuantScheme("bytes with zeros", 8, (_STEPS,), (_STEPS, GroupFactor("zeros", "i16", 128)))
# Between them: every count of bits, every kind of factor, both sizes of part, and both sizes of codebook.
CASES = [
    *(SCHEMES[name] for name in ["Q2_K", "Q3_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4"]),
    BYTES_WITH_ZEROS,
]


def random_matrix(scheme, random):
    def draw(factor):
        shape = ROWS, -(-WIDTH // factor.span)
        if factor.kind == "exponent":
            return random.choice([0, 1, 2, 120, 127, 129], shape)
        return (
            random.standard_normal(shape) / 8
            if factor.dtype.kind == "f"
            else random.integers(256, size=shape)
        )

    codes = random.integers(1 << scheme.bits, size=(ROWS, WIDTH), dtype=np.uint8)
    codes[0], codes[1] = 0, (1 << scheme.bits) - 1
    if scheme.codebook:
        codes[2], codes[3] = np.argmax(scheme.codebook), np.argmin(scheme.codebook)
    return QuantizedTensor(
        scheme, codes, {name: draw(f).astype(f.dtype) for name, f in scheme.arrays.items()}
    )


def packed(team, guarded, matrix):
    format = GroupedFormat(matrix.scheme)
    arrays = guarded.allocate(format.layout(ROWS // 16, WIDTH))
    words = np.pad(matrix.codes, [(0, 0), (0, round_up(WIDTH, 64) - WIDTH)]).view(np.float32)
    launch(team, kernels.pack, arrays, words, None, format=format)
    format.pack_factors(arrays, matrix.factors)
    return format, arrays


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
    assert (abs(whole - x.astype(np.float64) @ values.T) <= 2e-6 * abs(x) @ abs(values).T).all()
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
