"""Activations and norms, which other kernels fuse in, and the unfused kernels that any graph can run on."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple, TypeAlias

from corewise._kernels.rows import load_padded, spans, store_first
from corewise._runtime.jit import (
    Array,
    Index,
    Value,
    exp,
    f32,
    fma,
    lanes,
    log,
    log1p,
    loop,
    reduce_sum,
    select,
    splat,
    sqrt,
    var,
    zeros,
)
from corewise._runtime.thread_context import ThreadContext, kernel

ERFC_RATE = 0.3275911
ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""erfc(z) = t·P(t)·exp(-z²) to 1.5e-7, with t = 1 / (1 + rate·z): Abramowitz and Stegun's 7.1.26."""


def sigmoid(x: Value) -> Value:
    """`exp` clamps a NaN away, so it is put back, and a broken model shows."""
    return select(x.equals(x), 1.0 / (1.0 + exp(-x)), x)


def softplus(x: Value) -> Value:
    tail = exp(-abs(x))
    return _at_least(x, 0.0) + select(tail < 0.5, log1p(tail), log(1.0 + tail))


def _gated_by(x: Value, logit: Value) -> Value:
    return x / (1.0 + exp(-logit))


def _gelu(x: Value) -> Value:
    z = abs(x) * 0.5**0.5
    t = 1.0 / fma(z, ERFC_RATE, 1.0)
    first, second, *rest = ERFC_POLYNOMIAL
    tail = 0.5 * t * reduce(lambda p, c: fma(p, t, c), rest, fma(t, first, second)) * exp(-z * z)
    return x * select(x < 0.0, tail, 1.0 - tail)


def _at_least(x: Value, bound: float) -> Value:
    """Unlike `maximum`, this lets a NaN through, so that a broken model shows."""
    return select(x < bound, bound, x)


def _tanh(x: Value) -> Value:
    """Uses the Taylor series near zero, where the quotient would lose its digits to cancellation."""
    square, decay = x * x, exp(-2.0 * abs(x))
    series = x * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    quotient = (1.0 - decay) / (1.0 + decay)
    return select(square >= 0.04, select(x < 0.0, -quotient, quotient), series)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "sigmoid": sigmoid,
    "silu": lambda x: _gated_by(x, x),
    "relu": lambda x: _at_least(x, 0.0),
    "relu2": lambda x: _at_least(x, 0.0) * x,
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gated_by(x, math.sqrt(8 / math.pi) * fma(0.044715 * x * x, x, x)),
    "quick_gelu": lambda x: _gated_by(x, 1.702 * x),
}


def soft_cap(x: Value, cap: float) -> Value:
    return _tanh(x * (1 / cap)) * cap


_WITH_NUMBER: dict[str, Callable[[Value, float], Value]] = {
    "times": lambda x, factor: x * factor,
    "plus": lambda x, addend: x + addend,
    "at_least": _at_least,
    "at_most": lambda x, bound: select(x > bound, bound, x),
    "soft_cap": soft_cap,
}


class UnaryOp(NamedTuple):
    """One of `ACTIVATIONS`, or one of `_WITH_NUMBER` and its constant."""

    name: str
    number: float | None = None


UnaryOps: TypeAlias = tuple[UnaryOp, ...]


def apply_unary(unary_ops: UnaryOps, x: Value) -> Value:
    for name, number in unary_ops:
        x = ACTIVATIONS[name](x) if number is None else _WITH_NUMBER[name](x, number)
    return x


class NormSpec(NamedTuple):
    eps: float = 0.0
    """Zero leaves the row's length as it is, so that only a weight, if any, applies."""
    subtract_mean: bool = False


def normalized(
    row: Array, width: int, weight: Array | None, bias: Array | None, norm_spec: NormSpec
) -> Iterator[tuple[Index, Value]]:
    """Yields the start and value of each vector of the normed row, zero-padded."""
    mean, inverse = _mean(row, width) if norm_spec.subtract_mean else None, None
    if norm_spec.eps:
        squares = var(zeros(f32))
        for start, size in spans(width):
            value = load_padded(row, start, size, less=mean)
            squares.set(fma(value, value, squares))
        inverse = 1.0 / sqrt(reduce_sum(squares) / width + norm_spec.eps)
    for start, size in spans(width):
        value = load_padded(row, start, size, less=mean)
        value = value if inverse is None else value * inverse
        value = value if weight is None else value * load_padded(weight, start, size)
        yield start, value if bias is None else value + load_padded(bias, start, size)


def _mean(row: Array, width: int) -> Value:
    sums = var(zeros(f32))
    for start, size in spans(width):
        sums.set(sums + load_padded(row, start, size))
    return reduce_sum(sums) / width


@kernel
def elementwise(
    team: ThreadContext,
    out: Array,
    x: Array,
    count: Array,
    weight: Array | None,
    bias: Array | None,
    residual: Array | None,
    *,
    width: int,
    norm_spec: NormSpec,
    unary_ops: UnaryOps,
    multiplies: bool = False,
    norm_width: int | None = None,
    shares_weight: bool = True,
) -> None:
    """`out[token] = unary_ops(norm(x[token])) + residual[token]`, or with `multiplies` times the residual.

    A `norm_width` below the width norms each head of that many channels on its own, with the same weight
    if `shares_weight`. Whole vectors are written, so rows of `out` and `residual` need a vector of padding.
    """
    head_dim = norm_width or width
    for token in team.parallel_for(count[0]):
        for head in loop(width, step=head_dim) if head_dim < width else [0]:
            own = weight if shares_weight or weight is None else weight.after(head)
            for start, value in normalized(x.at(token).after(head), head_dim, own, bias, norm_spec):
                place, result = (token, lanes(start + head)), apply_unary(unary_ops, value)
                if residual is not None:
                    result = result * residual[place] if multiplies else result + residual[place]
                out[place] = result


@kernel
def repeat_columns(
    team: ThreadContext, out: Array, x: Array, count: Array, *, width: int, times: int
) -> None:
    """`np.repeat(x[:, :width], times, axis=1)`"""
    for token in team.parallel_for(count[0]):
        for column in loop(width):
            for start, size in spans(times):
                store_first(out.at(token), column * times + start, size, splat(x[token, column]))


@kernel
def copy_columns(
    team: ThreadContext, out: Array, sources: tuple[Array, ...], count: Array, *, columns: tuple[range, ...]
) -> None:
    """Slices and concatenates: `out[token]` is `source[token, its columns]` of each source in turn."""
    for token in team.parallel_for(count[0]):
        done = 0
        for source, own in zip(sources, columns, strict=True):
            for start, size in spans(len(own)):
                out[token, lanes(done + start, size)] = source[token, lanes(own.start + start, size)]
            done += len(own)
