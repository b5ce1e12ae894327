"""Looks for the most throughput within latency targets: over loads, and over a server's settings."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from corewise._measure.bench.llm.results import Measurement
from corewise._measure.bench.llm.sweep import Sweep
from corewise._measure.bench.llm.workloads import RequestLengths, RunLength, Setup, Workload
from corewise._runtime.placement import partition_machine
from corewise._runtime.topology import detect_topology

_GAIN = 1.03
"""Doubling the clients for less than this gain in throughput counts as a stall."""
_MAX_STALLS = 2
_PRECISION = 1 / 8
"""Bisection stops once the gap is within this share of the number of clients."""
_MAX_CLIENTS = 256

_INSTANCE_COUNTS = (1, 2, 4, 8)
_OTHER_BATCH_TOKENS = (128, 2048)
_SEQUENCES_BY_DEFAULT = 64


@dataclass(frozen=True)
class SLO:
    limits_s: Mapping[str, float] = field(default_factory=dict)
    percentile: int = 95

    def is_met(self, result: Measurement) -> bool:
        """A failed request misses any SLO, and so does a latency that could not be measured."""
        if result.timing is None or result.timing.failures:
            return False
        found = ((getattr(result.timing, f"{name}_s"), limit) for name, limit in self.limits_s.items())
        return all(times and getattr(times, f"p{self.percentile}") <= limit for times, limit in found)

    def best(self, results: Iterable[Measurement]) -> Measurement | None:
        return max(filter(self.is_met, results), key=_throughput, default=None)


def search_concurrency(
    measure: Callable[[int], Measurement], slo: SLO, most: int = _MAX_CLIENTS
) -> list[Measurement]:
    """Doubles the clients until the SLO is missed or throughput stalls, and then bisects."""
    tried: dict[int, Measurement] = {}
    met, missed, stalls, peak = 0, None, 0, 0.0
    while stalls < _MAX_STALLS and met < most:
        if missed is None:
            clients = min(2 * met or 1, most)
        elif missed - met > max(1, met * _PRECISION):
            clients = (met + missed) // 2
        else:
            break
        tried[clients] = result = measure(clients)
        if not slo.is_met(result):
            missed = clients
            continue
        if missed is None:
            stalls = stalls + 1 if _throughput(result) < _GAIN * peak else 0
        met, peak = clients, max(peak, _throughput(result))
    return list(tried.values())


def measure_concurrencies(
    sweep: Sweep,
    setup: Setup,
    lengths: RequestLengths,
    effort: RunLength,
    slo: SLO,
    counts: Sequence[int] = (),
) -> list[Measurement]:
    """Measures each of `counts`, or with none, searches for the best concurrency."""

    def measure(clients: int) -> Measurement:
        return sweep.measure(setup, Workload(*lengths, concurrency=clients), effort)

    return list(map(measure, counts)) if counts else search_concurrency(measure, slo)


def tune(
    sweep: Sweep,
    setups: Sequence[Setup],
    lengths: RequestLengths,
    effort: RunLength,
    slo: SLO,
    counts: Sequence[int],
) -> list[Measurement]:
    """Tries each layout of instances and threads, and then other `max_batch_tokens` for the best."""
    layouts = (layout for setup in setups for layout in _layouts(setup))
    results = [
        each
        for layout in layouts
        for each in measure_concurrencies(sweep, layout, lengths, effort, slo, counts)
    ]
    if (best := slo.best(results)) and "max_batch_tokens" not in best.asked:
        for tokens in _OTHER_BATCH_TOKENS:
            results.append(sweep.measure(best.asked | {"max_batch_tokens": tokens}, best.workload, effort))
    return results


def recommended(best: Measurement) -> Setup:
    """The winning settings, with the batch capped at the measured concurrency so that more clients queue."""
    sequences = math.ceil((best.workload.concurrency or 1) / best.asked["instances"])
    if "max_batch_sequences" in best.asked or sequences > _SEQUENCES_BY_DEFAULT:
        return best.asked
    return best.asked | {"max_batch_sequences": sequences}


def _layouts(setup: Setup) -> list[Setup]:
    """Instances that split the cores equally. One instance also tries half, which may saturate memory."""
    machine, within = detect_topology(), {name: setup[name] for name in ("cores", "numa") if name in setup}
    if "ranks" in setup or "nodes" in setup:
        return [{"instances": 1, **setup}]
    counts = sorted({*_INSTANCE_COUNTS, len(partition_machine(machine, "auto", **within))})
    layouts: list[Setup] = []
    for count in [setup["instances"]] if "instances" in setup else counts:
        places = partition_machine(machine, count, **within)
        most = min(place.threads for place in places)
        choices = [setup["threads"]] if "threads" in setup else [most, most // 2][: 1 + (count == 1)]
        fits = not any(place.oversubscribed for place in places)
        layouts += [
            {**setup, "instances": count, "threads": threads}
            for threads in choices
            if threads and (count == 1 or "instances" in setup or (fits and threads <= most))
        ]
    return layouts


def _throughput(result: Measurement) -> float:
    assert result.timing
    return result.timing.output_tokens_per_s or result.timing.requests_per_s
