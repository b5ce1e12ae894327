"""The flags of `LLM`, each made to take several values. Any that `ModelFlags` gains can be swept too."""

import math
from collections.abc import Iterable
from dataclasses import asdict, fields, make_dataclass, replace
from functools import partial
from itertools import product
from typing import Annotated, Any, get_args

from corewise import _checks as check
from corewise._cli.flags import option
from corewise._cli.model_flags import ModelFlags
from corewise._errors import CorewiseError

MAX_COMBINATIONS = 10_000

_setting = partial(option, "Settings: repeat a flag to sweep it, or list numbers and formats as 1,2,4")

_NOT_SWEPT = ("model", "revision", "template", "prefix_cache")
_LISTS_OF_WORDS = ("weights", "kv", "speculate", "batching", "kv_memory")
"""In other text, such as a list of cores or a path, a comma is part of the value."""
_OWN_HELP = {"speculate": "How many tokens to propose a step. Off by default, unless there is a --draft."}

_DECLARED = {field.name: get_args(field.type) for field in fields(ModelFlags) if field.name not in _NOT_SWEPT}


def _repeatable(name: str) -> tuple[str, Any, None]:
    declared = _DECLARED[name][1]
    return (
        name,
        Annotated[list[str] | None, _setting(declared.metavar, _OWN_HELP.get(name, declared.help))],
        None,
    )


SettingFlags: Any = make_dataclass(
    "SettingFlags",
    [
        *map(_repeatable, _DECLARED),
        ("instances", Annotated[list[str] | None, _setting("N", "Measure `serve --instances N`.")], None),
        (
            "prefix_cache",
            Annotated[bool, _setting(None, "Turn it on. Prompts still differ.", "--prefix-cache")],
            False,
        ),
    ],
    frozen=True,
)


def setups(flags: Any) -> list[dict[str, Any]]:
    """Every combination, as checked keywords of `LLM`, with `instances` if that was given."""
    given = {name: texts for name, texts in asdict(flags).items() if texts}
    fixed = {"prefix_cache": True} if given.pop("prefix_cache", False) else {}
    if "draft" in given:
        given.setdefault("speculate", ["auto"])
    values = {name: _values(name, texts) for name, texts in given.items()}
    check_count(math.prod(map(len, values.values())))
    return [_checked(dict(zip(values, chosen, strict=True)) | fixed) for chosen in product(*values.values())]


def check_count(combinations: int) -> None:
    if combinations > MAX_COMBINATIONS:
        raise CorewiseError(f"That is {combinations:,} combinations. Sweep at most {MAX_COMBINATIONS:,}.")


def listed(texts: Iterable[str] | None) -> list[str]:
    return list(
        dict.fromkeys(item.strip() for text in texts or () for item in text.removesuffix(",").split(","))
    )


def numbers(flag: str, texts: Iterable[str] | None, kind: type[int] | type[float]) -> list[Any]:
    def parse(text: str) -> int | float:
        try:
            return kind(text)
        except ValueError:
            raise check.invalid(flag, text, "a whole number" if kind is int else "a number") from None

    return list(dict.fromkeys(map(parse, listed(texts))))


def _values(name: str, texts: list[str]) -> list[Any]:
    flag = f"--{name.replace('_', '-')}"
    if name == "instances":
        return [check.integer(flag, count, 1, 256) for count in numbers(flag, texts, int)]
    if (kind := get_args(_DECLARED[name][0])[0]) in (int, float):
        return numbers(flag, texts, kind)
    return listed(texts) if name in _LISTS_OF_WORDS else list(dict.fromkeys(texts))


def _checked(setup: dict[str, Any]) -> dict[str, Any]:
    flags = replace(ModelFlags(""), **{name: value for name, value in setup.items() if name != "instances"})
    flags.check()
    return {name: flags._arguments().get(name, value) for name, value in setup.items()}
