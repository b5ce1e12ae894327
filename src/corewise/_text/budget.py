"""The time and memory that one rendering of a template may use.

Jinja's sandbox keeps a template from reaching Python, but not from looping or allocating without end.
A thread cannot be interrupted, so the template is metered instead: it pays for each value that it makes,
and the few operations that can make a huge one in a single step are priced before they run.
"""

import re
import time
from collections.abc import ItemsView, KeysView, Sized, ValuesView
from types import GeneratorType, MethodType
from typing import Any

from corewise._text.traced import Traced

MAX_SECONDS = 2.0
BASE_SIZE = 1_000_000  # characters that a value may have, beyond a multiple of the input's
MAX_INTEGER_BITS = 4096

_ITEM_SIZE = 8  # what a place in a container costs, in characters
_TRACED_SIZE = 64  # and what a piece of a traced string costs
_CONTAINERS = (list, tuple, set, range, KeysView, ValuesView, ItemsView)
_FORMAT_FIELD = re.compile(r"%(?:\([^()]*\))?[^a-zA-Z%]*|\{[^}]*")


class OverBudgetError(Exception):
    pass


class RenderBudget:
    def __init__(self, inputs: object) -> None:
        self._max_size = BASE_SIZE + 8 * size_of(inputs)
        self._left = 256 * self._max_size  # templates that append to a string pay for all of it each time
        self._deadline = time.monotonic() + MAX_SECONDS
        self._cpu_deadline = time.thread_time() + MAX_SECONDS

    def charge(self, value: Any) -> Any:
        """Pays for a value that the template has made, and returns it."""
        # The wall clock is cheaper to read, but only CPU time is fair on a busy machine.
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:
            raise OverBudgetError(f"it ran for more than {MAX_SECONDS:g} seconds")
        if isinstance(value, GeneratorType):
            return (self.charge(item) for item in value)
        if isinstance(value, int):
            _require_bits(value.bit_length())
        size = size_of(value, self._max_size)
        self.require(size)
        self._left -= size
        if self._left < 0:
            raise OverBudgetError("it used too much memory")
        return value

    def require(self, size: float) -> None:
        if size > self._max_size:
            raise OverBudgetError(f"it made a value of more than {self._max_size:,} characters")

    def approve(self, operation: str, *operands: Any) -> None:
        """Refuses an operator, filter or string method whose result or work would be out of bounds."""
        match operation, *operands:
            case "split" | "rsplit" | "replace", Traced() as traced, str(separator), *_:
                self.require(traced.count(separator) * _TRACED_SIZE)
            case "split" | "rsplit" | "splitlines", Traced() as traced, *_:
                self.require(sum(map(str.isspace, traced)) * _TRACED_SIZE)
        match operation, *operands:
            case "**", int(base), int(exponent):
                _require_bits((abs(base).bit_length() - 1) * exponent)
            case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
                self.require(size_of(items, self._max_size) * count)
            case "replace", text, old, new, *_:
                self.require(str(text).count(str(old)) * len(str(new)))
            case "join", Sized() as items, separator, *_:
                self.require(size_of(items, self._max_size) + len(items) * len(str(separator)))
            case "indent", text, width, *_:
                self.require((len(str(text).splitlines()) + 1) * _width(width))
            case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice", _, int(count), *_:
                self.require(count * _ITEM_SIZE)
            case "round", _, int(digits), *_:
                _require_bits(abs(digits))
            case "sum", _, _, start if not isinstance(start, int | float):
                raise OverBudgetError("it used sum on something other than numbers")
            case ("%", str(text), *values) | ("format", text, *values):
                self.require(_formatted_size(str(text), size_of(values, self._max_size)))
            case "trim" | "strip" | "lstrip" | "rstrip" | "rsplit" | "rfind", str(text), str(other), *_:
                self.require(len(text) * len(other) / 1000)  # these search in quadratic time


def size_of(value: object, limit: float = float("inf")) -> int:
    """About how long `value` is when printed, counting shared parts each time. Gives up past `limit`."""
    size, pending = 0, [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 4
        elif isinstance(item, dict):
            size += len(item) * _ITEM_SIZE
            pending += [*item, *item.values()]
        elif isinstance(item, _CONTAINERS):
            size += len(item) * _ITEM_SIZE
            pending += () if isinstance(item, range) else item
        elif isinstance(item, MethodType):  # it prints its object
            pending.append(item.__self__)
    return size


def _require_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudgetError(f"it made a number of more than {MAX_INTEGER_BITS:,} bits")


def _width(indent: object) -> int:
    return indent if isinstance(indent, int) else len(str(indent))


def _formatted_size(text: str, values_size: int) -> int:
    """At most, every field prints all the values and is padded to the numbers in it."""
    fields = _FORMAT_FIELD.findall(text)
    if any("*" in field or re.search(r":.*\{", field, re.DOTALL) for field in fields):
        raise OverBudgetError("it took a format's width from a value")
    return sum(values_size + sum(map(int, re.findall(r"\d+", field))) for field in fields)
