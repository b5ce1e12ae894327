"""How closely one form of a classifier follows another."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from corewise._vision.model import Array, OnnxModel
from corewise._vision.pipeline import read_sample
from corewise._vision.pool import DynamicBatcher
from corewise._vision.settings import CnnSettings


def read_samples(model: OnnxModel, images: Sequence[Path]) -> Array:
    return np.stack([read_sample(model, image) for image in images])


def outputs_of(model: OnnxModel, settings: CnnSettings, samples: Array) -> Array:
    """Logits, [samples, classes]. A model with one output has two classes."""
    with DynamicBatcher(model, settings) as pool:
        futures = [pool.submit(sample) for sample in samples]
        outputs = np.stack([model.flat_scores(future.result()) for future in futures])
    are_probabilities = model.scoring == "none"
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs if are_probabilities else 0 * outputs, outputs])
    return np.log(outputs.clip(min=1e-30)) if are_probabilities else outputs


def agreement(exact: Array, outputs: Array) -> float:
    """The share of samples with the same likeliest class."""
    return float(np.mean((exact.argmax(axis=1) == outputs.argmax(axis=1)) & ~np.isnan(outputs).any(axis=1)))


def disturbance(exact: Array, outputs: Array) -> float:
    """Unlike agreement, this tells small errors apart on few samples. A shift of all classes is none."""
    return float(np.nan_to_num((outputs - exact).var(axis=1).mean(), nan=math.inf))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Where the share among all such samples lies, with 95% confidence."""
    spread = 1.96**2 / count
    centre, half = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(0, (centre - half) / (1 + spread)), min(1, (centre + half) / (1 + spread))
