"""The keywords of `generate`, `chat` and `stream`, checked."""

import difflib
import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from corewise import _checks as check
from corewise._engine.sampling import SamplingParams
from corewise._errors import CorewiseError
from corewise._text import check_unicode

MAX_SAMPLES = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_TOP_LOGPROBS = 100
CONSTRAINTS = ("json_schema", "regex", "choice")
CHAT_OPTIONS = ("tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs")


class Keywords(TypedDict, total=False):
    """None means the same as leaving a keyword out."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class RequestOptions:
    sampling: SamplingParams
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def choose_seed(self) -> int:
        return secrets.randbits(64) if self.seed is None else self.seed


def check_options(
    keywords: Mapping[str, Any], defaults: Mapping[str, float], vocab_size: int
) -> RequestOptions:
    """`defaults` are the model's own sampling values. Constraints and tools are checked as they compile."""
    for name in keywords.keys() - Keywords.__annotations__.keys():
        likely = difflib.get_close_matches(name, Keywords.__annotations__, n=1)
        advice = (
            f"Did you mean {likely[0]}?"
            if likely
            else f"The keywords are {', '.join(Keywords.__annotations__)}."
        )
        raise CorewiseError(f"There is no keyword {name!r}. {advice}")
    top_logprobs = partial(_top_logprobs, high=min(MAX_TOP_LOGPROBS, vocab_size))
    checks: dict[str, Callable[[str, Any], Any]] = {
        "max_tokens": partial(check.integer, low=0),
        "temperature": partial(check.number, low=0, high=1000),
        "top_p": partial(check.number, low=0, high=1, above_low=True),
        "top_k": partial(check.integer, low=0),
        "min_p": partial(check.number, low=0, high=1),
        "repetition_penalty": partial(check.number, low=0.001, high=1000),
        "presence_penalty": partial(check.number, low=-2, high=2),
        "frequency_penalty": partial(check.number, low=-2, high=2),
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "seed": partial(check.integer, low=-(2**63), high=2**64 - 1),
        "stop": _stop,
        "ignore_eos": check.flag,
        "logprobs": top_logprobs,
        "prompt_logprobs": top_logprobs,
    }
    given = picked(keywords, checks)
    values = {name: checks[name](name, value) for name, value in {**defaults, **given}.items()}
    sampling = SamplingParams(
        **{name: values.pop(name) for name in SamplingParams.__annotations__ if name in values}
    )
    return RequestOptions(sampling, **values)


def picked(keywords: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names and value is not None}


def _top_logprobs(name: str, value: object, high: int) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return check.integer(name, value, 0, high)


def _logit_bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise check.invalid(name, value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        from_json = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        token = check.integer(f"A token id in {name}", int(key) if from_json else key, 0, vocab_size - 1)
        bans = isinstance(bias, float) and bias == -math.inf
        biases[token] = bias if bans else check.number(f"{name}[{token}]", bias, -1e30, 1e30)
    return biases


def _stop(name: str, value: object) -> tuple[str, ...]:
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
