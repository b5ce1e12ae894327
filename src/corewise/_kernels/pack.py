"""Conversion's kernels: packing a matrix into a weight format, and its column statistics."""

from corewise._kernels.formats import PANEL, ErrorFeedback, LowBitFormat, MatrixArrays, WeightFormat
from corewise._kernels.rows import rotate
from corewise._runtime.jit import LANES, Array, f32, fma, lanes, loop, scratch, transpose, widen
from corewise._runtime.thread_context import ThreadContext, kernel


@kernel
def pack(
    team: ThreadContext,
    out: MatrixArrays,
    matrix: Array,
    channels: Array | None,
    feedback: ErrorFeedback | None = None,
    *,
    format: WeightFormat,
) -> None:
    """Packs `matrix[padded rows, padded width]` into `format.layout`.

    With `channels`, each row is first multiplied by those scales and rotated. Only a `LowBitFormat` uses
    `feedback`.
    """
    width = matrix.width
    rows = scratch(f32, PANEL, width + LANES)  # the odd stride spreads a column over the cache's sets
    columns = scratch(f32, width, PANEL)
    for panel in team.parallel_for(matrix.length // PANEL):
        for index in loop(PANEL):
            row = rows.at(index).first(width)
            for start in loop(width, step=LANES):
                value = widen(matrix[panel * PANEL + index, lanes(start)])
                row[lanes(start)] = value if channels is None else value * channels[lanes(start)]
            if channels is not None:
                rotate(row)
        for start in loop(width, step=LANES):
            for offset, column in enumerate(transpose([rows[i, lanes(start)] for i in range(PANEL)])):
                columns[start + offset, :] = column
        if isinstance(format, LowBitFormat):
            format.pack(out, panel, columns, feedback)
        else:
            format.pack(out, panel, columns)


@kernel
def column_energy(team: ThreadContext, out: Array, matrix: Array) -> None:
    """`out[part, column] += Σ matrix[row, column]²`, over each of `out.length` equal ranges of rows."""
    for part in team.parallel_for(out.length):
        for row in loop((part + 1) * matrix.length // out.length, start=part * matrix.length // out.length):
            for start in loop(matrix.width, step=LANES):
                value = widen(matrix[row, lanes(start)])
                out[part, lanes(start)] = fma(value, value, out[part, lanes(start)])
