"""Predicts memory and latency for one model, workload and placement."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from corewise import _checks as check
from corewise._engine.config import MAX_BATCH_TOKENS, EngineConfig
from corewise._engine.memory import MemoryRequirements, plan_memory
from corewise._engine.pages import PagingSpec
from corewise._engine.scheduler import BatchLimits
from corewise._errors import CorewiseError
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.roofline import ModelPlacement, Offloaded, StepTime, overhead
from corewise._measure.plan.schedule import BurstWorkload, Floats, StepTrace, schedule
from corewise._models.graph import CacheLayout, buffer_bytes
from corewise._stats import Percentiles, percentiles

MAX_USERS = 1024
_MAX_TOKENS = 1 << 23
_MAX_PROMPT_STEPS = 1 << 14

_PROCESS_BYTES = 145_000_000
"""Python, NumPy, LLVM, the kernels and a tokenizer of 49,152 tokens."""


class Footprint(NamedTuple):
    """Peak bytes, summed over all ranks and instances."""

    weights: int
    kv: int
    scratch: int
    process: int


@dataclass(frozen=True)
class PerfPrediction:
    placement: ModelPlacement
    footprint: Footprint
    capacity: int
    """How many sequences of the workload's full length the KV cache can hold, over all instances."""
    concurrency: int
    """The most sequences that one instance runs together."""
    kv_memory: int | None
    """The `kv_memory` that an instance needs for that, if the engine's default is less."""
    ttft: Percentiles
    tpot: Percentiles | None
    e2e: Percentiles
    tokens_per_s: float
    """Output tokens, over the time from the requests' arrival to the last one's end."""
    prefill_shares: dict[str, float]
    """The shares of prefill time, by bottleneck."""
    decode_shares: dict[str, float]

    def misses(self, slo: dict[str, float]) -> list[str]:
        """The targets that the 95th percentile exceeds."""
        return [name for name, limit in slo.items() if (times := getattr(self, name)) and times.p95 > limit]


class Infeasible(NamedTuple):
    placement: ModelPlacement
    reason: str


def check_workload(workload: BurstWorkload, cost: ModelCost, config: EngineConfig) -> None:
    check.integer("--users", workload.users, 1, MAX_USERS)
    check.integer("--prompt-tokens", workload.prompt_tokens, 1, _MAX_TOKENS)
    check.integer("--output-tokens", workload.output_tokens, 1, _MAX_TOKENS)
    if workload.context > (most := cost.shape.config.max_positions):
        raise CorewiseError(
            f"The prompt and the output have {workload.context:,} tokens, but {cost.shape.name} holds "
            f"{most:,}. Lower --prompt-tokens or --output-tokens."
        )
    steps = workload.users * workload.prompt_tokens / config.limits.max_tokens
    if workload.users * workload.context > _MAX_TOKENS or steps > _MAX_PROMPT_STEPS:
        raise CorewiseError(
            f"A plan can follow {_MAX_TOKENS:,} tokens in all, and prompts that fill {_MAX_PROMPT_STEPS:,} "
            "steps. Plan for fewer users."
        )


def predict(
    cost: ModelCost, workload: BurstWorkload, config: EngineConfig, on: ModelPlacement
) -> PerfPrediction | Infeasible:
    own = workload._replace(users=math.ceil(workload.users / on.instances))
    step_tokens = config.limits.max_tokens
    if isinstance(on, Offloaded):  # every step pays for the link, so prompts go in as few as may be
        step_tokens = max(step_tokens, min(MAX_BATCH_TOKENS, own.users * own.prompt_tokens))
    try:
        needs = cost.needs(step_tokens, on.ranks)
        draft = _mtp_needs(cost, config, step_tokens) if on.ranks == 1 else None
        pool = _KVPlanner(
            cost.shape.name, needs, draft, int(on.room), workload.context, config.limits.max_sequences
        )
        given = pool.sequences(config.kv_bytes)
    except CorewiseError as error:
        return Infeasible(on, str(error).partition(" Use a ")[0])
    capacity = given if config.kv_memory else pool.max_capacity()
    concurrency = min(own.users, capacity, config.limits.max_sequences)
    # The scheduler admits a request only if each running sequence can grow by one page in every KV group.
    kv_memory = concurrency * (pool.sequence_bytes + pool.page_bytes(len(cost.cache.windows)))
    spans = frozenset(each[1] for op in cost.shape.graph.fused_ops if (each := op.cost().attention))
    steps = schedule(own, BatchLimits(step_tokens, concurrency, config.limits.static), needs.paging, spans)
    time = on.time(cost, steps) + overhead(steps, len(cost.shape.graph.fused_ops))
    ends = np.cumsum(time.total * steps.repeats)
    first, last, later_tokens = ends[steps.first], ends[steps.last], workload.output_tokens - 1
    ttft, e2e = percentiles(first.tolist()), percentiles(last.tolist())
    assert ttft
    assert e2e
    prefills = steps.tokens > steps.decoding
    return PerfPrediction(
        placement=on,
        footprint=_footprint(cost, steps, pool, on),
        capacity=capacity * on.instances,
        concurrency=concurrency,
        kv_memory=min(kv_memory, capacity * pool.sequence_bytes) if given < concurrency else None,
        ttft=ttft,
        tpot=percentiles(((last - first) / later_tokens).tolist()) if later_tokens else None,
        e2e=e2e,
        tokens_per_s=workload.users * workload.output_tokens / float(ends[-1]),
        prefill_shares=_shares(time, steps.repeats * prefills),
        decode_shares=_shares(time, steps.repeats * ~prefills),
    )


def _mtp_needs(cost: ModelCost, config: EngineConfig, step_tokens: int) -> MemoryRequirements | None:
    """The head's weights count as its model's. A draft model found on disk takes only spare memory."""
    if not (head := cost.shape.graph.mtp) or config.speculate == "off":
        return None
    layout = CacheLayout(head, cost.kv)
    return MemoryRequirements(
        0, buffer_bytes(head, step_tokens), layout.page_bytes, PagingSpec.of(layout, step_tokens)
    )


class _KVPlanner(NamedTuple):
    """Asks the engine's own memory planner, so that what fits here is what the engine would load."""

    name: str
    needs: MemoryRequirements
    draft: MemoryRequirements | None
    available: int
    context: int
    max_sequences: int

    @property
    def sequence_bytes(self) -> int:
        return sum(
            each.page * each.paging.footprint(self.context) for each in (self.needs, self.draft) if each
        )

    def page_bytes(self, pages: int) -> int:
        """Of so many of the target's pages, with the draft's that go with them."""
        return -(-pages * self.sequence_bytes // self.needs.paging.footprint(self.context))

    def sequences(self, kv_memory: int | None) -> int:
        budget = plan_memory(
            self.name,
            self.needs,
            self.available,
            draft=self.draft,
            model_context=self.context,
            max_context=self.context,
            kv_memory=kv_memory,
            max_sequences=self.max_sequences,
        )
        return budget.pages // self.needs.paging.footprint(self.context)

    def max_capacity(self) -> int:
        def is_refused(count: int) -> bool:
            try:
                return self.sequences(count * self.sequence_bytes) < count
            except CorewiseError:
                return True

        return bisect_left(range(1, self.available // self.sequence_bytes + 1), True, key=is_refused)


def _footprint(cost: ModelCost, steps: StepTrace, pool: _KVPlanner, on: ModelPlacement) -> Footprint:
    graph, processes = cost.shape.graph, on.ranks * on.instances
    logits = 4 * graph.vocab_size * int(steps.logit_rows.max())
    return Footprint(
        weights=processes * pool.needs.weights,
        kv=processes * pool.page_bytes(steps.peak_pages),
        scratch=processes * (buffer_bytes(graph, int(steps.tokens.max()), on.ranks) + logits),
        process=processes * _PROCESS_BYTES,
    )


def _shares(time: StepTime, counts: Floats) -> dict[str, float]:
    """Each bottleneck's share of the time of these steps, the largest first."""
    seconds = {bound: float((each * counts).sum()) for bound, each in vars(time).items()}
    ordered = sorted(seconds.items(), key=lambda item: -item[1])
    return {bound: each / sum(seconds.values()) for bound, each in ordered if each}
