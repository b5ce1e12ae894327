"""A model's weights, each a tensor of the checkpoint or a view of one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import Quantized

Values: TypeAlias = NDArray[Any] | Quantized


class Read(Protocol):
    def __call__(self, name: str, rows: slice = ..., /) -> Values: ...


@dataclass(frozen=True)
class Weight:
    """A matrix is `[outputs, inputs]`. Views apply in the order of the methods that make them."""

    name: str
    stored_shape: tuple[int, ...]
    copies: tuple[str, ...] = ()
    """Other names under which a checkpoint may repeat it."""
    index: int | None = None
    is_transposed: bool = False
    selection: bytes | None = None
    addend: float = 0.0
    has_unit_rows: bool = False

    def at(self, index: int) -> Self:
        """One of a stack, such as an expert's matrix."""
        return replace(self, index=index)

    def transposed(self) -> Self:
        assert self.selection is None
        return replace(self, is_transposed=not self.is_transposed)

    def rows(self, indices: Iterable[int]) -> Self:
        """These rows, or entries of a vector, in this order."""
        chosen = np.fromiter(indices, np.int32)
        if self.selection is not None:
            chosen = np.frombuffer(self.selection, np.int32)[chosen]
        return replace(self, selection=chosen.tobytes())

    def plus(self, addend: float) -> Self:
        return replace(self, addend=self.addend + addend)

    def unit_rows(self) -> Self:
        """Each row divided by its length."""
        return replace(self, has_unit_rows=True)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape[self.index is not None :][:: -1 if self.is_transposed else 1]
        return shape if self.selection is None else (len(self.selection) // 4, *shape[1:])

    @property
    def changes_values(self) -> bool:
        return bool(self.addend) or self.has_unit_rows

    def read(self, read: Read) -> Values:
        values = (
            read(self.name) if self.index is None else read(self.name, slice(self.index, self.index + 1))[0]
        )
        if self.is_transposed:
            values = values.swapaxes(-1, -2)
        if self.selection is not None:
            values = values[np.frombuffer(self.selection, np.int32)]
        if not self.changes_values:
            return values
        floats = values.astype(np.float32) + np.float32(self.addend)
        if self.has_unit_rows:
            floats /= np.maximum(np.linalg.norm(floats, axis=-1, keepdims=True), 1e-12)
        return floats
