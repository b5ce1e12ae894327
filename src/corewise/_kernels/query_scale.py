"""Scales queries by their position."""

from corewise._kernels.rows import spans
from corewise._runtime.jit import Array, lanes
from corewise._runtime.thread_context import ThreadContext, kernel


@kernel
def scale_queries(
    team: ThreadContext, qkv: Array, count: Array, positions: Array, scales: Array, *, width: int, period: int
) -> None:
    """`qkv[token, :width] *= scales[positions[token] // period]`"""
    for token in team.parallel_for(count[0]):
        scale = scales[positions[token] // period]
        for start, size in spans(width):
            qkv[token, lanes(start, size)] = qkv[token, lanes(start, size)] * scale
