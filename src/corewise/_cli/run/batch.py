"""`corewise run MODEL --input FILE`: a batch, its progress and its summary."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import typer

from corewise._cli import terminal
from corewise._cli.flags import ModelFlags
from corewise._files import json_line
from corewise._progress import progress
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._engine.api.batch import BatchDefaults
    from corewise._engine.api.batch_results import RowCounts


def run_batch(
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
