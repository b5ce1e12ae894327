"""Reads a transformers tensor from the rows of GGUF tensors. Rows are cut and moved while still packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.blocks import BLOCKS
from corewise._checkpoints.gguf.header import GgufTensorInfo
from corewise._checkpoints.tensors import QuantizedTensor

RowOrder = NDArray[np.integer[Any]]
"""For each row of the transformers tensor, the GGUF row that holds it."""

Transform = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""A function of each value."""


@dataclass(frozen=True)
class StoredRows:
    """A GGUF tensor, or one part of a fused one."""

    tensor: GgufTensorInfo
    expert_rows: range | None = None
    """For a part of a fused stack: the rows that it has of each expert's matrix."""
    scale: GgufTensorInfo | None = None
    """What the weights of NVFP4 and FP8 files are multiplied by: `[1]`, or `[experts]` for a stack."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape
        return (shape[0], len(self.expert_rows), *shape[2:]) if self.expert_rows else shape

    @property
    def kind(self) -> str:
        return self.tensor.kind

    def reshaped(self, shape: tuple[int, ...]) -> Self:
        return self if shape == self.shape else replace(self, tensor=replace(self.tensor, shape=shape))

    def split(self, lengths: Sequence[int], is_stack: bool) -> list[Self]:
        spans = [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        if is_stack:
            return [replace(self, expert_rows=rows) for rows in spans]
        return [replace(self, tensor=_cut(self.tensor, rows)) for rows in spans]

    def at(self, expert: int) -> "StoredRows":
        matrix, scale = self.tensor.at(expert), self.scale and _cut(self.scale, range(expert, expert + 1))
        return StoredRows(_cut(matrix, self.expert_rows) if self.expert_rows else matrix, scale=scale)

    def read(self, span: range) -> NDArray[Any]:
        """A run of the first axis, as `GgufTensorInfo.read` gives it."""
        if not self.expert_rows:
            return self.tensor.read(span)
        if not span:
            return self.tensor.read(span)[:, : len(self.expert_rows)]
        return np.stack([self.tensor.at(expert).read(self.expert_rows) for expert in span])

    def row_scales(self, span: range) -> NDArray[np.float32]:
        """`[..., row, 1]`, for the rows that `read` gives."""
        shape = (len(span), *self.shape[1:-1], 1)
        if not self.scale:
            return np.ones(shape, np.float32)
        is_stack = len(shape) == 3
        scales = self.scale.read(span)[:, None, None] if is_stack else self.scale.read(range(1))
        return np.broadcast_to(scales, shape)


@dataclass(frozen=True)
class GgufTensorView:
    """A transformers tensor: the rows of `parts`, concatenated and permuted. A stack's rows are axis 1."""

    parts: tuple[StoredRows, ...]
    is_stack: bool
    order: RowOrder | None
    is_transposed: bool
    transform: Transform | None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        shape[self.is_stack] *= len(self.parts)
        return tuple(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    @property
    def is_scaled(self) -> bool:
        return any(part.scale for part in self.parts)

    @property
    def kind(self) -> str:
        stored = self.parts[0].kind
        keeps_scale = stored in BLOCKS and BLOCKS[stored].has_tensor_scale
        return "F32" if self.transform or (self.is_scaled and not keeps_scale) else stored

    def read(self, rows: range) -> NDArray[Any] | QuantizedTensor:
        is_across = self.is_transposed and not self.is_stack
        stored_rows = range(self.stored_shape[0]) if is_across else rows
        data = self._gather(StoredRows.read, stored_rows)
        if block := BLOCKS.get(self.parts[0].kind):
            if self.kind in BLOCKS:
                assert not is_across or len(rows) == self.shape[0], "blocks cannot be cut along their inputs"
                scales = self._gather(StoredRows.row_scales, stored_rows) if self.is_scaled else 1
                return replace(block.decode(data, scales), is_transposed=self.is_transposed)
            data = block.decode(data).astype(np.float32)
        with np.errstate(all="ignore"):  # a value that is not finite is refused by name later
            if self.is_scaled:
                data = data.astype(np.float32) * self._gather(StoredRows.row_scales, stored_rows)
            if self.transform:
                data = self.transform(data.astype(np.float32))
        if self.is_transposed:
            return np.ascontiguousarray(
                data.T[rows.start : rows.stop] if is_across else data.swapaxes(-1, -2)
            )
        return data

    def _gather(self, read: Callable[[StoredRows, range], NDArray[Any]], rows: range) -> NDArray[Any]:
        if len(self.parts) == 1 and (self.order is None or not rows):
            return read(self.parts[0], rows)
        order = np.arange(self.stored_shape[self.is_stack]) if self.order is None else self.order
        if self.is_stack:
            return np.concatenate([read(part, rows) for part in self.parts], axis=1).take(order, axis=1)
        wanted = order[rows.start : rows.stop]
        if len(self.parts) > 1:
            whole = np.concatenate([read(part, range(part.shape[0])) for part in self.parts])
            return whole.take(wanted, axis=0)
        first, stop = int(wanted.min()), int(wanted.max()) + 1
        return read(self.parts[0], range(first, stop)).take(wanted - first, axis=0)


def _cut(tensor: GgufTensorInfo, rows: range) -> GgufTensorInfo:
    return replace(tensor, offset=tensor.at(rows.start).offset, shape=(len(rows), *tensor.shape[1:]))
