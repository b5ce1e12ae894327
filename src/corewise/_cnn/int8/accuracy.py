"""What the accuracy guard measures with: the held-out split, top-1 agreement and logit error."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from corewise._cnn.batcher import DynamicBatcher
from corewise._cnn.classifier import read_sample
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.settings import CnnSettings
from corewise._errors import CorewiseError
from corewise._progress import progress

MIN_IMAGES = 4
MAX_IMAGES = 1000
_MAX_BYTES = 2**30  # of samples, which are all held in memory

_log = logging.getLogger("corewise")


class ImageSplit(NamedTuple):
    calibration: Array
    held_out: Array
    held_out_files: list[Path]


def split_images(model: OnnxModel, images: Sequence[Path]) -> ImageSplit:
    """Halves the images into calibration and held-out, by a seeded shuffle: folders are often sorted."""
    limit = max(MIN_IMAGES, min(MAX_IMAGES, _MAX_BYTES // model.noise(1).nbytes))
    chosen = random.Random(0).sample(list(images), min(len(images), limit))
    if len(chosen) < len(images):
        _log.warning(
            f"Using {len(chosen):,} of the {len(images):,} images, drawn at random. That is the limit."
        )
    found = _read_distinct(model, chosen)
    files, samples = [file for file, _ in found], [sample for _, sample in found]
    if len(files) < MIN_IMAGES:
        raise CorewiseError(
            f"Calibration needs at least {MIN_IMAGES} different images, and found {len(files)}. "
            "Give a few hundred that are like those that the model will see."
        )
    half = len(files) // 2
    return ImageSplit(np.stack(samples[:half]), np.stack(samples[half:]), files[half:])


def _read_distinct(model: OnnxModel, images: Sequence[Path]) -> list[tuple[Path, Array]]:
    """Reads the images, less duplicates, which would leak calibration data into the held-out half."""
    found: dict[bytes, tuple[Path, Array]] = {}
    readable = 0
    with progress("Reading the images", len(images)) as advance:
        for path in images:
            try:
                sample = read_sample(model, path)
                found.setdefault(xxhash.xxh3_128_digest(sample.tobytes()), (path, sample))
                readable += 1
            except CorewiseError as error:
                _log.warning(f"{error} It is left out.")
            advance(1)
    if readable > len(found):
        _log.warning(f"Left out {readable - len(found):,} of the images, which are copies of others.")
    return list(found.values())


def read_samples(model: OnnxModel, images: Sequence[Path]) -> Array:
    return np.stack([read_sample(model, image) for image in images])


def outputs_of(model: OnnxModel, settings: CnnSettings, samples: Array) -> Array:
    """Logits, [samples, classes]. A model with one output has two classes."""
    with DynamicBatcher(model, settings) as batcher:
        futures = [batcher.submit(sample) for sample in samples]
        outputs = np.stack([model.flat_scores(future.result()) for future in futures])
    are_probabilities = model.scoring == "none"
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs if are_probabilities else 0 * outputs, outputs])
    return np.log(outputs.clip(min=1e-30)) if are_probabilities else outputs


def agreement(exact: Array, outputs: Array) -> float:
    """Top-1 agreement: the share of samples whose likeliest class is the same."""
    return float(np.mean((exact.argmax(axis=1) == outputs.argmax(axis=1)) & ~np.isnan(outputs).any(axis=1)))


def logit_error(exact: Array, outputs: Array) -> float:
    """Mean squared error of centred logits. Unlike agreement, it ranks small errors on few samples."""
    return float(np.nan_to_num((outputs - exact).var(axis=1).mean(), nan=math.inf))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion that was measured on `count` samples."""
    spread = 1.96**2 / count
    centre, half = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(0, (centre - half) / (1 + spread)), min(1, (centre + half) / (1 + spread))


def smallest_passing(passes: Callable[[int], bool], limit: int) -> int | None:
    """The smallest count from 1 to `limit` that passes, assuming that all larger ones do. None if none does.

    A trial is a run over all held-out images, so this is an exponential search and then a bisection.
    """
    failed, count = 0, 1
    while failed < limit and not passes(count):
        failed, count = count, min(2 * count, limit)
    if failed == limit:
        return None
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if passes(middle) else (middle, count)
    return count
