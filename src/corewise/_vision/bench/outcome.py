"""A CNN's findings in each of the forms that they are written in."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from corewise._reports import Axis, Headline, Plot, Report, Series, as_csv
from corewise._runtime.facts import summarize_machine
from corewise._stats import format_number, format_seconds
from corewise._vision.bench.results import CnnBenchRun, CnnMeasurement
from corewise._vision.bench.search import FINAL
from corewise._vision.bench.tables import tables

FORMAT = "corewise vision bench 1"


@dataclass(frozen=True)
class CnnOutcome:
    found: CnnBenchRun
    command: str
    """The one that uses a tuning's winner."""

    def as_dict(self) -> dict[str, Any]:
        found = self.found
        return {
            "format": FORMAT,
            **self._context(),
            "results": [row.record() for row in found.rows],
            "forms": list(map(asdict, found.forms)),
            "calibration": found.calibration and asdict(found.calibration),
            "skipped": [{"what": what, "reason": reason} for what, reason in found.skipped.items()],
            "tuning": self._tuning() if found.goal else None,
        }

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=1, allow_nan=False) + "\n"

    def as_csv(self) -> str:
        return as_csv(
            row.record() | {"form": asdict(self.found.form_of(row.settings))} | self._context()
            for row in (*self.found.rows, *self.found.trials)
        )

    def as_html(self) -> str:
        return self.report().as_html()

    def report(self) -> Report:
        found = self.found
        return Report(
            title=found.model["name"],
            subtitle=summarize_machine(found.machine),
            tables=tables(found),
            findings=list(self._sentences()),
            command=self.command if found.verdict else None,
            figures=list(self._figures()),
            plots=self._plots(),
            facts={
                "Machine": {name: str(value) for name, value in found.machine.items() if value},
                "Run": {"begun": found.measured_at, **{name: str(v) for name, v in found.model.items()}},
            },
        )

    def _context(self) -> dict[str, Any]:
        return {name: getattr(self.found, name) for name in ("model", "machine", "measured_at")}

    def _tuning(self) -> dict[str, Any]:
        verdict = self.found.verdict
        return {
            "goal": self.found.goal,
            "winner": verdict and verdict.winner._asdict(),
            "baseline": verdict and verdict.baseline._asdict(),
            "speedup": verdict and verdict.speedup,
            "trials": [row.record() for row in self.found.trials],
        }

    def _sentences(self) -> Iterator[str]:
        found = self.found
        if verdict := found.verdict:
            row = next(row for row in reversed(found.trials) if row.settings == verdict.winner)
            speed = f"a p50 of {_p50(row)}" if found.goal == "latency" else _rate(row)
            against = f", {verdict.speedup:.2f} times as fast as {verdict.baseline}"
            yield f"The best for {found.goal} is {verdict.winner}."
            yield f"It gave {speed}{against * (verdict.winner != verdict.baseline)}."
            if not found.calibration and not all(form.may_win for form in found.forms):
                yield "Lower precisions may compete only with --calibration, which measures their agreement."
        elif found.goal:
            yield "Nothing was both accurate enough and able to run, so no tuning was saved."

    def _figures(self) -> Iterator[Headline]:
        """Of the rows that could be used, and a tuning's final."""
        usable = [row for row in self.found.rows if self.found.form_of(row.settings).may_win]
        if rows := [*usable, *(row for row in self.found.trials if row.stage == FINAL)]:
            quickest = min(rows, key=lambda row: row.latency_s.p50)
            busiest = max(rows, key=lambda row: row.images_per_s)
            yield Headline("Lowest median latency", _p50(quickest), str(quickest.settings))
            yield Headline("Most throughput", _rate(busiest), str(busiest.settings))

    def _plots(self) -> list[Plot]:
        """A line for each form and layout, through its batches."""
        lines: defaultdict[str, list[CnnMeasurement]] = defaultdict(list)
        has_layouts = len({(row.settings.threads, row.settings.instances) for row in self.found.rows}) > 1
        for row in self.found.rows:
            form, layout = (
                self.found.form_of(row.settings),
                f", {row.settings.instances} × {row.settings.threads} threads",
            )
            lines[f"{form}{' (timing only)' * form.is_timing_only}{layout * has_layouts}"].append(row)
        rates = [
            Series(label, [(row.settings.batch, row.images_per_s) for row in rows])
            for label, rows in lines.items()
        ]
        tails = [
            Series(label, [(row.images_per_s, row.latency_s.p95 * 1e3) for row in rows])
            for label, rows in lines.items()
        ]
        rate, caption = Axis("Images/s"), "Each line follows a rising batch."
        return [
            Plot("Throughput against batch", Axis("Batch", 2), rate, rates),
            Plot("Latency against throughput", rate, Axis("A batch at p95 (ms)", 10), tails, caption),
        ]


def _p50(row: CnnMeasurement) -> str:
    return format_seconds(row.latency_s.p50)


def _rate(row: CnnMeasurement) -> str:
    return f"{format_number(row.images_per_s)} images/s"
