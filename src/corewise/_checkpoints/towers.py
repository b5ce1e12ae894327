"""A vision tower's settings and tensors, in one form whichever model or file they come from."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.tensors import QuantizedTensor, Shaped, StoredFormat, Tensors
from corewise._checks import ConfigReader

_MODULES = re.compile(
    r"(model\.)?((vision_(tower|model|embedder)|visual|connector|multi_modal_projector|embed_vision"
    r"|multimodal_embedder)\.)+"
)
"""Those that hold a tower or its projector. Versions of transformers nest them differently."""


class TowerFiles(NamedTuple):
    config: ConfigReader
    """The whole model's config.json."""
    preprocessor: ConfigReader
    fingerprint: str
    tensors: Callable[[], "TowerTensors"]
    download: Callable[[], object]


class FloatTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any] | QuantizedTensor]


class TowerTensors(Tensors):
    """In floats, without the names of `_MODULES`. A scalar is a vector of one.

    A patch's convolution is a matrix, whose inputs go by row, column and channel.
    """

    def __init__(self, model: str, tensors: Mapping[str, FloatTensor]) -> None:
        self._tensors = {name: _as_matrix(tensor) for name, tensor in tensors.items()}
        entries: Mapping[str, Shaped] = self._tensors
        super().__init__(model, entries)

    @classmethod
    def within(cls, stored: Tensors) -> "TowerTensors":
        """From a whole model's."""

        def tensor(name: str) -> FloatTensor:
            stored.storage(name)  # refuses other types than weights have
            return FloatTensor(stored[name].shape, lambda: stored.read(name))

        found = (match for match in map(_MODULES.match, stored) if match)
        return cls(stored.model, {match.string[match.end() :]: tensor(match.string) for match in found})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        shape, read = self._tensors[name]
        values = read()
        floats = values.astype(np.float32) if isinstance(values, QuantizedTensor) else values
        if shape == (1,):  # a bound that was never trained is infinite
            floats = np.clip(floats.astype(np.float32), -3e38, 3e38)
        return np.ascontiguousarray(floats.reshape(shape)[rows])

    def storage(self, name: str) -> StoredFormat:
        return StoredFormat("F32")


def _as_matrix(tensor: FloatTensor) -> FloatTensor:
    """A convolution is `[output, channel, (frame,) row, column]`. A still image fills all frames alike."""
    if len(tensor.shape) < 4:
        return tensor._replace(shape=tensor.shape or (1,))
    outputs, channels, *_, rows, columns = tensor.shape

    def read() -> NDArray[Any]:
        frames = tensor.read().astype(np.float32).reshape(outputs, channels, -1, rows, columns)
        return np.asarray(frames.sum(axis=2).transpose(0, 2, 3, 1))

    return FloatTensor((outputs, math.prod((rows, columns, channels))), read)
