"""`corewise run --input --output`: a file of prompts, answered side by side and written in order."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter

import typer

from corewise import __version__
from corewise._checkpoints import Checkpoint
from corewise._cli import terminal
from corewise._cli.batch_requests import Defaults, answer_line, limiting_context
from corewise._cli.batch_results import ResultsFile, Row, RowCounts, RunStamp, open_results, outputs_of
from corewise._cli.flags import ModelFlags
from corewise._cli.prompts import as_request
from corewise._cli.rehearsal import rehearse
from corewise._cli.terminal import counted
from corewise._cli.window import in_order
from corewise._engine.api import LLM
from corewise._errors import CorewiseError
from corewise._files import JsonLine, is_file, read_json_lines, read_text
from corewise._progress import progress
from corewise._text.template import MAX_TEMPLATE_BYTES

_IN_FLIGHT = 2
"""Requests per place in the engine's batch, so that a place is refilled in the step that frees it."""
_DIGEST_DIGITS = 10


def run_batch(flags: ModelFlags, defaults: Defaults, source: Path, target: Path, *, as_json: bool) -> None:
    with suppress(OSError):
        if source.samefile(target):
            raise CorewiseError(f"--input and --output are the same file, {source}. Name another --output.")
    total, input_digest = _survey(source)
    sample = None if defaults.system is None else as_request("Hi", system=defaults.system, raw=False)
    checkpoint = rehearse(flags, defaults.keywords, sample).checkpoint
    stamp = RunStamp(_settings_digests(flags, checkpoint, defaults), input_digest)
    full_context = checkpoint.config.max_positions

    with open_results(target, stamp, partial(read_json_lines, source)) as results:
        if found := results.tally.rows:
            terminal.note(f"{target} already has {found:,} of {counted(total, 'row')}.")
        to_redo, redone = partial(_lines_to_redo, results, defaults), 0
        if found < total or any(to_redo(flags.max_context or full_context)):
            with flags.load() as llm:
                answer = partial(_answer, llm, defaults, _IN_FLIGHT * flags.check().limits.max_sequences)
                if redone := sum(1 for _ in to_redo(llm.max_context)):
                    with results.revising() as replace:
                        title = f"Redoing {counted(redone, 'line')}"
                        asyncio.run(answer(to_redo(llm.max_context), replace, title, 0, redone))
                if found < total:
                    lines, title = (
                        islice(read_json_lines(source), found, None),
                        f"Answering {counted(total, 'line')}",
                    )
                    asyncio.run(answer(lines, results.append, title, found, total))
        unfinished = sum(_needs_more_context(*each, defaults, full_context) for each in results.rows())
    _summarise(results.tally, unfinished, target)
    if as_json:
        counts = {"resumed_rows": found - redone, "unfinished_rows": unfinished}
        terminal.write(terminal.json_line(asdict(results.tally) | counts))
    if results.tally.errors == total:
        raise typer.Exit(1)


def _survey(source: Path) -> tuple[int, str]:
    """How many lines there are to answer, and a digest of them that ignores encoding and line endings."""
    total, digest = 0, hashlib.sha256()
    for line in read_json_lines(source):
        total += 1
        digest.update(f"{line.number} {line.text}\n".encode(errors="surrogatepass"))
    if not total:
        raise CorewiseError(f'{source} is empty. Give it a line like {{"prompt": "Hello"}} for each prompt.')
    return total, digest.hexdigest()[:_DIGEST_DIGITS]


def _settings_digests(flags: ModelFlags, checkpoint: Checkpoint, defaults: Defaults) -> tuple[str, str]:
    """Of all that decides an answer: as this release writes it, and as it stands in the files of 0.1.0.

    Threads, batching, caching and speculation change no answer, so a run may resume with others. The length
    of the context only cuts answers, and those rows are redone.
    """
    settings, template = flags.check(), flags.template
    if template and is_file(Path(template)):
        template = read_text(template, MAX_TEMPLATE_BYTES)
    model = checkpoint.fingerprint, dict(checkpoint.generation.sampling), template
    text = checkpoint.text_fingerprint(), sorted(checkpoint.generation.eos_token_ids)
    shares = settings.layout and settings.layout.shares  # they decide how sums round, and the hosts do not
    return (
        _digest(__version__, model, text, settings.weights, settings.kv, shares, defaults),
        _digest("0.1.0", model, settings.weights, settings.kv, settings.max_context, shares, defaults),
    )


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:_DIGEST_DIGITS]


def _lines_to_redo(results: ResultsFile, defaults: Defaults, context: int) -> Iterator[JsonLine]:
    """Any error may have been its run's doing, and one that was the line's own costs little to repeat."""
    for line, row in results.rows():
        if "error" in row or _needs_more_context(line, row, defaults, context):
            yield line


def _needs_more_context(line: JsonLine, row: Row, defaults: Defaults, context: int) -> bool:
    """Whether a shorter context than this one refused or cut the row."""
    return (limiting_context(line, row, defaults) or context) < context


async def _answer(
    llm: LLM,
    defaults: Defaults,
    in_flight: int,
    lines: Iterator[JsonLine],
    record: Callable[[int, Row], None],
    title: str,
    done: int,
    total: int,
) -> None:
    tokens, start = 0, perf_counter()
    with progress(title, total, done) as advance:
        async with aclosing(
            in_order(lines, partial(answer_line, llm, defaults=defaults), in_flight)
        ) as answers:
            async for line, result in answers:
                record(line.number, result)
                tokens += sum(output["stats"]["generated_tokens"] for output in outputs_of(result))
                advance(1)
    seconds = perf_counter() - start
    terminal.note(f"[{counted(tokens, 'new token')} in {seconds:,.1f} s, {tokens / seconds:,.1f} tokens/s]")


def _summarise(tally: RowCounts, unfinished: int, target: Path) -> None:
    state = "is not complete" if unfinished else "is complete"
    terminal.note(f"{target} {state}: {counted(tally.rows, 'row')}, {counted(tally.errors, 'error')}.")
    if unfinished:
        terminal.note(
            f"A shortened context refused or cut {counted(unfinished, 'row')}. "
            "Run again with a larger --kv-memory or --max-context, or without them, to finish."
        )
    if tally.cut_short:
        terminal.note(f"{counted(tally.cut_short, 'answer')} reached max_tokens or the end of the context.")
    if tally.first_error:
        terminal.note(f"The first error is on {tally.first_error}")
