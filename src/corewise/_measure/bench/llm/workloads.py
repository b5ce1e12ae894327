"""What a row measures: engine settings, request lengths, arrival pattern and run length."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self, TypeAlias

from corewise import _checks as check
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError

Setup: TypeAlias = Mapping[str, Any]
"""The keywords of `LLM` that were asked for, and `instances` if it is to run behind `corewise serve`."""

MIXES = ("long/short", "short/long", "long/long")
SHORT_TOKENS = 32
MAX_TOKENS = 1 << 20
MAX_IN_FLIGHT = 4096
MAX_COMBINATIONS = 10_000

DEFAULTS: Setup = {"prefix_cache": False, "speculate": "off"}
"""Where the bench differs from `LLM`: both features would make the speed depend on the text."""


class RequestLengths(NamedTuple):
    prompt_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        return f"{self.prompt_tokens} in, {self.output_tokens} out"


WARM_UP = RequestLengths(16, 2)
"""One prefill step and one decode step, which read every weight and run every kernel."""


@dataclass(frozen=True)
class Workload:
    """Requests of one size. Exactly one of `batch`, `concurrency` and `rate` says how they arrive."""

    prompt_tokens: int
    output_tokens: int
    batch: int | None = None
    """This many requests at once, as a list given to `generate`."""
    concurrency: int | None = None
    """Closed loop: this many clients, each sending its next request when the last has finished."""
    rate: float | None = None
    """Open loop: Poisson arrivals at this many requests a second."""
    lockstep: bool = False
    """No sequence of a batch decodes until all of its prompts are prefilled."""

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def lengths(self) -> RequestLengths:
        return RequestLengths(self.prompt_tokens, self.output_tokens)

    def covers(self, other: Self) -> bool:
        """Whether its peak memory is sure to be at least that of `other`."""
        own, others = self.batch or self.concurrency, other.batch or other.concurrency
        if not own or not others or bool(self.batch) != bool(other.batch):
            return False
        return (
            own * self.context >= others * other.context
            and own * self.prompt_tokens >= others * other.prompt_tokens
        )


@dataclass(frozen=True)
class RunLength:
    """A row ends at whichever limit it reaches first."""

    repeats: int | None = None
    """Batches, requests of each client, or arrivals."""
    seconds: float | None = None
    """Requests that have started by then are finished, and there is always one repeat."""

    def applied_to(self, workload: Workload) -> "RunLength":
        """With the workload's default time, if neither limit is set."""
        if self.repeats or self.seconds:
            return self
        return replace(self, seconds=10 if workload.batch else 30)

    def allows(self, done: int, elapsed_s: float) -> bool:
        """Whether to begin another repeat."""
        has_time = self.seconds is None or elapsed_s < self.seconds
        return not done or (has_time and (self.repeats is None or done < self.repeats))


def expand_setups(values: Mapping[str, Sequence[Any]]) -> list[Setup]:
    """Every combination of the settings' values, each checked as `LLM` would check it."""
    if "draft" in values and "speculate" not in values:
        values = {**values, "speculate": ["auto"]}
    check_combinations(math.prod(map(len, values.values())))
    setups: list[Setup] = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    for setup in setups:
        options = dict(setup)
        check.integer("--instances", options.pop("instances", 1), 1, 256)
        EngineConfig("", **options)
    return setups


def check_combinations(count: int) -> None:
    if count > MAX_COMBINATIONS:
        raise CorewiseError(f"That is {count:,} combinations. Sweep at most {MAX_COMBINATIONS:,}.")


def parse_tokens(name: str, text: str, low: int = 1) -> int:
    """`256`, or `4k` for 4,096."""
    if not (match := re.fullmatch(r"([0-9]{1,9})(k?)", text.strip().lower())):
        raise check.invalid(name, text, "a number of tokens, such as 256 or 4k")
    return check.integer(name, int(match[1]) * (1024 if match[2] else 1), low, MAX_TOKENS)


def parse_lengths(mixes: Sequence[str], contexts: Sequence[str]) -> list[RequestLengths]:
    """A named mix splits each context. A mix in numbers, such as 128/32, gives both lengths."""
    mixes = [mix.strip().lower() for mix in mixes] or ["long/short"]
    sizes = [parse_tokens("--context", context, low=8) for context in contexts] or [256]
    if contexts and not set(mixes) & set(MIXES):
        raise CorewiseError("A --mix in numbers fixes the context too. Leave out --context, or name a mix.")
    lengths = []
    for mix in mixes:
        if mix in MIXES:
            lengths += [split_context(size, mix) for size in sizes]
        elif mix.count("/") == 1 and mix[0].isdecimal():
            lengths.append(
                RequestLengths(*(parse_tokens("Each side of --mix", side) for side in mix.split("/")))
            )
        else:
            raise check.invalid("--mix", mix, f"one of {', '.join(MIXES)}, or tokens in and out as 128/32")
    return list(dict.fromkeys(lengths))


def split_context(context: int, mix: str) -> RequestLengths:
    short = min(SHORT_TOKENS, context // 4)
    output = {"long/short": short, "short/long": context - short, "long/long": context // 2}[mix]
    return RequestLengths(context - output, output)
