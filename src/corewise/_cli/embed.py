"""`corewise embed`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corewise._cli import terminal
from corewise._cli.flags import flags_of, option, with_flag_groups
from corewise._engine.embedding.config import ENCODER_OPTIONS, EncoderConfig
from corewise._errors import CorewiseError
from corewise._files import check_output
from corewise._progress import progress
from corewise._rows import STANDARD_STREAM, open_rows

if TYPE_CHECKING:
    from corewise._engine.embedding.file_job import FileJob

_FILES, _VECTORS = "Input and output", "Vectors"
_Flags: Any = flags_of(ENCODER_OPTIONS)


@dataclass(frozen=True)
class _EncoderFlags(_Flags):  # type: ignore[misc]
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.", show_default=False)
    ]


@with_flag_groups
def embed(
    model_flags: _EncoderFlags,
    input: Annotated[
        str, option(_FILES, "FILE", "Lines, JSON Lines or CSV. By default, stdin.", "--input", "-i")
    ] = STANDARD_STREAM,
    output: Annotated[
        Path | None,
        option(
            _FILES, "FILE", "A .npy or .jsonl file. A rerun resumes it. By default, stdout.", "--output", "-o"
        ),
    ] = None,
    input_format: Annotated[
        str | None,
        option(_FILES, "FORMAT", "jsonl, csv or lines. By default, by the name or the first line."),
    ] = None,
    column: Annotated[
        str, option(_FILES, "NAME", "The field or column to embed. By default, text.")
    ] = "text",
    force: Annotated[bool, option(_FILES, None, "Replace the output if it exists.", "--force")] = False,
    prompt_name: Annotated[
        str | None, option(_VECTORS, "NAME", "One of the model's prompts, such as query.")
    ] = None,
    prompt: Annotated[str | None, option(_VECTORS, "TEXT", "Goes before each text.")] = None,
    dimensions: Annotated[int | None, option(_VECTORS, "N", "Keeps only the first so many.")] = None,
    normalize: Annotated[
        bool, option(_VECTORS, None, "Gives every vector unit length.", "--normalize")
    ] = False,
) -> None:
    """Turn each line or row of a file into a vector, with an embedding model."""
    from corewise._engine.embedding.file_job import FileJob, VectorOptions
    from corewise._engine.embedding.vector_files import JsonLines

    config = EncoderConfig(
        **{name: value for name, value in asdict(model_flags).items() if value is not None}
    )
    output = None if str(output) == STANDARD_STREAM else output
    if input == STANDARD_STREAM and terminal.is_terminal(sys.stdin):
        raise CorewiseError("There is nothing to embed. Name a file with --input, or pipe lines in.")
    if output and output.suffix.lower() not in (".npy", ".jsonl", ".ndjson"):
        raise CorewiseError(f"The output's name chooses its format, so {output} must end in .npy or .jsonl.")
    with open_rows(input, input_format, [column]) as rows:
        if output:
            check_output(output, replace=force, source=rows.name, belongs=rows.is_file)
        job = FileJob(config, rows, VectorOptions(column, prompt, prompt_name, dimensions, normalize))
        if output:
            _write_file(job, output)
        else:
            with job.running(JsonLines()) as batches:
                for _, data in batches:
                    terminal.write(data.decode())
    if job.truncated:
        terminal.note(f"This run cut {job.truncated:,} of the texts to the model's context.")


def _write_file(job: "FileJob", path: Path) -> None:
    from corewise._engine.embedding.vector_files import JsonLines, Npy, resuming

    format = Npy(job.count, job.dimensions) if path.suffix.lower() == ".npy" else JsonLines()
    with resuming(path, job.stamp, format) as (file, done):
        if done:
            terminal.note(f"Resuming after {done:,} of {job.count:,} texts.")
        with job.running(format, done) as batches, progress("Embedding", job.count, done) as advance:
            for count, data in batches:
                file.write(data)
                file.flush()
                advance(count)
    terminal.note(f"Wrote {job.count:,} vectors of {job.dimensions:,} dimensions to {path}.")
