"""The one validator: type and range checks for arguments, flags and config files."""

import json
import numbers
import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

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


def quote(value: object) -> str:
    """A value from a file as JSON spells it: one short line, with no control characters."""
    text = json.dumps(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


@dataclass(frozen=True)
class ConfigReader:
    """The members of one object. Null means absent, and a member with no default is required."""

    members: Mapping[str, Any]
    source: str
    spellings: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """What the file calls the members that have been renamed, for messages."""

    def __contains__(self, key: str) -> bool:
        return self.members.get(key) is not None

    def get(self, key: str, default: object = None) -> Any:
        return self.members[key] if key in self else default

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise self.invalid(key, f"a whole number from {low:,} to {high:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, low: float, high: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high:  # NaN fails any comparison
            raise self.invalid(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def numbers(self, key: str, count: int, *, low: float, high: float) -> tuple[float, ...]:
        values = self.get(key)
        is_list = isinstance(values, list) and len(values) == count
        if not is_list or not all(type(value) in (int, float) and low <= value <= high for value in values):
            raise self.invalid(key, f"a list of {count} numbers from {low:g} to {high:g}")
        return tuple(map(float, values))

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.invalid(key, "a string")
        return value

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        return value

    def section(self, key: str) -> "ConfigReader":
        return ConfigReader(self.table(key), f"{self.source}, {key}")

    def require(self, key: str, value: object, otherwise: str) -> None:
        """Refuses any other value, as asking for the feature `otherwise`."""
        if self.get(key, value) != value:
            raise self.unsupported(key, otherwise)

    def invalid(self, key: str, wanted: str) -> CorewiseError:
        return CorewiseError(f"{self._statement(key)}, but must be {wanted}.")

    def unsupported(self, key: str, feature: str) -> CorewiseError:
        return CorewiseError(
            f"{self._statement(key)}, and corewise does not support {feature}. Choose another model."
        )

    def _statement(self, key: str) -> str:
        found = quote(self.members[key]) if key in self else "missing"
        return f"{self.source}: {self.spellings.get(key, key)} is {found}"
