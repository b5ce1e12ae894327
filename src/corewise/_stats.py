"""Percentiles of measured times, and the latency targets that they are held to."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from corewise import _checks as check
from corewise._errors import CorewiseError

_DURATION = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(us|µs|ms|s|min)", re.ASCII)
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}


@dataclass(frozen=True)
class Percentiles:
    """Includes the sample count, since with few samples the tail percentiles are just the maximum."""

    count: int
    mean: float
    p50: float
    p95: float
    p99: float


def percentiles(samples: Iterable[float]) -> Percentiles | None:
    """None if there is no sample."""
    if not (ordered := sorted(samples)):
        return None
    p50, p95, p99 = (_interpolated(ordered, rank) for rank in (50, 95, 99))
    return Percentiles(len(ordered), math.fsum(ordered) / len(ordered), p50, p95, p99)


def _interpolated(ordered: Sequence[float], rank: float) -> float:
    """Linear between the two nearest samples, as NumPy's `percentile` is."""
    below, part = divmod((len(ordered) - 1) * rank / 100, 1)
    low = ordered[int(below)]
    return low + (ordered[int(below) + 1] - low) * part if part else low


def parse_duration(name: str, text: str) -> float:
    """Seconds, from `250ms` or `1.5 s`. A bare number is refused, since both units are in common use."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or not float(match[1]):
        raise check.invalid(name, text, "a time above zero with its unit, such as 250ms, 1.5s or 2min")
    return float(match[1]) * _SECONDS[match[2]]


def parse_slo(text: str, names: Collection[str] = ("ttft", "tpot", "e2e")) -> dict[str, float]:
    """`ttft=2s,tpot=50ms` gives `{"ttft": 2.0, "tpot": 0.05}`: the limits that were named, in seconds."""
    limits: dict[str, float] = {}
    for item in text.strip().removesuffix(",").split(","):
        name, equals, time = item.partition("=")
        name = name.strip().lower()
        if not equals or name not in names:
            raise check.invalid("Each part of --slo", item, f"NAME=TIME with one of {', '.join(names)}")
        if name in limits:
            raise CorewiseError(f"--slo gives {name} twice. Keep one.")
        limits[name] = parse_duration(f"{name} in --slo", time)
    return limits


def format_seconds(seconds: float) -> str:
    """Three significant digits in the unit that suits: `850 µs`, `41.2 ms`, `1.30 s`."""
    unit = "s" if seconds >= 0.9995 else "ms" if seconds >= 0.9995e-3 else "µs"
    return f"{format_number(seconds / _SECONDS[unit])} {unit}"


def format_number(value: float) -> str:
    """Three significant digits, or every whole digit, and never an exponent: `0.0412`, `41.2`, `4,120`."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
