"""Cases and outcomes in a few words, for progress lines, legends and findings."""

from collections.abc import Sequence

from corewise._bench.cases import Setup, Workload
from corewise._bench.results import Measurement
from corewise._stats import format_number, format_seconds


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


def describe_lengths(workload: Workload) -> str:
    return f"{workload.prompt_tokens} in, {workload.output_tokens} out"


def describe_case(setup: Setup, workload: Workload) -> str:
    return ", ".join([*describe_setup(setup), describe_arrivals(workload), describe_lengths(workload)])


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
