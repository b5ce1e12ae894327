"""Kernels that gather rows: the embedding lookup, and the hidden states of the tokens that need logits."""

from corewise._kernels.formats import PANEL, MatrixArrays, TableFormat
from corewise._kernels.matmul_input import WIDTH_MULTIPLE
from corewise._kernels.rows import rotate, rotation_block, spans
from corewise._runtime.jit import LANES, Array, Value, constant, f32, i64, lanes, loop, scratch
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
    padded = round_up(width, WIDTH_MULTIPLE)
    for token in team.parallel_for(count[0]):
        place = ids[token] // PANEL, ids[token] % PANEL
        _dequantize(out.at(token), table, place, channels, format, padded, range(padded))


@kernel
def embed_rows(
    team: ThreadContext,
    out: Array,
    rows: MatrixArrays,
    count: Array,
    channels: Array | None,
    *,
    format: TableFormat,
    width: int,
    columns: range,
) -> None:
    """`out[i] = rows[i, columns]`, dequantized as by `embed`. Each row is a panel of only one lane."""
    padded = round_up(width, WIDTH_MULTIPLE)
    for index in team.parallel_for(count[0]):
        _dequantize(out.at(index), rows, (index, constant(i64, 0)), channels, format, padded, columns)


def _dequantize(
    out: Array,
    table: MatrixArrays,
    place: tuple[Value, Value],
    channels: Array | None,
    format: TableFormat,
    padded_width: int,
    columns: range,
) -> None:
    """Some `columns` of the row at `place`, which is its panel and lane."""
    block = rotation_block(padded_width)
    first = columns.start // block * block
    row = scratch(f32, round_up(columns.stop, block) - first)
    for column in loop(row.width):
        row[column] = format.element(table, *place, first + column)
    if channels is not None:
        rotate(row, block)
    for start, size in spans(len(columns)):
        value = row[lanes(columns.start - first + start, size)]
        out[lanes(start, size)] = (
            value if channels is None else value * channels[lanes(columns.start + start, size)]
        )


@kernel
def add_rows(
    team: ThreadContext,
    out: Array,
    x: Array,
    tables: tuple[Array, ...],
    rows: tuple[Array, ...],
    count: Array,
    *,
    width: int,
) -> None:
    """`out[i] = x[i] + tables[0][rows[0][i]] + ...`, all in `f32`."""
    for index in team.parallel_for(count[0]):
        sources = [table.at(own[index]) for table, own in zip(tables, rows, strict=True)]
        for start, size in spans(width):
            place = lanes(start, size)
            out[index, place] = sum((source[place] for source in sources), x[index, place])


@kernel
def take(team: ThreadContext, out: Array, x: Array, rows: Array, count: Array) -> None:
    """`out[i] = x[rows[i]]`"""
    for index in team.parallel_for(count[0]):
        for start in loop(x.width, step=LANES):
            out[index, lanes(start)] = x[rows[index], lanes(start)]
