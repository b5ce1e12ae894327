"""The keywords `cores` and `numa`, checked without a look at the machine."""

import re
from collections.abc import Collection

from corewise import _checks as check
from corewise._runtime.sysfs import format_cpu_list, parse_cpu_list

POLICIES = ("auto", "interleave", "off")
_LAST_NUMBER = 8191  # Linux can be built for no more CPUs
_SPAN = re.compile(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", re.ASCII)


def check_cores(value: object) -> str | None:
    if value is None:
        return None
    return _check_list("cores", value, "CPU numbers such as '0-15,32' (for how many, use threads)")


def check_numa(value: object) -> str:
    if isinstance(value, str) and value in POLICIES:
        return value
    nodes = [value] if type(value) is int else value
    return _check_list("numa", nodes, f"{', '.join(POLICIES)} or node numbers such as '0' or '0-3,8'")


def _check_list(name: str, value: object, wanted: str) -> str:
    """Text or a collection of numbers, as the kernel would write it."""
    if isinstance(value, str):
        spans = [_SPAN.fullmatch(span) for span in set(value.split(",", _LAST_NUMBER))]
        if all(span and int(span[1]) <= int(span[2] or span[1]) <= _LAST_NUMBER for span in spans):
            return format_cpu_list(parse_cpu_list("".join(value.split())))
    elif isinstance(value, Collection) and not isinstance(value, bytes) and len(value):
        return format_cpu_list(check.integer(f"each of {name}", each, 0, _LAST_NUMBER) for each in value)
    raise check.invalid(name, value, wanted)
