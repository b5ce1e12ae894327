"""Prepares a matmul's input: norm, channel scaling, rotation and quantization in one pass over each row."""

from typing import Generic, NamedTuple, TypeVar

from corewise._jit import (
    LANES,
    Array,
    Value,
    f32,
    fma,
    i8,
    i32,
    lanes,
    loop,
    maximum,
    nearest,
    scratch,
    sqrt,
    target,
    total,
    var,
    zeros,
)
from corewise._kernels.rows import byte_scale, load_padded, magnitude_bits, rotate, spans
from corewise._quant import WeightFormat
from corewise._runtime import Member, Spec, kernel, round_up

A = TypeVar("A")

WIDTH_MULTIPLE = 32
"""Matrices and their inputs are padded with zeros to a multiple of this width."""

SLAB_BYTES = 256
"""Inputs are stored a slab at a time for all tokens, the order in which the matmul streams through them."""

SPARE_TOKENS = 16
"""The matmul rounds its token count up to a whole tile, and so reads, and ignores, some rows too many."""


class Prepared(NamedTuple, Generic[A]):
    values: A
    """`[slab, token, SLAB_BYTES]` of the format's input type."""
    scales: A
    """`f32[token]`. This and the rest are for quantized inputs only."""
    totals: A
    """`i32[token]`: the sum of a token's bytes."""
    group_totals: A
    """`i32[slab, token, 8]`: the sum of each 32 bytes, on instruction sets that need it."""


def prepared_layout(format: WeightFormat, tokens: int, width: int) -> dict[str, Spec]:
    slab = SLAB_BYTES // format.input_type.size
    slabs, rows = -(-width // slab), tokens + SPARE_TOKENS
    return {
        "values": Spec(format.input_type, (slabs, rows, slab)),
        "scales": Spec(f32, (rows,)),
        "totals": Spec(i32, (rows,)),
        "group_totals": Spec(i32, (slabs, rows, SLAB_BYTES // WIDTH_MULTIPLE)),
    }


@kernel
def prepare(
    team: Member,
    out: Prepared[Array],
    x: Array,
    count: Array,
    gain: Array | None,
    channels: Array | None,
    *,
    width: int,
    eps: float,
) -> None:
    """`out[token] = x[token, :width]`, RMS-normalised if there is a `gain`.

    With `channels`, it is then multiplied by those, rotated, and rounded to bytes with one scale.
    """
    row = scratch(f32, round_up(width, WIDTH_MULTIPLE))
    for token in team.split(count[0]):
        source = x.at(token)
        norm = None if gain is None else _inverse_rms(source, width, eps)
        row[lanes(row.width - LANES)] = 0.0
        for start, size in spans(width):
            value = load_padded(source, start, size)
            if gain is not None and norm is not None:
                value = value * norm * load_padded(gain, start, size)
            row[lanes(start)] = value if channels is None else value * channels[lanes(start)]
        if channels is None:
            for start in loop(row.width, step=LANES):
                out.values[start // out.values.width, token, lanes(start % out.values.width)] = row[
                    lanes(start)
                ]
        else:
            rotate(row)
            _quantize(out, token, row)


def _inverse_rms(row: Array, width: int, eps: float) -> Value:
    squares = var(zeros(f32))
    for start, size in spans(width):
        value = load_padded(row, start, size)
        squares.set(fma(value, value, squares))
    return 1.0 / sqrt(total(squares) / width + eps)


def _quantize(out: Prepared[Array], token: Value, row: Array) -> None:
    peaks = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        peaks.set(maximum(magnitude_bits(row[lanes(start, WIDTH_MULTIPLE)]), peaks))
    scale = byte_scale(peaks.get())
    inverse = 1.0 / scale
    sums = var(zeros(i32, WIDTH_MULTIPLE))
    for start in loop(row.width, step=WIDTH_MULTIPLE):
        slab, place = start // SLAB_BYTES, start % SLAB_BYTES
        codes = nearest(row[lanes(start, WIDTH_MULTIPLE)] * inverse)
        out.values[slab, token, lanes(place, WIDTH_MULTIPLE)] = codes.to(i8)
        sums.set(sums + codes)
        if target().prefers_dot2:
            out.group_totals[slab, token, place // WIDTH_MULTIPLE] = total(codes)
    out.scales[token] = scale
    out.totals[token] = total(sums)
