"""Terminals for the numbers in a range that are multiples of a step.

A JSON parser takes `12` as an exact integer, and `12.5` or `1e3` as the nearest double. So each spelling has
its own range, in which a number keeps to the bounds both as it is written and as it is read.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from typing import Any, NamedTuple

from corewise._errors import CorewiseError
from corewise._text.lark import LarkBuilder
from corewise._text.schema.size import SizeLimit

MAX_DIGIT_STATES = 20_000

_LARGEST = 10**308 - 1  # much more would be read as infinity
_LARGEST_MULTIPLE = 10**20 - 1  # covers uint64; each further digit costs a state for each remainder
_DOUBLE_DIGITS = 15  # decimal digits that survive a trip through a double
_PLACES = 30
_EXPONENTS = range(-307, 308)
_ANY_EXPONENT = r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,30})?[eE][+-]?[0-9]{1,2}/"


class Bound(NamedTuple):
    value: float
    exclusive: bool = False

    def negated(self) -> "Bound":
        return Bound(-self.value, self.exclusive)

    def admits(self, number: float) -> bool:
        """Whether `number` satisfies this as a lower bound."""
        return number > self.value if self.exclusive else number >= self.value

    def first_integer(self) -> int:
        limit = max(Fraction(self.value), _as_written(self.value))
        return math.floor(limit) + 1 if self.exclusive else math.ceil(limit)

    def first_double(self) -> Fraction:
        """A decimal such that it and all above it are admitted, even once rounded to a double."""
        if abs(self.value) >= sys.float_info.max:
            return Fraction(self.value)
        double = float(self.value)
        if not self.admits(double):
            double = math.nextafter(double, math.inf)
        return max(_as_written(double), _as_written(self.value) + self.exclusive * Fraction(1, 10**400))


class _ScaledRange(NamedTuple):
    """`range(first, last + 1, step)`, in units of `10**-places`."""

    first: int
    last: int
    step: int
    places: int

    def within(self, low: int, high: int) -> "_ScaledRange | None":
        first, last = max(low, self.first), min(high, self.last)
        first, last = first + (self.first - first) % self.step, last - (last - self.first) % self.step
        return self._replace(first=first, last=last) if first <= last else None

    def shifted(self, offset: int) -> "_ScaledRange":
        return self._replace(first=self.first + offset, last=self.last + offset)


@dataclass(frozen=True)
class NumberSet:
    integer: bool = False
    lower: tuple[Bound, ...] = ()
    upper: tuple[Bound, ...] = ()
    divisors: tuple[float, ...] = ()

    def __contains__(self, number: Any) -> bool:
        return (
            all(bound.admits(number) for bound in self.lower)
            and all(bound.negated().admits(-number) for bound in self.upper)
            and all(_as_written(number) % _as_written(divisor) == 0 for divisor in self.divisors)
        )

    @property
    def empty(self) -> bool:
        return not (self.integers() or self.decimals())

    def integers(self) -> _ScaledRange | None:
        step = math.lcm(*(_as_written(divisor).numerator for divisor in self.divisors))
        largest = _LARGEST if step == 1 else _LARGEST_MULTIPLE
        if any(isinstance(divisor, float) for divisor in self.divisors):
            largest = 2**53  # validators divide these as doubles
        low = max([-largest, *(bound.first_integer() for bound in self.lower)])
        high = min([largest, *(-bound.negated().first_integer() for bound in self.upper)])
        return _multiples(low, high, step, places=0)

    def decimals(self) -> _ScaledRange | None:
        """The numbers that are written with a decimal point."""
        if self.integer:
            return None
        if self.divisors:
            places = max(1, *map(_places, self.divisors))
            step = math.lcm(*(int(_as_written(divisor) * 10**places) for divisor in self.divisors))
            largest = 10**_DOUBLE_DIGITS - 1
        else:
            places = max([_PLACES, *(_places(bound.value) + 1 for bound in (*self.lower, *self.upper))])
            step, largest = 1, (_LARGEST + 1) * 10**places - 1
        low, high = (limit * 10**places for limit in self.double_range())
        return _multiples(max(-largest, math.ceil(low)), min(largest, math.floor(high)), step, places)

    def double_range(self) -> tuple[Fraction, Fraction]:
        low = max([Fraction(-_LARGEST - 1), *(bound.first_double() for bound in self.lower)])
        high = min([Fraction(_LARGEST + 1), *(-bound.negated().first_double() for bound in self.upper)])
        return low, high


class NumberWriter:
    """Writes the automaton that reads a number digit by digit, with a terminal for each of its states."""

    def __init__(self, builder: LarkBuilder, size: SizeLimit) -> None:
        self._builder, self._size = builder, size
        self._states: dict[tuple[_ScaledRange, int], str] = {}
        self._remainder_states = 0

    def terminal(self, number: NumberSet) -> str:
        spellings = [*self._signed(number.integers()), *self._signed(number.decimals())]
        if not (number.integer or number.divisors):
            low, high = number.double_range()
            spellings += self._scientific(low, high)
            spellings += (f'"-" {spelling}' for spelling in self._scientific(-high, -low))
            if not (number.lower or number.upper):
                spellings.append(_ANY_EXPONENT)
        return self._builder.shared("NUMBER", " | ".join(spellings))

    def _scientific(self, low: Fraction, high: Fraction) -> Iterator[str]:
        """Positive numbers like 2.5e-07, for each exponent whose whole decade is in range."""
        if high <= 0:
            return
        first = _EXPONENTS[0] if low <= 0 else max(_EXPONENTS[0], -_floor_log10(1 / low))
        last = min(_EXPONENTS[-1], _floor_log10(high) - 1)
        for sign, least, most in (('"-"', max(1, -last), -first), ('"+"?', max(0, first), last)):
            if least <= most:
                exponents = " | ".join(self._unsigned(_ScaledRange(least, most, 1, 0)))
                yield rf'/[1-9](\.[0-9]{{1,{_PLACES}}})?[eE]/ {sign} "0"? ({exponents})'

    def _signed(self, numbers: _ScaledRange | None) -> Iterator[str]:
        if numbers is None:
            return
        if positive := numbers.within(0, numbers.last):
            yield from self._unsigned(positive)
        if numbers.first < 0 and (negative := numbers.within(numbers.first, 0)):
            magnitudes = negative._replace(first=-negative.last, last=-negative.first)
            yield from (f'"-" {spelling}' for spelling in self._unsigned(magnitudes))

    def _unsigned(self, numbers: _ScaledRange) -> Iterator[str]:
        """One alternative for each count of digits, since only a lone 0 may lead."""
        places = numbers.places
        shortest, longest = (max(len(str(end)), places + 1) for end in (numbers.first, numbers.last))
        widths = list(range(shortest, longest + 1))
        if numbers.step == 1 and len(widths) > 2:  # those between the ends take any digits
            fewest, most = widths[1] - places - 1, widths[-2] - places - 1
            yield f"/[1-9][0-9]{{{fewest},{most}}}{_any_fraction(places)}/"
            widths = [shortest, longest]
        for width in widths:
            if part := numbers.within(10 ** (width - 1) if width > places + 1 else 0, 10**width - 1):
                yield self._digits(part, width)

    def _digits(self, numbers: _ScaledRange, width: int) -> str:
        """The last `width` digits, point included. Zeros at the end of a fraction may be left out."""
        if width == 0:
            return ""
        places = numbers.places
        if (numbers.first, numbers.last, numbers.step) == (0, 10**width - 1, 1):
            if width < places:
                return f"/[0-9]{{0,{width}}}/"
            return f"/[0-9]{{{width - places}}}{_any_fraction(places)}/"
        if width < places and numbers.last == 0:
            return f"/0{{0,{width}}}/"
        if (numbers, width) not in self._states:
            self._count_state(numbers.step)
            unit, rests = 10 ** (width - 1), {}
            for digit in range(numbers.first // unit, numbers.last // unit + 1):
                if part := numbers.within(digit * unit, (digit + 1) * unit - 1):
                    rests[str(digit)] = self._digits(part.shifted(-digit * unit), width - 1)
            runs = groupby(sorted(rests, key=rests.__getitem__), rests.__getitem__)
            body = " | ".join(f"/[{''.join(digits)}]/ {rest}" for rest, digits in runs)
            if width == places:
                body = f'"." ({body})'
            elif width < places and numbers.first == 0:
                body = f"({body})?"
            self._states[numbers, width] = self._builder.shared("DIGITS", body)
        return self._states[numbers, width]

    def _count_state(self, step: int) -> None:
        self._size.add(2)
        self._remainder_states += step > 1
        if self._remainder_states > MAX_DIGIT_STATES:
            raise CorewiseError(
                "json_schema has a multipleOf with too many significant digits to enforce over so wide a "
                "range. Give it a closer minimum and maximum."
            )


def _any_fraction(places: int) -> str:
    return rf"\.[0-9]{{1,{places}}}" if places else ""


def _multiples(low: int, high: int, step: int, places: int) -> _ScaledRange | None:
    return _ScaledRange(low - low % step, high, step, places).within(low, high)


def _as_written(number: float) -> Fraction:
    """0.1 is a tenth here, and not the double that is nearest to it."""
    return Fraction(repr(number))


def _places(number: float) -> int:
    return -int(Decimal(repr(number)).as_tuple().exponent) if isinstance(number, float) else 0


def _floor_log10(number: Fraction) -> int:
    estimate = len(str(number.numerator)) - len(str(number.denominator))
    return estimate - (number < Fraction(10) ** estimate)
