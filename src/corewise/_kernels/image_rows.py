"""Kernels for images: a tower's bounds on activations, and its rows' way into a decoder."""

from corewise._kernels.rows import spans
from corewise._runtime.jit import Array, lanes, select
from corewise._runtime.thread_context import ThreadContext, kernel


@kernel
def put_rows(team: ThreadContext, out: Array, x: Array, rows: Array, count: Array, *, adds: bool) -> None:
    """`out[rows[i]] = x[i]`, or `+=`"""
    for index in team.parallel_for(count[0]):
        for start, size in spans(x.width):
            place, value = (rows[index], lanes(start, size)), x[index, lanes(start, size)]
            out[place] = out[place] + value if adds else value


@kernel
def clip(
    team: ThreadContext, out: Array, x: Array, count: Array, low: Array, high: Array, *, width: int
) -> None:
    """`np.clip(x, low[0], high[0])`. The bounds are no constants, so that all layers share the kernel."""
    for row in team.parallel_for(count[0]):
        for start, _ in spans(width):
            value = x[row, lanes(start)]
            out[row, lanes(start)] = select(value < low[0], low[0], select(value > high[0], high[0], value))


@kernel
def standardize(
    team: ThreadContext, out: Array, x: Array, count: Array, mean: Array, scale: Array, *, width: int
) -> None:
    for row in team.parallel_for(count[0]):
        for start, size in spans(width):
            own = lanes(start, size)
            out[row, own] = (x[row, own] - mean[own]) * scale[own]
