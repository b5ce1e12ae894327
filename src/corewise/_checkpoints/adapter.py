"""What a LoRA adapter changes in its base model, whatever kind of file holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.tensors import QuantizedTensor, Tensors, consecutive

_BLOCK_ROWS = 512
_FLOAT64_BITS = 53


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[np.float32]]
    """Gives a run of the first axis, as a new array."""

    @classmethod
    def of(cls, tensors: Tensors, name: str) -> "LazyTensor":
        tensors.storage(name)  # which refuses integers
        return cls(tensors[name].shape, lambda rows: as_floats(tensors.read(name, rows)))

    def whole(self) -> NDArray[np.float32]:
        return self.read(slice(None))

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda rows: np.ascontiguousarray(self.whole().T[rows]))


@dataclass
class Adapter:
    """Its tables are keyed by the names that transformers gives the base model's tensors."""

    name: str
    files: Sequence[Path]
    deltas: dict[str, LazyTensor] = field(default_factory=dict)
    """`scale × B @ A`: `[outputs, inputs]` for any linear layer, and `[tokens, width]` for an embedding."""
    magnitudes: dict[str, LazyTensor] = field(default_factory=dict)
    """DoRA's norm for each output, to which `weight + delta` is scaled."""
    replacements: dict[str, LazyTensor] = field(default_factory=dict)
    """Whole tensors, such as those of `modules_to_save`. A delta is added to its replacement."""
    shared: set[str] = field(default_factory=set)
    """The replacements that also stand for a tensor that is tied to theirs."""
    fingerprint: str = ""
    """Text that changes whenever its files can have changed."""
    text: Path | None = None
    """Its folder, if it brings the tokenizer and the chat template that it was trained with."""


def low_rank_product(left: LazyTensor, right: LazyTensor, scale: float) -> LazyTensor:
    """`scale × left @ right`, with the same bits from any BLAS on any number of threads.

    Each row of `left` and column of `right` is rounded to about 24 bits of its largest entry. Then every
    partial sum is exact in float64, so the order of summation does not matter.
    """
    (height, rank), width = left.shape, right.shape[1]
    bits = (_FLOAT64_BITS - rank.bit_length()) // 2

    def fixed_point(values: NDArray[np.float32], axis: int) -> NDArray[np.float64]:
        step = np.ldexp(1.0, np.frexp(np.abs(values).max(axis, keepdims=True))[1] - bits)
        return np.asarray(np.rint(values / step) * step)

    def read(rows: slice) -> NDArray[np.float32]:
        out = np.empty((len(consecutive(rows, height)), width), np.float32)
        with np.errstate(all="ignore"):  # a value that is not finite is refused by name later
            factor, other = fixed_point(left.read(rows), 1), fixed_point(right.whole(), 0)
            for start in range(0, len(out), _BLOCK_ROWS):
                out[start : start + _BLOCK_ROWS] = factor[start : start + _BLOCK_ROWS] @ other * scale
        return out

    return LazyTensor((height, width), read)


def as_floats(values: NDArray[Any] | QuantizedTensor) -> NDArray[np.float32]:
    return np.ascontiguousarray(values.astype(np.float32))
