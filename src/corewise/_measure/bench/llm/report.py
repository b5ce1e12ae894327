"""A sweep's measurements as a `BenchResult`: findings, headlines, tables and plots."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import compress
from math import prod
from operator import attrgetter
from statistics import median
from typing import Any, TypeAlias

from corewise._measure.bench.llm.results import (
    UNAVAILABLE,
    Measurement,
    PerfCounters,
    describe_arrivals,
    describe_case,
    describe_timing,
    format_setting,
    varying_settings,
)
from corewise._measure.bench.llm.search import SLO
from corewise._measure.bench.llm.sweep import FORMAT
from corewise._measure.bench.llm.workloads import MIXES, RequestLengths, split_context
from corewise._measure.bench.result import BenchResult
from corewise._measure.reports import FLAG, Axis, Column, Headline, Plot, Report, Series, Table
from corewise._runtime.host import summarize_machine
from corewise._stats import format_number, format_seconds

_Field: TypeAlias = tuple[Column, Callable[[Measurement], str]]
"""A column, and the function that gives a measurement's cell in it."""
_LATENCIES = {"ttft_s": ("TTFT (ms)", 1e3), "tpot_s": ("TPOT (ms)", 1e3), "e2e_s": ("End to end (s)", 1)}
_SPELLED_OUT = {"TTFT": "time to first token", "TPOT": "time per output token"}
_LATENCY_NOTES = (
    "TTFT is the time to first token, queue included. TPOT is the time per output token after the first.",
    "p50 is the median request. p95 and p99 are the times that 95% and 99% of requests kept within.",
)
_SHARES = {"Of bandwidth": "bandwidth_share", "Of int8 peak": "compute_share"}
_PHASES = ("prefill", "decode")
_OUTPUT = "timing.output_tokens_per_s"
_PHASE_RATES = {"Decode": "usage.decode.tokens_per_s", "Prefill": "usage.prefill.tokens_per_s"}


def bench_result(
    results: Sequence[Measurement], slo: SLO, *, ranked: bool, serve: str | None = None
) -> BenchResult:
    """With `ranked`, it names the best results within `slo`. `serve` is the command that tuning chose."""
    records, best = list(map(asdict, results)), _best_by_lengths(results, slo)
    winners = list(filter(None, best.values()))
    document: dict[str, Any] = {"format": FORMAT, "results": records}
    if ranked:
        document |= {"slo": asdict(slo), "best": list(map(asdict, winners)), "serve": serve}
    model, machine = results[-1].model, results[-1].machine
    report = Report(
        title=model["name"] + " (random weights)" * bool(model.get("random_weights")),
        subtitle=f"At {model['url']}" if "url" in model else summarize_machine(machine),
        tables=list(_tables(results, slo, winners)),
        findings=list(_findings(best, slo)) if ranked else [],
        command=serve,
        headlines=list(_headlines(results)),
        plots=list(_plots(results)),
        facts=_facts(results),
    )
    succeeded = bool(winners) if ranked else any(each.was_answered for each in results)
    return BenchResult(document=document, records=records, report=report, succeeded=succeeded)


def _best_by_lengths(results: Sequence[Measurement], slo: SLO) -> dict[RequestLengths, Measurement | None]:
    """Request lengths are given and not tuned, so each has its own winner."""
    sizes = dict.fromkeys(result.workload.lengths for result in results)
    return {size: slo.best(each for each in results if each.workload.lengths == size) for size in sizes}


def _findings(best: Mapping[RequestLengths, Measurement | None], slo: SLO) -> Iterator[str]:
    limits = [f"{name.upper()} ≤ {format_seconds(limit)}" for name, limit in slo.limits_s.items()]
    within = f" with {' and '.join(limits)} at p{slo.percentile}" * bool(limits)
    for lengths, winner in best.items():
        if winner:
            case = describe_case(winner.asked, winner.workload)
            yield f"The most throughput{within}: {case}. It gave {describe_timing(winner)}."
        else:
            yield f"Nothing ran{within} and no failure, for {lengths}."


def _facts(results: Sequence[Measurement]) -> dict[str, dict[str, str]]:
    model, machine = results[-1].model, results[-1].machine
    return {
        "Client machine" if "url" in model else "Machine": {
            name: format_setting(value) for name, value in machine.items() if value
        },
        "Settings of every row": _shared_settings([each for each in results if each.timing]),
        "Run": {
            "first result": min(each.measured_at for each in results),
            "last result": max(each.measured_at for each in results),
            **{name: format_setting(value) for name, value in model.items() if value},
        },
    }


def _headlines(results: Sequence[Measurement]) -> Iterator[Headline]:
    def rate(value: float) -> str:
        return f"{format_number(value)} tokens/s"

    has_phases = any(each.usage for each in results)
    for label, path, choose, show in (
        ("Fastest prefill", "usage.prefill.tokens_per_s", max, rate),
        ("Fastest decode", "usage.decode.tokens_per_s", max, rate)
        if has_phases
        else ("Most throughput", "timing.output_tokens_per_s", max, rate),
        ("Lowest median time to first token (TTFT)", "timing.ttft_s.p50", min, format_seconds),
        ("Lowest median time per output token (TPOT)", "timing.tpot_s.p50", min, format_seconds),
    ):
        if found := {value: each for each in results if (value := _lookup(each, path))}:
            best = found[choose(found)]
            yield Headline(label, show(choose(found)), describe_case(best.asked, best.workload))


def _shared_settings(results: Sequence[Measurement]) -> dict[str, str]:
    shared = results[0].settings if results else {}
    return {
        name: format_setting(value)
        for name, value in shared.items()
        if value is not None and all(each.settings.get(name) == value for each in results)
    }


def _lookup(result: Measurement, path: str) -> Any:
    """The value at a dotted path such as `timing.ttft_s.p50`, or None if a parent is None."""
    try:
        return attrgetter(path)(result)
    except AttributeError as error:
        if error.obj is None:
            return None
        raise


def _tables(results: Sequence[Measurement], slo: SLO, winners: Sequence[Measurement]) -> Iterator[Table]:
    """A column with no values is left out, and so is a table with no columns."""
    keys, measured = list(_keys(results)), [each for each in results if each.timing]
    skipped = [each for each in results if each.skipped]
    reason = Column("Reason", is_number=False), lambda result: str(result.skipped)
    for title, fields, rows, notes in (
        ("Throughput", _throughput(measured, slo), measured, _caveats(measured)),
        ("Latency", _latency(), measured, _LATENCY_NOTES),
        ("Resources", _resources(), measured, [*_share_note(measured), *_counter_note(measured)]),
        ("Skipped", [reason], skipped, ()),
    ):
        if own := _filled(list(fields), rows):
            shown = [*_filled(keys, rows), *own]
            cells = [[cell(row) or "-" for _, cell in shown] for row in rows]
            best = _best_rows(rows, winners, slo) if title == "Throughput" else {}
            yield Table(title, [column for column, _ in shown], cells, list(notes), best)


def _best_rows(rows: Sequence[Measurement], winners: Sequence[Measurement], slo: SLO) -> dict[int, str]:
    """A row competes only with those of the same request lengths, so one that has no rival is not marked."""
    entrants = Counter(row.workload.lengths for row in rows)
    label = "most throughput" + " within the SLO" * bool(slo.limits_s)
    return {
        index: label + f" at {row.workload.prompt_tokens}/{row.workload.output_tokens}" * (len(entrants) > 1)
        for index, row in enumerate(rows)
        if row in winners and entrants[row.workload.lengths] > 1
    }


def _filled(fields: Sequence[_Field], rows: Sequence[Measurement]) -> list[_Field]:
    return [(column, cell) for column, cell in fields if any(map(cell, rows))]


def _field(title: str, group: str, path: str, show: Callable[[Any], str] = format_number) -> _Field:
    def cell(result: Measurement) -> str:
        value = _lookup(result, path)
        return "" if value is None or value == UNAVAILABLE else show(value)

    return Column(title, group), cell


def _keys(results: Sequence[Measurement]) -> Iterator[_Field]:
    """The columns that identify a row: the settings that vary, and the workload."""

    def setting(name: str) -> _Field:
        return Column(name, is_number=False), lambda each: format_setting(
            each.asked.get(name, each.settings.get(name))
        )

    yield from map(setting, varying_settings(results))
    yield _field("Batch", "", "workload.batch", str)
    yield _field("Lockstep", "", "workload.lockstep", lambda value: "yes" * value)
    yield _field("Clients", "", "workload.concurrency", str)
    yield _field("Rate", "", "workload.rate", "{:g}/s".format)
    yield Column("In", "Tokens"), lambda result: _mean_tokens(result, "prompt_tokens")
    yield Column("Out", "Tokens"), lambda result: _mean_tokens(result, "output_tokens")


def _mean_tokens(result: Measurement, name: str) -> str:
    """The mean counted length, which on a remote server may differ from the requested one."""
    if result.timing and result.timing.ttft_s and (total := getattr(result.timing, name)):
        return str(round(total / result.timing.ttft_s.count))
    return str(getattr(result.workload, name))


def _throughput(results: Sequence[Measurement], slo: SLO) -> Iterator[_Field]:
    for phase in _PHASES:
        yield _field(phase.title(), "Tokens/s", f"usage.{phase}.tokens_per_s")
    yield _field("Overall out", "Tokens/s", "timing.output_tokens_per_s")
    yield _field("Decoding together", "", "usage.decode.mean_sequences", "{:.1f}".format)
    yield _field("Requests/s", "", "timing.requests_per_s")
    if not all(each.workload.batch for each in results):
        yield _field("Failed", "", "timing", lambda timing: f"{timing.failures} of {timing.requests}")
    if slo.limits_s:
        yield Column("SLO", is_number=False), lambda result: "met" if slo.is_met(result) else "missed"


def _latency() -> Iterator[_Field]:
    def scaled(scale: float) -> Callable[[float], str]:
        return lambda seconds: format_number(seconds * scale)

    yield _field("Samples", "", "timing.ttft_s.count", str)
    for name, (group, scale) in _LATENCIES.items():
        for rank in ("p50", "p95", "p99"):
            yield _field(rank, group, f"timing.{name}.{rank}", scaled(scale))


def _resources() -> Iterator[_Field]:
    yield _field("Load", "Cold start (s)", "cold_start.load_s")
    yield _field("TTFT", "Cold start (s)", "cold_start.ttft_s")
    yield _field("Peak RSS", "", "peak_rss_bytes", lambda size: f"{size / 1e6:,.0f} MB")
    for group, share in _SHARES.items():
        for phase in _PHASES:
            yield _field(phase.title(), group, f"usage.{phase}.{share}", _format_share)
    yield _field("IPC", "", "counters.ipc")
    yield _field("LLC misses", "Per 1,000 instructions", "counters.llc_misses_per_1k_instructions")
    yield _field("Remote reads", "Per 1,000 instructions", "counters.remote_reads_per_1k_instructions")


def _format_share(share: float) -> str:
    return f"{share:.0%}{FLAG if _is_over_peak(share) else ''}"


def _is_over_peak(share: float | None) -> bool:
    return share is not None and round(share, 2) > 1


def _share_note(results: Sequence[Measurement]) -> Iterator[str]:
    paths = [f"usage.{phase}.{share}" for phase in _PHASES for share in _SHARES.values()]
    if any(_is_over_peak(_lookup(result, path)) for result in results for path in paths):
        yield (
            f"{FLAG.strip()} Over 100%, so the measured peak was not this row's limit: either weights stayed "
            "in the CPU's caches, or other work slowed the measurement of the peak."
        )


def _counter_note(results: Sequence[Measurement]) -> Iterator[str]:
    names = dict(zip(vars(PerfCounters()), ("IPC", "LLC misses", "remote reads"), strict=True))
    missing = [
        names[key] for key in names if all(vars(each.counters)[key] == UNAVAILABLE for each in results)
    ]
    if missing:
        yield f"Hardware counters ({', '.join(missing)}): {UNAVAILABLE}."


def _caveats(results: Sequence[Measurement]) -> Iterator[str]:
    if any(each.settings.get("ignore_eos") is False for each in results):
        yield "The server refused ignore_eos, so its answers may be shorter than was asked."
    for result in results:
        assert result.timing
        timing, case = result.timing, describe_case(result.asked, result.workload)
        answered, paced = timing.requests - timing.failures, timing.tpot_s.count if timing.tpot_s else 0
        yield from (f"{case}: {error}" for error in timing.errors)
        if timing.output_tokens is None:
            yield f"{case}: the server did not count its tokens, so there is no rate of them."
        if paced < answered and result.workload.output_tokens > 1:
            yield f"{case}: TPOT has {paced} samples of {answered}. The rest came in one chunk, or uncounted."
        if timing.prompt_tokens and timing.cached_tokens > timing.prompt_tokens / 10:
            yield f"{case}: {timing.cached_tokens / timing.prompt_tokens:.0%} of prompt tokens were cached."


def _plots(results: Sequence[Measurement]) -> Iterator[Plot]:
    """A scaling plot has points only if the measurements vary along its axis."""
    measured = [each for each in results if each.was_answered]
    yield from _latency_against_throughput(measured)
    yield from _roofline(measured)
    yield from _scaling(measured)


def _latency_against_throughput(results: Sequence[Measurement]) -> Iterator[Plot]:
    for name in ("TPOT", "TTFT"):
        series = []
        for label, group in _groups(results, apart_from={"load"}):
            pairs = [
                (_lookup(each, _OUTPUT), _lookup(each, f"timing.{name.lower()}_s.p95")) for each in group
            ]
            series.append(Series(label, [(x, y * 1e3) for x, y in pairs if x and y]))
        y, caption = Axis(f"{name} at p95 (ms)", 10), "Each line follows a rising load."
        yield Plot(_SPELLED_OUT[name].capitalize(), Axis("Output tokens/s"), y, series, caption)


def _scaling(results: Sequence[Measurement]) -> Iterator[Plot]:
    axes = (
        (
            "batch",
            "Sequences at once",
            {"load"},
            lambda each: each.workload.batch or each.workload.concurrency,
        ),
        ("cores", "Threads in all", {"threads", "instances", "ranks", "cores"}, _threads),
        ("context", "Context (tokens)", {"context"}, lambda each: each.workload.context),
    )
    rates = _PHASE_RATES if any(each.usage for each in results) else {"Output": _OUTPUT}
    for name, label, apart_from, along in axes:
        for phase, path in rates.items():
            series = []
            for legend, group in _groups(results, apart_from=apart_from):
                points = sorted((x, y) for each in group if (x := along(each)) and (y := _lookup(each, path)))
                if len(dict(points)) > 1:
                    series.append(Series(legend, points))
            yield Plot(f"{phase} against {name}", Axis(label, 2), Axis("Tokens/s"), series)


def _roofline(results: Sequence[Measurement]) -> Iterator[Plot]:
    usages = [(_threads(each), each.usage) for each in results if each.usage]
    dots = []
    for name in _PHASE_RATES:
        phases = filter(None, (getattr(usage, name.lower()) for _, usage in usages))
        dots.append(
            Series(name, [(each.gop_per_s / each.gb_per_s, each.gop_per_s) for each in phases], "dots")
        )
    if not (intensities := [x for series in dots for x, _ in series.points]):
        return
    roofs = []
    for threads in dict.fromkeys(threads for threads, _ in usages):
        read = median(usage.read_gb_per_s for count, usage in usages if count == threads)
        peak = median(usage.int8_gop_per_s for count, usage in usages if count == threads)
        corners = min(1, *intensities), peak / read, max(2 * peak / read, *intensities)
        label = f"threads {threads}: " * bool(threads) + f"{read:,.0f} GB/s, {peak:,.0f} GOP/s"
        roofs.append(Series(label, [(x, min(x * read, peak)) for x in corners], "limit"))
    caption = (
        "Bytes are those of weights and KV cache. The roof is measured read bandwidth and the int8 peak."
    )
    yield Plot("Roofline", Axis("Operations a byte", 10), Axis("GOP/s", 10), [*dots, *roofs], caption)


def _threads(result: Measurement) -> int:
    """The threads of all instances and ranks, or 0 if unknown."""
    settings = result.settings
    counts = [settings.get("threads"), settings.get("instances", 1), settings.get("ranks") or 1]
    return prod(each if isinstance(each, int) else 0 for each in counts)


def _groups(
    results: Sequence[Measurement], *, apart_from: set[str]
) -> Iterator[tuple[str, list[Measurement]]]:
    """Plot series: measurements that differ only in `apart_from`, by rising load, with their legend."""
    settings = [name for name in varying_settings(results) if name not in apart_from]

    def traits(result: Measurement) -> tuple[str, ...]:
        work = result.workload
        kinds = {"lockstep": work.lockstep, "batches": work.batch, "by rate": work.rate, "clients": True}
        kind = next(name for name, applies in kinds.items() if applies)
        lengths = f"{work.prompt_tokens}/{work.output_tokens} tokens"
        mix = next(
            (mix for mix in MIXES if split_context(work.context, mix) == work.lengths),
            f"{work.output_tokens} out",
        )
        return (
            *(f"{name} {format_setting(result.asked.get(name))}" for name in settings),
            kind if "load" in apart_from else describe_arrivals(work),
            mix if "context" in apart_from else lengths,
        )

    groups: defaultdict[tuple[str, ...], list[Measurement]] = defaultdict(list)
    for result in sorted(results, key=_load):
        groups[traits(result)].append(result)
    telling = [len(set(column)) > 1 for column in zip(*groups, strict=True)]
    for key in dict.fromkeys(map(traits, results)):
        yield ", ".join(compress(key, telling)), groups[key]


def _load(result: Measurement) -> float:
    return result.workload.batch or result.workload.concurrency or result.workload.rate or 0
