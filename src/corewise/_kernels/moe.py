"""Mixture of experts: top-k routing, the grouped matmul, and the weighted sum of the experts' outputs.

Each (token, expert) pair becomes a *row*, and rows are sorted by expert. So an expert's weights are read once
for all its tokens, and not at all if it has none.
"""

from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec
from corewise._kernels.formats import MatrixArrays, WeightFormat
from corewise._kernels.matmul import Epilogue, MatmulTasks, OutputWriter, chunk_tokens
from corewise._kernels.matmul_input import ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import BLOCK_PANELS, max_streamed_tokens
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
    topk_weights: A
    """`f32[token, top_k]`: the router's weights, largest first."""
    rows: A
    """`[token, top_k]`: each choice's row in the sorted order. This and the rest are `i64`."""
    sources: A
    """`[row, (token, expert)]`"""
    runs: A
    """`[run, (expert, first row, row count)]`: up to `chunk_tokens()` rows of one expert."""
    sizes: A
    """`[2]`: the numbers of rows and of runs."""


def routing_layout(tokens: int, top_k: int) -> dict[str, ArraySpec]:
    return {
        "topk_weights": ArraySpec(f32, (tokens, top_k)),
        "rows": ArraySpec(i64, (tokens, top_k)),
        "sources": ArraySpec(i64, (tokens * top_k, 2)),
        "runs": ArraySpec(i64, (tokens * top_k, 3)),
        "sizes": ArraySpec(i64, (2,)),
    }


@kernel
def moe_route(
    team: ThreadContext, out: Routing[Array], scores: Array, count: Array, *, experts: int, renormalize: bool
) -> None:
    """Fills `out` from the router's logits, `f32[token, experts padded to whole vectors]`."""
    for token in team.parallel_for(count[0]):
        _softmax_top_k(out.rows.at(token), out.topk_weights.at(token), scores.at(token), experts, renormalize)
    team.barrier()
    with when(team.index.equals(0)):
        _sort_by_expert(out, count[0], experts)


def _softmax_top_k(
    choices: Array, topk_weights: Array, scores: Array, experts: int, renormalize: bool
) -> None:
    """Ties go to the lowest expert. The choices are distinct experts even if the scores are NaN."""
    remaining = scratch(f32, round_up(experts, LANES))
    for start in loop(remaining.width, step=LANES):
        is_expert = iota() + start.to(i32) < experts
        remaining[lanes(start)] = select(is_expert, clamp(scores[lanes(start)], _LOWEST, -_LOWEST), _TAKEN)
    max_score, denominator = _row_max(remaining), var(0.0)
    for choice in loop(choices.width):
        best, first = _row_max(remaining), var(zeros(i32) + experts)
        for start in loop(remaining.width, step=LANES):
            first.set(
                minimum(select(remaining[lanes(start)].equals(best), iota() + start.to(i32), experts), first)
            )
        choices[choice] = expert = reduce_min(first).to(i64)
        topk_weights[choice] = weight = exp(best - max_score)
        remaining[expert] = _TAKEN
        denominator.set(denominator + weight)
    if not renormalize:
        for start in loop(remaining.width, step=LANES):
            denominator.set(denominator + reduce_sum(exp(remaining[lanes(start)] - max_score)))
    for choice in loop(choices.width):
        topk_weights[choice] = topk_weights[choice] / denominator


def _row_max(row: Array) -> Value:
    maxima = var(zeros(f32) + _TAKEN)
    for start in loop(row.width, step=LANES):
        maxima.set(maximum(row[lanes(start)], maxima))
    return reduce_max(maxima)


def _sort_by_expert(routing: Routing[Array], tokens: Value, experts: int) -> None:
    """A counting sort. `routing.rows` holds each choice's expert on entry, and its row on return."""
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
        routing.sources[row, 0], routing.sources[row, 1], cursors[expert] = index // top_k, expert, row + 1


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
    """`matmul`, with each row using its own expert's slice of `weights`, `bias`, `channels` and `order`.

    `source.x` has a row for each token if `from_tokens`, and otherwise one for each sorted row, as `out` has.
    """

    def source_of(row: Index) -> MatmulInput[Array]:
        token, expert = routing.sources[row, 0], routing.sources[row, 1]
        channels, order = (each and each.at(expert) for each in (source.channels, source.order))
        return source._replace(x=source.x.at(token if from_tokens else row), channels=channels, order=order)

    rows = routing.sizes[0]
    first_row = pack_input(team, x, source_of, rows, format, width, norm_spec, column_slice)
    tasks = MatmulTasks(format, weights, x, first_row, width, OutputWriter(out, bias, residual, epilogue))
    panels = weights["codes"].length // experts
    blocks = panels // BLOCK_PANELS
    with tasks.blocked.session(rows > max_streamed_tokens(format) * routing.rows.width):
        for task in team.parallel_for(routing.sizes[1] * blocks):
            expert, first, size = (routing.runs[task // blocks, field] for field in range(3))
            tasks.run(expert * panels, task % blocks * BLOCK_PANELS, BLOCK_PANELS, first, size)


@kernel
def moe_combine(
    team: ThreadContext,
    out: Array,
    results: Array,
    routing: Routing[Array],
    count: Array,
    residual: Array | None,
) -> None:
    """`out[token] = Σ topk_weights[token, k] * results[rows[token, k]] + residual[token]`"""
    for token in team.parallel_for(count[0]):
        for start in loop(out.width, step=LANES):
            total = var(zeros(f32))
            for choice in loop(routing.rows.width):
                result = results[routing.rows[token, choice], lanes(start)]
                total.set(fma(result, routing.topk_weights[token, choice], total))
            out[token, lanes(start)] = total if residual is None else total + residual[token, lanes(start)]
