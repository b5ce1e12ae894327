"""A checkpoint's tensors under the graph's names, wherever the checkpoint keeps them.

The graph is recorded from config.json alone, and names each expert's matrices. A checkpoint may store them
so, or fuse a layer's experts into 3-D tensors.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import QuantizedTensor, QuantScheme, StoredFormat, Tensors

_EXPERT = re.compile(r"(?P<block>.+)\.experts\.(?P<index>\d+)\.(?P<part>\w+)\.weight")
_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_GATE_UP = ("experts.gate_up_proj", "input_linear")
_STACKS: dict[str, list[tuple[str, int | None]]] = {
    "gate_proj": [*((name, 0) for name in _GATE_UP), ("experts.gate_proj", None)],
    "up_proj": [*((name, 1) for name in _GATE_UP), ("experts.up_proj", None)],
    "down_proj": [("experts.down_proj", None), ("output_linear", None)],
}
"""For each of an expert's matrices, the fused tensors that may hold it, and in which half of their rows."""

_RENAMED = {".block_sparse_moe.": ".mlp.", ".router.layer.": ".router."}
"""Published names of MoE modules, and those that transformers 5 gives them."""


class Place(NamedTuple):
    """A stored tensor, or one expert's matrix in a fused one, `[expert, outputs, inputs]`."""

    name: str
    expert: int | None = None
    half: int | None = None
    """Where the gate's rows are followed by those of up: 0 for the gate, and 1 for up."""
    is_transposed: bool = False
    """Whether the fused tensor is `[expert, inputs, outputs]`."""

    def stored_shape(self, shape: tuple[int, ...], experts: int) -> tuple[int, ...]:
        """That of the stored tensor, if this part of it has `shape`."""
        if self.expert is None:
            return shape
        matrix = shape[0] * (1 if self.half is None else 2), *shape[1:]
        return experts, *matrix[:: -1 if self.is_transposed else 1]

    def oriented(self, shape: tuple[int, ...], experts: int, stored: Tensors) -> "Place":
        """Transposed, if it is of floats and only that fits its shape."""
        if self.expert is None or isinstance(stored.storage(self.name).scheme, QuantScheme):
            return self
        return self._replace(is_transposed=stored[self.name].shape != self.stored_shape(shape, experts))


def find_elsewhere(name: str, find: Callable[[str], str | None]) -> Place:
    """For a weight that is not stored under its own name. If it is nowhere, that name is the place."""
    found = (place._replace(name=stored) for place in _candidates(name) if (stored := find(place.name)))
    return next(found, Place(name))


def _candidates(name: str) -> Iterator[Place]:
    for spelling in dict.fromkeys([name, *(name.replace(*pair) for pair in _RENAMED.items())]):
        yield Place(spelling)
        if match := _EXPERT.fullmatch(spelling):
            for stack, half in _STACKS.get(_PARTS.get(match["part"], match["part"]), ()):
                for suffix in ("", ".weight"):
                    yield Place(f"{match['block']}.{stack}{suffix}", int(match["index"]), half)


class _Entry(NamedTuple):
    place: Place
    shape: tuple[int, ...]


class PlacedTensors(Tensors):
    """Of a fused tensor, it reads only one expert's bytes at a time."""

    def __init__(self, stored: Tensors, places: Mapping[str, tuple[Place, tuple[int, ...]]]) -> None:
        """`places` has each name's place and shape, which the caller has checked against `stored`."""
        self._stored, self._places = stored, {name: _Entry(*entry) for name, entry in places.items()}
        super().__init__(stored.model, self._places)
        self._thread = threading.local()

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        place, shape = self._places[name]
        if place.expert is None:
            return self._stored.read(place.name, rows)
        # Up is read right after its gate, so each thread keeps the other half of its last read until then.
        kept, matrix = vars(self._thread).pop("up", (None, None))
        if kept != place:
            matrix = self._stored.read(place.name, slice(place.expert, place.expert + 1))[0]
            if place.is_transposed:
                assert not isinstance(matrix, QuantizedTensor)
                matrix = np.ascontiguousarray(matrix.T)
            if place.half == 0:
                self._thread.up = place._replace(half=1), matrix
        first = shape[0] if place.half else 0
        values: NDArray[Any] | QuantizedTensor = matrix[first : first + shape[0]][rows]
        return values

    def storage(self, name: str) -> StoredFormat:
        return self._stored.storage(self._places[name].place.name)
