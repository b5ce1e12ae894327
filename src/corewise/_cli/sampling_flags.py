"""The keywords of `generate` and `chat`, for every command that samples."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

from corewise import _checks as check
from corewise._cli.flags import option
from corewise._errors import CorewiseError
from corewise._files import read_text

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
        from corewise._api.options import CONSTRAINTS, MAX_SAMPLES, Keywords, check_options, picked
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
