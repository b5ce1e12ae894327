"""The engines and precisions that a model can be measured in, and how well the lower ones agree with FP32."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from corewise._cache import unwritable_cache, vision_folder
from corewise._errors import CorewiseError
from corewise._progress import progress
from corewise._vision import int8, onnx_files
from corewise._vision.bench.plan import CnnBenchJob
from corewise._vision.bench.results import AccuracyCheck, CnnBenchRun, EngineVariant
from corewise._vision.images import find_images
from corewise._vision.int8.halves import split_images
from corewise._vision.model import OnnxModel
from corewise._vision.runtimes import ENGINES, installed_engines
from corewise._vision.settings import PRECISIONS, CnnOverrides, precisions, resolve_settings
from corewise._vision.winners import int8_path

_NO_BF16 = {
    "onnxruntime": "It has no BF16 convolutions.",
    "openvino": "This CPU has no BF16 instructions, so it would compute in FP32.",
}


def prepare_variants(
    model: OnnxModel, plan: CnnBenchJob, found: CnnBenchRun, scratch: Path
) -> dict[str, OnnxModel]:
    """Adds the forms to `found`, and returns the model for each precision. One may lie in `scratch`."""
    found.forms = list(_possible(model, plan, found.skipped))
    models, outcome = dict.fromkeys(PRECISIONS, model), None
    images = find_images([plan.calibration]) if plan.calibration else []
    has_lower = not all(form.may_win for form in found.forms)
    if not model.is_quantized and any(form.precision == "int8" for form in found.forms):
        try:
            models["int8"], outcome = _quantized(model, images, plan.min_agreement, scratch / "int8.onnx")
        except CorewiseError as error:  # the other precisions may still do
            found.skipped["int8"] = str(error)
            found.forms = [form for form in found.forms if form.precision != "int8"]
    if images and has_lower:
        _judge(models, images, outcome, plan.min_agreement, found)
    for form in found.forms:
        form.is_timing_only = form.precision == "int8" and not (images or model.is_quantized)
    return models


def check_cache() -> None:
    """Before minutes are spent on what it is to keep."""
    try:
        vision_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=vision_folder()).close()
    except OSError as error:
        raise unwritable_cache(vision_folder(), error) from None


def _possible(model: OnnxModel, plan: CnnBenchJob, skipped: dict[str, str]) -> Iterator[EngineVariant]:
    """The file's own precision needs no proof of its accuracy."""
    own = "int8" if model.is_quantized else "fp32"
    offered = plan.precisions or (["int8"] if model.is_quantized else PRECISIONS)
    for engine, precision in product(plan.engines or ENGINES, sorted(offered, key=PRECISIONS.index)):
        form = EngineVariant(engine=engine, precision=precision, may_win=precision == own)
        if engine not in installed_engines():
            skipped[engine] = "It is not installed."
        elif precision == "int8" or precision in precisions(model, engine):
            yield form
        else:
            skipped[str(form)] = f"{model.name} is quantized." if model.is_quantized else _NO_BF16[engine]


def _quantized(
    model: OnnxModel, images: Sequence[Path], min_agreement: float, path: Path
) -> tuple[OnnxModel, int8.Int8Result | None]:
    """With no images it is calibrated on noise, and stays at `path`."""
    if not images:
        int8.quantize_on_noise(model, path)
        return replace(model, path=path, digest=onnx_files.read(path)[1], is_quantized=True), None
    outcome = int8.quantize(model, images, path, min_agreement=min_agreement)
    proto, digest = onnx_files.read(path)
    onnx_files.write(proto, cached := int8_path(digest))  # so an earlier winner's file stays as it is
    return replace(model, path=cached, digest=digest, is_quantized=True), outcome


def _judge(
    models: Mapping[str, OnnxModel],
    images: Sequence[Path],
    outcome: int8.Int8Result | None,
    min_agreement: float,
    found: CnnBenchRun,
) -> None:
    """Quantization has scored its file in each engine. BF16 is scored on the same images."""
    models["fp32"].check_classifies()
    held_out = outcome.held_out if outcome else split_images(models["fp32"], images).held_out_files
    found.calibration = AccuracyCheck(
        min_agreement=min_agreement,
        held_out=len(held_out),
        int8_path=str(models["int8"].path) if outcome else None,
        float_layers=outcome.float_layers if outcome else (),
    )
    for form in found.forms:
        if form.precision == "int8" and outcome:
            form.agreement = outcome.agreements.get(form.engine)
        elif form.precision == "bf16":
            try:
                form.agreement = _agreement(models["bf16"], CnnOverrides(form.engine, "bf16"), held_out)
            except CorewiseError as error:
                found.skipped[f"{form}, agreement"] = str(error)
        if form.agreement is not None:
            form.may_win = form.agreement >= min_agreement


def _agreement(model: OnnxModel, wishes: CnnOverrides, images: Sequence[Path]) -> float:
    with progress(f"Scoring {wishes.precision} on {len(images):,} images", 1):
        samples = int8.read_samples(model, images)
        exact, outputs = (
            int8.outputs_of(model, resolve_settings(model, each), samples)
            for each in (CnnOverrides(), wishes)
        )
        return int8.agreement(exact, outputs)
