"""Norms on their own, and what may follow a norm or a product, against NumPy and `math`."""

import math

import numpy as np
import pytest

from corewise import _kernels as kernels
from corewise._kernels import NormSpec, UnaryOp
from corewise._models.graph.ops.elementwise import ACTIVATIONS
from support.kernels import counted, launch

WIDTH, _NO_NORM = 75, NormSpec()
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


def adjusted(team, guarded, x, *arrays, norm_spec=_NO_NORM, unary_ops=()):
    out = guarded.zeros((len(x), 80))
    launch(
        team,
        kernels.elementwise,
        out,
        x,
        counted(len(x)),
        *arrays,
        width=WIDTH,
        norm_spec=norm_spec,
        unary_ops=unary_ops,
    )
    return out[:, :WIDTH]


@pytest.mark.parametrize("centres", [False, True])
def test_a_norm_of_rows_far_from_zero(team, guarded, centres):
    random = np.random.default_rng(7)
    x, residual = 100 + random.standard_normal((5, WIDTH), "f4"), random.standard_normal((5, 80), "f4")
    gain, shift = random.standard_normal((2, WIDTH), "f4")
    out = adjusted(team, guarded, x, gain, shift, residual, norm_spec=NormSpec(0.1, centres))
    centred = x - centres * x.mean(axis=1, keepdims=True, dtype=np.float64)
    wanted = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 0.1) * gain + shift
    assert np.allclose(out, wanted + residual[:, :WIDTH], atol=1e-4)


@pytest.mark.parametrize("effect", MEANINGS, ids=lambda effect: effect.name)
def test_effects_have_their_textbook_values(team, guarded, effect):
    x = np.sinh(np.linspace(-6, 6, 8 * WIDTH, dtype=np.float32)).reshape(8, WIDTH)
    wanted = np.vectorize(MEANINGS[effect], otypes=[float])(x.astype(float))
    assert np.allclose(adjusted(team, guarded, x, None, None, None, unary_ops=(effect,)), wanted, 2e-6, 1e-6)
    assert np.isnan(adjusted(team, guarded, x * np.nan, None, None, None, unary_ops=(effect,))).all()
    if effect.number is None:
        assert np.allclose(ACTIVATIONS[effect.name](x), wanted, 2e-6, 1e-6)
