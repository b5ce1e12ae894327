"""What callers get back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A time or rate that the output is too short to have is None."""

    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    generated_tokens: int
    reasoning_tokens: int = 0
    """Generated tokens that were spent on reasoning, its tags included."""
    drafted_tokens: int
    queue_s: float | None
    """From reaching the engine to the start of the prompt's first step."""
    ttft_s: float | None
    """From the call to the first token."""
    tpot_s: float | None
    """The mean time per token after the first."""
    tokens_per_s: float | None
    """`1 / tpot_s`"""
    acceptance_rate: float | None
    """The share of drafted tokens that were kept, or None if none were drafted."""


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token's natural log-probability under the model, before any penalty, bias or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, best first."""

    @classmethod
    def _of(cls, logits: NDArray[np.float32], token_id: int, top: int) -> Self:
        peak = logits.max()
        normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        best = np.argpartition(logits, -top)[-top:].tolist() if top else []
        best.sort(key=lambda token: (-logits[token], token))
        return cls(
            token_id=token_id,
            logprob=float(logits[token_id]) - normaliser,
            top={token: float(logits[token]) - normaliser for token in best},
        )


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    index: int
    """Its place among the calls of one answer."""
    id: str
    name: str
    arguments: str
    """JSON text, unfinished if the output was cut short. In a `Piece`, the next part of that text."""


@dataclass(frozen=True, kw_only=True)
class Output:
    text: str
    reasoning: str = ""
    """What a chat model wrote between its think tags. Neither this nor the calls are in `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    """Every token that was generated, with the end token or those of a stop string."""
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob] | None = None
    """One per token of `token_ids`, if asked for."""
    prompt_logprobs: list[Logprob | None] | None = None
    """One per token of the prompt, if asked for. The first is None: nothing predicts it."""

    @cached_property
    def parsed(self) -> Any:
        """`text` as an instance of the class that was given as `json_schema`, or else as plain JSON.

        It is parsed when first read, so an answer that a validator rejects spoils no other of its batch.
        """
        import pydantic

        if self.finish_reason in ("length", "cancelled"):
            cause = "was cancelled" if self.finish_reason == "cancelled" else "ran out of tokens"
            raise CorewiseError(f"The answer {cause} before its JSON ended. `text` has what there is.")
        try:
            return pydantic.TypeAdapter(vars(self).get("_schema_class", Any)).validate_json(self.text)
        except pydantic.ValidationError as error:
            raise CorewiseError(f"The answer cannot be parsed: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Part of a streamed output. Joined, a sample's pieces are its `Output`."""

    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    index: int = 0
    """Which of `n` samples this belongs to."""
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    """This and `stats` are set on a sample's last piece only."""
    stats: Stats | None = None
    stop_string: str | None = None
    """On the last piece, the stop string that ended the output, if one did."""
    prompt_logprobs: list[Logprob | None] | None = None
    """Set on a sample's first piece and on its last."""


def joined(pieces: Sequence[Piece]) -> Piece:
    """Successive pieces of one sample, as one."""
    first, last = pieces[0], pieces[-1]
    if first is last:
        return first
    return replace(
        last,
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=joined_calls(call for piece in pieces for call in piece.tool_calls),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None
        if first.logprobs is None
        else [each for piece in pieces for each in piece.logprobs or ()],
        prompt_logprobs=first.prompt_logprobs or last.prompt_logprobs,
    )


def joined_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    runs = (list(run) for _, run in groupby(parts, lambda part: part.index))
    return [replace(run[0], arguments="".join(part.arguments for part in run)) for run in runs]
