"""The one validator: type and range checks for arguments, flags and config files.

Each check takes a name and a value, and returns a plain Python value or raises `invalid(...)`.
`ConfigReader` applies the same checks to the keys of a JSON object or a TOML table.
"""

import difflib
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
_MISSING = object()


def invalid(name: str, value: object, wanted: str) -> CorewiseError:
    """The error of every failed check. `wanted` completes the phrase "must be"."""
    if value is _MISSING:
        return CorewiseError(f"{name} is missing, and must be {wanted}.")
    try:
        shown = reprlib.repr(value)
    except ValueError:  # an integer of thousands of digits
        shown = "a number that large"
    return CorewiseError(f"{name} must be {wanted}, not {shown}.")


def quote(value: object) -> str:
    """A name or value from a file, for a message: one short line of JSON, with no control characters."""
    spelled = json.dumps(value)
    return spelled if len(spelled) <= 120 else f"{spelled[:117]}..."


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
        if low <= whole and (high is None or whole <= high):
            return whole
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise invalid(name, value, f"a whole number {bounds}")


def int_if_whole(value: object) -> object:
    """JSON does not tell 16 from 16.0. Beyond 53 bits, a float may not be the number that was written."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def number(name: str, value: object, low: float, high: float, *, above_low: bool = False) -> float:
    """NaN fails every comparison, so it is never in range."""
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
    raise invalid(name, value, "true or false")


def text(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    raise invalid(name, value, "a string")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise invalid(name, value, f"one of {', '.join(choices)}")


def size(name: str, value: object) -> int:
    """Bytes, from an integer or from text such as `512MB` or `4 GiB`."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip().upper())):
            raise invalid(name, value, "a number of bytes, or a size such as 512MB or 4GiB")
        amount, prefix, binary = match.groups()
        value = int(float(amount) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))
    return integer(name, value, 1, 1 << 60)


def known_keys(name: str, keys: Collection[object], known: Collection[str]) -> None:
    """For a table that a person wrote, in which an unknown key is a typo."""
    for key in map(str, keys):
        if key not in known:
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(key, known, 1))
            raise CorewiseError(
                f"{name} has the unknown key {key[:80]!r}.{hint} Its keys are {', '.join(known)}."
            )


@dataclass(frozen=True)
class ConfigReader:
    """Checked access to an untrusted table. Null means absent, and a key with no default is required."""

    members: Mapping[str, Any]
    source: str
    """Names the table in messages."""
    spellings: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The file's own names for keys that were standardized, for messages."""

    def __contains__(self, key: str) -> bool:
        return self.members.get(key) is not None

    def get(self, key: str, default: object = None) -> Any:
        return self.members[key] if key in self else default

    def entry(self, key: str, default: object = None) -> tuple[str, Any]:
        """A key's name and value, as the first two arguments of any check."""
        value = self.get(key, default)
        return f"{self.source}: {self.spellings.get(key, key)}", _MISSING if value is None else value

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int) -> int:
        name, value = self.entry(key, default)
        return integer(name, int_if_whole(value), low, high)

    def number(self, key: str, default: float | None = None, *, low: float, high: float) -> float:
        return number(*self.entry(key, default), low, high)

    def numbers(self, key: str, count: int, *, low: float, high: float) -> tuple[float, ...]:
        name, values = self.entry(key)
        if not isinstance(values, list) or len(values) != count:
            raise invalid(name, values, f"a list of {count} numbers")
        return tuple(number(f"{name}[{index}]", value, low, high) for index, value in enumerate(values))

    def flag(self, key: str, default: bool) -> bool:
        return flag(*self.entry(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return text(*self.entry(key, default))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return choice(*self.entry(key, default), choices)

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        return value

    def section(self, key: str) -> "ConfigReader":
        return ConfigReader(self.table(key), f"{self.source}, {key}")

    def require(self, key: str, value: object, otherwise: str) -> None:
        """Refuses any other value of `key`, which would ask for the unsupported feature `otherwise`."""
        if self.get(key, value) != value:
            raise self.unsupported(key, otherwise)

    def invalid(self, key: str, wanted: str) -> CorewiseError:
        return invalid(*self.entry(key), wanted)

    def unsupported(self, key: str, feature: str) -> CorewiseError:
        name, value = self.entry(key)
        found = "missing" if value is _MISSING else quote(value)
        return CorewiseError(
            f"{name} is {found}, and corewise does not support {feature}. Choose another model."
        )
