"""Quantizes a model under the accuracy guard, which keeps the most sensitive layers in float."""

import json
import logging
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from corewise import __version__
from corewise import _checks as check
from corewise._cnn import onnx_files
from corewise._cnn.int8.accuracy import (
    ImageSplit,
    agreement,
    logit_error,
    outputs_of,
    smallest_passing,
    split_images,
    wilson_interval,
)
from corewise._cnn.int8.calibration import CalibratedGraph
from corewise._cnn.loading import description_metadata, open_onnx_model
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.profile import non_int8_ops, profile
from corewise._cnn.runtimes import installed_engines
from corewise._cnn.settings import CnnOverrides, resolve_settings
from corewise._errors import CorewiseError
from corewise._progress import progress

_REFERENCE = "onnxruntime"
_SENSITIVITY_IMAGES = 8
"""Calibration images on which each layer's sensitivity is measured."""

_log = logging.getLogger("corewise")


@dataclass(frozen=True)
class Int8Result:
    agreements: dict[str, float]  # by engine
    unguarded_agreement: float  # with every layer in INT8
    calibration_images: int
    held_out: list[Path]
    kinds: dict[str, str]  # each layer's `ConvKind`, by name
    float_layers: list[str]  # the most sensitive first

    @property
    def agreement(self) -> float:
        return min(self.agreements.values())


def quantize(
    model: OnnxModel,
    images: Sequence[Path],
    output: Path,
    *,
    min_agreement: float = 0.98,
    threads: int | None = None,
) -> Int8Result:
    """Writes nothing unless every engine that can run it reaches `min_agreement` on held-out images."""
    target = check.number("--min-agreement", min_agreement, 0, 1)
    _check_float(model)
    model.check_classifies()
    threads = resolve_settings(model, CnnOverrides(threads=threads)).threads
    split = split_images(model, images)
    if target < 1 and len(split.held_out) * (1 - target) < 1 - 1e-9:
        _log.warning(f"{len(split.held_out)} held-out images are too few to measure {target:.1%}. Give more.")
    calibrated = CalibratedGraph(model, split.calibration, threads)
    with TemporaryDirectory() as folder:
        outcome = _AccuracyGuard(model, calibrated, split, threads, Path(folder, "trial.onnx")).search(target)
    how = {
        "corewise": __version__,
        "calibration_images": outcome.calibration_images,
        "held_out_images": len(outcome.held_out),
        "agreement": outcome.agreement,
        "float_layers": outcome.float_layers,
    }
    proto = calibrated.to_onnx(calibrated.layers.keys() - outcome.float_layers)
    description = description_metadata(model.labels, model.preprocessor, is_multi_label=model.is_multi_label)
    onnx_files.annotate(proto, description | {"corewise.quantization": json.dumps(how)})
    onnx_files.write(proto, output)
    return outcome


def quantize_on_noise(model: OnnxModel, output: Path) -> None:
    """Writes an INT8 file for timing only: it is calibrated on noise."""
    _check_float(model)
    calibrated = CalibratedGraph(model, model.noise(1), resolve_settings(model, CnnOverrides()).threads)
    onnx_files.write(calibrated.to_onnx(calibrated.layers.keys()), output)


def quantization_report(result: Int8Result, path: Path, threads: int | None) -> dict[str, Any]:
    """The JSON of `vision quantize`. Each engine profiles the file at `path`, to find what is not INT8."""
    model, engines = open_onnx_model(path), {}
    for engine, share in result.agreements.items():
        ops = profile(model, resolve_settings(model, CnnOverrides(engine, threads=threads)))
        engines[engine] = {"agreement": share, **non_int8_ops(ops)}
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "calibration_images": result.calibration_images,
        "held_out_images": len(result.held_out),
        "agreement": result.agreement,
        "agreement_interval": wilson_interval(result.agreement, len(result.held_out)),
        "unguarded_agreement": result.unguarded_agreement,
        "float_layers": [{"name": name, "kind": result.kinds[name]} for name in result.float_layers],
        "engines": engines,
    }


def _check_float(model: OnnxModel) -> None:
    if model.is_quantized:
        raise CorewiseError(f"{model.name} is quantized already. Name the float model.")


class _AccuracyGuard:
    """Searches for the fewest float layers that reach an agreement. Each trial is written to `path`."""

    def __init__(
        self, model: OnnxModel, calibrated: CalibratedGraph, split: ImageSplit, threads: int, path: Path
    ) -> None:
        self._model, self._calibrated, self._split, self._threads = model, calibrated, split, threads
        self._trial = replace(model, path=path, is_quantized=True)
        self._names, self._engines = calibrated.layers.keys(), installed_engines()
        with progress("Running the held-out images in FP32", 1):
            self._exact = self._run(model, split.held_out)

    def search(self, target: float) -> Int8Result:
        ranked: list[str] = []
        found = {0: self._score(ranked, target)}

        def passes(count: int) -> bool:
            found[count] = self._score(ranked[:count], target)
            return min(found[count].values()) >= target

        count: int | None = 0
        if (unguarded := min(found[0].values())) < target:
            ranked = self._by_sensitivity()
            count = smallest_passing(passes, len(ranked) - 1)
        if count is None:
            best = max(found, key=lambda count: min(found[count].values()))
            raise CorewiseError(
                f"INT8 does not reach an agreement of {target:.1%}. The best was "
                f"{min(found[best].values()):.1%}, with {best} of {len(ranked)} layers in float. "
                "Lower --min-agreement, or give more images."
            )
        kinds: dict[str, str] = {name: layer.kind for name, layer in self._calibrated.layers.items()}
        calibration, _, held_out = self._split
        return Int8Result(found[count], unguarded, len(calibration), held_out, kinds, ranked[:count])

    def _score(self, float_layers: list[str], target: float) -> dict[str, float]:
        """Top-1 agreement by engine. It stops at the first engine that misses `target`."""
        self._write(self._names - float_layers)
        scores: dict[str, float] = {}
        title = f"Scoring INT8 with {len(float_layers)} layers in float"
        with progress(title, len(self._engines)) as advance:
            for engine in tuple(self._engines):
                if (outputs := self._held_out_in(engine)) is not None:
                    scores[engine] = agreement(self._exact, outputs)
                advance(1)
                if min(scores.values()) < target:
                    break
        return scores

    def _held_out_in(self, engine: str) -> Array | None:
        """The trial's held-out logits. None if OpenVINO lacks one of its ops, which drops that engine."""
        try:
            return self._run(self._trial, self._split.held_out, engine)
        except CorewiseError as error:
            if engine == _REFERENCE:
                raise
            _log.warning(f"The INT8 file is not checked in {engine}. {error}")
            self._engines.remove(engine)
            return None

    def _by_sensitivity(self) -> list[str]:
        """Layer names, worst first, by the logit error with that layer alone in INT8."""
        probes, errors = self._split.calibration[:_SENSITIVITY_IMAGES], {}
        exact = self._run(self._model, probes)
        with progress("Measuring each layer's sensitivity", len(self._names)) as advance:
            for name in self._names:
                self._write({name})
                errors[name] = logit_error(exact, self._run(self._trial, probes))
                advance(1)
        return sorted(errors, key=errors.__getitem__, reverse=True)

    def _write(self, int8_layers: Set[str]) -> None:
        onnx_files.write(self._calibrated.to_onnx(int8_layers), self._trial.path)
        self._trial = replace(self._trial, digest=onnx_files.read(self._trial.path)[1])

    def _run(self, model: OnnxModel, samples: Array, engine: str = _REFERENCE) -> Array:
        return outputs_of(
            model, resolve_settings(model, CnnOverrides(engine, threads=self._threads)), samples
        )
