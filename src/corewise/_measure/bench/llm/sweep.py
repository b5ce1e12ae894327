"""Takes one measurement after another and logs each, so that a stopped sweep can resume."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from corewise._errors import CorewiseError
from corewise._files import read_json
from corewise._measure.bench.llm.results import Measurement, Timing, describe_case, describe_timing
from corewise._measure.bench.llm.subjects import Subject
from corewise._measure.bench.llm.targets import ProcessTarget, Target
from corewise._measure.bench.llm.workloads import WARM_UP, RunLength, Setup, Workload, split_context

FORMAT = "corewise bench 1"

# The quick table, which `corewise bench` runs when it gets no flags.
_BUDGET_S = 50
_MIN_BUDGET_S = 15
"""What is left for measuring even if the load took the whole minute."""
_ROW_S = 2
"""A quick row is repeated for this long."""
_ROWS = ((1, 1), (4, 1), (1, 4), (16, 1), (1, 16))
"""Batch size and multiple of the shortest context. Memory grows row by row, so one process serves all."""
_WANTED_ROWS = 3
_SHORTEST_CONTEXTS = (256, 128, 64, 32, 16, 8)
_ATTENTION_BREAKEVEN_LEN = 4096
"""A cautious guess at the context in which attention takes as long as all the rest."""


class ResultLog:
    """The rows so far. `save` is called after each, so that a stopped sweep can resume."""

    def __init__(
        self, model: Mapping[str, Any], machine: dict[str, Any], save: Callable[[list[Measurement]], None]
    ) -> None:
        self.machine, self._model, self._save = machine, model, save
        self.results: list[Measurement] = []

    def resume(self, path: Path) -> None:
        """Loads the rows of a JSON file. Rows of another model or machine are refused."""
        for result in (found := _read_results(path)):
            if result.model.get("identity") != self._model["identity"]:
                raise CorewiseError(
                    f"{path} holds results of another model, or of {self._model['name']} before it changed. "
                    "Choose another file."
                )
            for name, value in self.machine.items():
                if (earlier := result.machine.get(name)) != value:
                    raise CorewiseError(
                        f"{path} holds results of another machine: its {name} was {earlier!r:.100}, "
                        f"and here it is {value!r}. Choose another file."
                    )
        self.results = [replace(result, model=dict(self._model)) for result in found]

    def find(self, setup: Setup, workload: Workload) -> Measurement | None:
        """The finished row for this case. One that was skipped or had only failures is measured again."""
        known = (each for each in self.results if (each.asked, each.workload) == (setup, workload))
        return next((each for each in known if each.was_answered), None)

    def add(self, result: Measurement) -> None:
        case = result.asked, result.workload
        self.results = [*(each for each in self.results if (each.asked, each.workload) != case), result]
        self._save(self.results)


def _read_results(path: Path) -> list[Measurement]:
    from pydantic import TypeAdapter, ValidationError

    document = read_json(path)
    if document.get("format") != FORMAT:
        raise CorewiseError(
            f"{path} was not written by this version of `corewise bench`. Choose another file."
        )
    try:
        reader = TypeAdapter(list[Measurement], config={"allow_inf_nan": False})
        return reader.validate_python(document.get("results"))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, ("results", *fault["loc"])))
        raise CorewiseError(f"{path} is damaged at {place}: {fault['msg']}. Choose another file.") from None


class Sweep:
    """Measures each case once, and keeps a target running for as long as it can be reused."""

    def __init__(self, subject: Subject, result_log: ResultLog, log: Callable[[str], None]) -> None:
        self.subject, self.result_log, self._log = subject, result_log, log
        self.total: int | None = None
        """How many measurements there will be, if that is known."""
        self._count = 0
        self._stack = ExitStack()
        self._running: tuple[Setup, Target] | None = None
        self._largest: Workload | None = None

    def measure(
        self, setup: Setup, workload: Workload, effort: RunLength, *, fits: bool = True
    ) -> Measurement:
        """A case that cannot run gives a skipped row. With `fits`, limits are raised to hold the workload."""
        self._count += 1
        if known := self.result_log.find(setup, workload):
            return known
        place = f"{self._count}/{self.total}" if self.total else self._count
        self._log(f"[{place}] {describe_case(setup, workload)}")
        result = self._blank(setup, workload, effort.applied_to(workload))
        try:
            target = self.target(self.subject.sized_for(setup, workload) if fits else setup, workload)
            result = target.measure(result)
        except CorewiseError as error:
            self.close()
            result = replace(result, skipped=str(error))
        self._log(f"    {describe_timing(result)}")
        self.result_log.add(result)
        return result

    def skip(self, setup: Setup, workload: Workload, reason: str) -> None:
        """Logs a skipped row, unless an earlier run measured the case."""
        if not self.result_log.find(setup, workload):
            self.result_log.add(replace(self._blank(setup, workload, RunLength()), skipped=reason))

    def target(self, setup: Setup, workload: Workload | None = None) -> Target:
        """Reuses the process only for a workload that needs more memory, so that peak RSS is that row's."""
        outgrows = not self._largest or not workload or workload.covers(self._largest)
        if not self._running or self._running[0] != setup or not outgrows:
            self.close()
            self._running = setup, self._stack.enter_context(self.subject.start(setup))
        self._largest = workload or self._largest
        return self._running[1]

    def close(self) -> None:
        self._running = self._largest = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.__exit__(*exception)  # type: ignore[arg-type]

    def _blank(self, setup: Setup, workload: Workload, effort: RunLength) -> Measurement:
        return Measurement(
            model=self.subject.record,
            machine=self.result_log.machine,
            asked=dict(setup),
            workload=workload,
            effort=effort,
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )


class _Speed(NamedTuple):
    """Seconds for a prompt token and for a decode step, from which a row's time is estimated."""

    prompt_token_s: float
    step_s: float

    @classmethod
    def of(cls, timing: Timing, prompt_tokens: int) -> Self:
        """From the timing of requests that ran alone."""
        assert timing.ttft_s
        return cls(timing.ttft_s.p50 / prompt_tokens, (timing.tpot_s or timing.ttft_s).p50)

    def seconds(self, workload: Workload) -> float:
        tokens = (workload.batch or 1) * workload.context
        slowing = 1 + workload.context / _ATTENTION_BREAKEVEN_LEN
        return slowing * (tokens * self.prompt_token_s + workload.output_tokens * self.step_s)


def quick_table(sweep: Sweep, setup: Setup) -> None:
    """Measures up to five rows, shortened or skipped so that they take about a minute."""
    try:
        child = sweep.target(setup)
    except CorewiseError as error:
        sweep.skip(setup, _rows(_SHORTEST_CONTEXTS[0])[0], str(error))
        return
    assert isinstance(child, ProcessTarget)
    budget_s = max(_MIN_BUDGET_S, _BUDGET_S - child.cold_start.load_s - child.warm_up.seconds)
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
