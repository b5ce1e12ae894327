"""How x86 without VNNI multiplies the two-level formats by many tokens: two groups at a time.

There, `dot2` sums products of bytes into 16-bit lanes, and a second multiplication applies the group's scale
and widens the sum. Both compete for the same ports, so the widening should be rare. Two things make it so:

- Each row's two 16-bit lanes hold two different groups, so one `dot2_words` scales both.
- Sums start at `-centre * Σx` and may wrap around. They end as `Σ (code - centre) * x`, which has half the
  range, so a 16-bit lane holds twice as many products: for `int4`, a whole group.

So `int4` takes 18 multiplications for 64 inputs, not 20. The result is the same integer. Unpacking costs
half as much again, so it pays only where many tokens share it.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

from corewise._kernels.formats import planes
from corewise._kernels.formats.base import PANEL, GroupInputs, MatrixArrays, Sums, WeightFormat
from corewise._kernels.formats.two_level import TwoLevelFormat
from corewise._runtime.jit import (
    CACHE_LINE,
    Array,
    Index,
    Value,
    concat,
    dense,
    dot2,
    dot2_words,
    i8,
    i16,
    i32,
    interleave,
    reassociation_barrier,
    reduce_sum,
    shuffle,
    split,
    target,
    u8,
    u16,
)

_PAIR = 2 * TwoLevelFormat.group


class PairedGroups(TwoLevelFormat):
    """The same arrays. A step is two inputs of one group, and the same two of the next."""

    group = _PAIR

    def __init__(self, bits: Literal[4, 5, 6]) -> None:
        super().__init__(bits)
        self._centre = (self.max_code + 1) // 2
        self._runs = -(-self.group // 2 * self._centre * 127 // 32767)
        """How many times a pair's 16-bit sums are widened."""
        self.totals_per_group = self._runs + 1

    def arrange_inputs(self, codes: Value) -> tuple[Value, list[Value]]:
        """From a pair's `i8` inputs: the same in step order, and its `totals_per_group` words.

        The words are pairs of `i16`, one for each group: each run's starting sum, and then all of Σx.
        """
        groups = split(codes, 2)
        runs = [[reduce_sum(run.to(i32)) for run in split(group, self._runs)] for group in groups]
        totals = [[each * -self._centre for each in own] + [sum(own[1:], own[0])] for own in runs]
        words = [(low & 0xFFFF) | (high << 16) for low, high in zip(*totals, strict=True)]
        return concat(interleave(*(group.view(u16) for group in groups))).view(i8), words

    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        first, second = (stored["codes"].at(panel, 2 * group + i) for i in range(2))
        params = concat(interleave(*(stored["grids"][panel, 2 * group + i, :] for i in range(2)))).to(i16)
        for steps in self._run_steps():
            for step in steps:
                lines = [_halves(first.at(i), second.at(i), step % 2) for i in range(self.bits)]
                yield planes.extract(lines, step // 2).view(u8)
            yield ((params & 15) + 1).view(u8)
        yield (self.offset(0, params >> 4)).view(u8)  # what the centre code stands for, at any scale

    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        for run, steps in enumerate(self._run_steps()):
            starts = (inputs.statistic("totals", token, run).view(i16) for token in range(len(sums)))
            partial = [[start] * len(panels) for start in starts]
            for step in steps:
                codes = [next(panel) for panel in panels]
                for token, row in enumerate(partial):
                    x = inputs.word(token, step).view(i8)
                    row[:] = [
                        reassociation_barrier(each + dot2(w, x)) for each, w in zip(row, codes, strict=True)
                    ]
            for column, panel in enumerate(panels):
                scales = next(panel).view(i16)
                offsets = next(panel).view(i16) if run + 1 == self._runs else None
                for token, (wide, short) in enumerate(zip(sums, partial, strict=True)):
                    result = wide[column] + dot2_words(short[column], scales)
                    if offsets is not None:
                        result += dot2_words(offsets, inputs.statistic("totals", token, self._runs).view(i16))
                    wide[column].set(reassociation_barrier(result))

    def _run_steps(self) -> list[list[int]]:
        """Steps that come from the same half of one line follow each other, so that it is blended once."""
        order = [4 * line + 2 * nibble + half for line, half, nibble in product(range(4), range(2), range(2))]
        size = self.steps // self._runs
        return [order[start : start + size] for start in range(0, self.steps, size)]


def _halves(first: Array, second: Array, half: int) -> Value:
    """In each row, the low or the high 16 bits of one line, followed by the same bits of a later one.

    Loading one of the lines two bytes off puts its halves in place, which saves a shift.
    """
    low, high = (
        dense(at, u8, CACHE_LINE)[:] for at in (first.address(2 * half), second.address(2 * half - 2))
    )
    return shuffle(low.view(u16), (i + 2 * PANEL * (i % 2) for i in range(2 * PANEL)), high.view(u16))


def paired(format: WeightFormat, padded_width: int) -> PairedGroups | None:
    """The form in which a matrix is multiplied by many tokens, if it has one on the target."""
    if isinstance(format, TwoLevelFormat) and target().prefers_dot2 and padded_width % _PAIR == 0:
        return PairedGroups(format.bits)
    return None
