"""The keywords of `generate`, `chat` and `stream`. To add one, add it to `Keywords`."""

import difflib
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypedDict

from corewise import _checks as check
from corewise._engine.options import Option, integer, number, options_of, switch
from corewise._errors import CorewiseError

MAX_SAMPLES = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_STOP_TOKENS = 1024
MAX_TOP_LOGPROBS = 100

SAMPLING, LENGTH, SCORES = "Sampling", "Length", "Log-probabilities"
CONSTRAINT, CHAT = "Constraints: give at most one", "Tools and reasoning"
INFILL = "Fill in the middle"


@dataclass(frozen=True)
class SamplingParams:
    """What the sampling kernel reads. The defaults give way to a model's generation_config.json."""

    temperature: float = 0.7
    top_p: float = 0.9
    top_k: int = 50
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    penalty_window: int | None = None
    temperature_last: bool = False
    min_tokens: int = 0


def _logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise check.invalid(name, value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        token = check.integer(f"A token id in {name}", int(key) if from_json else key, 0)
        bans = isinstance(bias, float) and bias == -math.inf
        biases[token] = bias if bans else check.number(f"{name}[{token}]", bias, -1e30, 1e30)
    return biases


def _stop(name: str, value: object) -> tuple[str, ...]:
    from corewise._text import check_unicode

    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOPS:
        raise check.invalid(name, value, f"a string or a list of up to {MAX_STOPS} strings")
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_CHARACTERS:
            raise check.invalid(
                f"Each {name}", string, f"a string of 1 to {MAX_STOP_CHARACTERS:,} characters"
            )
        check_unicode(string, "A stop string")
    return tuple(strings)


def _stop_token_ids(name: str, value: object) -> frozenset[int]:
    if not isinstance(value, list | tuple | set | frozenset) or len(value) > MAX_STOP_TOKENS:
        raise check.invalid(name, value, f"a list of up to {MAX_STOP_TOKENS:,} token ids")
    return frozenset(check.integer(f"A token id in {name}", token, 0) for token in value)


def _top_logprobs(help: str) -> Option:
    """True asks for no alternatives, and False for nothing."""
    option = integer(SCORES, help, 0, MAX_TOP_LOGPROBS)

    def checked(name: str, value: object) -> int | None:
        return (0 if value else None) if isinstance(value, bool) else int(option.check(name, value))

    return option._replace(check=checked)


class Keywords(TypedDict, total=False):
    """None means the same as leaving a keyword out. Constraints and tools are checked as they compile."""

    repetition_penalty: Annotated[
        float | None,
        number(SAMPLING, "Above 1, discourages tokens of the prompt and the output.", 0.001, 1000),
    ]
    presence_penalty: Annotated[
        float | None, number(SAMPLING, "Subtracted once from the logit of each token in the output.", -2, 2)
    ]
    frequency_penalty: Annotated[
        float | None, number(SAMPLING, "Subtracted for each time that a token is in the output.", -2, 2)
    ]
    penalty_window: Annotated[
        int | None,
        integer(SAMPLING, "The penalties count only so many of the latest tokens.", 0, unset="all"),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Option(
            SAMPLING, "Adds to a token's logit. Minus infinity bans it.", "ID=VALUE", list[str], _logit_bias
        ),
    ]
    temperature: Annotated[float | None, number(SAMPLING, "0 always takes the likeliest token.", 0, 1000)]
    top_k: Annotated[int | None, integer(SAMPLING, "Keeps so many tokens, and any ties. 0 keeps all.", 0)]
    top_p: Annotated[
        float | None, number(SAMPLING, "Keeps the likeliest tokens, up to this mass.", 0, 1, above_low=True)
    ]
    min_p: Annotated[
        float | None,
        number(SAMPLING, "Drops tokens under this share of the likeliest one's probability.", 0, 1),
    ]
    temperature_last: Annotated[
        bool | None, switch(SAMPLING, "Applies the temperature after `top_p` and `min_p`, as llama.cpp does.")
    ]
    seed: Annotated[
        int | None,
        integer(
            SAMPLING, "The same seed gives the same output.", -(2**63), 2**64 - 1, unset="random"
        )._replace(range="64 bits"),
    ]

    max_tokens: Annotated[
        int | None,
        integer(
            LENGTH, "The most tokens to generate. 0 only scores the prompt.", 0, unset="the context's room"
        ),
    ]
    min_tokens: Annotated[
        int | None, integer(LENGTH, "Holds back end tokens and `stop_token_ids` for so many tokens.", 0)
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Option(
            LENGTH,
            "Ends the output before this text, which may be a special token's name.",
            "TEXT",
            list[str],
            _stop,
            f"{MAX_STOPS} strings of {MAX_STOP_CHARACTERS:,} characters",
        ),
    ]
    stop_token_ids: Annotated[
        Sequence[int] | None,
        Option(
            LENGTH,
            "Ends the output at this token, whose text is left out.",
            "ID",
            list[int],
            _stop_token_ids,
            f"{MAX_STOP_TOKENS:,} ids",
        ),
    ]
    ignore_eos: Annotated[bool | None, switch(LENGTH, "Goes on past every end token.", default=False)]
    skip_special_tokens: Annotated[
        bool | None, switch(LENGTH, "Leaves the names of special tokens out of the text.", default=False)
    ]

    logprobs: Annotated[int | None, _top_logprobs("Scores each generated token, and so many alternatives.")]
    prompt_logprobs: Annotated[int | None, _top_logprobs("The same for the prompt's tokens.")]

    json_schema: Annotated[
        Mapping[str, Any] | str | type | None,
        Option(CONSTRAINT, "Answers in JSON that fits this schema.", "FILE|JSON"),
    ]
    regex: Annotated[str | None, Option(CONSTRAINT, "Answers with text that matches.", "PATTERN")]
    choice: Annotated[
        Sequence[str] | None, Option(CONSTRAINT, "Answers with one of these texts.", "TEXT", list[str])
    ]

    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Option(CHAT, "`auto`, `none`, `required`, or a function to call.", "CHOICE", default="auto"),
    ]
    parallel_tool_calls: Annotated[
        bool | None, switch(CHAT, "Allows several calls in an answer.", default=True)
    ]
    reasoning_effort: Annotated[
        str | None, Option(CHAT, "`none`, `low`, `medium` or `high`.", "LEVEL", default="the template's")
    ]
    reasoning_budget: Annotated[
        int | None,
        integer(
            CHAT, "Closes the reasoning after so many tokens, and the answer follows.", 0, unset="no limit"
        ),
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None, Option(CHAT, "Variables for the chat template.", "FILE|JSON")
    ]
    continue_final_message: Annotated[
        bool | None, switch(CHAT, "Goes on with the last message, which is the assistant's.", default=False)
    ]

    suffix: Annotated[
        str | None, Option(INFILL, "The text after the gap. The raw prompt is the text before it.", "TEXT")
    ]
    filename: Annotated[str | None, Option(INFILL, "This file's name, as a hint to the model.", "NAME")]
    context_files: Annotated[
        Sequence[Mapping[str, str]] | None,
        Option(INFILL, "Other files for the model to read, each with `filename` and `text`.", "FILE|JSON"),
    ]


REQUEST_OPTIONS = options_of(Keywords, SamplingParams)
CONSTRAINTS = tuple(name for name, option in REQUEST_OPTIONS.items() if option.group == CONSTRAINT)
CHAT_OPTIONS = tuple(name for name, option in REQUEST_OPTIONS.items() if option.group == CHAT)
INFILL_OPTIONS = tuple(name for name, option in REQUEST_OPTIONS.items() if option.group == INFILL)


@dataclass(frozen=True)
class RequestOptions:
    """The checked options that the engine itself follows."""

    sampling: SamplingParams
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def choose_seed(self) -> int:
        return secrets.randbits(64) if self.seed is None else self.seed


def check_options(
    keywords: Mapping[str, Any], defaults: Mapping[str, float], vocab_size: int
) -> RequestOptions:
    """`defaults` are the model's own sampling values."""
    for name in keywords.keys() - REQUEST_OPTIONS.keys():
        likely = difflib.get_close_matches(name, REQUEST_OPTIONS, n=1)
        advice = f"Did you mean {likely[0]}?" if likely else f"The keywords are {', '.join(REQUEST_OPTIONS)}."
        raise CorewiseError(f"There is no keyword {name!r}. {advice}")
    for_the_engine = REQUEST_OPTIONS.keys() - {*CONSTRAINTS, *CHAT_OPTIONS, *INFILL_OPTIONS}
    given = {**defaults, **picked(keywords, for_the_engine)}
    values = {name: REQUEST_OPTIONS[name].check(name, value) for name, value in given.items()}
    for name in ("logit_bias", "stop_token_ids"):
        check.integer(f"A token id in {name}", max(values.get(name, ()), default=0), 0, vocab_size - 1)
    for name in ("logprobs", "prompt_logprobs"):
        check.integer(name, values.get(name) or 0, 0, vocab_size)
    sampling = {each.name: values.pop(each.name) for each in fields(SamplingParams) if each.name in values}
    return RequestOptions(SamplingParams(**sampling), **values)


def picked(keywords: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names and value is not None}
