"""A rank's part of a matrix, and how it is copied out of the packed whole.

Nothing is quantized again, so the ranks together hold the very weights that one rank would. This relies on
what all layouts have in common: an array's first axis is the panel and its last holds the panel's rows in
turn, and if its size depends on the width, then its second axis runs along the inputs.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._graph.steps import Matrix
from corewise._graph.weights import PackedStack, QuantSpec
from corewise._kernels import WIDTH_MULTIPLE, ColumnSlice, rotation_block
from corewise._quant import PANEL, WeightFormat
from corewise._runtime import round_up

_PADDING = -1
_CHUNK_PANELS = 256


@dataclass(frozen=True, kw_only=True)
class MatrixShard(Matrix):
    whole: Matrix
    own_rows: tuple[range, ...]
    """Of each part."""
    inputs: range
    """Those that the rank has."""
    columns: range
    """Those that it holds: its inputs, out to where the format can be cut.

    Two ranks may then hold the same block. Each puts zeros for the other's inputs, and since rotations and
    products are linear, the sum of their results is still the whole product.
    """

    @classmethod
    def of(cls, whole: Matrix, own_rows: tuple[range, ...] | None = None) -> Self:
        rows, every = own_rows or tuple(map(range, whole.heights)), range(whole.width)
        return cls(
            whole.parts, whole.role, whole.gated, whole=whole, own_rows=rows, inputs=every, columns=every
        )

    def meeting(self, inputs: range, unit: int) -> Self:
        """Narrowed to the columns of these inputs, in multiples of `unit`."""
        columns = range(inputs.start // unit * unit, min(round_up(inputs.stop, unit), self.whole.width))
        return replace(self, inputs=inputs, columns=columns)

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def heights(self) -> list[int]:
        return list(map(len, self.own_rows))

    @property
    def column_slice(self) -> ColumnSlice | None:
        if len(self.inputs) == self.whole.width:
            return None
        block = rotation_block(self.whole.padded_shape[1])
        return ColumnSlice(self.inputs.start - self.columns.start, len(self.inputs), block)

    def only(self, parts: slice) -> Self:
        return replace(super().only(parts), whole=self.whole.only(parts), own_rows=self.own_rows[parts])


def column_unit(form: QuantSpec, width: int) -> int:
    """The fewest columns after which a matrix of this padded width can be cut."""
    if form.order:  # any column may meet any input
        return width
    step = max(WIDTH_MULTIPLE, rotation_block(width) * form.format.is_rotated)
    least, whole = _entries(form.format, WIDTH_MULTIPLE), _entries(form.format, width)

    def begins_anew(column: int) -> bool:
        before, after = _entries(form.format, column), _entries(form.format, column + WIDTH_MULTIPLE)
        return all(before[name] + least[name] == after[name] for name in least if least[name] < whole[name])

    return next(filter(begins_anew, range(step, width, step)), width)


def copy_cut(out: PackedStack, whole: PackedStack) -> None:
    """Both hold one matrix. `out` comes as zeros, which its padding stays."""
    (cut,) = out.stack
    assert isinstance(cut, MatrixShard)
    sources, first = _source_rows(cut), cut.columns.start
    skipped = _entries(out.format, first) if first else {}
    for name, array in out.arrays.items():
        source = whole.arrays[name]
        if source.shape[1] > array.shape[1]:
            source = source[:, skipped.get(name, 0) :][:, : array.shape[1]]
        _copy_rows(array, source, sources)
    for own, every in ((out.channels, whole.channels), (out.order, whole.order)):
        if own is not None and every is not None:
            own[:] = every[:, first : first + own.shape[1]]
    if out.bias is not None and whole.bias is not None:
        _copy_rows(out.bias.reshape(-1, PANEL), whole.bias.reshape(-1, PANEL), sources)


def _entries(format: WeightFormat, width: int) -> dict[str, int]:
    return {name: spec.shape[1] for name, spec in format.layout(1, width).items()}


def _source_rows(cut: MatrixShard) -> NDArray[np.int64]:
    """`[panel, lane]`: where each of the cut's rows lies in the whole."""
    sources = np.full(cut.padded_shape[0], _PADDING)
    for part, rows in enumerate(cut.own_rows):
        sources[_places(cut, part, range(len(rows)))] = _places(cut.whole, part, rows)
    return sources.reshape(-1, PANEL)


def _places(matrix: Matrix, part: int, rows: range) -> NDArray[np.int64]:
    each = np.arange(rows.start, rows.stop)
    return each + (each // PANEL + part) * PANEL if matrix.gated else each + sum(matrix.heights[:part])


def _copy_rows(out: NDArray[Any], whole: NDArray[Any], sources: NDArray[np.int64]) -> None:
    """Whole panels where the rows stay together, and otherwise lane by lane."""
    panels, lanes = np.divmod(sources, PANEL)
    is_intact = (sources == panels[:, :1] * PANEL + np.arange(PANEL)).all(axis=1) & (panels[:, 0] >= 0)
    intact = np.flatnonzero(is_intact)
    for chunk in np.split(intact, range(_CHUNK_PANELS, len(intact), _CHUNK_PANELS)):
        out[chunk] = whole[panels[chunk, 0]]
    out, whole = (array.reshape(*array.shape[:-1], PANEL, -1) for array in (out, whole))
    panel, lane = np.nonzero(~is_intact[:, None] & (sources != _PADDING))
    out[panel, ..., lane, :] = whole[panels[panel, lane], ..., lanes[panel, lane], :]
