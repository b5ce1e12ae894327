"""A CNN's findings in each of the forms that they are written in."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from corewise._errors import format_bytes
from corewise._measure.bench.cnn.results import CnnBenchRun, CnnMeasurement, EngineVariant
from corewise._measure.bench.cnn.tuning import FINAL
from corewise._measure.reports import Axis, Column, Headline, Plot, Report, Series, Table, as_csv
from corewise._runtime.host import summarize_machine
from corewise._stats import format_number, format_seconds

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
            "forms": list(map(asdict, found.variants)),
            "calibration": found.calibration and asdict(found.calibration),
            "skipped": [{"what": what, "reason": reason} for what, reason in found.skipped.items()],
            "tuning": self._tuning() if found.goal else None,
        }

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=1, allow_nan=False) + "\n"

    def as_csv(self) -> str:
        return as_csv(
            row.record() | {"form": asdict(self.found.variant_of(row.settings))} | self._context()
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
            command=self.command if found.tuning else None,
            headlines=list(self._headlines()),
            plots=self._plots(),
            facts={
                "Machine": {name: str(value) for name, value in found.machine.items() if value},
                "Run": {"begun": found.measured_at, **{name: str(v) for name, v in found.model.items()}},
            },
        )

    def _context(self) -> dict[str, Any]:
        return {name: getattr(self.found, name) for name in ("model", "machine", "measured_at")}

    def _tuning(self) -> dict[str, Any]:
        tuning = self.found.tuning
        return {
            "goal": self.found.goal,
            "winner": tuning and tuning.winner._asdict(),
            "baseline": tuning and tuning.baseline._asdict(),
            "speedup": tuning and tuning.speedup,
            "trials": [row.record() for row in self.found.trials],
        }

    def _sentences(self) -> Iterator[str]:
        found = self.found
        if tuning := found.tuning:
            row = next(row for row in reversed(found.trials) if row.settings == tuning.winner)
            speed = f"a p50 of {_p50(row)}" if found.goal == "latency" else _rate(row)
            against = f", {tuning.speedup:.2f} times as fast as {tuning.baseline}"
            yield f"The best for {found.goal} is {tuning.winner}."
            yield f"It gave {speed}{against * (tuning.winner != tuning.baseline)}."
            if not found.calibration and not all(variant.may_win for variant in found.variants):
                yield "Lower precisions may compete only with --calibration, which measures their agreement."
        elif found.goal:
            yield "Nothing was both accurate enough and able to run, so no tuning was saved."

    def _headlines(self) -> Iterator[Headline]:
        """Of the rows that could be used, and a tuning's final."""
        usable = [row for row in self.found.rows if self.found.variant_of(row.settings).may_win]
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
            variant, layout = (
                self.found.variant_of(row.settings),
                f", {row.settings.instances} × {row.settings.threads} threads",
            )
            lines[f"{variant}{' (timing only)' * variant.is_timing_only}{layout * has_layouts}"].append(row)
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


_VARIANT = [Column("Engine", is_number=False), Column("Precision", is_number=False)]
_ROW = [
    *_VARIANT,
    *map(Column, ("Threads", "Instances", "Batch", "Samples")),
    *(Column(rank, "Latency (ms)") for rank in ("p50", "p95", "p99")),
    Column("Images/s"),
]
_KINDS = {"1x1": "1×1", "3x3": "3×3", "depthwise": "Depthwise", "other": "Other", "layout": "Layout"}


def tables(found: CnnBenchRun) -> list[Table]:
    skipped = [Column("What", is_number=False), Column("Reason", is_number=False)]
    every = (
        _warm(found),
        _cold(found.variants),
        _ops(found.variants),
        _agreement(found),
        _trials(found),
        Table("Skipped", skipped, list(found.skipped.items())),
    )
    return [table for table in every if table.rows]


def _warm(found: CnnBenchRun) -> Table:
    def notes() -> Iterator[str]:
        if any(variant.is_timing_only for variant in found.variants):
            yield "* Timing only: calibrated on noise. --calibration FOLDER makes an int8 that can be used."
        if len({row.race for row in found.rows}) > 1:
            yield "Not all rows fit in memory at once, so only those of nearby settings took turns."

    rows = sorted(found.rows, key=lambda row: found.variants.index(found.variant_of(row.settings)))
    return Table("Warm", _ROW, [_row_cells(found, row) for row in rows], list(notes()))


def _cold(variants: Sequence[EngineVariant]) -> Table:
    phases = [Column(title, "Time (ms)") for title in ("Imports", "Load", "First run", "In all")]
    rows = [
        [
            *_variant_cells(variant),
            *map(_ms, (cold.imports_s, cold.load_s, cold.first_run_s, cold.total_s)),
            format_bytes(cold.peak_rss_bytes),
        ]
        for variant in variants
        if (cold := variant.cold_start)
    ]
    return Table("Cold start", [*_VARIANT, *phases, Column("Peak RSS")], rows)


def _ops(variants: Sequence[EngineVariant]) -> Table:
    rows = [
        [*_variant_cells(variant), *(f"{variant.ops_s[kind] / total_s:.0%}" for kind in _KINDS), _ms(total_s)]
        for variant in variants
        if variant.ops_s and (total_s := sum(variant.ops_s.values()))
    ]
    shares = [Column(title, "Share of the time") for title in _KINDS.values()]
    return Table("Time by op", [*_VARIANT, *shares, Column("In all (ms)")], rows)


def _agreement(found: CnnBenchRun) -> Table:
    notes, rows = [], []
    if calibration := found.calibration:
        notes.append(f"Equal top-1, on {calibration.held_out:,} images that calibration did not see.")
        if calibration.float_layers:
            notes.append(f"Kept in float: {', '.join(calibration.float_layers)}.")
        if calibration.int8_path:
            notes.append(f"The int8 file is {calibration.int8_path}")
        rows = [
            [*_variant_cells(variant), f"{variant.agreement:.1%}", "holds" if variant.may_win else "missed"]
            for variant in found.variants
            if variant.agreement is not None
        ]
    bar = f"At least {100 * calibration.min_agreement:g}%" if calibration else ""
    return Table(
        "Agreement with fp32", [*_VARIANT, Column("Agreement"), Column(bar, is_number=False)], rows, notes
    )


def _trials(found: CnnBenchRun) -> Table:
    columns = [Column("Race"), Column("Stage", is_number=False), *_ROW]
    rows = [[str(row.race), row.stage, *_row_cells(found, row)] for row in found.trials]
    return Table(f"Tuning for {found.goal}", columns, rows, ["Only the rows of one race can be compared."])


def _variant_cells(variant: EngineVariant) -> list[str]:
    return [variant.engine, variant.precision + "*" * variant.is_timing_only]


def _row_cells(found: CnnBenchRun, row: CnnMeasurement) -> list[str]:
    settings, times = row.settings, row.latency_s
    return [
        *_variant_cells(found.variant_of(settings)),
        *(f"{count:,}" for count in (settings.threads, settings.instances, settings.batch, times.count)),
        *map(_ms, (times.p50, times.p95, times.p99)),
        format_number(row.images_per_s),
    ]


def _ms(seconds: float) -> str:
    return format_number(seconds * 1e3)
