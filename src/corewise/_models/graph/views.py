"""A model's weights, each a tensor of the checkpoint or a view of one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import GroupFactor, QuantizedTensor, QuantScheme, StoredFormat

Values: TypeAlias = NDArray[Any] | QuantizedTensor

_BLOCK_ROWS = 256
_ROW_SCALES = "row scales"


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
    span: range | None = None
    is_transposed: bool = False
    selection: bytes | None = None
    addend: float = 0.0
    has_unit_rows: bool = False

    def at(self, index: int) -> Self:
        """One of a stack, such as an expert's matrix."""
        return replace(self, index=index)

    def block(self, start: int, stop: int) -> Self:
        """These stored rows, such as one head's. Unlike with `rows`, no others are read."""
        assert (self.index, self.span, self.is_transposed, self.selection) == (None, None, False, None)
        return replace(self, span=range(start, stop))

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
        """Each row divided by its L2 norm."""
        return replace(self, has_unit_rows=True)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (len(self.span), *self.stored_shape[1:]) if self.span else self.stored_shape
        shape = shape[self.index is not None :][:: -1 if self.is_transposed else 1]
        return shape if self.selection is None else (len(self.selection) // 4, *shape[1:])

    def storage(self, stored: StoredFormat) -> StoredFormat:
        """The format that holds this view, given the format of the stored tensor."""
        if self.span and self.is_transposed and isinstance(stored.scheme, QuantScheme):
            return StoredFormat("F16")  # its groups now run across the outputs, so it is dequantized
        if not self.addend and not self.has_unit_rows:
            return stored
        if self.addend or not isinstance(stored.scheme, QuantScheme):
            return StoredFormat("F32")
        return stored._replace(scheme=_with_row_scales(stored.scheme, self.shape[1]))

    def read(self, read: Read) -> Values:
        return read_together([self], read)[0]

    def view_of(self, values: Values) -> Values:
        """`values` are the whole tensor, its `span` of rows, or its matrix at `index`."""
        if self.is_transposed:
            values = values.swapaxes(-1, -2)
        if self.selection is not None:
            values = values[np.frombuffer(self.selection, np.int32)]
        if self.addend:
            values = values.astype(np.float32) + np.float32(self.addend)
        return _unit_rows(values) if self.has_unit_rows else values


def read_together(weights: Sequence[Weight], read: Read) -> list[Values]:
    """Views of one tensor, such as a fused gate and up, share one read of it."""

    @cache
    def stored(name: str, index: int | None, span: range | None) -> Values:
        if index is not None:
            return _only(read(name, slice(index, index + 1)))
        return read(name, slice(span.start, span.stop)) if span else read(name)

    return [weight.view_of(stored(weight.name, weight.index, weight.span)) for weight in weights]


def _only(values: Values) -> Values:
    """The one matrix of a stack, or the one row of a matrix, which as a vector is in floats."""
    is_quantized_row = isinstance(values, QuantizedTensor) and len(values.shape) == 2
    return (values.astype(np.float32) if is_quantized_row else values)[0]


def _unit_rows(values: Values) -> Values:
    """Quantized rows keep their codes and gain a scale, since a head in floats is many times larger."""
    rows, width = values.shape
    blocks = (values[start : start + _BLOCK_ROWS].astype(np.float32) for start in range(0, rows, _BLOCK_ROWS))
    lengths = np.concatenate([np.linalg.norm(block, axis=1, keepdims=True) for block in blocks]).clip(1e-12)
    if isinstance(values, QuantizedTensor):
        factors = {**values.factors, _ROW_SCALES: 1 / lengths}
        return replace(values, scheme=_with_row_scales(values.scheme, width), factors=factors)
    floats = values.astype(np.float32)
    floats /= lengths
    return floats


def _with_row_scales(scheme: QuantScheme, width: int) -> QuantScheme:
    factor = GroupFactor(_ROW_SCALES, "f32", width)
    return replace(scheme, scale=(*scheme.scale, factor), offset=scheme.offset and (*scheme.offset, factor))
