"""One run of `corewise vision bench`: cold starts, warm rows, time by op, and then the tuning."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from corewise._errors import CorewiseError, format_bytes
from corewise._progress import progress
from corewise._runtime import detect_topology
from corewise._runtime.facts import describe_machine
from corewise._vision import winners
from corewise._vision.bench import contenders
from corewise._vision.bench.cold import CnnColdStart, cold_start
from corewise._vision.bench.forms import check_cache, prepare_variants
from corewise._vision.bench.layouts import ThreadLayout, candidate_layouts, given_layouts
from corewise._vision.bench.plan import CnnBenchJob
from corewise._vision.bench.results import CnnBenchRun, CnnMeasurement
from corewise._vision.bench.search import FINAL, HEAT, SearchSpace, search
from corewise._vision.bench.track import InterleavedTimer, TimedInterval
from corewise._vision.model import OnnxModel
from corewise._vision.profile import ConvKind, profile
from corewise._vision.settings import CnnOverrides, CnnSettings, resolve_settings

_SHARE_OF_MEMORY = 0.6
_LONGEST_LOAD_S = 15
"""Of one candidate. ONNX Runtime loads the model again for every instance."""


def run(model: OnnxModel, plan: CnnBenchJob) -> CnnBenchRun:
    plan.check_against(model)
    found = CnnBenchRun(
        model={"name": model.name, "digest": model.digest, "sample": list(model.sample.shape)},
        machine=describe_machine(),
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        goal=plan.goal,
    )
    shapes = _shapes(model, plan, found)
    if plan.goal or plan.calibration:
        check_cache()
    with TemporaryDirectory() as scratch:
        bench = _Bench(plan, prepare_variants(model, plan, found, Path(scratch)), found)
        _check_some(found.forms, found)
        bench.start_cold(shapes)
        bench.run_warm(shapes)
        bench.time_ops()
        _check_some(found.rows, found)
        if plan.goal:
            bench.tune(plan.goal, model)
    return found


def _check_some(left: Sequence[object], found: CnnBenchRun) -> None:
    if not left:
        what, reason = list(found.skipped.items())[-1]
        raise CorewiseError(f"Nothing can be measured. {what}: {reason}")


def _shapes(model: OnnxModel, plan: CnnBenchJob, found: CnnBenchRun) -> list[tuple[ThreadLayout, int]]:
    """The layouts and batches that this machine and this file allow."""
    shapes = []
    layouts = given_layouts(detect_topology(), plan.threads, plan.instances)
    for layout, batch in product(layouts, plan.batches_of(model)):
        try:
            resolve_settings(model, CnnOverrides(None, None, *layout, batch))
            shapes.append((layout, batch))
        except CorewiseError as error:
            what = f"threads {layout.threads}, instances {layout.instances}, batch {batch}"
            found.skipped[what] = str(error)
    if not shapes:
        raise CorewiseError(next(iter(found.skipped.values())))
    return shapes


class _Bench:
    def __init__(self, plan: CnnBenchJob, models: Mapping[str, OnnxModel], found: CnnBenchRun) -> None:
        """`models` has the file for each precision."""
        self._plan, self._models, self._found = plan, models, found
        self._machine, self._races = detect_topology(), 0
        self._room_bytes = int(self._machine.memory_bytes * _SHARE_OF_MEMORY)

    def start_cold(self, shapes: Sequence[tuple[ThreadLayout, int]]) -> None:
        """A form that cannot start is dropped, so an engine that crashes on it costs only that process."""
        (layout, batch), largest = shapes[0], max(batch for _, batch in shapes)
        with progress("Cold starts", len(self._found.forms)) as advance:
            for form in list(self._found.forms):
                settings = CnnSettings(form.engine, form.precision, layout.threads, 1, batch)
                try:
                    form.cold_start = cold_start(self._models[form.precision], settings, largest)
                except CorewiseError as error:
                    self._found.forms.remove(form)
                    self._found.skipped[str(form)] = str(error)
                advance(1)

    def run_warm(self, shapes: Sequence[tuple[ThreadLayout, int]]) -> None:
        wanted = [
            CnnSettings(form.engine, form.precision, *layout, batch)
            for layout, batch in shapes
            for form in self._found.forms
        ]
        with InterleavedTimer(
            lambda each: contenders.whole_batches(self._models[each.precision], each)
        ) as track:
            for entrants in self._fitting(wanted):
                title = f"Timing {len(entrants)} of {len(wanted)} rows"
                self._found.rows += self._rows("warm", track, track.race(title, entrants, self._plan.seconds))

    def time_ops(self) -> None:
        """Of each form's first row."""
        firsts = {row.settings[:2]: row.settings for row in reversed(self._found.rows)}
        with progress("Time by op", len(firsts)) as advance:
            for settings in firsts.values():
                form = self._found.form_of(settings)
                try:
                    ops = profile(self._models[form.precision], settings)
                    form.ops_s = {
                        kind: sum(op.seconds for op in ops if op.kind == kind) for kind in get_args(ConvKind)
                    }
                except CorewiseError as error:
                    self._found.skipped[f"{form}, time by op"] = str(error)
                advance(1)

    def tune(self, goal: str, model: OnnxModel) -> None:
        enter = contenders.one_at_a_time if goal == "latency" else contenders.full_queue
        with InterleavedTimer(lambda each: enter(self._models[each.precision], each)) as track:

            def race(stage: str, entrants: Sequence[CnnSettings]) -> dict[CnnSettings, list[TimedInterval]]:
                title = f"Tuning: the {stage}" + f" for {entrants[0].engine}" * (stage != FINAL)
                turns = track.race(title, entrants, self._plan.seconds * (2 if stage == FINAL else 0.5))
                self._found.trials += self._rows(stage, track, turns)
                return turns

            self._found.verdict = search(goal, list(self._fields(goal)), race)
        if verdict := self._found.verdict:
            winners.save_tuning(model, goal, self._models[verdict.winner.precision], verdict.winner)

    def _fields(self, goal: str) -> Iterator[SearchSpace]:
        """Only precisions that may win, and batches that have run."""
        rows = [row.settings for row in self._found.rows if self._found.form_of(row.settings).may_win]
        for engine in dict.fromkeys(each.engine for each in rows):
            own = [each for each in rows if each.engine == engine]
            precisions = list(dict.fromkeys(each.precision for each in own))
            batches = [1] if goal == "latency" else sorted({each.batch for each in own})
            if layouts := self._layouts(goal, engine, [self._cold(each) for each in own]):
                yield SearchSpace(engine, precisions, layouts, batches)

    def _layouts(self, goal: str, engine: str, colds: Sequence[CnnColdStart]) -> list[ThreadLayout]:
        """Those of which a heat fits in memory."""
        most = fitting = max(1, self._room_bytes // HEAT // max(1, *(cold.model_bytes for cold in colds)))
        if engine == "onnxruntime":
            most = min(fitting, max(1, int(_LONGEST_LOAD_S / max(cold.load_s for cold in colds))))
        layouts = []
        for layout in candidate_layouts(self._machine, goal, self._plan.threads, self._plan.instances, most):
            if layout.instances > fitting:
                reason = f"Memory holds a heat of {HEAT} only with up to {fitting} instances each."
                self._found.skipped[f"{engine}, tuning {layout.instances} instances"] = reason
            elif layout.threads * layout.instances <= len(self._machine.cpus):
                layouts.append(layout)
        return layouts

    def _cold(self, settings: CnnSettings) -> CnnColdStart:
        cold = self._found.form_of(settings).cold_start
        assert cold
        return cold

    def _fitting(self, wanted: Sequence[CnnSettings]) -> list[list[CnnSettings]]:
        """As few races as memory allows."""
        races: list[list[CnnSettings]] = []
        left_bytes = -1
        for settings in wanted:
            if (size := self._cold(settings).model_bytes * settings.instances) > self._machine.memory_bytes:
                needed, free = format_bytes(size), format_bytes(self._machine.memory_bytes)
                self._found.skipped[str(settings)] = f"It needs about {needed}, and {free} is free."
                continue
            if size > left_bytes:
                races.append([])
                left_bytes = self._room_bytes
            races[-1].append(settings)
            left_bytes -= size
        return races

    def _rows(
        self, stage: str, track: InterleavedTimer, turns: Mapping[CnnSettings, Sequence[TimedInterval]]
    ) -> list[CnnMeasurement]:
        self._races += 1
        self._found.skipped |= {str(settings): reason for settings, reason in track.failures.items()}
        return [CnnMeasurement.of(stage, self._races, settings, own) for settings, own in turns.items()]
