"""Results as tables. A column that has nothing to show is left out."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from corewise._bench.labels import describe_case, format_setting, varying_settings
from corewise._bench.results import UNAVAILABLE, Measurement, PerfCounters
from corewise._bench.search import SLO
from corewise._reports import Column, Table
from corewise._stats import format_number

_Field: TypeAlias = tuple[Column, Callable[[Measurement], str]]

_LATENCIES = {"ttft_s": ("TTFT (ms)", 1e3), "tpot_s": ("TPOT (ms)", 1e3), "e2e_s": ("End to end (s)", 1)}
_PHASES = ("prefill", "decode")


def lookup(result: Measurement, path: str) -> Any:
    """A field such as `timing.ttft_s.p50`, or None if any part on the way is."""
    try:
        return attrgetter(path)(result)
    except AttributeError as error:
        if error.obj is None:
            return None
        raise


def tables(results: Sequence[Measurement], goal: SLO) -> Iterator[Table]:
    keys, measured = list(_keys(results)), [each for each in results if each.timing]
    skipped = [each for each in results if each.skipped]
    reason = Column("Reason", is_number=False), lambda result: str(result.skipped)
    for title, fields, rows, notes in (
        ("Throughput", _throughput(measured, goal), measured, _caveats(measured)),
        ("Latency", _latency(), measured, ()),
        ("Resources", _resources(), measured, _counter_note(measured)),
        ("Skipped", [reason], skipped, ()),
    ):
        if own := _filled(list(fields), rows):
            shown = [*_filled(keys, rows), *own]
            cells = [[cell(row) or "-" for _, cell in shown] for row in rows]
            yield Table(title, [column for column, _ in shown], cells, list(notes))


def _filled(fields: Sequence[_Field], rows: Sequence[Measurement]) -> list[_Field]:
    return [(column, cell) for column, cell in fields if any(map(cell, rows))]


def _field(title: str, group: str, path: str, show: Callable[[Any], str] = format_number) -> _Field:
    def cell(result: Measurement) -> str:
        value = lookup(result, path)
        return "" if value is None or value == UNAVAILABLE else show(value)

    return Column(title, group), cell


def _keys(results: Sequence[Measurement]) -> Iterator[_Field]:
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
    """As they were counted, which for another server need not be as they were asked for."""
    if result.timing and result.timing.ttft_s and (total := getattr(result.timing, name)):
        return str(round(total / result.timing.ttft_s.count))
    return str(getattr(result.workload, name))


def _throughput(results: Sequence[Measurement], goal: SLO) -> Iterator[_Field]:
    for phase in _PHASES:
        yield _field(phase.title(), "Tokens/s", f"usage.{phase}.tokens_per_s")
    yield _field("Overall out", "Tokens/s", "timing.output_tokens_per_s")
    yield _field("Decoding together", "", "usage.decode.mean_sequences", "{:.1f}".format)
    yield _field("Requests/s", "", "timing.requests_per_s")
    if not all(each.workload.batch for each in results):
        yield _field("Failed", "", "timing", lambda timing: f"{timing.failures} of {timing.requests}")
    if goal.limits_s:
        yield Column("SLO", is_number=False), lambda result: "met" if goal.is_met(result) else "missed"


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
    for group, share in (("Of bandwidth", "bandwidth_share"), ("Of int8 peak", "compute_share")):
        for phase in _PHASES:
            yield _field(phase.title(), group, f"usage.{phase}.{share}", "{:.0%}".format)
    yield _field("IPC", "", "counters.ipc")
    yield _field("LLC misses", "Per 1,000 instructions", "counters.llc_misses_per_1k_instructions")
    yield _field("Remote reads", "Per 1,000 instructions", "counters.remote_reads_per_1k_instructions")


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
