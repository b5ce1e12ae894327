"""The table that needs no flags. Its rows shrink to what the model can do within a minute."""

from time import perf_counter
from typing import NamedTuple, Self

from corewise._bench.cases import WARM_UP, RunLength, Setup, Workload, split_context
from corewise._bench.results import Timing
from corewise._bench.sweep import Sweep
from corewise._bench.targets import ProcessTarget
from corewise._errors import CorewiseError

_BUDGET_S = 50
_LEAST_BUDGET_S = 15
"""What is left for measuring even if the load took the whole minute."""
_ROW_S = 2
"""A quick row is repeated for this long."""

_ROWS = ((1, 1), (4, 1), (1, 4), (16, 1), (1, 16))
"""The batch and the multiple of the shortest context. Each outgrows the last, so one process serves all."""
_WANTED_ROWS = 3
_SHORTEST_CONTEXTS = (256, 128, 64, 32, 16, 8)

_DOUBLING_TOKENS = 4096
"""A cautious guess at the context in which attention takes as long as all the rest."""


class _Speed(NamedTuple):
    prompt_token_s: float
    step_s: float

    @classmethod
    def of(cls, timing: Timing, prompt_tokens: int) -> Self:
        """From requests that ran alone."""
        assert timing.ttft_s
        return cls(timing.ttft_s.p50 / prompt_tokens, (timing.tpot_s or timing.ttft_s).p50)

    def seconds(self, workload: Workload) -> float:
        tokens = (workload.batch or 1) * workload.context
        slowing = 1 + workload.context / _DOUBLING_TOKENS
        return slowing * (tokens * self.prompt_token_s + workload.output_tokens * self.step_s)


def quick_table(sweep: Sweep, setup: Setup) -> None:
    try:
        child = sweep.target(setup)
    except CorewiseError as error:
        sweep.skip(setup, _rows(_SHORTEST_CONTEXTS[0])[0], str(error))
        return
    assert isinstance(child, ProcessTarget)
    budget_s = max(_LEAST_BUDGET_S, _BUDGET_S - child.cold_start.load_s - child.warm_up.seconds)
    deadline, speed = perf_counter() + budget_s, _Speed.of(child.warm_up, WARM_UP.prompt_tokens)
    limit = child.settings["max_context"]

    def is_affordable(context: int) -> bool:
        return context <= limit and sum(map(speed.seconds, _rows(context)[:_WANTED_ROWS])) <= budget_s

    first, *rest = _rows(next(filter(is_affordable, _SHORTEST_CONTEXTS), _SHORTEST_CONTEXTS[-1]))
    if timing := sweep.measure(setup, first, RunLength(seconds=_ROW_S), fits=False).timing:
        speed = _Speed.of(timing, first.prompt_tokens)
    for workload in (each for each in rest if each.context <= limit):
        if perf_counter() + max(speed.seconds(workload), _ROW_S) <= deadline:
            sweep.measure(setup, workload, RunLength(seconds=_ROW_S), fits=False)
        else:
            reason = f"It could take {speed.seconds(workload):,.0f} s, which would overrun the minute."
            sweep.skip(setup, workload, reason)


def _rows(context: int) -> list[Workload]:
    output = split_context(context, "long/short").output_tokens
    return [Workload(context * multiple - output, output, batch=batch) for batch, multiple in _ROWS]
