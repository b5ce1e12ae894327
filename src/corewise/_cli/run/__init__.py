"""`corewise run`: one prompt, an interactive chat, or a file of prompts."""

import sys
from functools import partial
from typing import Annotated

import typer

from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, SamplingFlags, option, with_flag_groups
from corewise._cli.run.batch import BatchFlags, run_batch
from corewise._cli.run.chat import run_chat
from corewise._cli.run.once import LOGPROBS, run_once
from corewise._errors import CorewiseError

_prompt = partial(option, "Prompt")


@with_flag_groups
def run(
    *,
    system: Annotated[str | None, _prompt("TEXT", "The system message.")] = None,
    raw: Annotated[bool, _prompt(None, "Continue the text as it is, with no template.", "--raw")] = False,
    image: Annotated[
        list[str] | None, _prompt("FILE", "A picture to ask about. Repeat it for several.")
    ] = None,
    batch: BatchFlags,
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
    from corewise._engine.api.conversation import read_image
    from corewise._text import check_unicode

    if raw and system is not None:
        raise CorewiseError("--system needs the chat template, which --raw skips. Leave out one of them.")
    check_unicode(system or "", "--system")
    flags.check()
    keywords = sampling.keywords()
    if image and (raw or batch != BatchFlags()):
        raise CorewiseError("--image goes with a PROMPT or a chat, and not with --raw or --input.")
    images = list(map(read_image, image or ()))

    if batch != BatchFlags():
        if profile:
            raise CorewiseError(
                "--profile is for one PROMPT. Leave it out, or use llm.profile() from Python."
            )
        if prompt is not None:
            raise CorewiseError("Give a PROMPT or --input, not both.")
        run_batch(flags, batch, keywords, system=system, raw=raw, as_json=as_json)
    elif raw and flags.template is not None:
        raise CorewiseError("--raw skips the template that --template names. Leave out one of them.")
    elif prompt is None and terminal.is_terminal(sys.stdin):
        given = {"raw": raw, "json": as_json, "profile": profile}
        given |= {name: name in keywords for name in ("n", "tools", *LOGPROBS)}
        if name := next(filter(given.get, given), None):
            raise CorewiseError(
                f"--{name.replace('_', '-')} has no use in a chat. Give a PROMPT, or leave it out."
            )
        run_chat(flags, keywords, system, images)
    else:
        run_once(flags, keywords, prompt, images, system=system, raw=raw, as_json=as_json, profile=profile)
