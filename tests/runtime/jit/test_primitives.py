"""Each primitive of the kernel language against its scalar meaning, on every instruction set."""

import ml_dtypes
import numpy as np
import pytest

from corewise._runtime import jit
from corewise._runtime.jit import bf16, f16, f32, i32, loop
from support.qemu import run_once

TABLE = np.random.default_rng(0).integers(2**32, size=512, dtype=np.uint32)
OPERATIONS = {
    "arithmetic": lambda a, b: (a + b) * a - b / (abs(a) + 1.0) + (2.0 - -a),
    "integers": lambda a, b: ((a * b + 7) >> 3 ^ (a << 2) | (b & 0xF0)) - ~a,
    "division": lambda a, b: a // b * 1000 + a % b,
    "extremes": lambda a, b: jit.maximum(a, b) * 3 - jit.minimum(a, b) + jit.clamp(a, -1, 1),
    "select": lambda a, b: jit.select((a < b) & (a != 0) | (a >= 2), a, b),
    "fma": jit.fma,
    "nearest": jit.round_to_int,
    "rounded": jit.rint,
    "sqrt": jit.sqrt,
    "exp": jit.exp,
    "rough exp": jit.rough_exp,
    "log": jit.log,
    "log1p": jit.log1p,
    "widen": jit.widen,
    "to f16": lambda a: jit.narrow(a, f16),
    "to bf16": lambda a: jit.narrow(a, bf16),
    "to f32": lambda a: jit.narrow(a, f32),
    "dot2": jit.dot2,
    "dot2_words": jit.dot2_words,
    "dot4": jit.dot4,
    "dot4_signed": jit.dot4_signed,
    "dot8": jit.dot8,
    "dot2_bf16": jit.dot2_bf16,
    "gather": lambda a: jit.gather(TABLE.tobytes(), a) ^ jit.gather(TABLE.tobytes(), jit.lane(a, 3)),
    "to_bf16": jit.to_bf16,
    "total": jit.reduce_sum,
    "largest": jit.reduce_max,
    "smallest": jit.reduce_min,
    "first positive": lambda a: jit.count_trailing_zeros(jit.movemask(a > 0)),
    "lanes": lambda a: jit.resize(jit.resize(jit.concat(jit.split(a, 4)[::-1]), 5), 16) + jit.iota(),
    "sign extension": lambda a: a.to(i32).to(f32),
}


def rowwise(out, operands, *, operation):
    for row in loop(out.length):
        out[row, :] = OPERATIONS[operation](*(operand[row, :] for operand in operands))


def apply(isa, operation, *operands, dtype=None, width=16):
    out = np.zeros((len(operands[0]), width), dtype or operands[0].dtype)
    run_once(isa, jit.bind(rowwise, isa, out, operands, operation=operation))
    return out


def rows(values, dtype=np.float32):
    return np.resize(np.asarray(values, dtype), (-(-np.size(values) // 16), 16))


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_float_arithmetic_is_ieee_to_the_bit(isa, random):
    a, b = random.standard_normal((2, 50, 16), np.float32)
    assert np.array_equal(apply(isa, "arithmetic", a, b), (a + b) * a - b / (abs(a) + 1) + (2 + a))


def test_a_gather_stays_within_its_table(isa, random):
    indices = random.integers(2**32, size=(50, 16), dtype=np.uint32)
    assert np.array_equal(apply(isa, "gather", indices), TABLE[indices % 512] ^ TABLE[indices[:, 3:4] % 512])


def test_integer_arithmetic_wraps(isa, random):
    a, b = random.integers(-(2**31), 2**31, (2, 50, 16), np.int32)
    assert np.array_equal(apply(isa, "integers", a, b), ((a * b + 7) >> 3 ^ (a << 2) | (b & 0xF0)) - ~a)
    a, b = random.integers(1, 1000, (2, 50, 16), np.int32)
    assert np.array_equal(apply(isa, "division", a, b), a // b * 1000 + a % b)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_comparisons(isa, random, dtype):
    a, b = random.integers(-4, 5, (2, 50, 16)).astype(dtype)
    assert np.array_equal(
        apply(isa, "extremes", a, b), np.maximum(a, b) * 3 - np.minimum(a, b) + a.clip(-1, 1)
    )
    assert np.array_equal(apply(isa, "select", a, b), np.where((a < b) & (a != 0) | (a >= 2), a, b))


def test_fma_rounds_once_or_always_twice(isa, random):
    a, b, c = random.standard_normal((3, 200, 16), np.float32)
    once = (a.astype(np.float64) * b + c).astype(np.float32)
    assert not np.array_equal(once, a * b + c)
    assert np.array_equal(apply(isa, "fma", a, b, c), once if isa.has_fma else a * b + c)


def test_rounding_takes_ties_to_even(isa, random):
    x = rows([*np.arange(-8, 8) + 0.5, *random.uniform(-4e6, 4e6, 320)])
    assert np.array_equal(apply(isa, "nearest", x, dtype=np.int32), np.rint(x))
    assert np.array_equal(apply(isa, "rounded", x), np.rint(x))


def test_elementary_functions(isa):
    x = rows(np.linspace(-87, 88, 20_000))
    assert np.allclose(apply(isa, "exp", x), np.exp(x.astype(np.float64)), rtol=3e-7, atol=0)
    assert apply(isa, "exp", rows([0, -88, -1e9, -np.inf]))[0, :4].tolist() == [1, 0, 0, 0]
    x = rows(np.linspace(-87, 0, 20_000))
    assert np.allclose(apply(isa, "rough exp", x), np.exp(x.astype(np.float64)), rtol=1.2e-4, atol=0)
    assert apply(isa, "rough exp", rows([0, -88, -np.inf, np.nan]))[0, :4].tolist() == [1, 0, 0, 0]
    x = rows(np.geomspace(1e-37, 1e38, 20_000))
    assert np.allclose(apply(isa, "log", x), np.log(x.astype(np.float64)), rtol=4e-7, atol=0)
    assert np.array_equal(apply(isa, "sqrt", x), np.sqrt(x))
    x = rows([*np.linspace(-0.3, 0.5, 1000), *-np.geomspace(1e-12, 0.1, 200)])
    assert np.allclose(apply(isa, "log1p", x), np.log1p(x.astype(np.float64)), rtol=4e-7, atol=0)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_every_half_float_widens_exactly_and_narrows_to_nearest(isa, name, dtype):
    every = rows(np.arange(2**16), np.uint16).view(dtype)
    wide = every.astype(np.float32)
    assert np.array_equal(apply(isa, "widen", every, dtype=np.float32), wide, equal_nan=True)

    finite = np.sort(wide[np.isfinite(wide)])
    ties = (finite[:-1].astype(np.float64) / 2 + finite[1:] / 2).astype(np.float32)
    x = rows(np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]))
    assert np.array_equal(
        apply(isa, f"to {name}", x, dtype=dtype).view(np.uint16), x.astype(dtype).view(np.uint16)
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16), ("f32", np.float32)]
)
def test_narrowing_stays_finite(isa, name, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    narrowed = apply(isa, f"to {name}", rows([np.inf, -np.inf, np.nan]), dtype=dtype)
    assert narrowed[0, :3].astype(np.float64).tolist() == [top, -top, -top]


def products(a, b, group):
    return (a.astype(np.int64) * b).reshape(len(a), -1, group).sum(axis=-1)


def with_extremes(random, values, dtype):
    """Rows drawn from the ends of the range, then rows drawn from all of it."""
    ends = random.choice(values, (200, 64))
    return np.concatenate([ends, random.integers(min(values), max(values) + 1, (50, 64))]).astype(dtype)


def test_dot4_is_exact_where_pairs_would_saturate(isa, random):
    u, s = with_extremes(random, [0, 255], np.uint8), with_extremes(random, [-128, 127], np.int8)
    sums = random.integers(-(10**6), 10**6, (len(u), 16), np.int32)
    assert np.array_equal(apply(isa, "dot4", sums, u, s), sums + products(u, s, 4))
    a, b = with_extremes(random, [-128, 0, 127], np.int8), with_extremes(random, [-127, 127], np.int8)
    assert np.array_equal(apply(isa, "dot4_signed", sums, a, b), sums + products(a, b, 4))


def test_dot8(isa, random):
    u, s = with_extremes(random, [0, 255], np.uint8), with_extremes(random, [-128, 127], np.int8)
    sums = random.integers(-(10**6), 10**6, (len(u), 16), np.int32)
    wanted = np.einsum("nik,njk->nij", u.reshape(-1, 2, 8).astype(int), s.reshape(-1, 2, 8)).reshape(-1, 16)
    assert np.array_equal(apply(isa, "dot8", sums, u, s), sums + wanted)


def test_dot2_bf16_adds_the_odd_product_first(isa, random):
    sums, (a, b) = (
        random.standard_normal((99, 16), np.float32),
        random.standard_normal((2, 99, 32)).astype(ml_dtypes.bfloat16),
    )
    exact = a.astype(np.float32) * b.astype(np.float32)
    assert np.array_equal(apply(isa, "dot2_bf16", sums, a, b), sums + exact[:, 1::2] + exact[:, ::2])


def test_to_bf16_lets_a_broken_number_through(isa):
    x = rows([np.inf, -np.inf, np.nan, 1.00390625, 1.01171875])
    rounded = apply(isa, "to_bf16", x, dtype=ml_dtypes.bfloat16)[0, :5].astype(np.float32)
    assert np.array_equal(rounded, [np.inf, -np.inf, np.nan, 1, 1.015625], equal_nan=True)


def test_dot2(isa, random):
    u, s = with_extremes(random, [0, 128], np.uint8), with_extremes(random, [-128, 127], np.int8)
    assert np.array_equal(apply(isa, "dot2", u, s, dtype=np.int16, width=32), products(u, s, 2))
    a, b = random.integers(-32767, 32768, (2, 50, 32), np.int16)
    assert np.array_equal(apply(isa, "dot2_words", a, b, dtype=np.int32), products(a, b, 2))


def test_reductions_have_one_order_everywhere(isa, random):
    x = random.standard_normal((50, 16), np.float32)
    halved = x
    while halved.shape[1] > 1:
        halved = np.add(*np.split(halved, 2, axis=1))
    assert np.array_equal(apply(isa, "total", x, width=1), halved)
    assert np.array_equal(apply(isa, "largest", x, width=1)[:, 0], x.max(axis=1))
    assert np.array_equal(apply(isa, "smallest", x, width=1)[:, 0], x.min(axis=1))


def test_moving_lanes(isa):
    x = np.arange(16, dtype=np.int32)[None] * 100
    assert apply(isa, "lanes", x)[0].tolist() == [1200, 1301, 1402, 1503, 804, *range(5, 16)]
    marks = np.vstack([np.triu(np.ones((16, 16))), np.zeros(16)]).astype(np.int32)
    assert apply(isa, "first positive", marks, width=1)[:, 0].tolist() == [*range(16), 32]


def test_conversions_follow_signedness(isa):
    x = rows([0, 1, 127, 128, 255], np.uint8)
    assert apply(isa, "sign extension", x, dtype=np.float32)[0, :5].tolist() == [0, 1, 127, 128, 255]
    assert apply(isa, "sign extension", x.view(np.int8), dtype=np.float32)[0, :5].tolist() == [
        0,
        1,
        127,
        -128,
        -1,
    ]


def transposing(out, square):
    for index, column in enumerate(jit.transpose([square[row, :] for row in range(16)])):
        out[index, :] = column


def test_transpose(isa):
    square = np.arange(256, dtype=np.float32).reshape(16, 16)
    out = np.zeros_like(square)
    run_once(isa, jit.bind(transposing, isa, out, square))
    assert np.array_equal(out, square.T)
