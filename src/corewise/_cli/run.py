"""`corewise run`: one prompt, an interactive chat, or a file of prompts."""

import errno
import re
import select
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, SamplingFlags, option, with_flag_groups
from corewise._engine.parallel.launcher import joined_size, launched
from corewise._errors import CorewiseError, EngineError, format_bytes
from corewise._files import decode_text, json_line
from corewise._progress import progress
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._engine.api import LLM, Output, Piece
    from corewise._engine.api.batch import BatchDefaults
    from corewise._engine.api.batch_results import RowCounts
    from corewise._engine.api.prompts import Messages

MAX_STDIN_BYTES = 16_000_000
_QUIET_WAIT_S = 2.0
_LOGPROBS = ("logprobs", "prompt_logprobs")

_prompt, _batch = partial(option, "Prompt"), partial(option, "Batch files", "FILE")


@with_flag_groups
def run(
    *,
    system: Annotated[str | None, _prompt("TEXT", "The system message.")] = None,
    raw: Annotated[bool, _prompt(None, "Continue the text as it is, with no template.", "--raw")] = False,
    source: Annotated[Path | None, _batch("Prompts, as JSON Lines.", "--input")] = None,
    target: Annotated[Path | None, _batch("Their results. Run again to resume.", "--output")] = None,
    sampling: SamplingFlags,
    flags: ModelFlags,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to ask.", show_default=False)
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show where the time went, by kernel.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt, hold a chat, or work through a file of prompts.

    Text piped to stdin comes before PROMPT, or in its place. With neither, a chat begins. The answer streams
    to stdout, and figures go to stderr. The model's generation config takes precedence over the sampling
    defaults below.
    """
    from corewise._text import check_unicode

    if raw and system is not None:
        raise CorewiseError("--system needs the chat template, which --raw skips. Leave out one of them.")
    check_unicode(system or "", "--system")
    flags.check()
    keywords = sampling.keywords()

    if source or target:
        if not source or not target:
            raise CorewiseError("--input and --output go together. Give both, or redirect stdin and stdout.")
        if profile:
            raise CorewiseError(
                "--profile is for one PROMPT. Leave it out, or use llm.profile() from Python."
            )
        if prompt is not None:
            raise CorewiseError("Give a PROMPT or --input, not both.")
        from corewise._engine.api.batch import BatchDefaults

        _run_batch(flags, BatchDefaults(keywords, system, raw), source, target, as_json=as_json)
    elif raw and flags.template is not None:
        raise CorewiseError("--raw skips the template that --template names. Leave out one of them.")
    elif prompt is None and terminal.is_terminal(sys.stdin):
        given = {"raw": raw, "json": as_json, "profile": profile}
        given |= {name: name in keywords for name in ("n", "tools", *_LOGPROBS)}
        if name := next(filter(given.get, given), None):
            raise CorewiseError(
                f"--{name.replace('_', '-')} has no use in a chat. Give a PROMPT, or leave it out."
            )
        _run_chat(flags, keywords, system)
    else:
        _run_once(flags, keywords, prompt, system=system, raw=raw, as_json=as_json, profile=profile)


# One prompt


def _run_once(
    flags: ModelFlags,
    keywords: dict[str, Any],
    prompt: str | None,
    *,
    system: str | None,
    raw: bool,
    as_json: bool,
    profile: bool,
) -> None:
    from corewise._engine.api.conversation import build_prompt
    from corewise._engine.api.dry_run import dry_run

    if keywords.keys() & _LOGPROBS and not as_json:
        raise CorewiseError("Log-probabilities appear only in JSON. Add --json.")
    if "tools" in keywords and not as_json:
        raise CorewiseError("Tool calls appear only in JSON. Add --json.")
    request = build_prompt(with_stdin(prompt), system=system, raw=raw)
    with flags.load(dry_run(flags.check(), keywords, request)) as llm:
        result = None
        with llm.profile() if profile else nullcontext() as report:
            if as_json or "n" in keywords:
                answer: Callable[..., Any] = llm.generate if isinstance(request, str) else llm.chat
                result = answer(request, **keywords)
            else:
                _stream_answer(llm, request, keywords, [])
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


def _stream_answer(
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
    from corewise._engine.api.batch_results import as_record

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


# A chat

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
_FENCE = '"""'
_HELP = f"""\
/clear        Forget the conversation, but not the system message
/undo         Forget the last question and its answer
/system TEXT  Set the system message; with no TEXT, remove it
/exit         Leave, as Ctrl-D does
{_FENCE}           Begin or end a message of several lines
Ctrl-C        Stop an answer, or discard what has been typed"""


def _run_chat(flags: ModelFlags, keywords: Mapping[str, Any], system: str | None) -> None:
    from corewise._engine.api.conversation import build_prompt
    from corewise._engine.api.dry_run import dry_run

    with flags.load(dry_run(flags.check(), keywords, build_prompt("Hi", system=system, raw=False))) as llm:
        _enable_line_editing()
        terminal.note(f"Chatting with {flags.model}. /help lists the commands; Ctrl-D leaves.")
        repl = ChatRepl(llm, keywords, system)
        while True:
            try:
                terminal.note()
                repl.handle(_read_message())
            except EOFError:
                return
            except KeyboardInterrupt:
                terminal.note()
                terminal.note("[Ctrl-D or /exit leaves.]")
            except EngineError:  # every later turn would fail too
                raise
            except CorewiseError as error:
                terminal.note(f"error: {error}")


class ChatRepl:
    def __init__(self, llm: "LLM", keywords: Mapping[str, Any], system: str | None) -> None:
        from corewise._engine.api.conversation import Conversation
        from corewise._engine.api.llm import model_of

        self._llm, self._keywords = llm, keywords
        self.conversation = Conversation.for_model(model_of(llm).prompts, llm.max_context, keywords, system)

    def handle(self, text: str) -> None:
        """A command or a question. `EOFError` ends the chat."""
        if command := _COMMAND.fullmatch(text.rstrip()):
            self._run_command(*command.groups())
        elif text.strip():
            self._answer(text)

    def _run_command(self, name: str, argument: str | None) -> None:
        match name, argument:
            case "exit" | "quit" | "bye", None:
                raise EOFError
            case "help" | "?", None:
                for line in _HELP.splitlines():
                    terminal.note(line)
            case "clear", None:
                self.conversation.turns.clear()
                terminal.note("[The conversation is forgotten.]")
            case "undo", None:
                del self.conversation.turns[-1:]
                terminal.note(f"[{format_count(len(self.conversation.turns), 'turn')} left.]")
            case "system", _:
                self.conversation.set_system(argument)
                terminal.note(f"[The system message is {'set' if argument else 'removed'}.]")
            case _:
                raise CorewiseError(
                    f"/{name} is not a command in this form. See /help, or begin with a space to send it."
                )

    def _answer(self, question: str) -> None:
        if dropped := self.conversation.turns_to_drop(question):
            oldest = "turn" if dropped == 1 else f"{dropped:,} turns"
            terminal.note(f"[The context is full: dropping the oldest {oldest}.]")
        shown: list[str] = []
        try:
            _stream_answer(self._llm, self.conversation.messages(question, dropped), self._keywords, shown)
        except KeyboardInterrupt:
            terminal.note("[Stopped.]")
            if not shown:
                return
        self.conversation.record(question, "".join(shown), dropped)


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):  # so that pasted lines arrive as one message
            readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message() -> str:
    text = _read_line(">>> ")
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.rstrip().endswith(_FENCE):
        text += "\n" + _read_line("... ")
    return text.rstrip().removesuffix(_FENCE).strip("\n")


def _read_line(prompt: str) -> str:
    try:
        if terminal.is_terminal(sys.stdout):
            return input(prompt)
        terminal.note(prompt, end="")  # `input` would put it among the answers
        return input()
    except UnicodeDecodeError as error:
        raise CorewiseError(
            f"That line is not valid {error.encoding}. Check the terminal's encoding."
        ) from None
    except EOFError:
        terminal.note()
        raise


# A file of prompts


def _run_batch(
    flags: ModelFlags, defaults: "BatchDefaults", source: Path, target: Path, *, as_json: bool
) -> None:
    from corewise._engine.api.batch import open_batch

    with open_batch(flags.check(), defaults, source, target) as job:
        if job.found:
            terminal.note(f"{target} already has {job.found:,} of {format_count(job.total, 'row')}.")
        redone = 0
        if job.has_work():
            with flags.load() as llm:
                if redone := job.count_to_redo(llm.max_context):
                    _show_progress("Redoing", partial(job.redo, llm), 0, redone)
                if job.found < job.total:
                    _show_progress("Answering", partial(job.answer, llm), job.found, job.total)
        counts, unfinished = job.results.counts, job.count_unfinished()
    _print_summary(counts, unfinished, target)
    if as_json:
        extra = {"resumed_rows": job.found - redone, "unfinished_rows": unfinished}
        terminal.write(json_line(asdict(counts) | extra))
    if counts.errors == job.total:
        raise typer.Exit(1)


def _show_progress(verb: str, work: Callable[[Callable[[], None]], int], done: int, total: int) -> None:
    start = perf_counter()
    with progress(f"{verb} {format_count(total, 'line')}", total, done) as advance:
        tokens = work(partial(advance, 1))
    seconds = perf_counter() - start
    terminal.note(
        f"[{format_count(tokens, 'new token')} in {seconds:,.1f} s, {tokens / seconds:,.1f} tokens/s]"
    )


def _print_summary(counts: "RowCounts", unfinished: int, target: Path) -> None:
    state = "is not complete" if unfinished else "is complete"
    terminal.note(
        f"{target} {state}: {format_count(counts.rows, 'row')}, {format_count(counts.errors, 'error')}."
    )
    if unfinished:
        terminal.note(
            f"A shortened context refused or cut {format_count(unfinished, 'row')}. "
            "Run again with a larger --kv-memory or --max-context, or without them, to finish."
        )
    if counts.cut_short:
        terminal.note(
            f"{format_count(counts.cut_short, 'answer')} reached max_tokens or the end of the context."
        )
    if counts.first_error:
        terminal.note(f"The first error is on {counts.first_error}")
