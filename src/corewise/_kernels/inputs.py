"""Prepares a matmul's input: norm, channel scaling, rotation and quantization in one pass over each row."""

from typing import Generic, NamedTuple, TypeVar

from corewise._jit import (
    LANES,
    Array,
    Value,
    bf16,
    f32,
    fma,
    i8,
    i32,
    lanes,
    loop,
    maximum,
    nearest,
    scratch,
    select,
    sqrt,
    target,
    to_bf16,
    total,
    var,
    when,
    zeros,
)
from corewise._kernels.rows import byte_scale, load_padded, magnitude_bits, rotate, spans
from corewise._quant import WeightFormat
from corewise._runtime import Member, Spec, round_up

A = TypeVar("A")

WIDTH_MULTIPLE = 32
"""Matrices and their inputs are padded with zeros to a multiple of this width."""

SLAB_BYTES = 256
"""Inputs are stored a slab at a time for all tokens, the order in which the matmul streams through them."""

_SPARE_ROWS = 33
"""The matmul reads, and ignores, up to a tile of rows too many. An odd count spreads slabs over L1's sets."""


class Source(NamedTuple, Generic[A]):
    x: A
    """`f32[token, width]`"""
    gain: A | None
    """If there is one, rows are RMS-normalised and multiplied by it."""
    channels: A | None
    """For a quantized format. Rows are multiplied by these, rotated, and rounded to bytes with one scale."""


class Prepared(NamedTuple, Generic[A]):
    """Each row's entry in each array has cache lines of its own."""

    values: A
    """`[slab, row, SLAB_BYTES]` of the format's input type."""
    scales: A
    """`f32[row, 0]`. This and the rest are for quantized inputs only."""
    totals: A
    """`i32[row, 0]`: the sum of a row's bytes."""
    group_totals: A
    """`i32[slab, row, group]`: the sum of each 32 bytes, on instruction sets that need it."""


def prepared_layout(format: WeightFormat, width: int, *, tokens: int, threads: int) -> dict[str, Spec]:
    slab = SLAB_BYTES // format.input_type.size
    slabs = -(-width // slab)
    rows = round_up(max(tokens, threads), 512) + _SPARE_ROWS  # rounded, so that most sizes share a kernel
    return {
        "values": Spec(format.input_type, (slabs, rows, slab)),
        "scales": Spec(f32, (rows, LANES)),
        "totals": Spec(i32, (rows, LANES)),
        "group_totals": Spec(i32, (slabs, rows, LANES)),
    }


def prepare(
    team: Member, out: Prepared[Array], source: Source[Array], tokens: Value, width: int, eps: float
) -> Value:
    """Returns the row of `out` that holds the first token.

    A lone token is prepared by every thread, each in a row of its own. That takes no longer than watching
    one thread do it, and saves the barrier.
    """
    with when(tokens.equals(1)):
        _prepare_row(out, team.index, source, source.x.at(0), width, eps)
    with when(tokens > 1):
        for token in team.split(tokens):
            _prepare_row(out, token, source, source.x.at(token), width, eps)
        team.barrier()
    return select(tokens > 1, 0, team.index)


def _prepare_row(
    out: Prepared[Array], place: Value, source: Source[Array], x: Array, width: int, eps: float
) -> None:
    row = scratch(f32, round_up(width, WIDTH_MULTIPLE))
    norm = None if source.gain is None else _inverse_rms(x, width, eps)
    row[lanes(row.width - LANES)] = 0.0
    for start, size in spans(width):
        value = load_padded(x, start, size)
        if source.gain is not None and norm is not None:
            value = value * norm * load_padded(source.gain, start, size)
        row[lanes(start)] = value if source.channels is None else value * source.channels[lanes(start)]
    if source.channels is not None:
        rotate(row)
        _quantize(out, place, row)
        return
    slab = out.values.width
    for start in loop(row.width, step=LANES):
        value = row[lanes(start)]
        out.values[start // slab, place, lanes(start % slab)] = (
            to_bf16(value) if out.values.type == bf16 else value
        )


def _inverse_rms(row: Array, width: int, eps: float) -> Value:
    squares = var(zeros(f32))
    for start, size in spans(width):
        value = load_padded(row, start, size)
        squares.set(fma(value, value, squares))
    return 1.0 / sqrt(total(squares) / width + eps)


def _quantize(out: Prepared[Array], place: Value, row: Array) -> None:
    peaks = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        peaks.set(maximum(magnitude_bits(row[lanes(start, WIDTH_MULTIPLE)]), peaks))
    scale = byte_scale(peaks.get())
    inverse = 1.0 / scale
    sums = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        slab, column = start // SLAB_BYTES, start % SLAB_BYTES
        codes = nearest(row[lanes(start, WIDTH_MULTIPLE)] * inverse)
        out.values[slab, place, lanes(column, WIDTH_MULTIPLE)] = codes.to(i8)
        sums.set(sums + codes)
        if target().prefers_dot2:
            out.group_totals[slab, place, column // WIDTH_MULTIPLE] = total(codes)
    out.scales[place, 0], out.totals[place, 0] = scale, total(sums)
