"""Flags that several commands share, each group as the fields of a dataclass."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from corewise import _checks as check
from corewise._engine.parallel.launcher import joined_size
from corewise._errors import CorewiseError
from corewise._files import read_text

if TYPE_CHECKING:
    from corewise._engine.api import LLM
    from corewise._engine.api.settings import EngineConfig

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


_model, _engine = partial(option, "Model"), partial(option, "Engine")
_WEIGHTS = "auto (the default), int4, int8, bf16, fp32, int4-rtn-g32, int4-rtn-g128, mxfp4, mxfp8 or mxint8."


@dataclass(frozen=True)
class ModelFlags:
    """A flag that was not given is None, so that the defaults live in `LLM` alone."""

    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id, a folder, a GGUF file or a corewise file.", show_default=False
        ),
    ]
    weights: Annotated[str | None, _model("FORMAT", _WEIGHTS)] = None
    kv: Annotated[str | None, _model("FORMAT", "int8 (the default), fp16, bf16 or fp32.")] = None
    max_context: Annotated[int | None, _model("N", "The most tokens of a prompt with its answer.")] = None
    revision: Annotated[str | None, _model("REF", "A branch, tag or commit on the hub.")] = None
    template: Annotated[str | None, _model("NAME|FILE", "instruction, story or a Jinja file.")] = None
    threads: Annotated[int | None, _engine("N", "By default, one per physical core.")] = None
    cores: Annotated[str | None, _engine("LIST", "CPUs, such as 0-15,32. By default, one socket's.")] = None
    numa: Annotated[str | None, _engine("NODES", "Such as 0,2; or auto (the default), interleave, off.")] = (
        None
    )
    ranks: Annotated[int | None, _engine("N", "Divide the model between N processes, over MPI.")] = None
    nodes: Annotated[str | None, _engine("HOSTS", "Their machines, this one first: a,b or a:2,b:2.")] = None
    draft: Annotated[str | None, _engine("MODEL", "A smaller model that proposes tokens.")] = None
    speculate: Annotated[str | None, _engine("auto|off|N", "How many tokens to propose a step.")] = None
    prefix_cache: Annotated[
        bool | None,
        _model(None, "Reuse earlier prompts' KV; on by default.", "--prefix-cache/--no-prefix-cache"),
    ] = None
    max_batch_tokens: Annotated[int | None, _engine("N", "The most tokens in one step.")] = None
    max_batch_sequences: Annotated[int | None, _engine("N", "The most sequences in one step.")] = None
    batching: Annotated[str | None, _engine("POLICY", "continuous (the default) or static.")] = None
    batch_window_ms: Annotated[float | None, _engine("MS", "How long to wait for a batch to fill.")] = None
    kv_memory: Annotated[str | None, _engine("SIZE", "Memory for the KV cache, such as 4GiB.")] = None

    def check(self) -> "EngineConfig":
        """What `LLM` would make of these flags. No file is opened."""
        from corewise._engine.api.arguments import settings_of

        return settings_of(self._arguments())

    def load(self) -> "LLM":
        from corewise._engine.api import LLM

        return LLM(**self._arguments())

    def _arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.speculate and self.speculate.isdecimal() and len(self.speculate) < 10:
            given["speculate"] = int(self.speculate)
        if self.ranks is None and self.nodes is None and (size := joined_size()):
            given["ranks"] = size
        return given


MAX_SCHEMA_BYTES = 1_000_000

_draw, _output = partial(option, "Sampling"), partial(option, "Output")
_tools = partial(option, "Tools and reasoning")


@dataclass(frozen=True)
class SamplingFlags:
    """A flag that was not given is None, which leaves the choice to the model's own config."""

    temperature: Annotated[float | None, _draw("X", "0 always takes the likeliest token.")] = None
    top_p: Annotated[float | None, _draw("X", "Keep the likeliest tokens, up to this mass.")] = None
    top_k: Annotated[int | None, _draw("N", "Keep this many tokens; 0 keeps all.")] = None
    min_p: Annotated[float | None, _draw("X", "Drop tokens under this share of the best.")] = None
    repetition_penalty: Annotated[float | None, _draw("X", "Above 1, discourages repeats.")] = None
    presence_penalty: Annotated[float | None, _draw("X", "Taken once from each token used.")] = None
    frequency_penalty: Annotated[float | None, _draw("X", "Taken for each use of a token.")] = None
    logit_bias: Annotated[list[str] | None, _draw("ID=VALUE", "Repeatable. Also takes a JSON object.")] = None
    seed: Annotated[int | None, _draw("N", "The same seed gives the same answer.")] = None
    max_tokens: Annotated[int | None, _output("N", "By default, until the context is full.")] = None
    stop: Annotated[list[str] | None, _output("TEXT", "End before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool | None, _output(None, "Go on past end tokens.", "--ignore-eos")] = None
    json_schema: Annotated[str | None, _output("FILE|JSON", "Answer in JSON that fits this schema.")] = None
    regex: Annotated[str | None, _output("PATTERN", "Answer with text that matches.")] = None
    choice: Annotated[list[str] | None, _output("TEXT", "Answer with one of these. Repeatable.")] = None
    n: Annotated[int | None, _output("N", "Draw this many answers.", "--n", "-n")] = None
    logprobs: Annotated[int | None, _output("N", "Score each token, with N alternatives.")] = None
    prompt_logprobs: Annotated[int | None, _output("N", "The same for the prompt's tokens.")] = None
    tools: Annotated[str | None, _tools("FILE|JSON", "A list of functions that the model may call.")] = None
    tool_choice: Annotated[str | None, _tools("CHOICE", "auto, none, required or a function's name.")] = None
    parallel_tool_calls: Annotated[
        bool | None,
        _tools(None, "Allow several calls; on by default.", "--parallel-tool-calls/--no-parallel-tool-calls"),
    ] = None
    reasoning_effort: Annotated[str | None, _tools("LEVEL", "none, low, medium or high.")] = None
    chat_template_kwargs: Annotated[str | None, _tools("FILE|JSON", "Variables for the template.")] = None

    def keywords(self) -> dict[str, Any]:
        """Those that were given, checked as far as they can be without a model."""
        from corewise._checkpoints.config import MAX_VOCAB_SIZE
        from corewise._engine.api.options import CONSTRAINTS, MAX_SAMPLES, Keywords, check_options, picked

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
        if self.tool_choice not in (None, "auto", "none", "required"):
            given["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        if self.n is not None:
            check.integer("n", self.n, 1, MAX_SAMPLES)
        check_options(picked(given, Keywords.__annotations__), {}, MAX_VOCAB_SIZE)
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
