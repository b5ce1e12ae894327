"""`corewise eval --text`: the reference first, then each variant against it, one in memory at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from corewise._cli import terminal
from corewise._cli.evaluate_variants import Variant
from corewise._engine.api import LLM
from corewise._errors import CorewiseError, format_bytes
from corewise._files import read_text
from corewise._measure.evaluate.logits import open_logits_file
from corewise._measure.evaluate.perplexity import (
    Chunks,
    TextMetrics,
    cut_chunks,
    measure,
    record_reference,
    scored_positions,
)

MAX_TEXT_BYTES = 50_000_000


class TextResult(NamedTuple):
    variant: Variant
    weight_bytes: int
    quality: TextMetrics


def evaluate_text(
    variants: list[Variant], path: Path, context: int, limit: int | None, *, as_json: bool
) -> None:
    """The reference, if there is one, comes first."""
    first, last, text = variants[0], variants[-1], read_text(path, MAX_TEXT_BYTES)
    for flags, model, *_ in (first, last):
        if context > (most := flags.max_context or model.checkpoint.config.max_positions):
            raise CorewiseError(
                f"A chunk has {context:,} tokens, and {flags.model} holds {most:,}. Lower --context."
            )
    chunks = cut_chunks(last.model.tokenizer, text, str(path), context, limit)
    if first.flags.model != last.flags.model and (
        first.model.graph.vocab_size != last.model.graph.vocab_size
        or cut_chunks(first.model.tokenizer, text, str(path), context, limit) != chunks
    ):
        raise CorewiseError(
            f"{first.flags.model} cannot be the reference of {last.flags.model}, because their tokens "
            "differ. Name the model that it was made from."
        )
    if not first.is_reference:
        terminal.note(
            f"{last.flags.model} runs as it is stored, so this measures perplexity alone. "
            "For KL divergence, name the unquantized model with --reference."
        )
    (_write_json if as_json else _write_table)(list(_measured(variants, chunks)), len(chunks), context)


def _measured(variants: list[Variant], chunks: Chunks) -> Iterator[TextResult]:
    context, width, reference = len(chunks[0]), variants[0].model.graph.vocab_size, None
    with ExitStack() as stack:
        for variant in variants:
            description = f"Running {variant.label}"
            if variant.is_reference:
                spill = stack.enter_context(
                    open_logits_file(len(chunks), len(scored_positions(context)), width)
                )
                with _load(variant, context) as llm:
                    reference = record_reference(llm, chunks, spill, description)
                quality = reference.quality
            else:
                with _load(variant, context) as llm:
                    quality = measure(llm, chunks, reference, description)
            yield TextResult(variant, llm.weight_bytes, quality)


def _load(variant: Variant, context: int) -> LLM:
    """No chunk reuses another's, so a prefix cache would only fill memory."""
    flags = variant.flags
    return replace(  # type: ignore[call-arg]
        flags, max_context=flags.max_context or context, prefix_cache=bool(flags.prefix_cache)
    ).load()


def _write_json(rows: list[TextResult], chunks: int, context: int) -> None:
    results = [row.variant.record(weight_bytes=row.weight_bytes, **row.quality._asdict()) for row in rows]
    sizes = {"context": context, "chunks": chunks, "scored_tokens": chunks * len(scored_positions(context))}
    terminal.write(terminal.json_line({**sizes, "results": results}))


def _write_table(rows: list[TextResult], chunks: int, context: int) -> None:
    table = [["Weights/KV", "Bytes", "Perplexity", "Change (%)", "KL (nats)", "Same top-1 (%)"]]
    for variant, weight_bytes, quality in rows:
        spelled = zip(quality, (".3f", "+.2f", ".5f", ".2f"), (1, 100, 1, 100), strict=True)
        cells = [estimate.text(spec, scale) if estimate else "" for estimate, spec, scale in spelled]
        table.append([variant.label, format_bytes(weight_bytes), *cells])
    terminal.write_table(table if rows[0].variant.is_reference else [row[:3] for row in table])
    scored = terminal.counted(chunks * len(scored_positions(context)), "token")
    errors = "± is one standard error." if chunks > 1 else "Standard errors take at least two."
    terminal.note(f"{scored} scored, in {terminal.counted(chunks, 'chunk')} of {context:,}. {errors}")
