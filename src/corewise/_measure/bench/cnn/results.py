"""What a benchmark of a CNN finds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Self

from corewise._cnn.settings import CnnSettings
from corewise._measure.bench.cnn.cold_start import CnnColdStart
from corewise._measure.bench.cnn.timing import TimedInterval
from corewise._measure.bench.cnn.tuning import TuningResult
from corewise._stats import Percentiles, percentiles


@dataclass(kw_only=True)
class EngineVariant:
    """The model in one precision on one engine."""

    engine: str
    precision: str
    is_timing_only: bool = False
    """Whether it was calibrated on noise."""
    agreement: float | None = None
    """With the FP32 model's top-1, if that was measured."""
    may_win: bool
    cold_start: CnnColdStart | None = None
    ops_s: dict[str, float] | None = None
    """Of one run, by kind of op."""

    def __str__(self) -> str:
        return f"{self.engine}, {self.precision}"


@dataclass(frozen=True, kw_only=True)
class CnnMeasurement:
    stage: str
    """`warm`, or a stage of tuning."""
    race: int
    """Rows with one number took turns with each other."""
    settings: CnnSettings
    latency_s: Percentiles
    """Of a batch."""
    images_per_s: float

    @classmethod
    def of(cls, stage: str, race: int, settings: CnnSettings, intervals: Sequence[TimedInterval]) -> Self:
        latency_s = percentiles(latency for interval in intervals for latency in interval.latencies_s)
        assert latency_s
        rate = median(interval.images_per_s for interval in intervals)
        return cls(stage=stage, race=race, settings=settings, latency_s=latency_s, images_per_s=rate)

    def record(self) -> dict[str, Any]:
        return asdict(self) | {"settings": self.settings._asdict()}


@dataclass(frozen=True, kw_only=True)
class AccuracyCheck:
    min_agreement: float
    held_out: int
    """How many images agreement was scored on."""
    int8_path: str | None = None
    float_layers: Sequence[str] = ()


@dataclass(kw_only=True)
class CnnBenchRun:
    model: dict[str, Any]
    machine: dict[str, Any]
    measured_at: str
    variants: list[EngineVariant] = field(default_factory=list)
    calibration: AccuracyCheck | None = None
    rows: list[CnnMeasurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """What has no row, and why."""
    goal: str | None = None
    trials: list[CnnMeasurement] = field(default_factory=list)
    tuning: TuningResult | None = None

    def variant_of(self, settings: CnnSettings) -> EngineVariant:
        return next(each for each in self.variants if (each.engine, each.precision) == settings[:2])
