"""A mixture of experts: choosing them, their matmul, and the weighted sum of what they give.

Each of a token's choices becomes a *row*, and rows are sorted by expert. So an expert's weights are read
once for all its tokens, and not at all if it has none.
"""

from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec
from corewise._kernels.formats import MatrixArrays, WeightFormat
from corewise._kernels.matmul import Epilogue, MatmulTasks, OutputWriter, chunk_tokens
from corewise._kernels.matmul_input import ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import BLOCK_PANELS, few_tokens
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    clamp,
    exp,
    f32,
    fma,
    i32,
    i64,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    scratch,
    select,
    var,
    when,
    zeros,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

_LOWEST, _TAKEN = -1e38, float("-inf")


class Routing(NamedTuple, Generic[A]):
    shares: A
    """`f32[token, choice]`: the weight of each choice, the best first."""
    rows: A
    """`[token, choice]`. This and the rest are `i64`."""
    origins: A
    """`[row, (token, expert)]`"""
    runs: A
    """`[run, (expert, first row, rows)]`: an expert's rows, a chunk at a time."""
    sizes: A
    """How many rows and runs there are."""


def routing_layout(tokens: int, top_k: int) -> dict[str, ArraySpec]:
    return {
        "shares": ArraySpec(f32, (tokens, top_k)),
        "rows": ArraySpec(i64, (tokens, top_k)),
        "origins": ArraySpec(i64, (tokens * top_k, 2)),
        "runs": ArraySpec(i64, (tokens * top_k, 3)),
        "sizes": ArraySpec(i64, (2,)),
    }


@kernel
def moe_route(
    team: ThreadContext, out: Routing[Array], scores: Array, count: Array, *, experts: int, renormalize: bool
) -> None:
    for token in team.parallel_for(count[0]):
        _choose(out.rows.at(token), out.shares.at(token), scores.at(token), experts, renormalize)
    team.barrier()
    with when(team.index.equals(0)):
        _sort(out, count[0], experts)


def _choose(choices: Array, shares: Array, scores: Array, experts: int, renormalize: bool) -> None:
    """Of equal scores the first wins. Whatever the scores hold, the choices are distinct experts."""
    left = scratch(f32, round_up(experts, LANES))
    for start in loop(left.width, step=LANES):
        is_expert = iota() + start.to(i32) < experts
        left[lanes(start)] = select(is_expert, clamp(scores[lanes(start)], _LOWEST, -_LOWEST), _TAKEN)
    peak, whole = _greatest(left), var(0.0)
    for choice in loop(choices.width):
        best, first = _greatest(left), var(zeros(i32) + experts)
        for start in loop(left.width, step=LANES):
            first.set(
                minimum(select(left[lanes(start)].equals(best), iota() + start.to(i32), experts), first)
            )
        choices[choice] = expert = reduce_min(first).to(i64)
        shares[choice] = share = exp(best - peak)
        left[expert] = _TAKEN
        whole.set(whole + share)
    if not renormalize:
        for start in loop(left.width, step=LANES):
            whole.set(whole + reduce_sum(exp(left[lanes(start)] - peak)))
    for choice in loop(choices.width):
        shares[choice] = shares[choice] / whole


def _greatest(row: Array) -> Value:
    peaks = var(zeros(f32) + _TAKEN)
    for start in loop(row.width, step=LANES):
        peaks.set(maximum(row[lanes(start)], peaks))
    return reduce_max(peaks)


def _sort(routing: Routing[Array], tokens: Value, experts: int) -> None:
    """A counting sort. `routing.rows` comes holding each choice's expert, and leaves holding its row."""
    top_k, cursors = routing.rows.width, scratch(i64, experts)
    for expert in loop(experts):
        cursors[expert] = 0
    for index in loop(tokens * top_k):
        cursors[routing.rows[index // top_k, index % top_k]] += 1
    rows, runs = var(0), var(0)
    for expert in loop(experts):
        size, cursors[expert] = cursors[expert], rows
        for first in loop(size, step=chunk_tokens()):
            for field, value in enumerate((expert, rows + first, minimum(size - first, chunk_tokens()))):
                routing.runs[runs, field] = value
            runs.set(runs + 1)
        rows.set(rows + size)
    routing.sizes[0], routing.sizes[1] = rows, runs
    for index in loop(tokens * top_k):
        expert = routing.rows[index // top_k, index % top_k]
        routing.rows[index // top_k, index % top_k] = row = cursors[expert]
        routing.origins[row, 0], routing.origins[row, 1], cursors[expert] = index // top_k, expert, row + 1


@kernel
def moe_matmul(
    team: ThreadContext,
    out: Array,
    source: MatmulInput[Array],
    x: PackedInput[Array],
    routing: Routing[Array],
    weights: MatrixArrays,
    bias: Array | None,
    residual: Array | None,
    *,
    format: WeightFormat,
    width: int,
    experts: int,
    from_tokens: bool,
    norm_spec: NormSpec = NormSpec(),
    epilogue: Epilogue = Epilogue(),
    column_slice: ColumnSlice | None = None,
) -> None:
    """`matmul`, with each row against its own expert's part of `weights`, `bias`, `channels` and `order`.

    The source has a row for each token if `from_tokens`, and otherwise one for each of the routing's.
    """

    def source_of(row: Index) -> MatmulInput[Array]:
        token, expert = routing.origins[row, 0], routing.origins[row, 1]
        channels, order = (each and each.at(expert) for each in (source.channels, source.order))
        return source._replace(x=source.x.at(token if from_tokens else row), channels=channels, order=order)

    rows = routing.sizes[0]
    first_row = pack_input(team, x, source_of, rows, format, width, norm_spec, column_slice)
    product = MatmulTasks(format, weights, x, first_row, width, OutputWriter(out, bias, residual, epilogue))
    panels = weights["codes"].length // experts
    blocks = panels // BLOCK_PANELS
    with product.blocked.session(rows > few_tokens(format) * routing.rows.width):
        for task in team.parallel_for(routing.sizes[1] * blocks):
            expert, first, size = (routing.runs[task // blocks, field] for field in range(3))
            product.run(expert * panels, task % blocks * BLOCK_PANELS, BLOCK_PANELS, first, size)


@kernel
def moe_combine(
    team: ThreadContext,
    out: Array,
    results: Array,
    routing: Routing[Array],
    count: Array,
    residual: Array | None,
) -> None:
    """`out[token]` is the sum of its rows' `results`, each times its share, plus `residual[token]`."""
    for token in team.parallel_for(count[0]):
        for start in loop(out.width, step=LANES):
            mixed = var(zeros(f32))
            for choice in loop(routing.rows.width):
                result = results[routing.rows[token, choice], lanes(start)]
                mixed.set(fma(result, routing.shares[token, choice], mixed))
            out[token, lanes(start)] = mixed if residual is None else mixed + residual[token, lanes(start)]
