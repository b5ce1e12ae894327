"""What `corewise vision bench` measures. Field names are the JSON's keys."""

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
    """Calibrated on noise, so its outputs are of no use."""
    agreement: float | None = None
    """Top-1 agreement with FP32, if it was measured."""
    may_win: bool
    """Whether it is accurate enough for tuning to choose."""
    cold_start: CnnColdStart | None = None
    ops_s: dict[str, float] | None = None
    """Seconds of one run, by kind of op."""

    def __str__(self) -> str:
        return f"{self.engine}, {self.precision}"


@dataclass(frozen=True, kw_only=True)
class CnnMeasurement:
    stage: str
    """`warm`, or a stage of tuning."""
    race: int
    """Rows with the same number were timed interleaved, and only those are comparable."""
    settings: CnnSettings
    latency_s: Percentiles
    """The latency of one batch."""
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
    """The state of a run, filled in stage by stage."""

    model: dict[str, Any]
    machine: dict[str, Any]
    measured_at: str
    variants: list[EngineVariant] = field(default_factory=list)
    calibration: AccuracyCheck | None = None
    rows: list[CnnMeasurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each thing that was not measured."""
    goal: str | None = None
    trials: list[CnnMeasurement] = field(default_factory=list)
    tuning: TuningResult | None = None

    def variant_of(self, settings: CnnSettings) -> EngineVariant:
        return next(each for each in self.variants if (each.engine, each.precision) == settings[:2])
