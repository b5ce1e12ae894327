"""Mixture of experts: top-k routing, the grouped matmul, and the weighted sum of the experts' outputs.

Each (token, expert) pair becomes a *row*, and rows are sorted by expert. So an expert's weights are read once
for all its tokens, and not at all if it has none.
"""

from typing import Generic, Literal, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec, normalized, sigmoid
from corewise._kernels.formats import MatrixArrays, WeightFormat
from corewise._kernels.matmul import Epilogue, MatmulTasks, OutputWriter, chunk_tokens
from corewise._kernels.matmul_input import ColumnSlice, MatmulInput, PackedInput, pack_input
from corewise._kernels.microkernels import BLOCK_PANELS, max_streamed_tokens
from corewise._kernels.rows import load_padded, spans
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
_COMBINED_COLUMNS = 256


class RouterSpec(NamedTuple):
    """How the router's logits become a choice of experts and their weights."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are divided by their sum."""
    epsilon: float = 0.0
    """Added to that sum, if it is of sigmoids."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only from this many of `groups` equal runs, the best by `group_rankers`."""

    @property
    def group_rankers(self) -> int:
        """A group ranks by the sum of this many of its best: one in DeepSeek V2, two with V3's sigmoids."""
        return 2 if self.scoring == "sigmoid" else 1


class RouterWeights(NamedTuple, Generic[A]):
    choice_bias: A | None = None
    """`f32[expert]`: added to sigmoid scores to choose the experts, but not to weigh them."""
    expert_scales: A | None = None
    """`f32[expert]`: multiplies each routing weight."""
    shared_gate: A | None = None
    """`f32[width]`: the shared expert's weight is the sigmoid of the input's dot product with this."""


class Routing(NamedTuple, Generic[A]):
    topk_weights: A
    """`f32[token, top_k]`: the routing weights, in the order of choice."""
    shared_weights: A
    """`f32[token]`: the weight of the shared expert."""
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
        "shared_weights": ArraySpec(f32, (tokens,)),
        "rows": ArraySpec(i64, (tokens, top_k)),
        "sources": ArraySpec(i64, (tokens * top_k, 2)),
        "runs": ArraySpec(i64, (tokens * top_k, 3)),
        "sizes": ArraySpec(i64, (2,)),
    }


@kernel
def moe_route(
    team: ThreadContext,
    out: Routing[Array],
    logits: Array,
    count: Array,
    weights: RouterWeights[Array],
    source: MatmulInput[Array] | None,
    *,
    experts: int,
    spec: RouterSpec,
    width: int = 0,
    norm_spec: NormSpec = NormSpec(),
) -> None:
    """Fills `out` from the router's `logits`, `f32[token, experts padded to whole vectors]`.

    `source` is the layer's input of `width` channels, which only a shared expert's gate reads.
    """
    for token in team.parallel_for(count[0]):
        _route(out.rows.at(token), out.topk_weights.at(token), logits.at(token), weights, experts, spec)
        if source is None or weights.shared_gate is None:
            out.shared_weights[token] = 1.0
        else:
            row = source._replace(x=source.x.at(token))
            out.shared_weights[token] = sigmoid(_normed_dot(row, norm_spec, weights.shared_gate, width))
    team.barrier()
    for _ in team.parallel_for(1):
        _sort_by_expert(out, count[0], experts)


def _route(
    choices: Array, out: Array, logits: Array, weights: RouterWeights[Array], experts: int, spec: RouterSpec
) -> None:
    """One token's experts and their weights. The choices are distinct experts even if the logits are NaN."""
    is_softmax = spec.scoring == "softmax"
    scores, keys = (scratch(f32, round_up(experts, LANES)) for _ in range(2))
    for start, size in spans(experts):
        is_expert, logit = iota() < size, clamp(logits[lanes(start)], _LOWEST, -_LOWEST)
        key = score = logit if is_softmax else sigmoid(logit)  # a softmax keeps the order of its logits
        if weights.choice_bias is not None:
            key = clamp(score + load_padded(weights.choice_bias, start, size), _LOWEST, -_LOWEST)
        scores[lanes(start)], keys[lanes(start)] = (select(is_expert, each, _TAKEN) for each in (score, key))
    if spec.top_groups < spec.groups:
        _keep_best_groups(keys, experts // spec.groups, spec)
    max_score, total = _row_max(scores), var(0.0 if is_softmax else spec.epsilon)
    for choice in loop(choices.width):
        choices[choice] = expert = _take_best(keys)
        out[choice] = weight = exp(scores[expert] - max_score) if is_softmax else scores[expert]
        scores[expert] = _TAKEN
        total.set(total + weight)
    if is_softmax and not spec.renormalize:
        for start in loop(scores.width, step=LANES):
            total.set(total + reduce_sum(exp(scores[lanes(start)] - max_score)))
    for choice in loop(choices.width):
        weight = (out[choice] / total if is_softmax or spec.renormalize else out[choice]) * spec.scale
        scales = weights.expert_scales
        out[choice] = weight if scales is None else weight * scales[choices[choice]]


def _keep_best_groups(keys: Array, size: int, spec: RouterSpec) -> None:
    """Marks the experts of all other groups, of `size` each, as taken."""
    ranks = scratch(f32, round_up(spec.groups, LANES))
    ranks[lanes(ranks.width - LANES)] = _TAKEN
    for group in loop(spec.groups):
        best, second = var(_LOWEST), var(_LOWEST)
        for member in loop(size):
            key = keys[group * size + member]
            second.set(maximum(minimum(key, best), second))
            best.set(maximum(key, best))
        ranks[group] = best + second if spec.group_rankers == 2 else best
    for _ in loop(spec.top_groups):
        _take_best(ranks)
    for group in loop(spec.groups):
        with when(ranks[group] > _TAKEN):
            for member in loop(size):
                keys[group * size + member] = _TAKEN


def _take_best(keys: Array) -> Value:
    """The index of the greatest key, or the first of equals, which it marks as taken."""
    best, first = _row_max(keys), var(zeros(i32) + keys.width)
    for start in loop(keys.width, step=LANES):
        first.set(minimum(select(keys[lanes(start)].equals(best), iota() + start.to(i32), keys.width), first))
    index = reduce_min(first).to(i64)
    keys[index] = _TAKEN
    return index


def _normed_dot(row: MatmulInput[Array], norm_spec: NormSpec, vector: Array, width: int) -> Value:
    normed, products = scratch(f32, round_up(width, LANES)), var(zeros(f32))
    for start, value in normalized(row.x, width, row.norm_weight, row.norm_bias, norm_spec):
        normed[lanes(start)] = value
    for start, size in spans(width):
        products.set(fma(normed[lanes(start)], load_padded(vector, start, size), products))
    return reduce_sum(products)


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
    writer = OutputWriter(out, bias, residual, epilogue)
    tasks = MatmulTasks(format, weights, x, first_row, width, writer, few_tokens=True)
    panels = weights["codes"].length // experts
    blocks = panels // BLOCK_PANELS
    with tasks.session(rows > max_streamed_tokens(format) * routing.rows.width):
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
    shared: Array | None,
    residual: Array | None,
) -> None:
    """`out[t] = Σ topk_weights[t, k] * results[rows[t, k]] + shared_weights[t] * shared[t] + residual[t]`"""
    parts = -(-out.width // _COMBINED_COLUMNS)
    for task in team.parallel_for(count[0] * parts):
        token, first = task // parts, task % parts * _COMBINED_COLUMNS
        for start in loop(minimum(first + _COMBINED_COLUMNS, out.width), start=first, step=LANES):
            total, place = var(zeros(f32)), (token, lanes(start))
            for choice in loop(routing.rows.width):
                result = results[routing.rows[token, choice], lanes(start)]
                total.set(fma(result, routing.topk_weights[token, choice], total))
            if shared is not None:
                total.set(fma(shared[place], routing.shared_weights[token], total))
            out[place] = total if residual is None else total + residual[place]
