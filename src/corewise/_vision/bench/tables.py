"""A CNN's findings as tables."""

from collections.abc import Iterator, Sequence

from corewise._errors import format_bytes
from corewise._reports import Column, Table
from corewise._stats import format_number
from corewise._vision.bench.results import CnnBenchRun, CnnMeasurement, EngineVariant

_FORM = [Column("Engine", is_number=False), Column("Precision", is_number=False)]
_ROW = [
    *_FORM,
    *map(Column, ("Threads", "Instances", "Batch", "Samples")),
    *(Column(rank, "Latency (ms)") for rank in ("p50", "p95", "p99")),
    Column("Images/s"),
]
_KINDS = {"1x1": "1×1", "3x3": "3×3", "depthwise": "Depthwise", "other": "Other", "layout": "Layout"}


def tables(found: CnnBenchRun) -> list[Table]:
    skipped = [Column("What", is_number=False), Column("Reason", is_number=False)]
    every = (
        _warm(found),
        _cold(found.forms),
        _ops(found.forms),
        _agreement(found),
        _trials(found),
        Table("Skipped", skipped, list(found.skipped.items())),
    )
    return [table for table in every if table.rows]


def _warm(found: CnnBenchRun) -> Table:
    def notes() -> Iterator[str]:
        if any(form.is_timing_only for form in found.forms):
            yield "* Timing only: calibrated on noise. --calibration FOLDER makes an int8 that can be used."
        if len({row.race for row in found.rows}) > 1:
            yield "Not all rows fit in memory at once, so only those of nearby settings took turns."

    rows = sorted(found.rows, key=lambda row: found.forms.index(found.form_of(row.settings)))
    return Table("Warm", _ROW, [_row_cells(found, row) for row in rows], list(notes()))


def _cold(forms: Sequence[EngineVariant]) -> Table:
    phases = [Column(title, "Time (ms)") for title in ("Imports", "Load", "First run", "In all")]
    rows = [
        [
            *_form_cells(form),
            *map(_ms, (cold.imports_s, cold.load_s, cold.first_run_s, cold.total_s)),
            format_bytes(cold.peak_rss_bytes),
        ]
        for form in forms
        if (cold := form.cold_start)
    ]
    return Table("Cold start", [*_FORM, *phases, Column("Peak RSS")], rows)


def _ops(forms: Sequence[EngineVariant]) -> Table:
    rows = [
        [*_form_cells(form), *(f"{form.ops_s[kind] / total_s:.0%}" for kind in _KINDS), _ms(total_s)]
        for form in forms
        if form.ops_s and (total_s := sum(form.ops_s.values()))
    ]
    shares = [Column(title, "Share of the time") for title in _KINDS.values()]
    return Table("Time by op", [*_FORM, *shares, Column("In all (ms)")], rows)


def _agreement(found: CnnBenchRun) -> Table:
    notes, rows = [], []
    if calibration := found.calibration:
        notes.append(f"Equal top-1, on {calibration.held_out:,} images that calibration did not see.")
        if calibration.float_layers:
            notes.append(f"Kept in float: {', '.join(calibration.float_layers)}.")
        if calibration.int8_path:
            notes.append(f"The int8 file is {calibration.int8_path}")
        rows = [
            [*_form_cells(form), f"{form.agreement:.1%}", "holds" if form.may_win else "missed"]
            for form in found.forms
            if form.agreement is not None
        ]
    bar = f"At least {100 * calibration.min_agreement:g}%" if calibration else ""
    return Table(
        "Agreement with fp32", [*_FORM, Column("Agreement"), Column(bar, is_number=False)], rows, notes
    )


def _trials(found: CnnBenchRun) -> Table:
    columns = [Column("Race"), Column("Stage", is_number=False), *_ROW]
    rows = [[str(row.race), row.stage, *_row_cells(found, row)] for row in found.trials]
    return Table(f"Tuning for {found.goal}", columns, rows, ["Only the rows of one race can be compared."])


def _form_cells(form: EngineVariant) -> list[str]:
    return [form.engine, form.precision + "*" * form.is_timing_only]


def _row_cells(found: CnnBenchRun, row: CnnMeasurement) -> list[str]:
    settings, times = row.settings, row.latency_s
    return [
        *_form_cells(found.form_of(settings)),
        *(f"{count:,}" for count in (settings.threads, settings.instances, settings.batch, times.count)),
        *map(_ms, (times.p50, times.p95, times.p99)),
        format_number(row.images_per_s),
    ]


def _ms(seconds: float) -> str:
    return format_number(seconds * 1e3)
