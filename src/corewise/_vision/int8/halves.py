"""Divides a user's images into those that calibrate and those that judge."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from corewise._errors import CorewiseError
from corewise._progress import progress
from corewise._vision.model import Array, OnnxModel
from corewise._vision.pipeline import read_sample

MIN_IMAGES = 4
MAX_IMAGES = 1000
_MAX_BYTES = 2**30  # of samples, which are all held in memory

_log = logging.getLogger("corewise")


class ImageSplit(NamedTuple):
    calibration: Array
    held_out: Array
    held_out_files: list[Path]


def split_images(model: OnnxModel, images: Sequence[Path]) -> ImageSplit:
    """At random, since folders are often sorted by class, but the same way each time."""
    most = max(MIN_IMAGES, min(MAX_IMAGES, _MAX_BYTES // model.noise(1).nbytes))
    chosen = random.Random(0).sample(list(images), min(len(images), most))
    if len(chosen) < len(images):
        _log.warning(
            f"Using {len(chosen):,} of the {len(images):,} images, drawn at random. That is the limit."
        )
    found = _distinct(model, chosen)
    files, samples = [file for file, _ in found], [sample for _, sample in found]
    if len(files) < MIN_IMAGES:
        raise CorewiseError(
            f"Calibration needs at least {MIN_IMAGES} different images, and found {len(files)}. "
            "Give a few hundred that are like those that the model will see."
        )
    half = len(files) // 2
    return ImageSplit(np.stack(samples[:half]), np.stack(samples[half:]), files[half:])


def _distinct(model: OnnxModel, images: Sequence[Path]) -> list[tuple[Path, Array]]:
    """A copy on each side would be judged as if it were unseen."""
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
