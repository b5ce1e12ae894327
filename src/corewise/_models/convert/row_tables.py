"""Converts a `RowTable` a block of rows at a time, so that it is never in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels import BLOCK_ROWS
from corewise._kernels.formats import PANEL
from corewise._models.convert.packing import pack_matrix, read_rows
from corewise._models.graph import Matrix, PackedStack, PackedWeights
from corewise._models.graph.ops import LinearWeights
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Read
from corewise._runtime.memory import allocate, round_up
from corewise._runtime.team import Team

BLOCK_WEIGHTS = 1 << 24
"""About how many weights are converted at a time."""


def convert_rows(table: RowTable, read: Read, out: PackedWeights, team: Team) -> Iterator[int]:
    """Yields the number of weights in each block once it is stored."""
    (packed,), done = out.pieces((table,)), 0
    channels = None if packed.channels is None else np.empty_like(packed.channels)
    for block in _blocks(table):
        rows, width = block.padded_shape
        arrays = allocate(packed.format.layout(rows // PANEL, width))
        panels = PackedStack((block,), packed.format, arrays, channels, None, None)
        pack_matrix(panels, read_rows(panels, read), read, None, team)
        records = as_records(arrays, table.record(packed.format))[: block.rows]
        out.put(out.records(table)[done:][: block.rows], records.view(np.uint8).reshape(block.rows, -1))
        done += block.rows
        yield block.rows * width
    if packed.channels is not None and channels is not None:  # with no calibration, the same for all blocks
        out.put(packed.channels, channels)


def as_records(panels: Mapping[str, NDArray[Any]], record: np.dtype[Any]) -> NDArray[Any]:
    """A format's arrays, as one record for each row."""
    records = np.zeros((len(panels["codes"]), PANEL), record)
    for name, array in panels.items():
        lane = np.dtype(f"u{array.shape[-1] * array.itemsize // PANEL}")  # one element, which copies faster
        records[name].view(lane)[..., 0] = np.moveaxis(array.view(lane), -1, 1)
    return records.ravel()


def _blocks(table: RowTable) -> Iterator[Matrix]:
    step = round_up(-(-BLOCK_WEIGHTS // table.width), BLOCK_ROWS)
    for weight, _ in table.parts:
        for start in range(0, weight.shape[0], step):
            yield Matrix((LinearWeights(weight.block(start, min(start + step, weight.shape[0]))),))
