"""An answer as text on stdout with its reasoning and figures on stderr, or as a JSON record."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from corewise._cli import terminal
from corewise._engine.api import LLM, Output, Piece, Stats
from corewise._engine.api.prompts import Messages


def stream_answer(
    llm: LLM, request: str | Messages, keywords: Mapping[str, Any], shown: list[str] | None = None
) -> None:
    """`shown` collects the text as it appears, so that the caller has it after an interruption too."""
    shown, is_reasoning = [] if shown is None else shown, False
    try:
        with llm.stream(request, **keywords) as stream:
            for piece in stream:
                terminal.aside(piece.reasoning)
                is_reasoning |= bool(piece.reasoning)
                if is_reasoning and (piece.text or piece.finish_reason):
                    terminal.note()
                    is_reasoning = False
                if piece.text:
                    shown.append(piece.text)
                    terminal.write(piece.text)
    finally:
        if shown and not shown[-1].endswith("\n"):
            _end_line()
    _report(piece, llm.max_context)


def print_whole(result: Output | list[Output], context: int, json_extras: Mapping[str, Any] | None) -> None:
    """For results that cannot stream: several samples that were drawn side by side, or a JSON object."""
    if json_extras is not None:
        terminal.write(terminal.json_line({**as_record(result), **json_extras}))
    for index, output in enumerate(result if isinstance(result, list) else [result]):
        if json_extras is None:
            terminal.aside(output.reasoning and f"{output.reasoning}\n")
            terminal.write("\n" * (index > 0) + output.text + "\n")
        _report(output, context)


def as_record(result: Output | list[Output]) -> dict[str, Any]:
    """The fields of `Output`, less the reasoning, calls and log-probabilities that it does not have."""
    if isinstance(result, list):
        return {"outputs": [as_record(output) for output in result]}
    absent = {name for name in ("reasoning", "tool_calls") if not getattr(result, name)}
    return {name: value for name, value in asdict(result).items() if value is not None and name not in absent}


def _end_line() -> None:
    """For the eye only. A pipe or a file gets the model's text and not a byte more."""
    if terminal.is_terminal(sys.stdout):
        terminal.write("\n")
    elif terminal.is_terminal(sys.stderr):
        terminal.note()


def _report(end: Output | Piece, context: int) -> None:
    assert end.stats
    if end.finish_reason == "length":
        is_full = end.stats.prompt_tokens + end.stats.generated_tokens >= context
        cause = f"the context of {context:,} tokens is full" if is_full else "it reached --max-tokens"
        terminal.note(f"[The answer was cut short: {cause}.]")
    terminal.note(f"[{_figures(end.stats)}]")


def _figures(stats: Stats) -> str:
    cached = f" ({stats.cached_tokens:,} cached)" if stats.cached_tokens else ""
    parts = [
        terminal.counted(stats.prompt_tokens, "prompt token") + cached,
        f"{stats.generated_tokens:,} new",
    ]
    if stats.ttft_s is not None:
        parts.append(f"first in {stats.ttft_s:.2f} s")
    if stats.tokens_per_s is not None:
        parts.append(f"{stats.tokens_per_s:,.1f} tokens/s")
    if stats.acceptance_rate is not None:
        parts.append(f"{stats.acceptance_rate:.0%} of drafts kept")
    return ", ".join(parts)
