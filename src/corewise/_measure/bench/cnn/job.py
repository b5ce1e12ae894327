"""One run of `corewise vision bench`: cold starts, warm rows, time by op, and then the tuning."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from corewise import _checks as check
from corewise._cache import unwritable_cache, vision_folder
from corewise._cnn import int8, onnx_files
from corewise._cnn.images import find_images
from corewise._cnn.int8.accuracy import split_images
from corewise._cnn.model import OnnxModel
from corewise._cnn.profile import ConvKind, profile
from corewise._cnn.runtimes import ENGINES, installed_engines
from corewise._cnn.settings import PRECISIONS, CnnOverrides, CnnSettings, precisions, resolve_settings
from corewise._cnn.tuning_cache import GOALS, int8_path, save_tuning
from corewise._errors import CorewiseError, format_bytes
from corewise._measure.bench.cnn import timing
from corewise._measure.bench.cnn.cold_start import CnnColdStart, cold_start
from corewise._measure.bench.cnn.results import AccuracyCheck, CnnBenchRun, CnnMeasurement, EngineVariant
from corewise._measure.bench.cnn.timing import InterleavedTimer, TimedInterval
from corewise._measure.bench.cnn.tuning import (
    FINAL,
    HEAT,
    SearchSpace,
    ThreadLayout,
    candidate_layouts,
    given_layouts,
    search,
)
from corewise._progress import progress
from corewise._runtime.host import describe_machine
from corewise._runtime.topology import detect_topology

MAX_ROWS = 1000

_USUAL_BATCHES = (1, 2, 4, 8)

_SHARE_OF_MEMORY = 0.6
"""Of free memory, for the candidates that are loaded at once."""
_LONGEST_LOAD_S = 15
"""The load time allowed to one candidate. ONNX Runtime loads the model again for every instance."""
_NO_BF16 = {
    "onnxruntime": "It has no BF16 convolutions.",
    "openvino": "This CPU has no BF16 instructions, so it would compute in FP32.",
}


@dataclass(frozen=True, kw_only=True)
class CnnBenchJob:
    """The checked flags. An empty list stands for the default values."""

    engines: Sequence[str] = ()
    precisions: Sequence[str] = ()
    threads: Sequence[int] = ()
    instances: Sequence[int] = ()
    batches: Sequence[int] = ()
    seconds: float = 2.0
    calibration: Path | None = None
    min_agreement: float = 0.98
    goal: str | None = None

    def __post_init__(self) -> None:
        lists = self.engines, self.precisions, self.threads, self.instances, self.batches
        for name, values in zip(CnnOverrides._fields, lists, strict=True):
            for value in values:
                override: dict[str, Any] = {name: value}
                CnnOverrides(**override).checked()
        check.number("--seconds", self.seconds, 0, 3600, above_low=True)
        check.number("--min-agreement", self.min_agreement, 0, 1)
        if self.calibration and not os.path.isdir(self.calibration):  # noqa: PTH112 (a long name)
            raise CorewiseError(
                f"There is no folder {self.calibration}. --calibration names one that holds images."
            )
        if self.calibration and set(self.precisions) == {"fp32"}:
            raise CorewiseError("--calibration is for bf16 and int8. Add one of them, or leave it out.")
        if self.goal is not None:
            check.choice("--tune", self.goal, GOALS)
        usual = ENGINES, PRECISIONS, [1], [1], _USUAL_BATCHES
        rows = math.prod(len(given or other) for given, other in zip(lists, usual, strict=True))
        if rows > MAX_ROWS:
            raise CorewiseError(f"That is {rows:,} combinations. Measure at most {MAX_ROWS:,}.")

    def check_against(self, model: OnnxModel) -> None:
        _ = model.sample  # which raises for a model that takes no batch of like items
        if self.calibration and model.is_quantized:
            raise CorewiseError(
                f"{model.name} is quantized already. Leave out --calibration, or name the original."
            )
        has_fp32 = not self.precisions or "fp32" in self.precisions
        if self.goal and not (self.calibration or model.is_quantized or has_fp32):
            raise CorewiseError(
                "A lower precision can win only if its agreement with fp32 is measured. "
                "Add --calibration with a folder of your images."
            )

    def batches_of(self, model: OnnxModel) -> list[int]:
        """The batch sizes to measure, in ascending order."""
        if self.batches or not (fixed := model.fixed_batch):
            return sorted(self.batches or _USUAL_BATCHES)
        return [*(batch for batch in _USUAL_BATCHES if batch < fixed), fixed]


def measure(model: OnnxModel, job: CnnBenchJob) -> CnnBenchRun:
    job.check_against(model)
    run = CnnBenchRun(
        model={"name": model.name, "digest": model.digest, "sample": list(model.sample.shape)},
        machine=describe_machine(),
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        goal=job.goal,
    )
    shapes = _shapes(model, job, run)
    if job.goal or job.calibration:
        _check_cache()
    with TemporaryDirectory() as scratch:
        bench = _Bench(job, _prepare_variants(model, job, run, Path(scratch)), run)
        _require_any(run.variants, run)
        bench.time_cold_starts(shapes)
        bench.time_warm_rows(shapes)
        bench.time_ops()
        _require_any(run.rows, run)
        if job.goal:
            bench.tune(job.goal, model)
    return run


def _require_any(left: Sequence[object], run: CnnBenchRun) -> None:
    if not left:
        what, reason = list(run.skipped.items())[-1]
        raise CorewiseError(f"Nothing can be measured. {what}: {reason}")


def _shapes(model: OnnxModel, job: CnnBenchJob, run: CnnBenchRun) -> list[tuple[ThreadLayout, int]]:
    """The pairs of thread layout and batch size that this machine and model allow."""
    shapes = []
    layouts = given_layouts(detect_topology(), job.threads, job.instances)
    for layout, batch in product(layouts, job.batches_of(model)):
        try:
            resolve_settings(model, CnnOverrides(None, None, *layout, batch))
            shapes.append((layout, batch))
        except CorewiseError as error:
            what = f"threads {layout.threads}, instances {layout.instances}, batch {batch}"
            run.skipped[what] = str(error)
    if not shapes:
        raise CorewiseError(next(iter(run.skipped.values())))
    return shapes


class _Bench:
    def __init__(self, job: CnnBenchJob, models: Mapping[str, OnnxModel], run: CnnBenchRun) -> None:
        """`models` has the file for each precision."""
        self._job, self._models, self._run = job, models, run
        self._machine, self._races = detect_topology(), 0
        self._room_bytes = int(self._machine.memory_bytes * _SHARE_OF_MEMORY)

    def time_cold_starts(self, shapes: Sequence[tuple[ThreadLayout, int]]) -> None:
        """Drops a variant that cannot start, so an engine that crashes kills only the child process."""
        (layout, batch), largest = shapes[0], max(batch for _, batch in shapes)
        with progress("Cold starts", len(self._run.variants)) as advance:
            for variant in list(self._run.variants):
                settings = CnnSettings(variant.engine, variant.precision, layout.threads, 1, batch)
                try:
                    variant.cold_start = cold_start(self._models[variant.precision], settings, largest)
                except CorewiseError as error:
                    self._run.variants.remove(variant)
                    self._run.skipped[str(variant)] = str(error)
                advance(1)

    def time_warm_rows(self, shapes: Sequence[tuple[ThreadLayout, int]]) -> None:
        wanted = [
            CnnSettings(variant.engine, variant.precision, *layout, batch)
            for layout, batch in shapes
            for variant in self._run.variants
        ]
        with InterleavedTimer(lambda each: timing.whole_batches(self._models[each.precision], each)) as timer:
            for candidates in self._races_that_fit(wanted):
                title = f"Timing {len(candidates)} of {len(wanted)} rows"
                self._run.rows += self._rows("warm", timer, timer.race(title, candidates, self._job.seconds))

    def time_ops(self) -> None:
        """Profiles each variant with the settings of its first row."""
        firsts = {row.settings[:2]: row.settings for row in reversed(self._run.rows)}
        with progress("Time by op", len(firsts)) as advance:
            for settings in firsts.values():
                variant = self._run.variant_of(settings)
                try:
                    ops = profile(self._models[variant.precision], settings)
                    variant.ops_s = {
                        kind: sum(op.seconds for op in ops if op.kind == kind) for kind in get_args(ConvKind)
                    }
                except CorewiseError as error:
                    self._run.skipped[f"{variant}, time by op"] = str(error)
                advance(1)

    def tune(self, goal: str, model: OnnxModel) -> None:
        enter = timing.one_at_a_time if goal == "latency" else timing.full_queue
        with InterleavedTimer(lambda each: enter(self._models[each.precision], each)) as timer:

            def race(stage: str, candidates: Sequence[CnnSettings]) -> dict[CnnSettings, list[TimedInterval]]:
                title = f"Tuning: the {stage}" + f" for {candidates[0].engine}" * (stage != FINAL)
                intervals = timer.race(title, candidates, self._job.seconds * (2 if stage == FINAL else 0.5))
                self._run.trials += self._rows(stage, timer, intervals)
                return intervals

            self._run.tuning = search(goal, list(self._search_spaces(goal)), race)
        if tuning := self._run.tuning:
            save_tuning(model, goal, self._models[tuning.winner.precision], tuning.winner)

    def _search_spaces(self, goal: str) -> Iterator[SearchSpace]:
        """For each engine: the precisions that may win, and the batch sizes that have run."""
        rows = [row.settings for row in self._run.rows if self._run.variant_of(row.settings).may_win]
        for engine in dict.fromkeys(each.engine for each in rows):
            own = [each for each in rows if each.engine == engine]
            precisions = list(dict.fromkeys(each.precision for each in own))
            batches = [1] if goal == "latency" else sorted({each.batch for each in own})
            if layouts := self._layouts(goal, engine, [self._cold(each) for each in own]):
                yield SearchSpace(engine, precisions, layouts, batches)

    def _layouts(self, goal: str, engine: str, colds: Sequence[CnnColdStart]) -> list[ThreadLayout]:
        """The thread layouts of which `HEAT` candidates fit in memory at once."""
        most = fitting = max(1, self._room_bytes // HEAT // max(1, *(cold.model_bytes for cold in colds)))
        if engine == "onnxruntime":
            most = min(fitting, max(1, int(_LONGEST_LOAD_S / max(cold.load_s for cold in colds))))
        layouts = []
        for layout in candidate_layouts(self._machine, goal, self._job.threads, self._job.instances, most):
            if layout.instances > fitting:
                reason = f"Memory holds a heat of {HEAT} only with up to {fitting} instances each."
                self._run.skipped[f"{engine}, tuning {layout.instances} instances"] = reason
            elif layout.threads * layout.instances <= len(self._machine.cpus):
                layouts.append(layout)
        return layouts

    def _cold(self, settings: CnnSettings) -> CnnColdStart:
        cold = self._run.variant_of(settings).cold_start
        assert cold
        return cold

    def _races_that_fit(self, wanted: Sequence[CnnSettings]) -> list[list[CnnSettings]]:
        """Splits the settings into as few races as memory allows."""
        races: list[list[CnnSettings]] = []
        left_bytes = -1
        for settings in wanted:
            if (size := self._cold(settings).model_bytes * settings.instances) > self._machine.memory_bytes:
                needed, free = format_bytes(size), format_bytes(self._machine.memory_bytes)
                self._run.skipped[str(settings)] = f"It needs about {needed}, and {free} is free."
                continue
            if size > left_bytes:
                races.append([])
                left_bytes = self._room_bytes
            races[-1].append(settings)
            left_bytes -= size
        return races

    def _rows(
        self, stage: str, timer: InterleavedTimer, intervals: Mapping[CnnSettings, Sequence[TimedInterval]]
    ) -> list[CnnMeasurement]:
        self._races += 1
        self._run.skipped |= {str(settings): reason for settings, reason in timer.failures.items()}
        return [CnnMeasurement.of(stage, self._races, settings, own) for settings, own in intervals.items()]


def _prepare_variants(
    model: OnnxModel, job: CnnBenchJob, run: CnnBenchRun, scratch: Path
) -> dict[str, OnnxModel]:
    """Adds the variants to `run`, and returns the model for each precision. One may be in `scratch`."""
    run.variants = list(_supported_variants(model, job, run.skipped))
    models, quantization = dict.fromkeys(PRECISIONS, model), None
    images = find_images([job.calibration]) if job.calibration else []
    has_lower = not all(variant.may_win for variant in run.variants)
    if not model.is_quantized and any(variant.precision == "int8" for variant in run.variants):
        try:
            models["int8"], quantization = _quantized(model, images, job.min_agreement, scratch / "int8.onnx")
        except CorewiseError as error:  # the other precisions may still do
            run.skipped["int8"] = str(error)
            run.variants = [variant for variant in run.variants if variant.precision != "int8"]
    if images and has_lower:
        _score_variants(models, images, quantization, job.min_agreement, run)
    for variant in run.variants:
        variant.is_timing_only = variant.precision == "int8" and not (images or model.is_quantized)
    return models


def _check_cache() -> None:
    """Fails now if the tuning or the INT8 file could not be saved later."""
    try:
        vision_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=vision_folder()).close()
    except OSError as error:
        raise unwritable_cache(vision_folder(), error) from None


def _supported_variants(
    model: OnnxModel, job: CnnBenchJob, skipped: dict[str, str]
) -> Iterator[EngineVariant]:
    """Only the file's own precision may win without a measured agreement."""
    own = "int8" if model.is_quantized else "fp32"
    offered = job.precisions or (["int8"] if model.is_quantized else PRECISIONS)
    for engine, precision in product(job.engines or ENGINES, sorted(offered, key=PRECISIONS.index)):
        variant = EngineVariant(engine=engine, precision=precision, may_win=precision == own)
        if engine not in installed_engines():
            skipped[engine] = "It is not installed."
        elif precision == "int8" or precision in precisions(model, engine):
            yield variant
        else:
            skipped[str(variant)] = f"{model.name} is quantized." if model.is_quantized else _NO_BF16[engine]


def _quantized(
    model: OnnxModel, images: Sequence[Path], min_agreement: float, path: Path
) -> tuple[OnnxModel, int8.Int8Result | None]:
    """The INT8 model. With no images it is calibrated on noise, and stays at `path` and out of the cache."""
    if not images:
        int8.quantize_on_noise(model, path)
        return replace(model, path=path, digest=onnx_files.read(path)[1], is_quantized=True), None
    quantization = int8.quantize(model, images, path, min_agreement=min_agreement)
    proto, digest = onnx_files.read(path)
    onnx_files.write(proto, cached := int8_path(digest))  # so an earlier winner's file stays as it is
    return replace(model, path=cached, digest=digest, is_quantized=True), quantization


def _score_variants(
    models: Mapping[str, OnnxModel],
    images: Sequence[Path],
    quantization: int8.Int8Result | None,
    min_agreement: float,
    run: CnnBenchRun,
) -> None:
    """Sets each variant's top-1 agreement: INT8's from quantization, and BF16's on the same images."""
    models["fp32"].check_classifies()
    held_out = quantization.held_out if quantization else split_images(models["fp32"], images).held_out_files
    run.calibration = AccuracyCheck(
        min_agreement=min_agreement,
        held_out=len(held_out),
        int8_path=str(models["int8"].path) if quantization else None,
        float_layers=quantization.float_layers if quantization else (),
    )
    for variant in run.variants:
        if variant.precision == "int8" and quantization:
            variant.agreement = quantization.agreements.get(variant.engine)
        elif variant.precision == "bf16":
            try:
                variant.agreement = _agreement(models["bf16"], CnnOverrides(variant.engine, "bf16"), held_out)
            except CorewiseError as error:
                run.skipped[f"{variant}, agreement"] = str(error)
        if variant.agreement is not None:
            variant.may_win = variant.agreement >= min_agreement


def _agreement(model: OnnxModel, overrides: CnnOverrides, images: Sequence[Path]) -> float:
    with progress(f"Scoring {overrides.precision} on {len(images):,} images", 1):
        samples = int8.read_samples(model, images)
        exact, outputs = (
            int8.outputs_of(model, resolve_settings(model, each), samples)
            for each in (CnnOverrides(), overrides)
        )
        return int8.agreement(exact, outputs)
