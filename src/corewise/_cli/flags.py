"""Flags that several commands share, each group as the fields of a dataclass."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from corewise import _checks as check
from corewise._engine.config import ENGINE_OPTIONS, EngineConfig
from corewise._engine.options import Option
from corewise._engine.parallel.launcher import joined_size
from corewise._engine.request_options import (
    CHAT,
    CONSTRAINTS,
    MAX_SAMPLES,
    REQUEST_OPTIONS,
    SAMPLING,
    check_options,
    picked,
)
from corewise._errors import CorewiseError
from corewise._files import read_text

if TYPE_CHECKING:
    from corewise._engine.api import LLM
    from corewise._engine.api.loading import ModelSource

JsonFlag: TypeAlias = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass parameter as its fields, and hands the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for field in fields.get(name, {name: parameter}).values()
    ]

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        command(**values)

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped


def option(panel: str, metavar: str | None, help: str, *names: str) -> Any:
    """An option under a heading of `--help`."""
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


def flags_of(options: Mapping[str, Option]) -> Any:
    """A dataclass with a flag for each option. One that is not given is None, which leaves the default."""
    members = [(name, _annotation(name, each), None) for name, each in options.items()]
    return make_dataclass("Flags", members, frozen=True, kw_only=True)


def _annotation(name: str, declared: Option) -> Any:
    flag, help = f"--{name.replace('_', '-')}", declared.help
    names = [f"{flag}/--no-{flag[2:]}" if declared.default else flag] if declared.flag_type is bool else []
    if declared.flag_type in (list[str], list[int]):
        help += " Repeatable."
    elif declared.flag_type is str and declared.range:
        help += f" One of {declared.range}."
    if declared.default not in (None, False):
        help += f" Default: {'on' if declared.default is True else declared.default}."
    return Annotated[declared.flag_type | None, option(declared.group, declared.metavar, help, *names)]


_EngineFlags: Any = flags_of(ENGINE_OPTIONS)
_RequestFlags: Any = flags_of(REQUEST_OPTIONS)


@dataclass(frozen=True)
class EngineFlags(_EngineFlags):  # type: ignore[misc]
    """The keywords of `LLM`."""

    def arguments(self) -> dict[str, Any]:
        """Those that were given, as `LLM` takes them."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        for name in ("speculate", "gpu_layers"):  # each is a number or a word
            if (text := given.get(name, "")).isdecimal() and len(text) < 10:
                given[name] = int(text)
        if self.ranks is None and self.nodes is None and (size := joined_size()):
            given["ranks"] = size
        return given


@dataclass(frozen=True)
class ModelFlags(EngineFlags):
    """The arguments of `LLM`, for every command that loads a model."""

    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id, a folder, a GGUF file or a corewise file.", show_default=False
        ),
    ]

    def check(self) -> EngineConfig:
        """No file is opened."""
        return EngineConfig(**self.arguments())

    def load(self, source: "ModelSource | None" = None) -> "LLM":
        """`source` is the model, if it has been opened already."""
        from corewise._engine.api.llm import llm_of
        from corewise._engine.api.model import LoadedModel

        return llm_of(LoadedModel(self.check(), source=source))


MAX_SCHEMA_BYTES = 1_000_000


@dataclass(frozen=True)
class SamplingFlags(_RequestFlags):  # type: ignore[misc]
    """The keywords of `generate` and `chat`, with the two arguments that stand beside them."""

    n: Annotated[int | None, option(SAMPLING, "N", "Draws so many answers.", "--n", "-n")] = None
    tools: Annotated[
        str | None, option(CHAT, "FILE|JSON", "A list of functions that the model may call.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Those that were given, checked as far as they can be without a model."""
        from corewise._checkpoints.config import MAX_VOCAB_SIZE

        given = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        if len(given.keys() & CONSTRAINTS) > 1:
            raise CorewiseError("Give only one of --json-schema, --regex and --choice.")
        if self.logit_bias:
            given["logit_bias"] = dict(pair for text in self.logit_bias for pair in _biases(text))
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            given["json_schema"] = read_text(self.json_schema, MAX_SCHEMA_BYTES)
        if self.tools is not None:
            given["tools"] = _json("--tools", self.tools, "a list of functions")
        if (variables := self.chat_template_kwargs) is not None:
            given["chat_template_kwargs"] = _json("--chat-template-kwargs", variables, "an object")
        if self.context_files is not None:
            given["context_files"] = _json("--context-files", self.context_files, "a list of files")
        if self.tool_choice not in (None, "auto", "none", "required"):
            given["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        if self.n is not None:
            check.integer("n", self.n, 1, MAX_SAMPLES)
        check_options(picked(given, REQUEST_OPTIONS), {}, MAX_VOCAB_SIZE)
        return given


def _json(flag: str, given: str, wanted: str) -> Any:
    try:
        return json.loads(
            given if given.lstrip().startswith(("[", "{")) else read_text(given, MAX_SCHEMA_BYTES)
        )
    except (ValueError, RecursionError) as error:
        raise CorewiseError(f"{flag} is not JSON: {error}. Give {wanted}, or a file of one.") from None


def _biases(text: str) -> list[tuple[str, Any]]:
    try:
        if text.lstrip().startswith("{"):
            return list(json.loads(text).items())
        token, value = text.split("=")
        return [(token.strip(), float(value))]
    except (ValueError, RecursionError):
        raise check.invalid("--logit-bias", text, 'ID=VALUE or a JSON object like {"42": -5}') from None
