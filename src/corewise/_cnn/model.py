"""A CNN with its preprocessing and labels: from a picture to a sample, and from outputs to predictions."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from corewise._cnn.images import Picture
from corewise._cnn.onnx_files import PortSpec, ScoreHead, holds_scores
from corewise._cnn.preprocessing import Preprocessing, imagenet_config
from corewise._errors import CorewiseError
from corewise._images import clean

Array: TypeAlias = NDArray[Any]
ScoreActivation: TypeAlias = Literal["softmax", "sigmoid", "none"]

_DEFAULT_SIDE = 224
_MAX_BATCH_VALUES = 2**28

_log = logging.getLogger("corewise")


class Prediction(NamedTuple):
    label: str
    score: float
    index: int  # type: ignore[assignment]


class SampleSpec(NamedTuple):
    """One item of a batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class OnnxModel:
    """What is known of an ONNX file. It holds no weights: each engine loads those from `path`."""

    name: str
    path: Path
    digest: str
    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    is_quantized: bool
    heads: tuple[ScoreHead, ...]  # the first is the one that classifies
    is_multi_label: bool
    labels: tuple[str, ...] | None
    preprocessor: Mapping[str, Any] | None  # the config, if the model came with one

    @property
    def scoring(self) -> ScoreActivation:
        if self.heads and self.heads[0].are_probabilities:
            return "none"
        return "sigmoid" if self.is_multi_label else "softmax"

    @property
    def fixed_batch(self) -> int | None:
        return self.inputs[0].shape[0] if self.inputs and self.inputs[0].shape else None

    @cached_property
    def sample(self) -> SampleSpec:
        """The shape and type of one sample. Raises unless the model has one input, with a batch axis."""
        if len(self.inputs) != 1 or len(declared := self.inputs[0].shape or ()) < 2:
            raise self._only_on_arrays(f"takes {' and '.join(map(str, self.inputs)) or 'nothing'}")
        sides = list(declared[1:])
        if (axes := self._image_axes) is not None:
            crop = self.preprocessing.crop if self.preprocessor else (_DEFAULT_SIDE, _DEFAULT_SIDE)
            sides[axes] = [side or default for side, default in zip(sides[axes], crop, strict=True)]
            sides = [side or 3 for side in sides]  # Optimum leaves even the channels open
        shape = tuple(side or 0 for side in sides)
        if not 0 < math.prod(shape) * (self.fixed_batch or 1) <= _MAX_BATCH_VALUES:
            raise self._only_on_arrays(f"takes {self.inputs[0]}, which is of no usable size")
        return SampleSpec(shape, self.inputs[0].dtype)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        if self.preprocessor:
            return Preprocessing.parse(self.preprocessor, f"the preprocessing of {self.name}")
        height, width = self.sample.shape[self._image_axes or slice(0)]
        config = imagenet_config((height, width))
        if self.sample.dtype == np.uint8:
            return Preprocessing.parse(config | {"do_rescale": False, "do_normalize": False}, self.name)
        _log.warning(
            f"{self.name} does not say how to prepare images, so ImageNet's crop, mean and deviation are "
            "used. If it was trained otherwise, give it a preprocessor."
        )
        return Preprocessing.parse(config, self.name)

    @property
    def _image_axes(self) -> slice | None:
        """Where height and width lie in a sample, if it is an image."""
        match self.inputs[0].shape:
            case (_, 1 | 3, _, _):
                return slice(1, 3)
            case (_, _, _, 1 | 3):
                return slice(0, 2)
            case (_, None, height, width) if height == width:
                return slice(1, 3)
        return None

    def check_unchanged(self, digest: str) -> None:
        """Raises unless `digest`, from a later read of the file, equals the one that it was opened with."""
        if digest != self.digest:
            raise CorewiseError(f"{self.name} has changed since it was opened. Load the model again.")

    def check_fit(self) -> None:
        """Checks that a classifier's labels and preprocessing fit its graph. Other models use neither."""
        if not self.heads:
            return
        if classes := self.heads[0].classes:
            self._check_labels(classes)
        if self.preprocessor and len(self.inputs) == 1 and (axes := self._image_axes):
            self._check_preprocessing(self.sample.shape[axes])

    def _check_labels(self, classes: int) -> None:
        if not self.labels or (count := len(self.labels)) == classes:
            return
        advice = {
            1: "If the first label is for a background class, remove it.",
            -1: "If its first class is the background, add a label for that.",
        }.get(count - classes, "Give one for each.")
        if classes == 1:
            advice = "Give only the label that a high score stands for."
        raise CorewiseError(f"{self.name} has {classes:,} classes, but there are {count:,} labels. {advice}")

    def _check_preprocessing(self, taken: tuple[int, ...]) -> None:
        if taken != (made := self.preprocessing.crop):
            raise CorewiseError(
                f"{self.name} takes images of {taken[0]} x {taken[1]}, but its preprocessing makes them "
                f"{made[0]} x {made[1]}. Give it another preprocessor."
            )
        if self.sample.dtype == np.uint8 and not self.preprocessing.keeps_bytes:
            raise CorewiseError(
                f"{self.name} takes pixels as bytes, but its preprocessing scales them. "
                "Give it a preprocessor with do_rescale and do_normalize false."
            )

    def check_classifies(self) -> None:
        """Raises unless it takes samples and gives one score for each class."""
        _ = self.sample
        if not self.heads:
            raise self._not_scores(" and ".join(map(str, self.outputs)))
        if len(self.heads) > 1:
            names = ", ".join(head.name for head in self.heads)
            _log.warning(f"{self.name} has several outputs that may be scores ({names}). The first is used.")

    def prepare(self, picture: Picture, name: str = "The array") -> Array:
        """Preprocesses a picture into a sample. An array that has a sample's shape is only cast."""
        if isinstance(picture, np.ndarray):
            is_pixels = picture.dtype == np.uint8 and self.sample.dtype != np.uint8
            if picture.shape in (self.sample.shape, (1, *self.sample.shape)) and not is_pixels:
                return as_type(picture.reshape(self.sample.shape), self.sample.dtype, name)
            picture = self._as_image(picture, name)
        if (axes := self._image_axes) is None or not _holds_pixels(self.sample.dtype):
            raise CorewiseError(f"{self.name} takes arrays of {self.inputs[0]}, and not images.")
        pixels = self.preprocessing(picture, self.sample.shape[0 if axes.start else 2])
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) if axes.start else pixels, self.sample.dtype)

    def _as_image(self, array: Array, name: str) -> Image.Image:
        array = array[..., 0] if array.shape[2:] == (1,) else array
        if array.dtype == np.uint8 and array.size and (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
            return clean(Image.fromarray(array), name)
        raise CorewiseError(
            f"{name} is {array.dtype} {list(array.shape)}. {self.name} takes {self.sample.dtype} "
            f"{list(self.sample.shape)}, or an image as uint8 [height, width, 3]."
        )

    def noise(self, count: int) -> Array:
        """Seeded random samples, for timing and warm-up."""
        shape, dtype = self.sample
        values = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
        return (values if dtype.kind == "f" else (values * 32 + 64).clip(0, 127)).astype(dtype)

    def flat_scores(self, outputs: Array) -> Array:
        """One sample's output as [classes]. Its shape is checked here, since a file need not declare it."""
        if not holds_scores(outputs.shape):
            raise self._not_scores(f"{list(outputs.shape)} for an image")
        return outputs.astype(np.float64).ravel()

    def top(self, outputs: Array, k: int) -> list[Prediction]:
        """The `k` likeliest classes, or all if there are fewer, from the output of one sample."""
        values = self.flat_scores(outputs)
        if not np.isfinite(values).all():
            raise CorewiseError(
                f"{self.name} gave scores that are not finite. Check the model and its input."
            )
        self._check_labels(len(values))
        scores, best = self._scores(values), np.argsort(-values, kind="stable")[:k].tolist()
        return [Prediction(self.labels[i] if self.labels else str(i), float(scores[i]), i) for i in best]

    def _scores(self, values: Array) -> Array:
        if self.scoring == "none":
            return values
        is_sigmoid = self.scoring == "sigmoid" or len(values) == 1
        scores: Array = np.exp(
            values - (np.logaddexp(0, values) if is_sigmoid else np.logaddexp.reduce(values))
        )
        return scores

    def _not_scores(self, outputs: str) -> CorewiseError:
        return self._only_on_arrays(f"gives {outputs}, and not a score for each class")

    def _only_on_arrays(self, cause: str) -> CorewiseError:
        return CorewiseError(
            f"{self.name} {cause}. It runs only on whole arrays, by `vision run -o` or Classifier.run."
        )


def _holds_pixels(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == np.uint8


def as_type(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    """A checked cast: only floats may be rounded, and no value may be NaN or infinite."""
    if array.dtype.kind not in "biuf":
        raise CorewiseError(f"{name} holds {array.dtype}, and not plain numbers.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
    if not (np.isfinite(cast).all() if dtype.kind == "f" else np.array_equal(cast, array)):
        raise CorewiseError(f"{name} has values that are not finite, or that {dtype} cannot hold.")
    return cast
