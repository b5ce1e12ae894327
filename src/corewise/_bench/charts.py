"""Results as plots. A plot appears once the results vary along its axis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from math import prod
from statistics import median

from corewise._bench.cases import MIXES, split_context
from corewise._bench.labels import describe_arrivals, format_setting, varying_settings
from corewise._bench.results import Measurement
from corewise._bench.tables import lookup
from corewise._reports import Axis, Plot, Series

_OUTPUT = "timing.output_tokens_per_s"
_PHASE_RATES = {"Decode": "usage.decode.tokens_per_s", "Prefill": "usage.prefill.tokens_per_s"}


def charts(results: Sequence[Measurement]) -> Iterator[Plot]:
    measured = [each for each in results if each.timing and each.timing.ttft_s]
    yield from _latency_against_throughput(measured)
    yield from _roofline(measured)
    yield from _scaling(measured)


def _latency_against_throughput(results: Sequence[Measurement]) -> Iterator[Plot]:
    for name in ("TPOT", "TTFT"):
        series = []
        for label, group in _groups(results, apart_from={"load"}):
            pairs = [(lookup(each, _OUTPUT), lookup(each, f"timing.{name.lower()}_s.p95")) for each in group]
            series.append(Series(label, [(x, y * 1e3) for x, y in pairs if x and y]))
        y, caption = Axis(f"{name} at p95 (ms)", 10), "Each line follows a rising load."
        yield Plot(f"{name} against throughput", Axis("Output tokens/s"), y, series, caption)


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
                points = sorted((x, y) for each in group if (x := along(each)) and (y := lookup(each, path)))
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
    """0 if it is not known."""
    settings = result.settings
    counts = [settings.get("threads"), settings.get("instances", 1), settings.get("ranks") or 1]
    return prod(each if isinstance(each, int) else 0 for each in counts)


def _groups(
    results: Sequence[Measurement], *, apart_from: set[str]
) -> Iterator[tuple[str, list[Measurement]]]:
    """Results that differ only in the traits named, by rising load, each with what sets it apart."""
    settings = [name for name in varying_settings(results) if name not in apart_from]

    def traits(result: Measurement) -> tuple[str, ...]:
        work = result.workload
        kind = (
            "lockstep"
            if work.lockstep
            else "batches"
            if work.batch
            else "by rate"
            if work.rate
            else "clients"
        )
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
