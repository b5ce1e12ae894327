"""Checks on the values that callers pass. Each returns a plain Python value, or says what is wrong."""

import numbers
import re
import reprlib
from collections.abc import Collection
from contextlib import suppress

from corewise._errors import CorewiseError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)\s*(?:([KMGT])(I?))?B?")


def invalid(name: str, value: object, wanted: str) -> CorewiseError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # an integer of thousands of digits
        shown = "a number that large"
    return CorewiseError(f"{name} must be {wanted}, not {shown}.")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if low <= whole and (high is None or whole <= high):
            return whole
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise invalid(name, value, f"a whole number {bounds}")


def number(name: str, value: object, low: float, high: float, *, above_low: bool = False) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)
            if (low < real if above_low else low <= real) and real <= high:
                return real
    bounds = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
    raise invalid(name, value, f"a number {bounds}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise invalid(name, value, "True or False")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise invalid(name, value, f"one of {', '.join(choices)}")


def size(name: str, value: object) -> int:
    """Bytes, or text such as `512MB` or `4 GiB`."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip().upper())):
            raise invalid(name, value, "a number of bytes, or a size such as 512MB or 4GiB")
        number, prefix, binary = match.groups()
        value = int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))
    return integer(name, value, 1, 1 << 60)
