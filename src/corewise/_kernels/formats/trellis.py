"""`int3`: trellis-coded quantization (TCQ), in which three bits a weight choose among sixteen levels.

The levels form four interleaved *subsets* of four *tiers*. Every weight has two bits for its tier, and a
2-bit *symbol* that names its subset. A group of 32 stores only the symbols of sixteen *data* weights. Those
of the sixteen *check* weights follow, as in a convolutional code of rate 1/2:

    check[i] = data[i] ^ data[i + 1] ^ data[i + 2]                   with zeros past the end
    weight = LEVELS[4 * tier + subset] * multiplier * row_scale      a multiplier of 1 to 8 for every 256

The Viterbi algorithm finds each group's best symbols. On Gaussian weights, as rotated ones nearly are, that
leaves a squared error of 0.026, against 0.035 for the best eight levels.

Ten bitwise instructions `_expand` a group's three lines to four lines of nibbles, where plain 3-bit codes
would take eight. Each nibble then indexes a table that fits a register.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, rows_of
from corewise._kernels.formats.int8 import ZERO_POINT, row_absmax
from corewise._kernels.formats.low_bit import GROUP, LowBitFormat, repeat_low
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
    clamp,
    dot2,
    dot2_words,
    f32,
    fma,
    gather,
    i8,
    i16,
    i32,
    loop,
    maximum,
    minimum,
    reassociation_barrier,
    reduce_sum,
    round_to_int,
    scratch,
    select,
    shuffle,
    splat,
    sqrt,
    table_lookup,
    target,
    u8,
    u16,
    u32,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec

LEVELS = (-15, -11, -8, -6, -5, -3, -2, 0, 0, 2, 3, 5, 6, 8, 11, 15)
"""Fitted to a Gaussian of `_DEVIATION`. They are small enough that a 16-bit sum holds sixteen products."""
_DEVIATION = 6.15
_CENTRE = LEVELS[-1]

_BINARY, _GRAY = (0, 1, 2, 3), (0, 1, 3, 2)
_SUBSETS = (_BINARY, _GRAY, _GRAY, _BINARY)
"""`[line][symbol]`. The lines hold the even and odd data weights, then the even and odd check weights."""
_TABLES = np.array(
    [
        [LEVELS[4 * (nibble >> (2 - low) & 3) + subsets[nibble >> low & 3]] for nibble in range(16)]
        for subsets, low in zip(_SUBSETS, (0, 2, 0, 2), strict=True)
    ],
    np.int32,
)
"""`[line, nibble]`: the level. An even line's symbols are the low two bits, an odd line's the high two."""
_LOW_BITS, _HIGH_BITS = 0x33333333, 0xCCCCCCCC

_SPAN, _MAX_MULTIPLIER = 256, 8
_MIN_SPREAD = 0.1
"""As a share of a row's absmax. Only a row of zeros has less."""


class TrellisFormat(LowBitFormat):
    name, relative_error = "int3", 0.0265

    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        return {
            "codes": ArraySpec(u8, (panels, width // GROUP, 3, CACHE_LINE)),
            "multipliers": ArraySpec(u8, (panels, -(-width // _SPAN), PANEL)),
            "scales": ArraySpec(f32, (panels, PANEL)),
        }

    def choose_scales(self, stored: MatrixArrays, panel: Value, columns: Array) -> Value:
        """The span with the widest spread gets the largest multiplier."""
        absmax = row_absmax(columns)
        spans = stored["multipliers"].item_shape[0]
        spreads, widest = scratch(f32, spans, PANEL), var(zeros(f32) + _MIN_SPREAD)
        for span in loop(spans):
            rest = columns.after(span * _SPAN)
            spreads[span, :] = spread = _spread(rest, minimum(rest.length, _SPAN), 1.0 / absmax)
            widest.set(maximum(spread, widest))
        for span in loop(spans):
            nearest = round_to_int(spreads[span, :] / widest * float(_MAX_MULTIPLIER))
            stored["multipliers"][panel, span, :] = clamp(nearest, 1, _MAX_MULTIPLIER).to(u8)
        return absmax * widest / (_MAX_MULTIPLIER * _DEVIATION)

    def round_group(
        self, stored: MatrixArrays, panel: Value, group: Value, targets: Array, levels: Array
    ) -> None:
        multiplier = _multipliers(stored, panel, group).to(f32)
        inverse, wanted = 1.0 / multiplier, scratch(f32, GROUP, PANEL)
        for column in loop(GROUP):
            wanted[column, :] = targets[column, :] * inverse
        symbols = _best_symbols(wanted)
        words = [var(zeros(u32)) for _ in _TABLES]
        for line, word in enumerate(words):
            source = symbols if line < 2 else symbols ^ (symbols >> 2) ^ (symbols >> 4)
            for place in loop(8):
                column, shift = _column(line, place), splat((4 * place).to(u32))
                nibble = _nearest_nibble(wanted[column, :], line, source >> shift)
                word.set(word | (nibble << shift))
                levels[column, :] = _level(line, nibble) * multiplier
        first, second, third, fourth = words
        *_, bare_third, bare_fourth = _expand(first, second, zeros(u32))
        for line, word in enumerate((first, second, (third ^ bare_third) | (fourth ^ bare_fourth))):
            stored["codes"][panel, group, line, :] = word.view(u8)

    def group_total(self, inputs: Value) -> Value:
        """What the two 16-bit sums of `multiply` start from, so that they end as Σ level × input."""
        halves = (shuffle(inputs, (i for i in range(GROUP) if i // 2 % 2 == half)) for half in range(2))
        low, high = (reduce_sum(half) * -_CENTRE for half in halves)
        return (low & 0xFFFF) | (high << 16)

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        lines = _expand(*(stored["codes"][panel, group, line, :].view(u32) for line in range(3)))
        # As `planes.extract`, but with 32-bit shifts, two of which `_expand` has made already.
        steps = (_unsigned(i, line >> shift & 0x0F0F0F0F) for i, line in enumerate(lines) for shift in (0, 4))
        if target().prefers_dot2:
            yield from steps
            as_words = (PANEL if byte % 2 else byte // 4 for byte in range(CACHE_LINE))
            yield shuffle(_multipliers(stored, panel, group), as_words, zeros(u8))
            return
        multipliers = _multipliers(stored, panel, group).to(i32)
        offset = repeat_low(ZERO_POINT * (not self.is_signed()) - _CENTRE * multipliers, u8)
        for step in steps:  # no product passes 255, so one 16-bit multiply serves two bytes
            levels = (step.view(u16) * repeat_low(multipliers, u16)).view(u8) + offset
            yield levels.view(i8 if self.is_signed() else u8)

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        if not target().prefers_dot2:
            return super().multiply(sums, panels, inputs)
        # The same integer, from 16-bit sums that may wrap around on the way but end within range.
        partial = [[inputs.statistic("totals", token).view(i16)] * len(panels) for token in range(len(sums))]
        for step in range(self.steps):
            levels = [next(panel) for panel in panels]
            for token, row in enumerate(partial):
                x = inputs.word(token, step).view(i8)
                row[:] = [
                    reassociation_barrier(each + dot2(w, x)) for each, w in zip(row, levels, strict=True)
                ]
        for column, panel in enumerate(panels):
            multipliers = next(panel).view(i16)
            for wide, short in zip(sums, partial, strict=True):
                wide[column].set(reassociation_barrier(wide[column] + dot2_words(short[column], multipliers)))
        return None

    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        words = scratch(u32, len(_TABLES))
        lines = stored["codes"].at(panel, column // GROUP).view(u32)
        for index, word in enumerate(_expand(*(lines[line, lane] for line in range(3)))):
            words[index] = word
        line, shift = column % GROUP // 8, 8 * (column % 4) + (column & 4)
        level = gather(_TABLES.tobytes(), (16 * line).to(u32) + (words[line] >> shift.to(u32) & 15)).view(i32)
        multiplier = stored["multipliers"][panel, column // _SPAN, lane].to(i32)
        return (level * multiplier).to(f32) * stored["scales"][panel, lane]

    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        lines = np.stack(_expand(*np.moveaxis(arrays["codes"].view(np.uint32), 2, 0)), axis=2)
        by_step = _TABLES[np.arange(self.steps)[:, None] // 2, planes.codes(lines.view(np.uint8))]
        levels = rows_of(by_step.reshape(len(lines), -1, CACHE_LINE))
        multipliers = np.repeat(rows_of(arrays["multipliers"]), _SPAN, axis=1)[:, : levels.shape[1]]
        return np.asarray(levels * multipliers * arrays["scales"].reshape(-1, 1))


def _multipliers(stored: MatrixArrays, panel: Index, group: Index) -> Value:
    return stored["multipliers"][panel, group // (_SPAN // GROUP), :]


def _expand(first: Any, second: Any, tiers: Any) -> list[Any]:
    """The four lines of nibbles, as a 32-bit word for each row. Takes kernel values or NumPy arrays.

    The XORs also reach the check weights' tiers. Masking that would take longer, so `tiers` makes up for it.
    """
    third = first ^ (second >> 2) ^ (first >> 4) ^ (tiers & _HIGH_BITS)
    fourth = second ^ (first >> 2) ^ (second >> 4) ^ (tiers & _LOW_BITS)
    return [first, second, third, fourth]


def _column(line: int, place: Value) -> Value:
    """The group's column for a word's nibble, as `planes` lays out four bits."""
    return 4 * (place & 1) + (place >> 1) + 8 * line


def _unsigned(line: int, nibbles: Value) -> Value:
    """`level + _CENTRE` for the nibble in each byte."""
    return table_lookup((_TABLES[line] + _CENTRE).tolist(), nibbles.view(u8))


def _level(line: int, nibble: Value) -> Value:
    return ((_unsigned(line, nibble).view(i32) & 255) - _CENTRE).to(f32)


def _spread(columns: Array, count: Value, factor: Value) -> Value:
    """The deviation of `columns[:count] * factor`, from its fourth moment.

    That suits the wider part of a span that has several rotation blocks, where clipping would cost the most.
    """
    total = var(zeros(f32))
    for column in loop(count):
        scaled = columns[column, :] * factor
        square = scaled * scaled
        total.set(fma(square, square, total))
    return sqrt(sqrt(total / splat((3 * count).to(f32))))


def _best_symbols(wanted: Array) -> Value:
    """The Viterbi algorithm, whose state is the next two data symbols. Returns them all, two bits each."""
    states = list(product(range(4), repeat=2))
    costs, paths = ({state: var(zeros(type)) for state in states} for type in (f32, u32))
    for place in loop(8):
        for parity in range(2):
            data, check = (
                _symbol_errors(wanted[_column(line, place), :], line) for line in (parity, parity + 2)
            )
            so_far = {(a, b): (costs[a, b] + data[a], paths[a, b] >> 2 | a << 30) for a, b in states}
            for b, c in states:
                branches = ((so_far[a, b][0] + check[a ^ b ^ c], so_far[a, b][1]) for a in range(4))
                cost, path = reduce(_cheaper, branches)
                costs[b, c].set(cost)
                paths[b, c].set(path)
    return paths[0, 0].get()


def _symbol_errors(x: Value, line: int) -> list[Value]:
    """Each symbol's least `(x - level)²`, less the `x²` that all share."""
    errors = [fma(x, -2.0 * level, float(level * level)) for level in LEVELS]
    return [reduce(minimum, errors[subset::4]) for subset in _SUBSETS[line]]


def _nearest_nibble(x: Value, line: int, symbols: Value) -> Value:
    """The low nibble of `symbols`, with the best tier in the half that holds no symbol in this line."""
    low = 2 * (line % 2)
    nibbles = (symbols & (3 << low) | tier << (2 - low) for tier in range(4))
    return reduce(_cheaper, ((abs(x - _level(line, nibble)), nibble) for nibble in nibbles))[1]


def _cheaper(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    """Of two `(cost, choice)`, in each lane."""
    return minimum(a[0], b[0]), select(b[0] < a[0], b[1], a[1])
