"""The product for few tokens. Time goes to reading weights, so each group is unpacked and used at once."""

from corewise._jit import (
    Array,
    Index,
    Value,
    buckets,
    loop,
    minimum,
    prefetch,
    target,
    var,
    zeros,
)
from corewise._kernels.operands import Operands, uses_tiles
from corewise._quant import WeightFormat

_PREFETCH_BYTES = 4096


def _heights() -> list[int]:
    """The token counts that have a streamed loop of their own, up to half the registers."""
    tallest = 8 if target().has_tiles else target().vectors // 2
    return [height for height in (1, 2, 3, 4, 6, 8, 12, 16) if height <= tallest]


def few_tokens(format: WeightFormat) -> int:
    """Up to this many tokens, streaming is the faster way."""
    if not uses_tiles(format):
        return 2 * _heights()[-1]
    # Tiles round floats in an order of their own, so for equal bits they must take every token count.
    return _heights()[-1] if format.is_rotated else 0


def streamed_product(
    operands: Operands, sums: Array, first_panel: Value, panels: Index, first_row: Value, tokens: Value
) -> None:
    """One panel at a time: a single stream reads faster than several."""
    format, heights = operands.format, _heights()
    ahead = _PREFETCH_BYTES * operands.groups // operands.weights["codes"].strides[0]
    for column in loop(panels):
        if "scales" in operands.weights:
            prefetch(operands.weights["scales"].address(first_panel + column + panels))
        for first in loop(tokens, step=heights[-1]):
            for height in buckets(minimum(tokens - first, heights[-1]), heights):
                running = [var(zeros(format.sum_type)) for _ in range(height)]
                # So few sums would wait on each other. Integers, whose order is free, restart each group.
                restarts = format.is_rotated and 4 * height <= heights[-1]
                for group, inputs in operands.each_group(first_row + first, 0, operands.groups):
                    operands.prefetch(first_panel + column, group + ahead)
                    tile = [[var(zeros(format.sum_type)) if restarts else each] for each in running]
                    vectors = format.unpack(operands.weights, first_panel + column, group)
                    format.multiply(tile, [vectors], inputs)
                    for each, (part,) in zip(running, tile, strict=True) if restarts else ():
                        each.set(each + part)
                for token, each in enumerate(running):
                    sums[first + token, column, :] = each
