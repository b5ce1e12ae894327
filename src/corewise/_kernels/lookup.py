"""Kernels that gather rows: the embedding lookup, and the hidden states of the tokens that need logits."""

from corewise._kernels.formats import PANEL, MatrixArrays, TableFormat
from corewise._kernels.matmul_input import WIDTH_MULTIPLE
from corewise._kernels.rows import rotate
from corewise._runtime.jit import LANES, Array, f32, lanes, loop, scratch
from corewise._runtime.memory import round_up
from corewise._runtime.thread_context import ThreadContext, kernel


@kernel
def embed(
    team: ThreadContext,
    out: Array,
    ids: Array,
    count: Array,
    table: MatrixArrays,
    channels: Array | None,
    *,
    format: TableFormat,
    width: int,
) -> None:
    """`out[token] = table[ids[token]]`, dequantized. `out` is `f32[token, padded width]`.

    With `channels`, the table's channel scales as `pack_input` takes them, the rotation and scaling are
    undone.
    """
    row = scratch(f32, round_up(width, WIDTH_MULTIPLE))
    for token in team.parallel_for(count[0]):
        id = ids[token]
        for column in loop(row.width):
            row[column] = format.element(table, id // PANEL, id % PANEL, column)
        if channels is not None:
            rotate(row)
        for start in loop(row.width, step=LANES):
            value = row[lanes(start)]
            out[token, lanes(start)] = value if channels is None else value * channels[lanes(start)]


@kernel
def take(team: ThreadContext, out: Array, x: Array, rows: Array, count: Array) -> None:
    """`out[i] = x[rows[i]]`"""
    for index in team.parallel_for(count[0]):
        for start in loop(x.width, step=LANES):
            out[index, lanes(start)] = x[rows[index], lanes(start)]
