"""A CNN's measurements as a `BenchResult`: findings, headlines, plots and tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from corewise._errors import format_bytes
from corewise._measure.bench.cnn.results import CnnBenchRun, CnnMeasurement, EngineVariant
from corewise._measure.bench.cnn.tuning import FINAL
from corewise._measure.bench.result import BenchResult
from corewise._measure.reports import Axis, Column, Headline, Plot, Report, Series, Table
from corewise._runtime.host import summarize_machine
from corewise._stats import format_number, format_seconds

FORMAT = "corewise vision bench 1"

_VARIANT = [Column("Engine", is_number=False), Column("Precision", is_number=False)]
_ROW = [
    *_VARIANT,
    *map(Column, ("Threads", "Instances", "Batch", "Samples")),
    *(Column(rank, "Latency (ms)") for rank in ("p50", "p95", "p99")),
    Column("Images/s"),
]
_KINDS = {"1x1": "1×1", "3x3": "3×3", "depthwise": "Depthwise", "other": "Other", "layout": "Layout"}


def bench_result(run: CnnBenchRun, command: str) -> BenchResult:
    """`command` runs the model with a tuning's winner."""
    context = {"model": run.model, "machine": run.machine, "measured_at": run.measured_at}
    document = {
        "format": FORMAT,
        **context,
        "results": [row.record() for row in run.rows],
        "forms": list(map(asdict, run.variants)),
        "calibration": run.calibration and asdict(run.calibration),
        "skipped": [{"what": what, "reason": reason} for what, reason in run.skipped.items()],
        "tuning": _tuning(run) if run.goal else None,
    }
    records = [
        row.record() | {"form": asdict(run.variant_of(row.settings))} | context
        for row in (*run.rows, *run.trials)
    ]
    report = Report(
        title=run.model["name"],
        subtitle=summarize_machine(run.machine),
        tables=_tables(run),
        findings=list(_findings(run)),
        command=command if run.tuning else None,
        headlines=list(_headlines(run)),
        plots=_plots(run),
        facts={
            "Machine": {name: str(value) for name, value in run.machine.items() if value},
            "Run": {"begun": run.measured_at, **{name: str(v) for name, v in run.model.items()}},
        },
    )
    succeeded = not run.goal or run.tuning is not None
    return BenchResult(document=document, records=records, report=report, succeeded=succeeded)


def _tuning(run: CnnBenchRun) -> dict[str, Any]:
    tuning = run.tuning
    return {
        "goal": run.goal,
        "winner": tuning and tuning.winner._asdict(),
        "baseline": tuning and tuning.baseline._asdict(),
        "speedup": tuning and tuning.speedup,
        "trials": [row.record() for row in run.trials],
    }


def _findings(run: CnnBenchRun) -> Iterator[str]:
    if tuning := run.tuning:
        row = next(row for row in reversed(run.trials) if row.settings == tuning.winner)
        speed = f"a p50 of {_p50(row)}" if run.goal == "latency" else _rate(row)
        against = f", {tuning.speedup:.2f} times as fast as {tuning.baseline}"
        yield f"The best for {run.goal} is {tuning.winner}."
        yield f"It gave {speed}{against * (tuning.winner != tuning.baseline)}."
        if not run.calibration and not all(variant.may_win for variant in run.variants):
            yield "Lower precisions may compete only with --calibration, which measures their agreement."
    elif run.goal:
        yield "Nothing was both accurate enough and able to run, so no tuning was saved."


def _headlines(run: CnnBenchRun) -> Iterator[Headline]:
    """Among the rows of variants that may win, and the tuning's final."""
    if rows := [*_usable(run), *(row for row in run.trials if row.stage == FINAL)]:
        quickest, busiest = _quickest_and_busiest(rows)
        yield Headline("Lowest median latency", _p50(quickest), str(quickest.settings))
        yield Headline("Most throughput", _rate(busiest), str(busiest.settings))


def _usable(run: CnnBenchRun) -> list[CnnMeasurement]:
    return [row for row in run.rows if run.variant_of(row.settings).may_win]


def _quickest_and_busiest(rows: Sequence[CnnMeasurement]) -> tuple[CnnMeasurement, CnnMeasurement]:
    return min(rows, key=lambda row: row.latency_s.p50), max(rows, key=lambda row: row.images_per_s)


def _plots(run: CnnBenchRun) -> list[Plot]:
    """One line for each variant and thread layout, through its batch sizes."""
    lines: defaultdict[str, list[CnnMeasurement]] = defaultdict(list)
    has_layouts = len({(row.settings.threads, row.settings.instances) for row in run.rows}) > 1
    for row in run.rows:
        variant, layout = (
            run.variant_of(row.settings),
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


def _tables(run: CnnBenchRun) -> list[Table]:
    skipped = [Column("What", is_number=False), Column("Reason", is_number=False)]
    every = (
        _warm(run),
        _cold(run.variants),
        _ops(run.variants),
        _agreement(run),
        _trials(run),
        Table("Skipped", skipped, list(run.skipped.items())),
    )
    return [table for table in every if table.rows]


def _warm(run: CnnBenchRun) -> Table:
    rows = sorted(run.rows, key=lambda row: run.variants.index(run.variant_of(row.settings)))
    best: dict[int, str] = {}
    if len(usable := _usable(run)) > 1:
        quickest, busiest = map(rows.index, _quickest_and_busiest(usable))
        best = {quickest: "lowest latency", busiest: "most throughput"}
        if quickest == busiest:
            best = {quickest: "lowest latency, most throughput"}

    def notes() -> Iterator[str]:
        if any(variant.is_timing_only for variant in run.variants):
            yield "* Timing only: calibrated on noise. --calibration FOLDER makes an int8 that can be used."
        if len({row.race for row in run.rows}) > 1:
            yield "Not all rows fit in memory at once, so only those of nearby settings took turns."
        if best and len(usable) < len(rows):
            yield "Only precisions that are known to agree with fp32 can be the best."

    return Table("Warm", _ROW, [_row_cells(run, row) for row in rows], list(notes()), best)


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


def _agreement(run: CnnBenchRun) -> Table:
    notes, rows = [], []
    if calibration := run.calibration:
        notes.append(f"Equal top-1, on {calibration.held_out:,} images that calibration did not see.")
        if calibration.float_layers:
            notes.append(f"Kept in float: {', '.join(calibration.float_layers)}.")
        if calibration.int8_path:
            notes.append(f"The int8 file is {calibration.int8_path}")
        rows = [
            [*_variant_cells(variant), f"{variant.agreement:.1%}", "holds" if variant.may_win else "missed"]
            for variant in run.variants
            if variant.agreement is not None
        ]
    bar = f"At least {100 * calibration.min_agreement:g}%" if calibration else ""
    return Table(
        "Agreement with fp32", [*_VARIANT, Column("Agreement"), Column(bar, is_number=False)], rows, notes
    )


def _trials(run: CnnBenchRun) -> Table:
    columns = [Column("Race"), Column("Stage", is_number=False), *_ROW]
    rows = [[str(row.race), row.stage, *_row_cells(run, row)] for row in run.trials]
    wins = [index for index, row in enumerate(run.trials) if run.tuning and row.settings == run.tuning.winner]
    notes = ["Only the rows of one race can be compared."]
    return Table(f"Tuning for {run.goal}", columns, rows, notes, dict.fromkeys(wins[-1:], "chosen"))


def _variant_cells(variant: EngineVariant) -> list[str]:
    return [variant.engine, variant.precision + "*" * variant.is_timing_only]


def _row_cells(run: CnnBenchRun, row: CnnMeasurement) -> list[str]:
    settings, times = row.settings, row.latency_s
    return [
        *_variant_cells(run.variant_of(settings)),
        *(f"{count:,}" for count in (settings.threads, settings.instances, settings.batch, times.count)),
        *map(_ms, (times.p50, times.p95, times.p99)),
        format_number(row.images_per_s),
    ]


def _ms(seconds: float) -> str:
    return format_number(seconds * 1e3)
