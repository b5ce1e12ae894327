"""One row of `corewise bench`, and its description in words. Field names are the JSON's keys."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple, Self, TypeAlias

from corewise._measure.bench.llm.workloads import RunLength, Setup, Workload
from corewise._stats import Percentiles, format_number, format_seconds, percentiles

UNAVAILABLE: Final = "unavailable"
Ratio: TypeAlias = float | Literal["unavailable"]

_MAX_ERRORS = 5


class RequestTiming(NamedTuple):
    """One successful request. Times are `perf_counter` readings."""

    sent: float
    """The scheduled send time, not the actual one, which avoids coordinated omission."""
    first_token: float
    last_token: float
    prompt_tokens: int | None
    output_tokens: int | None
    """None if the server does not report it."""
    later_tokens: int | None
    """The tokens after the first chunk: the divisor of TPOT."""
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Timing:
    requests: int
    failures: int
    errors: list[str]
    """The most frequent errors, each with its count."""
    seconds: float
    ttft_s: Percentiles | None
    tpot_s: Percentiles | None
    e2e_s: Percentiles | None
    prompt_tokens: int | None
    output_tokens: int | None
    """Both token counts are totals over the successful requests, and None if any was not reported."""
    cached_tokens: int
    requests_per_s: float
    output_tokens_per_s: float | None

    @classmethod
    def of(cls, samples: Sequence[RequestTiming], failures: Sequence[str], seconds: float) -> Self:
        output_tokens = _total([each.output_tokens for each in samples])
        return cls(
            requests=len(samples) + len(failures),
            failures=len(failures),
            errors=[f"{count} × {reason}" for reason, count in Counter(failures).most_common(_MAX_ERRORS)],
            seconds=seconds,
            ttft_s=percentiles(each.first_token - each.sent for each in samples),
            tpot_s=percentiles(
                (each.last_token - each.first_token) / each.later_tokens
                for each in samples
                if each.later_tokens
            ),
            e2e_s=percentiles(each.last_token - each.sent for each in samples),
            prompt_tokens=_total([each.prompt_tokens for each in samples]),
            output_tokens=output_tokens,
            cached_tokens=sum(each.cached_tokens for each in samples),
            requests_per_s=len(samples) / seconds,
            output_tokens_per_s=None if output_tokens is None else output_tokens / seconds,
        )


@dataclass(frozen=True, kw_only=True)
class ColdStart:
    load_s: float
    """From starting a process to its being ready, with the converted weights and the kernels on disk."""
    ttft_s: float
    """The TTFT of a short warm-up request, which no other figure includes."""
    first_load_s: float | None = None
    """The load time of an earlier start that had to convert weights or compile kernels, if any."""


@dataclass(frozen=True, kw_only=True)
class PhaseMetrics:
    """Totals for the prefill steps (those with any prompt token), or for the decode steps."""

    steps: int
    seconds: float
    mean_sequences: float
    """The mean batch size of a step."""
    tokens_per_s: float
    """Prompt tokens that were computed, or tokens that were generated, over the time of these steps."""
    gb_per_s: float
    gop_per_s: float
    bandwidth_share: float
    compute_share: float


@dataclass(frozen=True, kw_only=True)
class Utilization:
    read_gb_per_s: float
    int8_gop_per_s: float
    """With the bandwidth, the roofline of the same threads, measured before and after the row."""
    prefill: PhaseMetrics | None
    decode: PhaseMetrics | None


@dataclass(frozen=True, kw_only=True)
class PerfCounters:
    ipc: Ratio = UNAVAILABLE
    llc_misses_per_1k_instructions: Ratio = UNAVAILABLE
    remote_reads_per_1k_instructions: Ratio = UNAVAILABLE
    """Reads from another NUMA node's memory."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    model: dict[str, Any]
    machine: dict[str, Any]
    asked: dict[str, Any]
    """The settings that the user gave. With the workload, they identify the row."""
    workload: Workload
    effort: RunLength
    measured_at: str
    skipped: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Every setting in force, defaults included."""
    timing: Timing | None = None
    cold_start: ColdStart | None = None
    peak_rss_bytes: int | None = None
    usage: Utilization | None = None
    counters: PerfCounters = PerfCounters()

    @property
    def was_answered(self) -> bool:
        """Whether at least one request succeeded."""
        return bool(self.timing and self.timing.ttft_s)


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def format_setting(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def describe_setup(setup: Setup) -> list[str]:
    return [f"{name} {format_setting(value)}" for name, value in setup.items()]


def describe_arrivals(workload: Workload) -> str:
    if workload.batch:
        return f"batch {workload.batch}{' in lockstep' * workload.lockstep}"
    if workload.concurrency:
        return f"{workload.concurrency} client{'s' * (workload.concurrency != 1)}"
    return f"{workload.rate:g} requests/s"


def describe_case(setup: Setup, workload: Workload) -> str:
    return ", ".join([*describe_setup(setup), describe_arrivals(workload), str(workload.lengths)])


def describe_timing(result: Measurement) -> str:
    if (timing := result.timing) is None:
        return f"Skipped. {result.skipped}"
    medians = {"TTFT": timing.ttft_s, "TPOT": timing.tpot_s}
    parts = [describe_throughput(result)]
    parts += [f"{name} {format_seconds(found.p50)}" for name, found in medians.items() if found]
    return ", ".join(parts) + f", {timing.failures} of {timing.requests} failed" * bool(timing.failures)


def describe_throughput(result: Measurement) -> str:
    assert result.timing
    if result.timing.output_tokens_per_s is None:
        return f"{format_number(result.timing.requests_per_s)} requests/s"
    return f"{format_number(result.timing.output_tokens_per_s)} output tokens/s"


def varying_settings(results: Sequence[Measurement]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.asked)
    return [name for name in names if len({format_setting(result.asked.get(name)) for result in results}) > 1]
