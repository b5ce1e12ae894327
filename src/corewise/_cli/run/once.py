"""`corewise run MODEL PROMPT`: the prompt with what is piped in, and the printing of its answer."""

import errno
import select
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from corewise._cli import terminal
from corewise._cli.flags import ModelFlags
from corewise._engine.parallel.launcher import joined_size, launched
from corewise._errors import CorewiseError, format_bytes
from corewise._files import decode_text, json_line
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._engine.api import LLM, Output, Piece
    from corewise._engine.api.prompts import Messages

MAX_STDIN_BYTES = 16_000_000
_QUIET_WAIT_S = 2.0
LOGPROBS = ("logprobs", "prompt_logprobs")


def run_once(
    flags: ModelFlags,
    keywords: dict[str, Any],
    prompt: str | None,
    images: list[bytes],
    *,
    system: str | None,
    raw: bool,
    as_json: bool,
    profile: bool,
) -> None:
    from corewise._engine.api.conversation import build_prompt
    from corewise._engine.api.dry_run import dry_run

    if keywords.keys() & LOGPROBS and not as_json:
        raise CorewiseError("Log-probabilities appear only in JSON. Add --json.")
    if "tools" in keywords and not as_json:
        raise CorewiseError("Tool calls appear only in JSON. Add --json.")
    request = build_prompt(with_stdin(prompt), system=system, raw=raw, images=images)
    with flags.load(dry_run(flags.check(), keywords, request)) as llm:
        result = None
        with llm.profile() if profile else nullcontext() as report:
            if as_json or "n" in keywords:
                answer: Callable[..., Any] = llm.generate if isinstance(request, str) else llm.chat
                result = answer(request, **keywords)
            else:
                stream_answer(llm, request, keywords, [])
        if result is not None:
            extra = {"profile": report.as_dict()} if report else {}
            _print_outputs(result, llm.max_context, extra if as_json else None)
        for line in str(report).splitlines() if report else ():
            terminal.note(line)


def with_stdin(prompt: str | None) -> str:
    """Piped or redirected text, then a blank line, then the PROMPT argument. Ollama has the same order."""
    if terminal.is_terminal(sys.stdin):
        return prompt or ""
    # A launcher relays even an idle terminal as a pipe, which never ends.
    if prompt and (joined_size() or launched().size > 1) and not _is_readable(_QUIET_WAIT_S):
        terminal.note(f"[The launcher sent nothing on stdin in {_QUIET_WAIT_S:g} s, so it is not read.]")
        return prompt
    advice = " To answer PROMPT alone, add `< /dev/null`." if prompt else ""
    notice = threading.Timer(_QUIET_WAIT_S, terminal.note, [f"[Waiting for the end of stdin.{advice}]"])
    notice.start()
    try:
        data = _read_stdin()
    finally:
        notice.cancel()
        notice.join()
    # The final line break is the work of `echo` or an editor, and the model would see it.
    text = decode_text(data, "The prompt on stdin").removesuffix("\n")
    if not prompt:
        return text
    return f"{text}\n\n{prompt}" if text.strip() else prompt


def _read_stdin() -> bytes:
    data = bytearray()
    try:
        while sys.stdin and (chunk := sys.stdin.buffer.read(MAX_STDIN_BYTES + 1 - len(data))) != b"":
            if chunk is None:  # the parent process left the pipe non-blocking
                _is_readable(None)
            data += chunk or b""
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves stdin open for writing only
            raise CorewiseError(f"Cannot read the prompt from stdin: {error.strerror}.") from None
    if len(data) > MAX_STDIN_BYTES:
        raise CorewiseError(f"The prompt on stdin is over the limit of {format_bytes(MAX_STDIN_BYTES)}.")
    return bytes(data)


def _is_readable(timeout_s: float | None) -> bool:
    """Waits for data or the end of stdin. True where that cannot be asked, as on Windows."""
    with suppress(OSError, TypeError):
        return bool(select.select([sys.stdin], [], [], timeout_s)[0])
    return True


def stream_answer(
    llm: "LLM", request: "str | Messages", keywords: Mapping[str, Any], shown: list[str]
) -> None:
    """Text goes to stdout and reasoning to stderr. `shown` collects the text, which survives a Ctrl-C."""
    is_reasoning = False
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
    _print_stats(piece, llm.max_context)


def _end_line() -> None:
    """On a terminal only. A pipe or a file gets the model's text and not a byte more."""
    if terminal.is_terminal(sys.stdout):
        terminal.write("\n")
    elif terminal.is_terminal(sys.stderr):
        terminal.note()


def _print_outputs(
    result: "Output | list[Output]", context: int, json_extras: Mapping[str, Any] | None
) -> None:
    """For results that cannot stream: parallel samples, or a JSON object."""
    from corewise._engine.api.batch_tasks import as_record

    if json_extras is not None:
        terminal.write(json_line({**as_record(result), **json_extras}))
    for index, output in enumerate(result if isinstance(result, list) else [result]):
        if json_extras is None:
            terminal.aside(output.reasoning and f"{output.reasoning}\n")
            terminal.write("\n" * (index > 0) + output.text + "\n")
        _print_stats(output, context)


def _print_stats(end: "Output | Piece", context: int) -> None:
    assert end.stats
    stats = end.stats
    if end.finish_reason == "length":
        is_full = stats.prompt_tokens + stats.generated_tokens >= context
        cause = f"the context of {context:,} tokens is full" if is_full else "it reached --max-tokens"
        terminal.note(f"[The answer was cut short: {cause}.]")
    cached = f" ({stats.cached_tokens:,} cached)" if stats.cached_tokens else ""
    parts = [format_count(stats.prompt_tokens, "prompt token") + cached, f"{stats.generated_tokens:,} new"]
    if stats.ttft_s is not None:
        parts.append(f"first in {stats.ttft_s:.2f} s")
    if stats.tokens_per_s is not None:
        parts.append(f"{stats.tokens_per_s:,.1f} tokens/s")
    if stats.acceptance_rate is not None:
        parts.append(f"{stats.acceptance_rate:.0%} of drafts kept")
    terminal.note(f"[{', '.join(parts)}]")
