"""Packs a matmul's input: norm, channel scaling, rotation and quantization, a row at a time."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from corewise._kernels.elementwise import NormSpec, normalized
from corewise._kernels.formats import GroupedFormat, WeightFormat
from corewise._kernels.formats.int8 import ByteFormat
from corewise._kernels.formats.paired import paired
from corewise._kernels.rows import byte_scale, magnitude_bits, rotate, spans
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    Array,
    Index,
    Value,
    bf16,
    concat,
    dot4,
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
    shuffle,
    split,
    target,
    to_bf16,
    u8,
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
"""The packed input is tiled along its width into slabs, each holding this much of every row."""

_SPARE_ROWS = 33
"""The matmul reads, and ignores, up to a tile of extra rows. An odd count spreads slabs over L1's sets."""


class MatmulInput(NamedTuple, Generic[A]):
    x: A
    """`f32[token, width]`"""
    norm_weight: A | None = None
    """`f32[width]`, as is the next."""
    norm_bias: A | None = None
    channels: A | None = None
    """`f32[padded width]`: a rotated format's channel scales, applied before the Hadamard rotation."""
    order: A | None = None
    """`i32[padded width]`: the input channel of each weight column, for GPTQ's act-order."""


class ColumnSlice(NamedTuple):
    """Tensor parallelism: this rank's input fills columns `[start, start + length)`.

    Zeros pad it to whole Hadamard blocks.
    """

    start: int
    length: int
    rotation_block: int
    """The Hadamard block size of the unsharded matrix."""


class PackedInput(NamedTuple, Generic[A]):
    """The input as the microkernels read it. No two rows share a cache line, so threads pack them apart."""

    values: A
    """`[slab, row, SLAB_BYTES]` of the format's input type."""
    scales: A
    """`f32[row, 0]`: the per-token scale. This and the next are for rotated formats."""
    totals: A
    """`i32[row, 0]`: the sum of a row's int8 values, for the zero-point correction."""
    group_totals: A
    """`i32[slab, row, subgroup]`: its `group_total`; in a grouped format, its sum times `-zero_point()`."""
    group_scales: A
    """`f32[slab, row, group]`: the per-group scale. This and the next are for grouped formats."""
    group_sums: A
    """`f32[slab, row, subgroup]`: the sum of its dequantized values, which the weights' offset multiplies."""
    paired_values: A
    """`values` again, as `PairedGroups` arranges them where it applies. The next is its `group_totals`."""
    paired_totals: A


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
        "paired_values": ArraySpec(i8, (slabs, rows, SLAB_BYTES)),
        "paired_totals": ArraySpec(i32, (slabs, rows, 2 * LANES)),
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
    """Packs `rows` rows, where `source_of(row).x` is one row. Returns the first one's index in `out`.

    Every thread packs its own copy of a single row. That takes no longer than waiting for one thread to do
    it, and saves a barrier.
    """
    with when(rows.equals(1)):
        _store(out, team.index, _transformed(source_of(0), width, norm_spec, column_slice), format)
    with when(rows > 1):
        for row in team.parallel_for(rows):
            _store(out, row, _transformed(source_of(row), width, norm_spec, column_slice), format)
        team.barrier()
    return select(rows > 1, 0, team.index)


def _transformed(
    source: MatmulInput[Array], width: int, norm_spec: NormSpec, column_slice: ColumnSlice | None
) -> Array:
    """One row after the norm, channel scales, rotation and reordering, as `f32[padded width]`."""
    if column_slice and column_slice.length < width:
        source = source._replace(x=_zero_padded(source.x, width, column_slice))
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


def _zero_padded(x: Array, width: int, column_slice: ColumnSlice) -> Array:
    row = scratch(f32, round_up(width, LANES))
    for start in loop(row.width, step=LANES):
        row[lanes(start)] = 0.0
    for first, count in spans(column_slice.length):
        row[lanes(column_slice.start + first, count)] = x[lanes(first, count)]
    return row


def _store(out: PackedInput[Array], out_row: Value, row: Array, format: WeightFormat) -> None:
    if isinstance(format, GroupedFormat):
        return _quantize_groups(out, out_row, row, format)
    if isinstance(format, ByteFormat):
        return _quantize_row(out, out_row, row, format)
    slab = out.values.width
    for start in loop(row.width, step=LANES):
        value = row[lanes(start)]
        out.values[start // slab, out_row, lanes(start % slab)] = (
            to_bf16(value) if out.values.type == bf16 else value
        )
    return None


def _quantize_groups(out: PackedInput[Array], out_row: Value, row: Array, format: GroupedFormat) -> None:
    """Symmetric int8 with a scale per group."""
    for start in loop(row.width, step=format.group):
        slab, column, values = start // SLAB_BYTES, start % SLAB_BYTES, row[lanes(start, format.group)]
        out.group_scales[slab, out_row, column // format.group] = scale = byte_scale(magnitude_bits(values))
        codes = round_to_int(values * (1.0 / scale))
        out.values[slab, out_row, lanes(column, format.group)] = codes.to(i8)
        for subgroup, each in enumerate(map(reduce_sum, split(codes, format.group // format.subgroup))):
            if format.zero_point():
                out.group_totals[slab, out_row, column // format.subgroup + subgroup] = (
                    each * -format.zero_point()
                )
            if format.scheme.offset:
                out.group_sums[slab, out_row, column // format.subgroup + subgroup] = each.to(f32) * scale


def _quantize_row(out: PackedInput[Array], out_row: Value, row: Array, format: ByteFormat) -> None:
    """Symmetric int8 with one scale for the row."""
    absmax = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        absmax.set(maximum(magnitude_bits(row[lanes(start, WIDTH_MULTIPLE)]), absmax))
    scale = byte_scale(absmax.get())
    inverse = 1.0 / scale
    sums = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        slab, column = start // SLAB_BYTES, start % SLAB_BYTES
        codes = round_to_int(row[lanes(start, WIDTH_MULTIPLE)] * inverse)
        out.values[slab, out_row, lanes(column, WIDTH_MULTIPLE)] = codes.to(i8)
        sums.set(sums + codes)
        if target().prefers_dot2:
            out.group_totals[slab, out_row, column // WIDTH_MULTIPLE] = format.group_total(codes)
    out.scales[out_row, 0], out.totals[out_row, 0] = scale, reduce_sum(sums)
    if format.for_tokens(1) is not format:
        for slab in loop(-(-row.width // SLAB_BYTES)):
            each = _group_sums(out.values[slab, out_row, :])
            out.group_totals[slab, out_row, lanes(0, each.type.lanes)] = each
    if pairs := paired(format, row.width):
        for start in loop(row.width, step=pairs.group):
            slab, column = start // SLAB_BYTES, start % SLAB_BYTES
            place = slab, out_row, lanes(column, pairs.group)
            out.paired_values[place], totals = pairs.arrange_inputs(out.values[place])
            for index, total in enumerate(totals):
                out.paired_totals[slab, out_row, column // pairs.group * len(totals) + index] = total


def _group_sums(codes: Value) -> Value:
    """The sum of each 32 of a slab's `i8` inputs."""
    ones = zeros(u8, CACHE_LINE) + 1
    sums = concat([dot4(zeros(i32), ones, line) for line in split(codes, SLAB_BYTES // CACHE_LINE)])
    while (count := sums.type.lanes) > SLAB_BYTES // WIDTH_MULTIPLE:
        sums = shuffle(sums, range(0, count, 2)) + shuffle(sums, range(1, count, 2))
    return sums
