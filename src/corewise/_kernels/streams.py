"""Kernels for gated residual streams (hyper-connections). A token's row holds its streams side by side."""

from corewise._kernels.elementwise import sigmoid
from corewise._kernels.rows import load_padded, spans, store_first
from corewise._runtime.jit import Array, Value, f32, fma, reduce_sum, select, sqrt, var, zeros
from corewise._runtime.thread_context import ThreadContext, kernel

LEAST_SIMILARITY = 1e-6
"""The square root in `gate_by_similarity` is taken of at least this, which bounds its slope."""


@kernel
def mix_streams(
    team: ThreadContext, out: Array, x: Array, gates: Array, count: Array, *, streams: int, width: int
) -> None:
    """`out[token] = mean(gates[token, stream] * x[token, stream])` over the streams."""
    for token in team.parallel_for(count[0]):
        for start, size in spans(width):
            total = zeros(f32)
            for first in range(0, streams * width, width):
                value, gate = (load_padded(each.at(token), first + start, size) for each in (x, gates))
                total = fma(value, gate, total)
            store_first(out.at(token), start, size, total / streams)


@kernel
def add_to_streams(
    team: ThreadContext,
    out: Array,
    residual: Array,
    branch: Array,
    x: Array,
    weight: Array,
    count: Array,
    *,
    streams: int,
    width: int,
) -> None:
    """`out[token, stream] = residual[token, stream] + gate * branch[token]`

    The gate is `2 * sigmoid(weight[stream] · x[token] / streams)`, a product over all of the streams.
    """
    for task in team.parallel_for(count[0] * streams):
        token, stream = task // streams, task % streams
        gate = 2.0 * sigmoid(_dot(x.at(token), weight.at(stream), streams * width) / streams)
        old, new = (each.at(token).after(stream * width) for each in (residual, out))
        for start, size in spans(width):
            added = fma(load_padded(branch.at(token), start, size), gate, load_padded(old, start, size))
            store_first(new, start, size, added)


@kernel
def gate_by_similarity(
    team: ThreadContext,
    out: Array,
    queries: Array,
    keys: Array,
    values: Array,
    count: Array,
    *,
    streams: int,
    width: int,
) -> None:
    """`out[token, stream] = sigmoid(sign(s) * sqrt(abs(s))) * values[token]`

    The similarity `s` is `queries[token, stream] · keys[token, stream] / sqrt(width)`.
    """
    for task in team.parallel_for(count[0] * streams):
        token, stream = task // streams, task % streams
        query, key, result = (each.at(token).after(stream * width) for each in (queries, keys, out))
        similarity = _dot(query, key, width) * width**-0.5
        root = sqrt(select(abs(similarity) < LEAST_SIMILARITY, LEAST_SIMILARITY, abs(similarity)))
        gate = sigmoid(select(similarity < 0.0, -root, select(similarity.equals(0.0), 0.0, root)))
        for start, size in spans(width):
            store_first(result, start, size, load_padded(values.at(token), start, size) * gate)


def _dot(a: Array, b: Array, width: int) -> Value:
    sums = var(zeros(f32))
    for start, size in spans(width):
        sums.set(fma(load_padded(a, start, size), load_padded(b, start, size), sums))
    return reduce_sum(sums)
