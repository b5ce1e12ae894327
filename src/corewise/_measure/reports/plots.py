"""Axis scales and ticks for line plots. page.html draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

_MOST_TICKS = 7
_LEAST_SHORTENED = 100_000
"""Ticks from here up get an SI prefix, or they would overlap the axis title."""


class Axis(NamedTuple):
    label: str
    base: Literal[2, 10] | None = None
    """The base of a logarithmic axis. None is a linear axis from zero."""


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    style: Literal["line", "dots", "limit"] = "line"
    """A `limit` is a grey reference line, such as a roofline."""


class AxisScale(NamedTuple):
    """An axis from its first tick to its last."""

    ticks: list[float]
    is_log: bool

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        low, high, at = (math.log(x) if self.is_log else x for x in (self.ticks[0], self.ticks[-1], value))
        return (at - low) / (high - low)

    @property
    def labels(self) -> list[str]:
        if self.ticks[-1] >= _LEAST_SHORTENED:
            return list(map(_shortened, self.ticks))
        return [f"{tick:,.0f}" if tick >= 1000 else f"{tick:g}" for tick in self.ticks]


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""

    @cached_property
    def drawn(self) -> list[Series]:
        """The series without the points that these axes cannot show (NaN, or zero on a log axis)."""
        kept = (
            each._replace(points=[(x, y) for x, y in each.points if _fits(x, self.x) and _fits(y, self.y)])
            for each in self.series
        )
        return [each for each in kept if each.points]

    @cached_property
    def scales(self) -> tuple[AxisScale, AxisScale]:
        xs, ys = zip(*(point for each in self.drawn for point in each.points), strict=True)
        return _scale(self.x, xs), _scale(self.y, ys)


def _shortened(tick: float) -> str:
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if tick >= size:
            return f"{tick / size:.3g}{prefix}"
    return f"{tick:g}"


def _fits(value: float, axis: Axis) -> bool:
    return math.isfinite(value) and (value > 0 if axis.base else value >= 0)


def _scale(axis: Axis, values: Sequence[float]) -> AxisScale:
    if axis.base is None:
        return AxisScale(_linear_ticks(max(values) or 1), is_log=False)
    if axis.base == 10 and len(ticks := _round_numbers_around(min(values), max(values))) <= _MOST_TICKS:
        return AxisScale(ticks, is_log=True)
    low, high = (round(math.log(end(values), axis.base), 9) for end in (min, max))
    first = math.floor(low)
    powers = max(1, math.ceil(high) - first)
    stride = math.ceil(powers / _MOST_TICKS)
    return AxisScale(
        [axis.base**power for power in range(first, first + powers + stride, stride)], is_log=True
    )


def _linear_ticks(top: float) -> list[float]:
    least = top / (_MOST_TICKS - 1)
    step = next(step for step in _round_numbers_from(least) if step >= least)
    return [step * index for index in range(math.ceil(top / step) + 1)]


def _round_numbers_around(low: float, high: float) -> list[float]:
    ticks: list[float] = []
    for tick in _round_numbers_from(low):
        ticks = [tick] if tick <= low else [*ticks, tick]
        if tick >= high and len(ticks) > 1:
            break
    return ticks


def _round_numbers_from(value: float) -> Iterator[float]:
    """1, 2, 5, 10, 20 and so on, from the power of ten at or below `value`."""
    return (digit * 10.0**power for power in count(math.floor(math.log10(value))) for digit in (1, 2, 5))
