"""All that a run has found, in each of the forms that it is written in."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from corewise._bench.charts import charts
from corewise._bench.journal import FORMAT
from corewise._bench.labels import describe_case, describe_lengths, describe_timing, format_setting
from corewise._bench.results import Measurement
from corewise._bench.search import SLO
from corewise._bench.tables import lookup, tables
from corewise._reports import Headline, Report, as_csv
from corewise._runtime.facts import summarize_machine
from corewise._stats import format_number, format_seconds


@dataclass(frozen=True)
class SweepOutcome:
    results: Sequence[Measurement]
    goal: SLO
    judges: bool = False
    """Whether the best results were asked for."""
    serve: str | None = None
    """The command that tuning chose."""

    @property
    def best(self) -> list[Measurement]:
        """For each size of request, since sizes are not to be chosen between."""
        sizes = dict.fromkeys(result.workload.lengths for result in self.results)
        groups = ([each for each in self.results if each.workload.lengths == size] for size in sizes)
        return [best for group in groups if (best := self.goal.best(group))]

    def as_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {"format": FORMAT, "results": list(map(asdict, self.results))}
        if self.judges:
            document |= {"slo": asdict(self.goal), "best": list(map(asdict, self.best)), "serve": self.serve}
        return document

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=1, allow_nan=False) + "\n"

    def as_csv(self) -> str:
        return as_csv(map(asdict, self.results))

    def as_html(self) -> str:
        return self.report().as_html()

    def report(self) -> Report:
        model, machine = self.results[-1].model, self.results[-1].machine
        return Report(
            title=model["name"] + " (random weights)" * bool(model.get("random_weights")),
            subtitle=f"At {model['url']}" if "url" in model else summarize_machine(machine),
            tables=list(tables(self.results, self.goal)),
            findings=list(self._findings()) if self.judges else [],
            command=self.serve,
            figures=list(_figures(self.results)),
            plots=list(charts(self.results)),
            facts={
                "Client machine" if "url" in model else "Machine": {
                    k: format_setting(v) for k, v in machine.items() if v
                },
                "Settings of every row": _shared_settings([each for each in self.results if each.timing]),
                "Run": {
                    "first result": min(each.measured_at for each in self.results),
                    "last result": max(each.measured_at for each in self.results),
                    **{name: format_setting(value) for name, value in model.items() if value},
                },
            },
        )

    def _findings(self) -> Iterator[str]:
        limits = [f"{name.upper()} ≤ {format_seconds(limit)}" for name, limit in self.goal.limits_s.items()]
        within = f" with {' and '.join(limits)} at p{self.goal.percentile}" * bool(limits)
        winners = {each.workload.lengths: each for each in self.best}
        for size, workload in {each.workload.lengths: each.workload for each in self.results}.items():
            if best := winners.get(size):
                case = describe_case(best.asked, best.workload)
                yield f"The most throughput{within}: {case}. It gave {describe_timing(best)}."
            else:
                yield f"Nothing ran{within} and no failure, for {describe_lengths(workload)}."


def _figures(results: Sequence[Measurement]) -> Iterator[Headline]:
    def rate(value: float) -> str:
        return f"{format_number(value)} tokens/s"

    has_phases = any(each.usage for each in results)
    for label, path, choose, show in (
        ("Fastest prefill", "usage.prefill.tokens_per_s", max, rate),
        ("Fastest decode", "usage.decode.tokens_per_s", max, rate)
        if has_phases
        else ("Most throughput", "timing.output_tokens_per_s", max, rate),
        ("Lowest median TTFT", "timing.ttft_s.p50", min, format_seconds),
        ("Lowest median TPOT", "timing.tpot_s.p50", min, format_seconds),
    ):
        if found := {value: each for each in results if (value := lookup(each, path))}:
            best = found[choose(found)]
            yield Headline(label, show(choose(found)), describe_case(best.asked, best.workload))


def _shared_settings(results: Sequence[Measurement]) -> dict[str, str]:
    shared = results[0].settings if results else {}
    return {
        name: format_setting(value)
        for name, value in shared.items()
        if value is not None and all(each.settings.get(name) == value for each in results)
    }
