"""Kernels that turn several rows into one. Rows are taken in order, so bits do not depend on the batch."""

import math
from typing import Literal, TypeAlias

from corewise._kernels.rows import spans
from corewise._runtime.jit import (
    LANES,
    Array,
    constant,
    f32,
    fma,
    lanes,
    loop,
    maximum,
    select,
    sqrt,
    var,
    zeros,
)
from corewise._runtime.thread_context import ThreadContext, kernel

PoolingMode: TypeAlias = Literal["first", "last", "mean", "mean_sqrt", "max"]
"""`mean_sqrt` divides the sum by the square root of the number of rows."""


@kernel
def pool(
    team: ThreadContext,
    out: Array,
    x: Array,
    weights: Array | None,
    sequences: Array,
    count: Array,
    *,
    width: int,
    mode: PoolingMode,
) -> None:
    """`sequences` is `i64[sequence, (first row, rows)]`. Whole vectors are read and written."""
    for index in team.parallel_for(count[0]):
        first, result = sequences[index, 0], out.at(index)
        end, total = first + sequences[index, 1], var(0.0)
        if mode in ("first", "last"):
            for start in loop(width, step=LANES):
                result[lanes(start)] = x[first if mode == "first" else end - 1, lanes(start)]
            continue
        for start in loop(width, step=LANES):
            result[lanes(start)] = -math.inf if mode == "max" else 0.0
        for row in loop(end, start=first):
            weight = constant(f32, 1.0) if weights is None else weights[row, 0]
            total.set(total + weight)
            for start in loop(width, step=LANES):
                value, so_far = x[row, lanes(start)], result[lanes(start)]
                if mode == "max":
                    result[lanes(start)] = select(weight > 0.0, maximum(so_far, value), so_far)
                else:
                    result[lanes(start)] = fma(value, weight, so_far)
        if mode != "max":
            for start in loop(width, step=LANES):
                result[lanes(start)] /= total.get() if mode == "mean" else sqrt(total.get())


@kernel
def merge_rows(
    team: ThreadContext, out: Array, x: Array, count: Array, *, width: int, factor: int, averages: bool
) -> None:
    """`out[i]` is rows `i * factor` and on, side by side or averaged."""
    for index in team.parallel_for(count[0]):
        for start, size in spans(width):
            total = var(zeros(f32, size))
            for part in loop(factor):
                value = x[index * factor + part, lanes(start, size)]
                if averages:
                    total.set(total + value)
                else:
                    out[index, lanes(part * width + start, size)] = value
            if averages:
                out[index, lanes(start, size)] = total / factor
