"""What a matmul may apply to each of its results."""

import math
from collections.abc import Callable
from functools import reduce

from corewise._jit import Value, exp, fma, maximum, select

ERFC_RATE = 0.3275911
ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""erfc(z) = t·P(t)·exp(-z²) to 1.5e-7, with t = 1 / (1 + rate·z): Abramowitz and Stegun's 7.1.26."""


def _gated_by(x: Value, logit: Value) -> Value:
    return x / (1.0 + exp(-logit))


def _gelu(x: Value) -> Value:
    z = abs(x) * 0.5**0.5
    t = 1.0 / fma(z, ERFC_RATE, 1.0)
    first, second, *rest = ERFC_POLYNOMIAL
    tail = 0.5 * t * reduce(lambda p, c: fma(p, t, c), rest, fma(t, first, second)) * exp(-z * z)
    return x * select(x < 0.0, tail, 1.0 - tail)


def tanh(x: Value) -> Value:
    """Near zero the quotient would cancel, so there it is the series."""
    square, decay = x * x, exp(-2.0 * abs(x))
    series = x * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    quotient = (1.0 - decay) / (1.0 + decay)
    return select(square < 0.04, series, select(x < 0.0, -quotient, quotient))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _gated_by(x, x),
    "relu": lambda x: maximum(x, 0.0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gated_by(x, math.sqrt(8 / math.pi) * fma(0.044715 * x * x, x, x)),
    "quick_gelu": lambda x: _gated_by(x, 1.702 * x),
}
