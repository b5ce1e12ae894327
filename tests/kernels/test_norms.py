"""The unfused kernels and the unary ops, against NumPy and `math`."""

import math

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels import NormSpec, UnaryOp
from corewise._kernels.elementwise import copy_columns
from corewise._models.graph.ops.elementwise import ACTIVATIONS
from support.kernels import counted, launch

WIDTH, PADDED = 75, 96
MEANINGS = {
    UnaryOp("sigmoid"): lambda x: 1 / (1 + math.exp(-x)),
    UnaryOp("silu"): lambda x: x / (1 + math.exp(-x)),
    UnaryOp("relu"): lambda x: max(x, 0),
    UnaryOp("gelu"): lambda x: x * math.erfc(-x / 2**0.5) / 2,
    UnaryOp("gelu_tanh"): lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    UnaryOp("quick_gelu"): lambda x: x / (1 + math.exp(-1.702 * x)),
    UnaryOp("soft_cap", 30.0): lambda x: 30 * math.tanh(x / 30),
    UnaryOp("at_most", 7.0): lambda x: min(x, 7),
}


def elementwise(team, guarded, x, *arrays, **constants):
    out, defaults = (
        guarded.zeros((len(x), PADDED)),
        {"width": WIDTH, "norm_spec": NormSpec(), "unary_ops": ()},
    )
    launch(team, kernels.elementwise, out, x, counted(len(x)), *arrays, **defaults | constants)
    return out[:, :WIDTH]


@pytest.mark.parametrize("subtract_mean", [False, True])
def test_a_norm_of_rows_far_from_zero(team, guarded, subtract_mean):
    random = np.random.default_rng(7)
    x, residual = 100 + random.standard_normal((5, WIDTH), "f4"), random.standard_normal((5, PADDED), "f4")
    weight, bias = random.standard_normal((2, WIDTH), "f4")
    out = elementwise(team, guarded, x, weight, bias, residual, norm_spec=NormSpec(0.1, subtract_mean))
    centred = x - subtract_mean * x.mean(axis=1, keepdims=True, dtype=np.float64)
    wanted = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 0.1) * weight + bias
    assert np.allclose(out, wanted + residual[:, :WIDTH], atol=1e-4)


def test_a_norm_of_each_head_times_a_gate(team, guarded):
    random = np.random.default_rng(8)
    (x, gate), weight = random.standard_normal((2, 5, PADDED), "f4"), random.standard_normal(25, "f4")
    out = elementwise(
        team, guarded, x, weight, None, gate, norm_spec=NormSpec(1e-9), norm_width=25, multiplies=True
    )
    heads = x[:, :WIDTH].reshape(5, 3, 25)
    normed = heads / np.sqrt((heads**2).mean(axis=2, keepdims=True)) * weight
    assert np.allclose(out, normed.reshape(5, WIDTH) * gate[:, :WIDTH], atol=1e-5)


def test_columns_are_copied_with_nothing_read_or_written_past_a_ragged_end(team, guarded):
    a, b, out = guarded.zeros((3, 40)), guarded.zeros((3, 7)), guarded.zeros((3, 42))
    a[:], b[:] = np.arange(120).reshape(3, 40), -np.arange(21).reshape(3, 7)
    launch(team, copy_columns, out, (a, b), counted(3), columns=(range(5, 40), range(7)))
    assert np.array_equal(out, np.hstack([a[:, 5:], b]))


@pytest.mark.parametrize("op", MEANINGS, ids=lambda op: op.name)
def test_unary_ops_have_their_textbook_values(team, guarded, op):
    x = np.sinh(np.linspace(-6, 6, 8 * WIDTH, dtype=np.float32)).reshape(8, WIDTH)
    wanted = np.vectorize(MEANINGS[op], otypes=[float])(x.astype(float))
    assert np.allclose(elementwise(team, guarded, x, None, None, None, unary_ops=(op,)), wanted, 2e-6, 1e-6)
    assert np.isnan(elementwise(team, guarded, x * np.nan, None, None, None, unary_ops=(op,))).all()
    if op.number is None:
        assert np.allclose(ACTIVATIONS[op.name](x), wanted, 2e-6, 1e-6)
