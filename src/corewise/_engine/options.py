"""How an option is declared: once, beside its type, with its range and its help.

Checks, command-line flags, the server's fields and the docs' tables are all derived from the declarations.
Every command imports them at its start, so they load neither NumPy nor LLVM.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, get_type_hints

from corewise import _checks as check

P = ParamSpec("P")


class Option(NamedTuple):
    """The metadata of an `Annotated` field."""

    group: str
    """Its heading in `--help`."""
    help: str
    metavar: str | None
    flag_type: Any = str
    """How the command line gives it: `int`, `float`, `bool`, `str`, or `list[str]` for a repeatable flag."""
    check: Callable[[str, Any], Any] = lambda name, value: value
    """Takes the option's name and a caller's value. Returns the plain value, or says what is wrong."""
    range: str = ""
    default: Any = None
    """Filled in from the declaring class. Where that has None, words for what happens then."""


def integer(group: str, help: str, low: int, high: int | None = None, *, unset: str | None = None) -> Option:
    bounds = f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
    return Option(group, help, "N", int, partial(check.integer, low=low, high=high), bounds, unset)


def number(group: str, help: str, low: float, high: float, *, above_low: bool = False) -> Option:
    bounds = f"above {low:,}, at most {high:,}" if above_low else f"{low:,} to {high:,}"
    return Option(
        group, help, "X", float, partial(check.number, low=low, high=high, above_low=above_low), bounds
    )


def choice(group: str, help: str, metavar: str, choices: Sequence[str]) -> Option:
    return Option(group, help, metavar, str, partial(check.choice, choices=choices), ", ".join(choices))


def switch(group: str, help: str, *, default: bool | None = None) -> Option:
    return Option(group, help, None, bool, check.flag, default=default)


def with_signature_of(
    config: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives a method the parameters of a dataclass, for type checkers and for `help`."""

    def decorate(method: Any) -> Any:
        method.__signature__ = inspect.signature(config.__init__)
        return method

    return decorate


@cache
def options_of(declaration: type, defaults: type | None = None) -> dict[str, Option]:
    """A class's options by name. Their defaults are its attributes, or those of `defaults`."""
    options = {}
    for name, hint in get_type_hints(declaration, include_extras=True).items():
        for option in getattr(hint, "__metadata__", ()):
            default = getattr(defaults or declaration, name, None)
            options[name] = option if default is None else option._replace(default=default)
    return options
