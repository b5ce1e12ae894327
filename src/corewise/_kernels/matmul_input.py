"""Prepares a matmul's input: norm, channel scaling, rotation and quantization in one pass over each row."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec, normalized
from corewise._kernels.formats import GroupedFormat, WeightFormat
from corewise._kernels.rows import byte_scale, magnitude_bits, rotate, spans
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    bf16,
    f32,
    i8,
    i32,
    i64,
    lanes,
    loop,
    maximum,
    reduce_sum,
    round_to_int,
    scratch,
    select,
    split,
    target,
    to_bf16,
    var,
    when,
    zeros,
)
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.thread_context import ThreadContext

A = TypeVar("A")

WIDTH_MULTIPLE = 32
"""Matrices and their inputs are padded with zeros to a multiple of this width."""

SLAB_BYTES = 256
"""Inputs are stored a slab at a time for all tokens, the order in which the matmul streams through them."""

_SPARE_ROWS = 33
"""The matmul reads, and ignores, up to a tile of rows too many. An odd count spreads slabs over L1's sets."""


class MatmulInput(NamedTuple, Generic[A]):
    x: A
    """`f32[token, width]`"""
    norm_weight: A | None = None
    """If there is one, rows are normalised and multiplied by it."""
    norm_bias: A | None = None
    """Added after the gain."""
    channels: A | None = None
    """For a rotated format. Rows are multiplied by these, rotated, and rounded to bytes with one scale."""
    order: A | None = None
    """`i32[width]`: the input that each column of the weights meets, if they are not in order."""


class ColumnSlice(NamedTuple):
    """For some columns of a wider matrix. The source meets a stretch of them, and zeros meet the rest."""

    start: int
    length: int
    rotation_block: int
    """That of the wider matrix."""


class PackedInput(NamedTuple, Generic[A]):
    """Each row's entry in each array has cache lines of its own."""

    values: A
    """`[slab, row, SLAB_BYTES]` of the format's input type."""
    scales: A
    """`f32[row, 0]`. This and the next are for rotated formats."""
    totals: A
    """`i32[row, 0]`: the sum of a row's bytes."""
    group_totals: A
    """`i32[slab, row, part]`: the sum of a part's bytes. For a grouped format, times minus its `excess`."""
    group_scales: A
    """`f32[slab, row, group]`. This and the next are for grouped formats."""
    group_sums: A
    """`f32[slab, row, part]`: the sum of a part's bytes, times their scale."""


def packed_input_layout(
    format: WeightFormat, width: int, *, tokens: int, threads: int
) -> dict[str, ArraySpec]:
    slab = SLAB_BYTES // format.input_type.size
    slabs = -(-width // slab)
    rows = round_up(max(tokens, threads), 512) + _SPARE_ROWS  # rounded, so that most sizes share a kernel
    return {
        "values": ArraySpec(format.input_type, (slabs, rows, slab)),
        "scales": ArraySpec(f32, (rows, LANES)),
        "totals": ArraySpec(i32, (rows, LANES)),
        "group_totals": ArraySpec(i32, (slabs, rows, LANES)),
        "group_scales": ArraySpec(f32, (slabs, rows, LANES)),
        "group_sums": ArraySpec(f32, (slabs, rows, LANES)),
    }


def pack_input(
    team: ThreadContext,
    out: PackedInput[Array],
    source_of: Callable[[Index], MatmulInput[Array]],
    rows: Value,
    format: WeightFormat,
    width: int,
    norm_spec: NormSpec,
    column_slice: ColumnSlice | None = None,
) -> Value:
    """`source_of(row)` has that one row as its `x`. Returns the row of `out` that holds the first.

    A lone row is prepared by every thread, each in a row of its own. That takes no longer than watching
    one thread do it, and saves the barrier.
    """
    with when(rows.equals(1)):
        _store(out, team.index, _floats(source_of(0), width, norm_spec, column_slice), format)
    with when(rows > 1):
        for row in team.parallel_for(rows):
            _store(out, row, _floats(source_of(row), width, norm_spec, column_slice), format)
        team.barrier()
    return select(rows > 1, 0, team.index)


def _floats(
    source: MatmulInput[Array], width: int, norm_spec: NormSpec, column_slice: ColumnSlice | None
) -> Array:
    if column_slice and column_slice.length < width:
        source = source._replace(x=_among_zeros(source.x, width, column_slice))
    row = scratch(f32, round_up(width, WIDTH_MULTIPLE))
    row[lanes(row.width - LANES)] = 0.0
    for start, value in normalized(source.x, width, source.norm_weight, source.norm_bias, norm_spec):
        row[lanes(start)] = value if source.channels is None else value * source.channels[lanes(start)]
    if source.channels is not None:
        rotate(row, column_slice.rotation_block if column_slice else None)
    if source.order is None:
        return row
    ordered = scratch(f32, row.width)
    for column in loop(row.width):
        ordered[column] = row[source.order[column].to(i64)]
    return ordered


def _among_zeros(x: Array, width: int, column_slice: ColumnSlice) -> Array:
    row = scratch(f32, round_up(width, LANES))
    for start in loop(row.width, step=LANES):
        row[lanes(start)] = 0.0
    for first, count in spans(column_slice.length):
        row[lanes(column_slice.start + first, count)] = x[lanes(first, count)]
    return row


def _store(out: PackedInput[Array], place: Value, row: Array, format: WeightFormat) -> None:
    if isinstance(format, GroupedFormat):
        return _quantize_groups(out, place, row, format)
    if format.is_rotated:
        return _quantize(out, place, row)
    slab = out.values.width
    for start in loop(row.width, step=LANES):
        value = row[lanes(start)]
        out.values[start // slab, place, lanes(start % slab)] = (
            to_bf16(value) if out.values.type == bf16 else value
        )
    return None


def _quantize_groups(out: PackedInput[Array], place: Value, row: Array, format: GroupedFormat) -> None:
    for start in loop(row.width, step=format.group):
        slab, column, values = start // SLAB_BYTES, start % SLAB_BYTES, row[lanes(start, format.group)]
        out.group_scales[slab, place, column // format.group] = scale = byte_scale(magnitude_bits(values))
        codes = round_to_int(values * (1.0 / scale))
        out.values[slab, place, lanes(column, format.group)] = codes.to(i8)
        for part, each in enumerate(map(reduce_sum, split(codes, format.group // format.part))):
            if format.excess():
                out.group_totals[slab, place, column // format.part + part] = each * -format.excess()
            if format.scheme.offset:
                out.group_sums[slab, place, column // format.part + part] = each.to(f32) * scale


def _quantize(out: PackedInput[Array], place: Value, row: Array) -> None:
    peaks = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        peaks.set(maximum(magnitude_bits(row[lanes(start, WIDTH_MULTIPLE)]), peaks))
    scale = byte_scale(peaks.get())
    inverse = 1.0 / scale
    sums = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        slab, column = start // SLAB_BYTES, start % SLAB_BYTES
        codes = round_to_int(row[lanes(start, WIDTH_MULTIPLE)] * inverse)
        out.values[slab, place, lanes(column, WIDTH_MULTIPLE)] = codes.to(i8)
        sums.set(sums + codes)
        if target().prefers_dot2:
            out.group_totals[slab, place, column // WIDTH_MULTIPLE] = reduce_sum(codes)
    out.scales[place, 0], out.totals[place, 0] = scale, reduce_sum(sums)
