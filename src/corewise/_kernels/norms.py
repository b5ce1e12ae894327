"""RMSNorm and LayerNorm: as a step of other kernels, and on their own where no matmul follows."""

from collections.abc import Iterator
from typing import NamedTuple

from corewise._jit import Array, Index, Value, f32, fma, lanes, reduce_sum, sqrt, var, zeros
from corewise._kernels.activations import UnaryOps, apply_unary
from corewise._kernels.rows import load_padded, spans
from corewise._runtime import ThreadContext, kernel


class NormSpec(NamedTuple):
    eps: float = 0.0
    subtract_mean: bool = False


def normalized(
    row: Array, width: int, weight: Array | None, bias: Array | None, norm_spec: NormSpec
) -> Iterator[tuple[Index, Value]]:
    """Each vector of a row with its start, and zeros past the end. With no `weight`, the row as it is."""
    if weight is None:
        yield from ((start, load_padded(row, start, size)) for start, size in spans(width))
        return
    mean = _mean(row, width) if norm_spec.subtract_mean else None
    squares = var(zeros(f32))
    for start, size in spans(width):
        value = load_padded(row, start, size, less=mean)
        squares.set(fma(value, value, squares))
    inverse = 1.0 / sqrt(reduce_sum(squares) / width + norm_spec.eps)
    for start, size in spans(width):
        value = load_padded(row, start, size, less=mean) * inverse * load_padded(weight, start, size)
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
) -> None:
    """`out[token] = effects(norm(x[token])) + residual[token]`"""
    for token in team.parallel_for(count[0]):
        for start, value in normalized(x.at(token), width, weight, bias, norm_spec):
            place, result = (token, lanes(start)), apply_unary(unary_ops, value)
            out[place] = result if residual is None else result + residual[place]
