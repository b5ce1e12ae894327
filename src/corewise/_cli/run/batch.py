"""`corewise run MODEL --input FILE`: a batch, its progress and its summary."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import ModelFlags, option
from corewise._errors import CorewiseError
from corewise._files import is_file, json_line, read_text
from corewise._progress import progress
from corewise._rows import STANDARD_STREAM, RowFile, open_rows
from corewise._stats import format_count

if TYPE_CHECKING:
    from corewise._engine.api.batch import Batch, ResumableBatch
    from corewise._engine.api.batch_tasks import BatchDefaults, PromptTemplate, RowDialect

_MAX_TEMPLATE_BYTES = 16_000_000

_batch = partial(option, "Batch files")


@dataclass(frozen=True)
class BatchFlags:
    source: Annotated[
        str | None,
        _batch("FILE", "JSON Lines, CSV, plain lines or OpenAI's batch lines; - for stdin.", "--input"),
    ] = None
    target: Annotated[
        str | None,
        _batch("FILE", "The results, as JSON Lines; stdout by default. Run again to resume.", "--output"),
    ] = None
    prompt_template: Annotated[
        str | None, _batch("TEXT|FILE", "Makes each prompt from a row's columns, as in 'Summarise: {text}'.")
    ] = None
    input_format: Annotated[
        str | None, _batch("FORMAT", "jsonl, csv or lines, where the suffix or the first line would mislead.")
    ] = None


def run_batch(
    flags: ModelFlags,
    files: BatchFlags,
    keywords: Mapping[str, Any],
    *,
    system: str | None,
    raw: bool,
    as_json: bool,
) -> None:
    from corewise._engine.api.batch import Batch, ResumableBatch
    from corewise._engine.api.batch_tasks import BatchDefaults

    if files.source is None:
        raise CorewiseError("A batch needs --input. Name a file of prompts, or - for stdin.")
    target = None if files.target in (None, STANDARD_STREAM) else Path(files.target or "")
    if as_json and not target:
        raise CorewiseError("The totals of --json would join the results on stdout. Name an --output file.")
    defaults, template = BatchDefaults(keywords, system, raw), _template(files.prompt_template)
    columns = template.columns if template else ("prompt", "messages")
    hint = "" if template else "To make prompts of other columns, name them with --prompt-template."
    with open_rows(files.source, files.input_format, columns, hint) as rows:
        dialect, summary = _dialect(rows, defaults, template), {}
        if target:
            _check_target(target, rows)
        batch = (ResumableBatch if target else Batch)(flags.check(), defaults, rows, dialect)
        if dialect.unread:
            terminal.note(f"These columns are only copied to the results: {', '.join(dialect.unread):.500}.")
        if target and isinstance(batch, ResumableBatch):
            summary = _to_file(flags, batch, target)
        else:
            _to_stdout(flags, batch)
    _print_summary(batch, str(target or "The batch"))
    if as_json:
        terminal.write(json_line(asdict(batch.counts) | summary | {"unfinished_rows": batch.unfinished}))
    if batch.counts.errors == len(batch.keys):
        raise typer.Exit(1)


def _template(given: str | None) -> "PromptTemplate | None":
    from corewise._engine.api.batch_tasks import PromptTemplate

    if given is None:
        return None
    # A file's final line break is the work of an editor, and the model would see it.
    return PromptTemplate(
        read_text(given, _MAX_TEMPLATE_BYTES).removesuffix("\n") if is_file(given) else given
    )


def _dialect(rows: RowFile, defaults: "BatchDefaults", template: "PromptTemplate | None") -> "RowDialect":
    from corewise._engine.api.batch_tasks import PromptRows, has_openai_lines

    if template:
        template.check_header(rows)
    if template or not has_openai_lines(rows):
        return PromptRows(defaults, template, is_csv=rows.format == "csv")
    from corewise._server.batch import OpenAIRows

    return OpenAIRows(defaults)


def _check_target(target: Path, rows: RowFile) -> None:
    if rows.is_file(target):
        raise CorewiseError(f"--input and --output are the same file, {target}. Name another --output.")
    if target.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet") and not is_file(target):
        raise CorewiseError(f"Results are written as JSON Lines. Name the file {target.stem}.jsonl.")


def _to_file(flags: ModelFlags, batch: "ResumableBatch", target: Path) -> dict[str, int]:
    from corewise._engine.api.batch_results import ResultsFile

    total = len(batch.keys)
    with ResultsFile(target) as results:
        batch.resume(results)
        if results.main.rows:
            terminal.note(f"{target} already has {total - batch.missing:,} of {format_count(total, 'row')}.")
        if batch.missing:
            with flags.load(batch.source) as llm:
                batch.choose(llm.max_context)
                _show_progress(partial(batch.answer_missing, llm), total - batch.missing, total)
        if superseded := batch.finish():
            terminal.note(f"{format_count(superseded, 'earlier answer')} moved to {results.archive_path}.")
    return {"resumed_rows": total - batch.missing, "superseded_rows": superseded}


def _to_stdout(flags: ModelFlags, batch: "Batch") -> None:
    with flags.load(batch.source) as llm:
        work = partial(batch.stream, llm, lambda result: terminal.write(json_line(result)))
        _show_progress(work, 0, len(batch.keys), has_bar=not terminal.is_terminal(sys.stdout))


def _show_progress(
    work: Callable[[Callable[[], None]], int], done: int, total: int, *, has_bar: bool = True
) -> None:
    start, title = perf_counter(), f"Answering {format_count(total - done, 'row')}"
    with progress(title, total, done) if has_bar else nullcontext(lambda _: None) as advance:
        tokens = work(partial(advance, 1))
    seconds = perf_counter() - start
    terminal.note(
        f"[{format_count(tokens, 'new token')} in {seconds:,.1f} s, {tokens / seconds:,.1f} tokens/s]"
    )


def _print_summary(batch: "Batch", name: str) -> None:
    counts, state = batch.counts, "is not complete" if batch.unfinished else "is complete"
    terminal.note(
        f"{name} {state}: {format_count(counts.rows, 'row')}, {format_count(counts.errors, 'error')}."
    )
    if batch.unfinished:
        terminal.note(
            f"A shortened context refused or cut {format_count(batch.unfinished, 'row')}. "
            "Run again with a larger --kv-memory or --max-context, or without them, to finish."
        )
    if counts.cut_short:
        terminal.note(
            f"{format_count(counts.cut_short, 'answer')} reached max_tokens or the end of the context."
        )
    if counts.first_error:
        terminal.note(f"The first error is on {counts.first_error}")
