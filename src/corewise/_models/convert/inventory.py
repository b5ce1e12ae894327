"""Matches the tensors that a model asks for with those that its checkpoint has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._checkpoints import Checkpoint, QuantizedTensor, StoredFormat, Tensors
from corewise._errors import CorewiseError
from corewise._models.families import FAMILIES
from corewise._models.graph import Graph

_BLOCK_ROWS = 4096


class Inventory(Tensors):
    """A checkpoint's tensors, under the names that the graph's weights use."""

    def __init__(self, stored: Tensors, stored_names: Mapping[str, str]) -> None:
        super().__init__(stored.model, {name: stored[own] for name, own in stored_names.items()})
        self._stored, self._stored_names = stored, stored_names

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        return self._stored.read(self._stored_names[name], rows)

    def storage(self, name: str) -> StoredFormat:
        return self._stored.storage(self._stored_names[name])


class ChecksummedReads:
    """Reads tensors, on any threads, and keeps a checksum of all the values whatever their order."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._digests: set[bytes] = set()

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._digests)))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        values = self._tensors.read(name, rows)
        arrays = [values.codes, *values.factors.values()] if isinstance(values, QuantizedTensor) else [values]
        digest = xxhash.xxh3_128(f"{name} {rows}".encode())
        for array in arrays:
            digest.update(array.ravel().view(np.uint8).data)
        self._digests.add(digest.digest())
        return values


def checked_tensors(checkpoint: Checkpoint, graph: Graph) -> Tensors:
    tensors, family = checkpoint.tensors(), FAMILIES[checkpoint.config.family]
    stored_names, shapes = {}, {}
    copies: dict[str, str] = {}
    for weight in graph.weights:
        found = (family.find(name, tensors) for name in (weight.name, *weight.copies))
        original, *repeats = [name for name in found if name] or [weight.name]
        stored_names[weight.name], shapes[original] = original, weight.stored_shape
        copies |= dict.fromkeys(repeats, original)
    tensors.check(shapes, ignorable=lambda name: name in copies or family.ignores(name))
    for copy, original in copies.items():
        if not _are_equal(tensors, copy, original):
            raise CorewiseError(
                f"{checkpoint.name} is inconsistent: its config ties {copy} to {original}, but they differ. "
                "Set tie_word_embeddings to false in its config.json."
            )
    return Inventory(tensors, stored_names)


def _are_equal(tensors: Tensors, first: str, second: str) -> bool:
    """A block of rows at a time, as a vocabulary can be the largest matrix by far."""

    def block(name: str, start: int) -> NDArray[np.float32]:
        return tensors.read(name, slice(start, start + _BLOCK_ROWS)).astype(np.float32)

    shape = tensors[first].shape
    return shape == tensors[second].shape and all(
        np.array_equal(block(first, start), block(second, start), equal_nan=True)
        for start in range(0, shape[0], _BLOCK_ROWS)
    )
