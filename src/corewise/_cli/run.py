"""`corewise run`: which of its three ways of working the arguments ask for, and whether they agree."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from corewise._cli import prompts, terminal
from corewise._cli.flags import JsonFlag, ModelFlags, SamplingFlags, option, with_flag_groups
from corewise._errors import CorewiseError

_SCORES = ("logprobs", "prompt_logprobs")

_batch = partial(option, "Batch", "FILE")


@with_flag_groups
def run(
    *,
    flags: ModelFlags,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to ask.", show_default=False)
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no template.")] = False,
    as_json: JsonFlag = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show where the time went, by kernel.")] = False,
    source: Annotated[Path | None, _batch("Prompts, as JSON Lines.", "--input")] = None,
    target: Annotated[Path | None, _batch("Their results. Run again to resume.", "--output")] = None,
    sampling: SamplingFlags,
) -> None:
    """Answer a prompt, hold a chat, or work through a file of prompts.

    Text piped to stdin comes before PROMPT, or in its place. With neither, a chat begins. The answer streams
    to stdout, and figures go to stderr.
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
        from corewise._cli.batch import run_batch
        from corewise._cli.batch_requests import Defaults

        run_batch(flags, Defaults(keywords, system, raw), source, target, as_json=as_json)
    elif raw and flags.template is not None:
        raise CorewiseError("--raw skips the template that --template names. Leave out one of them.")
    elif prompt is None and terminal.is_terminal(sys.stdin):
        _refuse_in_chat(
            raw=raw,
            json=as_json,
            profile=profile,
            **{name: name in keywords for name in ("n", "tools", *_SCORES)},
        )
        from corewise._cli.chat import run_chat

        run_chat(flags, keywords, system)
    else:
        _run_once(flags, keywords, prompt, system=system, raw=raw, as_json=as_json, profile=profile)


def _refuse_in_chat(**given: bool) -> None:
    for name in filter(given.get, given):
        raise CorewiseError(
            f"--{name.replace('_', '-')} has no use in a chat. Give a PROMPT, or leave it out."
        )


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
    from corewise._cli.answer import print_whole, stream_answer
    from corewise._cli.rehearsal import rehearse

    if keywords.keys() & _SCORES and not as_json:
        raise CorewiseError("Log-probabilities appear only in JSON. Add --json.")
    if "tools" in keywords and not as_json:
        raise CorewiseError("Tool calls appear only in JSON. Add --json.")
    request = prompts.as_request(prompts.with_stdin(prompt), system=system, raw=raw)
    rehearse(flags, keywords, request)
    with flags.load() as llm:
        whole = None
        with llm.profile() if profile else nullcontext() as report:
            if as_json or "n" in keywords:
                answer: Callable[..., Any] = llm.generate if isinstance(request, str) else llm.chat
                whole = answer(request, **keywords)
            else:
                stream_answer(llm, request, keywords)
        if whole is not None:
            extra = {"profile": report.as_dict()} if report else {}
            print_whole(whole, llm.max_context, extra if as_json else None)
        for line in str(report).splitlines() if report else ():
            terminal.note(line)
