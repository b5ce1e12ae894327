"""RMSNorm and LayerNorm: as a step of other kernels, and on their own where no matmul follows."""

from collections.abc import Iterator
from typing import NamedTuple

from corewise._jit import Array, Index, Value, f32, fma, lanes, sqrt, total, var, zeros
from corewise._kernels.activations import Effects, apply
from corewise._kernels.rows import load_padded, spans
from corewise._runtime import Member, kernel


class Norming(NamedTuple):
    eps: float = 0.0
    centres: bool = False


def normalized(
    row: Array, width: int, gain: Array | None, shift: Array | None, norming: Norming
) -> Iterator[tuple[Index, Value]]:
    """Each vector of a row with its start, and zeros past the end. With no `gain`, the row as it is."""
    if gain is None:
        yield from ((start, load_padded(row, start, size)) for start, size in spans(width))
        return
    mean = _mean(row, width) if norming.centres else None
    squares = var(zeros(f32))
    for start, size in spans(width):
        value = load_padded(row, start, size, less=mean)
        squares.set(fma(value, value, squares))
    inverse = 1.0 / sqrt(total(squares) / width + norming.eps)
    for start, size in spans(width):
        value = load_padded(row, start, size, less=mean) * inverse * load_padded(gain, start, size)
        yield start, value if shift is None else value + load_padded(shift, start, size)


def _mean(row: Array, width: int) -> Value:
    sums = var(zeros(f32))
    for start, size in spans(width):
        sums.set(sums + load_padded(row, start, size))
    return total(sums) / width


@kernel
def adjust(
    team: Member,
    out: Array,
    x: Array,
    count: Array,
    gain: Array | None,
    shift: Array | None,
    residual: Array | None,
    *,
    width: int,
    norming: Norming,
    effects: Effects,
) -> None:
    """`out[token] = effects(norm(x[token])) + residual[token]`"""
    for token in team.split(count[0]):
        for start, value in normalized(x.at(token), width, gain, shift, norming):
            place, result = (token, lanes(start)), apply(effects, value)
            out[place] = result if residual is None else result + residual[place]
